"""A thread on each rank that does nothing while the rank makes progress, and asks the others when it does not."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from lightning_safe.distributed import verdicts
from lightning_safe.distributed.board import Board, Ending, digest
from lightning_safe.distributed.places import Collective, Place
from lightning_safe.findings import ArgumentError, Finding
from lightning_safe.reporting import Reporter

TICK = 0.25
QUIET_SECONDS = 3.0
ROLL_SECONDS = 2.0
DEFAULT_STALL_SECONDS = 120.0
# After this many ticks of a lull, the store is asked only once a second.
_EAGER_TICKS = 20
STORE_LOST = Ending((verdicts.ranks_vanished([0], "the job's store, on its node, no longer answers."),), finished=0)


def stall_seconds(chosen: float | None) -> float:
    """The constructor's value, or else the variable's, or else the default."""
    given = os.environ.get("LIGHTNING_SAFE_STALL_SECONDS") or DEFAULT_STALL_SECONDS if chosen is None else chosen
    with suppress(TypeError, ValueError):
        if float(given) > 0:
            return float(given)
    name = "LIGHTNING_SAFE_STALL_SECONDS" if chosen is None else "stall_seconds"
    message = f"{name}={given!r} is not a positive number of seconds."
    raise ArgumentError(
        Finding("invalid-argument", message, fix='give a number, or pass ignore="stall" for no report.')
    )


class Subject(Protocol):
    """The rank that is being watched."""

    def progress(self) -> object:
        """Anything that changes when the rank gets further."""

    def collectives(self) -> list[Collective]: ...

    def place(self, waiting: Collective | None) -> Place: ...

    def went_quiet(self) -> None: ...

    def interrupt(self, ending: Ending, patience: Callable[[float], bool]) -> None:
        """Ends the wait. ``patience(seconds)`` waits that long for the run to end, and says whether it has."""


@dataclass
class _Lull:
    """A stretch without progress."""

    progress: object
    since: float
    seen_roll: int | None = None
    ticks: int = 0
    reported: bool = False


class Watchdog:
    def __init__(self, board: Board, subject: Subject, reporter: Reporter, stall_seconds: float) -> None:
        self.board = board
        self.subject = subject
        self.reporter = reporter
        self.stall_seconds = stall_seconds
        self.ending: Ending | None = None
        self._lull = _Lull(None, time.monotonic())
        self._answered = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning-safe-watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(ROLL_SECONDS)

    def _watch(self) -> None:
        with self.reporter.optional("The DDP watchdog"):
            while not self._stopped.wait(TICK) and self.ending is None:
                # The user may destroy a group, and the store may go away, at any moment.
                with suppress(RuntimeError, ValueError):
                    self.look(time.monotonic())
        if self.ending is not None:
            self.subject.interrupt(self.ending, self._stopped.wait)

    def look(self, now: float) -> None:
        """One tick. The store is touched only after a lull."""
        if (progress := self.subject.progress()) != self._lull.progress:
            self._lull = _Lull(progress, now)
        lull = self._lull
        if now - lull.since < min(QUIET_SECONDS, self.stall_seconds / 2):
            return
        lull.ticks += 1
        if lull.ticks > _EAGER_TICKS and lull.ticks % 4:
            return
        ending = self._posted_ending()
        if ending and (waiting := self._waiting()) and (ending.finished is None or waiting.involves_all_ranks):
            self.ending = ending
            return
        if lull.seen_roll is None:
            lull.seen_roll = self.board.latest_roll()
            self.subject.went_quiet()
            self._look_for_proof()
        if (roll := self.board.latest_roll()) > self._answered:
            self._answer(roll)
        if now - lull.since >= self.stall_seconds and not lull.reported:
            lull.reported = True
            # A roll during this lull means that another rank is reporting it.
            if roll == lull.seen_roll and self.board.claim_for_good(f"roll after {roll}"):
                self._report_stall()

    def _posted_ending(self) -> Ending | None:
        try:
            ending = self.board.ending()
        except RuntimeError:
            ending = STORE_LOST
        return ending if ending and self.reporter.wants(ending.findings[0].id) else None

    def _waiting(self) -> Collective | None:
        return next((collective for collective in self.subject.collectives() if collective.pending), None)

    def _look_for_proof(self) -> None:
        collectives = self.subject.collectives()
        if not any(collective.pending for collective in collectives) or not self.reporter.wants("deadlock"):
            return
        disputed = [collective for collective in collectives if self.board.contradicts(collective)]
        if disputed and self.board.claim_for_good(f"proof/{disputed[0].group}/{disputed[0].number}"):
            finding = verdicts.deadlock(self._call_roll(), self.board.world_size, disputed[0])
            if finding is not None:
                self.board.end(Ending((finding,)), for_good=True)

    def _report_stall(self) -> None:
        answers = self._call_roll()
        # A long hook comes back in every epoch, and once is enough.
        culprits = [place.code for place in answers if place.waiting is None] or [place.code for place in answers]
        is_new = self.board.claim(f"stall/{digest(str(sorted(culprits)))}")
        if is_new and not self._stopped.is_set() and self.board.ending() is None:
            self._warn(verdicts.stall(answers, self.board.world_size, self.stall_seconds))

    def _warn(self, finding: Finding) -> None:
        try:
            self.reporter.warn_from_this_rank(finding)
        except Warning:  # With warnings as errors, raising here would only end this thread.
            print(finding, file=sys.stderr, flush=True)

    def _answer(self, roll: int) -> None:
        self._answered = roll
        self.board.answer(roll, self.subject.place(self._waiting()))

    def _call_roll(self) -> verdicts.Answers:
        self._answer(roll := self.board.open_roll())
        deadline = time.monotonic() + ROLL_SECONDS
        while not self.board.all_answered(roll) and time.monotonic() < deadline and not self._stopped.wait(0.05):
            pass
        return self.board.answers(roll)
