"""Watches a rank between its runs and at its exit. It asks nothing of the store unless a collective is stuck."""

import atexit
import math
import sys
from time import monotonic

import torch.distributed as dist

from lightning_safe.core import torch_internals
from lightning_safe.core.frames import unwound, user_place
from lightning_safe.core.reporting import Reporter
from lightning_safe.distributed import echo, excepthook, flight_recorder, hang_findings, timeouts, watchdog
from lightning_safe.distributed.children import Children, exit_with
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.flight_recorder import Collective, Whereabouts
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.store import Ending, MemoryStore, Peers
from lightning_safe.distributed.waiting import within
from lightning_safe.findings import summarise

_NAME = "between-runs"
# No run has this number. An error that ended a run may have been caught, and is no reason to end a later wait.
_NO_RUN = 0
_watch: "BetweenRuns | None" = None


def stop(group: GroupState) -> None:
    """Stops watching between runs, because a run has connected."""
    group.stop_thread(_NAME)
    if group.runs == 1:
        # Straight after Lightning's handler, so it runs after all the user's newer ones and before the group's end.
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)


def start(group: GroupState, report: Reporter, children: Children | None) -> None:
    """Starts watching after a run, unless the group is gone."""
    global _watch
    if group.is_current:  # The user's teardown may have destroyed it.
        _watch = BetweenRuns(group, Reporter(report.ignored), children)
        group.start_thread(_NAME, _watch.tick)


def _at_exit() -> None:
    if _watch is not None and _watch.group.is_current:
        _watch.at_exit()
        if _watch.group.aborted is not None and torch_internals.has_new_nccl():
            torch_internals.skip_nccl_shutdown()  # Or else a C++ traceback would follow the finding.


class BetweenRuns(watchdog.WatchedRank):
    """Watches one rank while no run is in progress."""

    def __init__(self, group: GroupState, report: Reporter, children: Children | None) -> None:
        super().__init__()
        self.group = group
        self._report = report
        self._children = children
        self._rank = dist.get_rank()
        self._earlier_error = getattr(sys, "last_value", None)
        self._count, self._since = -1, 0.0
        self._is_settled = False
        self._has_left = False
        self._dog: watchdog.Watchdog | None = None

    def tick(self) -> None:
        """Looks once for a stuck collective, and ends the wait if it is in vain."""
        if self.group.aborted is not None:
            return
        if self.group.uses_nccl and not self._has_left and self._is_destroying():
            self._say_finished()
        if (count := self.progress()) != self._count:
            self._count, self._since, self._is_settled, self._dog = count, monotonic(), False, None
        if self._is_settled or monotonic() - self._since < timeouts.IDLE:
            return
        if self._dog is None:
            if self.waiting() is None:
                self._is_settled = True
                return
            self._dog = watchdog.Watchdog(self._connect(), self, self._report, math.inf)
            self._dog.look(self._since)
        self._dog.look(monotonic())
        if ending := self._dog.peers.interrupted:
            self._interrupt(ending)
        elif self.waiting() is None:
            self._is_settled, self._dog = True, None

    def progress(self) -> int:
        return flight_recorder.operations_started()

    def collectives(self) -> list[Collective]:
        return self.group.collectives()

    def place(self, waiting: Collective | None) -> Whereabouts:
        return Whereabouts(flight_recorder.describe_code(flight_recorder.lines_of(waiting, self.lines())), waiting)

    def at_exit(self) -> None:
        """Tells the other ranks that this one has finished, or has failed outside a run."""
        error = getattr(sys, "last_value", None)
        if error is None or error is self._earlier_error:
            # Exit handlers that are older than the group come after its end, so no collective can follow.
            if self.group.made_by_trainer and self.group.uses_nccl and self.group.aborted is None:
                self._say_finished()
            return
        if excepthook.has_plan(error):
            return
        ending = Ending((hang_findings.rank_raised(self._rank, summarise(error), user_place(unwound(error))),))
        if echo.is_echo(error) and self._report.wants("rank-failed"):
            heard = self.group.aborted or within(timeouts.POST, lambda: self._connect().ending())
            ending = heard or hang_findings.PEER_ENDED
            code = flight_recorder.describe_code(unwound(error))
            findings = hang_findings.as_seen_by(self._rank, ending, code)
            if sys.stderr is not None:
                within(timeouts.POST, lambda: print(*findings, sep="\n", file=sys.stderr, flush=True))
        if self.group.uses_nccl:  # Or else destroy_process_group would wait for ranks that wait for this one.
            self.group.abort(ending)
        else:
            self.group.post(ending, for_good=True)

    def _connect(self) -> Peers:
        try:
            return self.group.connect(_NO_RUN)
        except StoreLost as lost:
            if not lost.closed:
                raise
        (peers := Peers(MemoryStore(), self._rank, 1)).end(hang_findings.STORE_CLOSED)
        return peers

    def _is_destroying(self) -> bool:
        frame = self.lines()[0].frame
        is_inside = frame.f_code is dist.distributed_c10d.destroy_process_group.__code__
        return is_inside and frame.f_locals.get("group") in (None, dist.group.WORLD)

    def _say_finished(self) -> None:
        """Posts that this rank has finished. NCCL has no connection whose end would tell the others."""
        self._has_left = True
        calls = flight_recorder.calls_started(self.group.recorded_before)
        self.group.post(Ending((hang_findings.rank_exited(self._rank, 0),), finished=self._rank, last_calls=calls))

    def _interrupt(self, ending: Ending) -> None:
        waiting = self.waiting()
        # gloo notices by itself that a rank has finished.
        if waiting is None or (ending.finished is not None and not waiting.is_nccl):
            return
        if waiting.is_nccl and not self.group.unwinding:
            # After an abort the call would return as if it had worked, and the script would go on with its garbage.
            self.group.post(ending, for_good=True)
            exit_with(hang_findings.as_seen_by(self._rank, ending, self.place(waiting).code), self._children)
        self.group.abort(ending)
