"""Following a warning's own advice leaves a run with no finding."""

import functools
import re

import pytest

from lightning_safe.core import catalogue
from tests.advice import checkpoints, devices, learning, non_finite, numbers, ranks, setting_up, slow  # noqa: F401
from tests.advice.table import ROWS
from tests.support.models import findings_warned
from tests.support.programs import Outcome


def case(row, *values, name=""):
    marks = [getattr(pytest.mark, mark) for mark in (*row.marks, *["standin"] * (row.on == "standin"))]
    return pytest.param(row, *values, marks=marks, id=f"{row.id}: {row.program.__name__}{name}")


ALTERNATIVES = [
    case(row, change, name=f": {words}")
    for row in ROWS
    for words, change in (row.advice | row.entry).items()
    if change is not None
]


@pytest.fixture
def run(request, monkeypatch):
    def run(row, **change):
        given = row.variables | change
        variables = {name: str(value) for name, value in given.items() if name.isupper() and value is not None}
        program = functools.partial(row.program, **{name: given[name] for name in given if not name.isupper()})
        if row.on == "ranks":
            outcomes = request.getfixturevalue("cpu").run_ranks(program, **variables)
            return max(outcomes, key=lambda outcome: abs(outcome.code))
        if row.on != "here":
            return request.getfixturevalue(row.on).run(program, **variables)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with findings_warned() as said:
            program()
        return Outcome(0, "\n".join(map(str, said)))

    return run


@pytest.mark.parametrize("row", [case(row) for row in ROWS])
def test_the_program_gets_the_warning_with_this_advice(run, row):
    outcome = run(row)
    assert (outcome.code, set(outcome.ids)) == (0, {row.id, *row.beside}), outcome.output
    [fix] = re.findall(r"\n  fix: (.*)", outcome.findings(row.id)[0])
    assert [words for words in row.advice if words not in fix] == [], fix
    assert [words for words in row.entry if words not in catalogue.entries()[row.id].fix] == []


@pytest.mark.parametrize(("row", "change"), ALTERNATIVES)
def test_the_advice_silences_it(run, row, change):
    run(row, **change).healthy()


def test_every_warning_has_a_row():
    assert {row.id for row in ROWS} == {entry.id for entry in catalogue.entries().values() if entry.warns}
