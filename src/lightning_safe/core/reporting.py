"""Delivers findings: as a warning, as an error of ours, or as a note on the user's error."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from lightning_safe.core import display
from lightning_safe.core.frames import is_from_signal_handler
from lightning_safe.core.private import Private, missing
from lightning_safe.findings import Finding, LightningSafeError, LightningSafeWarning, summarise

Keep = Callable[[Finding, str], None]


class Unremarkable(RuntimeError):
    """Drops a check without a warning, as when the store has gone with a rank 0 that has finished."""


def split_names(names: str | Iterable[str]) -> frozenset[str]:
    if names == "":  # The usual case, in every run and save.
        return frozenset()
    words = names.split(",") if isinstance(names, str) else map(str, names)
    return frozenset(filter(None, map(str.strip, words)))


def must_arrive(error: BaseException) -> bool:
    """Tells whether an error that came out of our code, or a check's, is anything but a fault of that code."""
    on_purpose = LightningSafeError | LightningSafeWarning | KeyboardInterrupt | SystemExit
    return isinstance(error, on_purpose) or is_from_signal_handler(error)


class Reporter:
    """Says each finding at most once, unless the user has silenced its id or wants it to stop the run.

    Args:
        ignore: Ids to silence, beside those in ``LIGHTNING_SAFE_IGNORE``.
        stop_on: Ids whose warnings are raised instead, beside those in ``LIGHTNING_SAFE_STOP_ON``; or "all".
        leader: Whether this process is the first rank.
        keep: Is given each finding, and the topic of a warning, for the log files and the record.

    Attributes:
        claim: True on one rank for each topic. Until the ranks share a store, that is the leader.
    """

    def __init__(
        self, ignore: Iterable[str] = (), stop_on: Iterable[str] = (), leader: bool = True, keep: Keep | None = None
    ) -> None:
        self.ignored = frozenset(ignore) | split_names(os.environ.get("LIGHTNING_SAFE_IGNORE", ""))
        self.stop_on = frozenset(stop_on) | split_names(os.environ.get("LIGHTNING_SAFE_STOP_ON", ""))
        self.leader, self.keep = leader, keep or (lambda finding, topic: None)
        self.claim: Callable[[str], bool] | None = None
        self._said: set[object] = set()

    def reword(self, finding: Finding) -> Finding:
        """Returns a finding in the words of the host. They are written for a Trainer."""
        return finding

    def wants(self, finding_id: str) -> bool:
        return finding_id not in self.ignored

    def stops(self, finding_id: str) -> bool:
        return not self.stop_on.isdisjoint([finding_id, "all"])

    def wanted(self, findings: Iterable[Finding]) -> list[Finding]:
        return [self.reword(finding) for finding in findings if self.wants(finding.id)]

    def warn(self, *findings: Finding) -> None:
        """Warns once for each id, from whichever rank finds it first."""
        for finding in findings:
            self._warn(finding, finding.id, self._is_first)

    def warn_of_each(self, *findings: Finding) -> None:
        """Warns once for each distinct finding, from whichever rank finds it first."""
        for finding in findings:
            self._warn(finding, finding, self._is_first)

    def warn_from_leader(self, *findings: Finding) -> None:
        """Warns from the first rank only, of what every rank finds alike."""
        for finding in findings:
            self._warn(finding, finding, lambda _: self.leader)

    def warn_from_this_rank(self, *findings: Finding) -> None:
        for finding in findings:
            self._warn(finding, finding, lambda _: True)

    def stop(self, *findings: Finding) -> None:
        """Raises, unless there is no finding or all are silenced."""
        if wanted := self.wanted(findings):
            raise LightningSafeError(*wanted)

    def annotate(self, error: BaseException, findings: Iterable[Finding]) -> None:
        """Adds findings to an error as notes, which leaves its type, ``args`` and traceback alone."""
        for finding in self.wanted(findings):
            self.keep(finding, "")
            if (text := str(finding)) not in getattr(error, "__notes__", ()) and text not in str(error):
                error.add_note(text)

    def unavailable(self, what: str, evidence: str, fix: str = "") -> None:
        """Warns once that a check or a repair is off for this run."""
        fix = fix or "upgrade lightning-safe, or report this with the output of `lightning-safe doctor`."
        finding = Finding(
            "check-unavailable", f"{what} is off for this run, which goes on.", evidence=evidence, fix=fix
        )
        self._warn(finding, what, self._is_first)

    def finds(self, what: str, needs: Iterable[Private], package: str = "") -> bool:
        """Looks up private names before they are used. If one has gone, a warning says what is off."""
        if gone := missing(needs, package):
            self.unavailable(what, gone)
        return not gone

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """Turns an error in a block of our own code into a warning of what is off.

        That happens if torch or Lightning has changed under it.
        """
        try:
            yield
        except Exception as error:
            if must_arrive(error):
                raise
            self.unavailable(what, summarise(error))

    def _warn(self, finding: Finding, topic: object, is_my_turn: Callable[[str], bool]) -> None:
        if self.stops(finding.id):
            self.stop(finding)
        if self.wants(finding.id) and topic not in self._said:
            self._said.add(topic)
            finding = self.reword(finding)
            if (is_mine := is_my_turn(f"warning/{topic}")) or self.leader:
                self.keep(finding, str(topic))
            if is_mine:
                display.warn(finding)

    def _is_first(self, topic: str) -> bool:
        try:
            return self.claim(topic) if self.claim else self.leader
        except RuntimeError:  # The store has gone with rank 0, and twice is better than never.
            return True
