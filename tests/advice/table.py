"""The table of warnings: a program that gets each, and the changes to it that the warning advises."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """A program that gets a warning when it is called with no argument.

    Attributes:
        advice: From words in the finding's fix to the keywords that follow them. A keyword in capitals is a variable.
            `None` stands for advice that no test can follow, such as to install another torch.
        entry: The same for the fix in the catalogue, where that offers more.
        on: "here" in the test's process, "cpu" or "standin" in a process of its own, or "ranks" on two gloo ranks.
        beside: The ids that the same fault also brings.
    """

    id: str
    program: Callable
    advice: dict
    entry: dict
    on: str
    beside: tuple
    marks: tuple
    variables: dict


ROWS: list[Row] = []


def row(finding_id, advice, entry=None, *, on="here", beside=(), marks=(), **variables):
    def add(program):
        ROWS.append(Row(finding_id, program, advice, entry or {}, on, beside, marks, variables))
        return program

    return add
