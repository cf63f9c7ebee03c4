"""A thread on each rank that does nothing while the rank makes progress, and asks the others when it does not."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from lightning_safe.distributed import hang_findings
from lightning_safe.distributed.flight_recorder import Collective, Place
from lightning_safe.distributed.store import Ending, Peers, digest
from lightning_safe.findings import ArgumentError, Finding, LightningSafeError
from lightning_safe.reporting import Reporter

TICK = 0.25
_LONGEST_TICK = 2.0
IDLE_SECONDS = 3.0
QUERY_SECONDS = 2.0
DEFAULT_STALL_SECONDS = 120.0
# After this many idle ticks, the store is asked only once a second.
_EAGER_TICKS = 20
STORE_LOST = Ending(
    (hang_findings.ranks_vanished([0], "the job's store, on its node, no longer answers."),), finished=0
)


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


class WatchedRank(Protocol):
    """The rank that is being watched."""

    def progress(self) -> object:
        """Anything that changes when the rank gets further."""

    def collectives(self) -> list[Collective]: ...

    def place(self, waiting: Collective | None) -> Place: ...

    def became_idle(self) -> None: ...

    def interrupt(self, ending: Ending, wait_for_stop: Callable[[float], bool]) -> None:
        """Ends the wait. ``wait_for_stop(seconds)`` waits that long for the run to end, and says whether it has."""


@dataclass
class _IdlePeriod:
    """A stretch without progress."""

    progress: object
    since: float
    seen_query: int | None = None
    ticks: int = 0
    reported: bool = False


class Watchdog:
    def __init__(self, peers: Peers, state: WatchedRank, reporter: Reporter, stall_seconds: float) -> None:
        self.peers = peers
        self.state = state
        self.reporter = reporter
        self.stall_seconds = stall_seconds
        self._idle = _IdlePeriod(None, 0.0)
        self._answered = 0
        self._store_is_lost = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning-safe-watchdog", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(QUERY_SECONDS)

    def _watch(self) -> None:
        with self.reporter.optional("The check watchdog"):
            now, last = 0.0, monotonic()
            while not self._stopped.wait(TICK) and self.peers.interrupted is None:
                # Time for which the whole process was suspended is no stall.
                now, last = now + min(monotonic() - last, _LONGEST_TICK), monotonic()
                # The user may destroy a group, and the store may go away, at any moment.
                with suppress(RuntimeError, ValueError):
                    self.look(now)
        if self.peers.interrupted is not None:
            self.state.interrupt(self.peers.interrupted, self._stopped.wait)

    def look(self, now: float) -> None:
        """One tick. The store is touched only once the rank is idle."""
        if (progress := self.state.progress()) != self._idle.progress:
            self._idle = _IdlePeriod(progress, now)
        idle = self._idle
        if now - idle.since < min(IDLE_SECONDS, self.stall_seconds / 2):
            return
        idle.ticks += 1
        if idle.ticks > _EAGER_TICKS and idle.ticks % 4:
            return
        ending = self._posted_ending()
        if ending and (waiting := self._waiting()) and (ending.finished is None or waiting.involves_all_ranks):
            self.peers.interrupted = ending
            return
        if self._store_is_lost:
            return
        if idle.seen_query is None:
            idle.seen_query = self.peers.latest_query()
            self.state.became_idle()
            self._look_for_proof()
        if (query := self.peers.latest_query()) > self._answered:
            self._answer(query)
        if now - idle.since >= self.stall_seconds and not idle.reported:
            idle.reported = True
            # A query while this rank was idle means that another rank is reporting it.
            if query == idle.seen_query and self.peers.claim_for_good(f"query after {query}"):
                self._report_stall()

    def _posted_ending(self) -> Ending | None:
        try:
            ending = STORE_LOST if self._store_is_lost else self.peers.ending()
        except RuntimeError:  # torch logs a stack trace for each failed request, so this is the last.
            ending, self._store_is_lost = STORE_LOST, True
        return ending if ending and self.reporter.wants(ending.findings[0].id) else None

    def _waiting(self) -> Collective | None:
        return next((collective for collective in self.state.collectives() if collective.pending), None)

    def _look_for_proof(self) -> None:
        collectives = self.state.collectives()
        if not any(collective.pending for collective in collectives) or not self.reporter.wants("deadlock"):
            return
        disputed = [collective for collective in collectives if self.peers.contradicts(collective)]
        if disputed and self.peers.claim_for_good(f"proof/{disputed[0].group}/{disputed[0].number}"):
            finding = hang_findings.deadlock(self._query_ranks(), self.peers.world_size, disputed[0])
            if finding is not None:
                self.peers.end(Ending((finding,)), for_good=True)

    def _report_stall(self) -> None:
        answers = self._query_ranks()
        # A long hook comes back in every epoch, and once is enough.
        culprits = [place.code for place in answers if place.waiting is None] or [place.code for place in answers]
        is_new = self.peers.claim(f"stall/{digest(str(sorted(culprits)))}")
        if is_new and not self._stopped.is_set() and self.peers.ending() is None:
            self._warn(hang_findings.stall(answers, self.peers.world_size, self.stall_seconds))

    def _warn(self, finding: Finding) -> None:
        try:
            self.reporter.warn_from_this_rank(finding)
        except LightningSafeError:  # The user has asked to stop on it.
            self.peers.interrupted = self.peers.end(Ending((finding,)))
        except Warning:  # With warnings as errors, raising here would only end this thread.
            print(finding, file=sys.stderr, flush=True)

    def _answer(self, query: int) -> None:
        self._answered = query
        self.peers.answer(query, self.state.place(self._waiting()))

    def _query_ranks(self) -> hang_findings.Answers:
        self._answer(query := self.peers.open_query())
        deadline = monotonic() + QUERY_SECONDS
        while not self.peers.all_answered(query) and monotonic() < deadline and not self._stopped.wait(0.05):
            pass
        return self.peers.answers(query)
