"""Watches each rank from a thread, which does nothing while the rank gets further, and else asks the other ranks."""

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from lightning_safe.core.frames import Line
from lightning_safe.core.reporting import Reporter
from lightning_safe.core.thread_internals import stack_of
from lightning_safe.distributed import hang_findings, timeouts
from lightning_safe.distributed.activity import Activity
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.flight_recorder import Collective, Whereabouts
from lightning_safe.distributed.store import Ending, Peers, digest
from lightning_safe.distributed.waiting import wait_until
from lightning_safe.findings import ArgumentError, Finding, LightningSafeError

_LONGEST_TICK = 2.0
DEFAULT_STALL_SECONDS = 120.0
# After this many idle ticks, the store is asked only once a second.
_EAGER_TICKS = 20
# An idle rank's work is judged over this long, so that a logger's brief bursts do not count.
_WORK_SECONDS = 10.0
# The topic on which a rank tells the others that it is worth the wait.
WORK = "work"


def stall_seconds(chosen: float | None) -> float:
    """Returns the time until a stall is reported: the argument, or else the variable, or else the default."""
    given = os.environ.get("LIGHTNING_SAFE_STALL_SECONDS") or DEFAULT_STALL_SECONDS if chosen is None else chosen
    with suppress(TypeError, ValueError):
        if float(given) > 0:
            return float(given)
    name = "LIGHTNING_SAFE_STALL_SECONDS" if chosen is None else "stall_seconds"
    message = f"{name}={given!r} is not a positive number of seconds."
    raise ArgumentError(
        Finding("invalid-argument", message, fix='give a number, or pass ignore="stall" for no report.')
    )


class WatchedRank(ABC):
    """Tells the watchdog what a rank is doing. It is made in the thread that it watches."""

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()

    @abstractmethod
    def progress(self) -> object:
        """Returns a value that changes when the rank gets further."""

    def restart_activity(self) -> None:  # noqa: B027
        """Starts a new reading of `activity`."""

    def activity(self) -> Activity:
        """Returns what the rank has been doing since the last call, or since the restart."""
        return Activity.NONE

    def collectives(self) -> list[Collective]:
        return []

    def waiting(self) -> Collective | None:
        """Returns the oldest collective that is not over."""
        return next((collective for collective in self.collectives() if collective.pending), None)

    def lines(self) -> list[Line]:
        """Returns the calls that the watched thread is in."""
        return stack_of(self.thread_id, with_variables=True)

    @abstractmethod
    def place(self, waiting: Collective | None) -> Whereabouts: ...

    def became_idle(self) -> None:  # noqa: B027
        """Posts what other ranks may want to know of a rank that waits."""


# Ends the wait. Its second argument waits so many seconds for the run to end, and says whether it has.
Interrupt = Callable[[Ending, Callable[[float], bool]], None]


@dataclass
class _IdlePeriod:
    """Records one stretch of time without progress.

    Attributes:
        last_work: When work that excuses the wait was last seen. The time to a stall counts from then.
        measured: When the rank's activity was last read.
        work_heard: How often any rank had told of work, when this one last asked.
        activity: The reading, until it has been shared with the other ranks.
    """

    progress: object
    since: float
    last_work: float
    measured: float
    work_heard: int | None = None
    activity: Activity | None = None
    seen_query: int | None = None
    ticks: int = 0
    reported: bool = False


class Watchdog:
    """Watches one rank for stalls and deadlocks.

    Args:
        speaks_for_node: It reports a stall even if there is no store through which to elect a rank for that.
    """

    def __init__(
        self, peers: Peers, state: WatchedRank, reporter: Reporter, stall_seconds: float, speaks_for_node: bool = False
    ) -> None:
        self.speaks_for_node = speaks_for_node
        self.peers = peers
        self.state = state
        self.reporter = reporter
        self.stall_seconds = stall_seconds
        self._idle = _IdlePeriod(None, 0.0, 0.0, 0.0)
        self._answered = 0
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, interrupt: Interrupt) -> None:
        self._thread = threading.Thread(
            target=self._watch, args=(interrupt,), name="lightning-safe-watchdog", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join(timeouts.JOIN)

    def _watch(self, interrupt: Interrupt) -> None:
        with self.reporter.optional("The check watchdog"):
            now, last = 0.0, monotonic()
            while not self._stopped.wait(timeouts.TICK) and self.peers.interrupted is None:
                # Time for which the whole process was suspended is no stall.
                now, last = now + min(monotonic() - last, _LONGEST_TICK), monotonic()
                # The user may destroy a group, and the store may go away, at any moment.
                with suppress(RuntimeError, ValueError):
                    self.look(now)
        if self.peers.interrupted is not None:
            interrupt(self.peers.interrupted, self._stopped.wait)

    def look(self, now: float) -> None:
        """Looks at the rank once. It uses the store only when the rank is idle."""
        if (progress := self.state.progress()) != self._idle.progress or self.peers.is_catching_up:
            self._idle = _IdlePeriod(progress, now, now, now)
            self.state.restart_activity()
        idle = self._idle
        self._measure(idle, now)
        if now - idle.since < min(timeouts.IDLE, self.stall_seconds / 2):
            return
        idle.ticks += 1
        if idle.ticks > _EAGER_TICKS and idle.ticks % 4:
            return
        # A request to a frozen host never returns, so the report then has to come from another thread.
        left = self.stall_seconds - (now - idle.last_work)
        alarm = threading.Timer(max(left, 0) + 3 * timeouts.QUERY, self._report_stall_alone, [idle])
        if self.speaks_for_node and left < threading.TIMEOUT_MAX / 2:
            alarm.daemon, alarm.name = True, "lightning-safe-alarm"
            alarm.start()
        try:
            self._ask(idle, now)
        except StoreLost as lost:
            # gloo notices by itself that a rank has gone.
            if lost.closed and (waiting := self.state.waiting()) and waiting.is_nccl:
                self._ends_wait(hang_findings.STORE_CLOSED)
            elif not lost.closed and left <= 0 and self.speaks_for_node:
                self._report_stall_alone(idle)
        finally:
            alarm.cancel()

    def _measure(self, idle: _IdlePeriod, now: float) -> None:
        if now - idle.measured >= min(_WORK_SECONDS, self.stall_seconds / 8):
            activity, idle.measured = self.state.activity(), now
            idle.activity = max(activity, idle.activity or Activity.NONE)
            idle.last_work = now if activity else idle.last_work

    def _share_work(self, idle: _IdlePeriod, now: float) -> None:
        if idle.activity is not None or idle.work_heard is None:
            tell = self.peers.count if idle.activity is Activity.PREPARING else self.peers.counted
            before, idle.work_heard, idle.activity = idle.work_heard, tell(WORK), None
            if before not in (None, idle.work_heard):
                idle.last_work = now

    def _ends_wait(self, ending: Ending | None) -> bool:
        call = self.state.waiting() if ending and self.reporter.wants(ending.findings[0].id) else None
        if ending and call and ending.ends(call):
            self.peers.interrupted_at = self.state.place(call).code
            self.peers.interrupted = ending
        return self.peers.interrupted is not None

    def _ask(self, idle: _IdlePeriod, now: float) -> None:
        if self._ends_wait(self.peers.ending()):
            return
        if idle.seen_query is None:
            idle.seen_query = self.peers.latest_query()
            self.state.became_idle()
            self._look_for_proof()
        if (query := self.peers.latest_query()) > self._answered:
            self._answer(query)
        self._share_work(idle, now)
        if now - idle.last_work >= self.stall_seconds and not idle.reported:
            idle.reported = True
            # A query while this rank was idle means that another rank is reporting it.
            if query == idle.seen_query and self.peers.claim_for_good(f"query after {query}"):
                self._report_stall()

    def _report_stall_alone(self, idle: _IdlePeriod) -> None:
        if not idle.reported and not self._stopped.is_set() and self.state.progress() == idle.progress:
            idle.reported = True
            finding = hang_findings.stall_without_store(
                self.state.place(self.state.waiting()), self.peers.rank, self.stall_seconds
            )
            self._warn(finding, lambda ending: ending)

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
            self._warn(hang_findings.stall(answers, self.peers.world_size, self.stall_seconds), self.peers.end)

    def _warn(self, finding: Finding, post: Callable[[Ending], Ending]) -> None:
        try:
            self.reporter.warn_from_this_rank(finding)
        except LightningSafeError:  # The user has asked to stop on it.
            self.peers.interrupted = post(Ending((finding,)))
        except Warning:  # With warnings as errors, raising here would only end this thread.
            print(finding, file=sys.stderr, flush=True)

    def _answer(self, query: int) -> None:
        self._answered = query
        self.peers.answer(query, self.state.place(self.state.waiting()))

    def _query_ranks(self) -> hang_findings.Answers:
        self._answer(query := self.peers.open_query())
        wait_until(lambda: self.peers.all_answered(query) or self._stopped.is_set(), timeouts.QUERY)
        return self.peers.answers(query)
