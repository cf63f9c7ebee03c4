"""Defines the one value type for everything that we say, and how it is shown."""

import difflib
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any


@dataclass(frozen=True)
class Finding:
    """Describes one thing that is wrong with a run, or suspect about it.

    Attributes:
        id: Stable name of the kind of problem. ``lightning-safe explain ID`` prints its entry.
        message: What is wrong, in the terms of this run.
        where: The user's line, and the rank, stage, epoch and batch where they are known.
        evidence: What was seen. It starts with "confirmed" or "likely" when the finding names a cause.
        fix: What to do about it.
        details: Further lines, such as one for each rank or library.
    """

    id: str
    message: str
    where: str = ""
    evidence: str = ""
    fix: str = ""
    details: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Finding":
        """Rebuilds a finding from what ``dataclasses.asdict`` gave, after a trip through JSON."""
        return cls(**{**fields, "details": tuple(fields["details"])})

    def __str__(self) -> str:
        labelled = {"where": self.where, "evidence": self.evidence, "fix": self.fix}
        lines = [*self.details, *(f"{label}: {text}" for label, text in labelled.items() if text)]
        return "\n  ".join(filter(None, map(one_line, [f"lightning-safe[{self.id}]: {self.message}", *lines])))


class LightningSafeWarning(UserWarning):
    """Carries a finding that does not stop the run, as ``finding``."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class LightningSafeError(RuntimeError):
    """Stops a run. ``findings`` holds the reasons."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("\n".join(map(str, findings)))
        self.findings = findings

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.findings, vars(self)


class ArgumentError(LightningSafeError, TypeError, ValueError):
    """Says that the arguments of a Trainer or a plugin cannot be used.

    Where Lightning has refused them, the error also has the type of Lightning's, and starts with its text.
    """


def refusal(kind: type[Exception], text: str, *findings: Finding) -> ArgumentError:
    """Returns an `ArgumentError` that is also a ``kind``, and starts with ``text``."""

    def reduce(self: ArgumentError) -> tuple[Any, ...]:
        return refusal, (kind, text, *findings), vars(self)

    bases = (ArgumentError,) if issubclass(ArgumentError, kind) else (ArgumentError, kind)
    error: ArgumentError = type("ArgumentError", bases, {"__reduce__": reduce, "__module__": __name__})(*findings)
    error.args = (f"{text}\n{error.args[0]}",)
    return error


def one_line(text: str) -> str:
    """Joins lines and escapes control characters, so that users' text cannot break a paragraph or drive a terminal."""
    flat = " ".join(line.strip() for line in text.splitlines() if line.strip())
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in flat)


def summarise(error: BaseException, limit: int = 300) -> str:
    """Returns the error's type and the first line of its text."""
    text = next((line for line in str(error).splitlines() if line.strip()), "").strip()
    shortened = text if len(text) <= limit else f"{text[:limit]}..."
    return f"{type(error).__name__}: {shortened}" if text else type(error).__name__


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a question that offers the nearest choice, or an empty string if none is near."""
    nearest = difflib.get_close_matches(word.lower(), sorted(choices), n=1, cutoff=0.65)
    return f"did you mean {nearest[0]}?" if nearest else ""


def listed(words: Sequence[str], most: int = 8) -> str:
    """Joins words as a sentence would: "a, b and c", or "a, b and 5 more"."""
    shown = [*words[:most], f"{len(words) - most} more"] if len(words) > most else list(words)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def name_ranks(ranks: Iterable[int]) -> str:
    """Gives "rank 3" or "ranks 0-2 and 5", and stays short for any number of ranks."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    if len(ordered) == 1:
        return f"rank {spans[0]}"
    return f"ranks {listed(spans)}" if len(spans) <= 8 else f"{len(ordered)} ranks ({', '.join(spans[:8])}, ...)"


def name_ending(code: int) -> str:
    """Says how a process ended, from its exit code or minus the number of the signal."""
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal.Signals(-code).name if -code in set(signal.Signals) else f'signal {-code}'}"


def in_units(size: float) -> str:
    """Writes a number of bytes in MiB or GiB."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def in_seconds(seconds: float) -> str:
    """Writes a time in seconds, minutes or hours."""
    return (
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
