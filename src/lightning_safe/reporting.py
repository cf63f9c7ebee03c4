"""Delivers findings: as a warning, as an error of ours, or as a note on the user's error."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from lightning_safe import catalogue
from lightning_safe.findings import (
    ArgumentError,
    Finding,
    LightningSafeError,
    LightningSafeWarning,
    did_you_mean,
    summarise,
)
from lightning_safe.frames import stack, user_line


def split_ids(ids: str | Iterable[str]) -> frozenset[str]:
    return frozenset(filter(None, (word.strip() for word in (ids.split(",") if isinstance(ids, str) else ids))))


def checked_ids(ignore: str | Iterable[str]) -> frozenset[str]:
    """The ids given as ``ignore=``. A misspelt one would silence nothing, so it is refused."""
    ids = split_ids(ignore)
    problems = [
        Finding(
            "unknown-argument",
            f"ignore= names {word!r}, which is not a finding id.",
            fix=did_you_mean(word, catalogue.entries()) or "use the id in square brackets at the start of a finding.",
        )
        for word in sorted(ids)
        if word not in catalogue.entries()
    ]
    if problems:
        raise ArgumentError(*problems)
    return ids


class Reporter:
    """Says each finding at most once, unless the user has silenced its id.

    Args:
        ignore: Ids to silence, beside those in ``LIGHTNING_SAFE_IGNORE``.
        leader: Whether this process speaks for the run about what every rank finds alike.
    """

    def __init__(self, ignore: Iterable[str] = (), leader: bool = True) -> None:
        self.ignored = frozenset(ignore) | split_ids(os.environ.get("LIGHTNING_SAFE_IGNORE", ""))
        self.leader = leader
        self._said: set[Finding] = set()

    def wants(self, finding_id: str) -> bool:
        return finding_id not in self.ignored

    def wanted(self, findings: Iterable[Finding]) -> list[Finding]:
        return [finding for finding in findings if self.wants(finding.id)]

    def warn(self, *findings: Finding) -> None:
        """Warns of what every rank finds alike."""
        if self.leader:
            self.warn_from_this_rank(*findings)

    def warn_from_this_rank(self, *findings: Finding) -> None:
        for finding in self.wanted(findings):
            if finding not in self._said:
                self._said.add(finding)
                line = user_line(stack())
                file, number = (line.file, line.number) if line else ("lightning_safe", 0)
                warnings.warn_explicit(LightningSafeWarning(finding), LightningSafeWarning, file, number)

    def stop(self, *findings: Finding) -> None:
        """Raises, unless there is no finding or all are silenced."""
        if wanted := self.wanted(findings):
            raise LightningSafeError(*wanted)

    def annotate(self, error: BaseException, findings: Iterable[Finding]) -> None:
        """Adds findings to an error as notes, which leaves its type, ``args`` and traceback alone."""
        for text in map(str, self.wanted(findings)):
            if text not in getattr(error, "__notes__", ()) and text not in str(error):
                error.add_note(text)

    @contextmanager
    def optional(self, check: str) -> Iterator[None]:
        """Turns a check off with a warning, rather than ending the run, if torch or Lightning has changed under it."""
        try:
            yield
        except (LightningSafeError, LightningSafeWarning):
            raise
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            self.warn(
                Finding(
                    "check-unavailable",
                    f"{check} is off for this run; training goes on without it.",
                    evidence=summarise(error),
                    fix="upgrade lightning-safe, or report this with the output of `lightning-safe doctor`.",
                )
            )
