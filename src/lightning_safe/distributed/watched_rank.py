"""The check ``watchdog``: what its thread sees of the thread that trains, and how it interrupts that thread."""

import re
import signal
import threading
from collections.abc import Callable, Iterator

from lightning_safe.core import loader_internals, torch_internals
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, MetricFacts, RankFacts
from lightning_safe.core.frames import Line
from lightning_safe.distributed import between_runs, flight_recorder, hang_findings, replicas, timeouts, watchdog
from lightning_safe.distributed.activity import Activity, Meter, answering_workers, awaited_worker
from lightning_safe.distributed.children import exit_with
from lightning_safe.distributed.flight_recorder import Collective, Whereabouts
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.store import Ending
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, LightningSafeError, listed


class LoneRank(watchdog.WatchedRank):
    """Watches a run's rank with no regard to other ranks.

    Args:
        wake_with: A signal whose handler raises in the watched thread.
        is_setting_up: Tells whether the run has yet to start. Until then, it may well be downloading its data.
    """

    def __init__(self, run: BuiltinRun, wake_with: int | None = None, is_setting_up: Callable[[], bool] = bool) -> None:
        super().__init__()
        self._run, self._wake_with, self._is_setting_up = run, wake_with, is_setting_up
        self._meter = Meter(self.thread_id)

    def progress(self) -> object:
        return self._run.position()

    def restart_activity(self) -> None:
        self._meter.restart()

    def activity(self) -> Activity:
        activity = self._meter.read() if self._run.is_in_loop(self.lines()) else Activity.PREPARING
        if not self._is_setting_up():
            return activity
        is_preparing = self._meter.has_moved_data() or any(line.function == "prepare_data" for line in self.lines())
        return Activity.PREPARING if is_preparing else activity

    def place(self, waiting: Collective | None) -> Whereabouts:
        return Whereabouts(_describe(self.lines()))

    def interrupt(self, ending: Ending, wait_for_stop: Callable[[float], bool]) -> None:
        if self._wake_with is not None:
            signal.pthread_kill(self.thread_id, self._wake_with)
        if not wait_for_stop(5):
            exit_with(ending.findings)


class GroupRank(LoneRank):
    """Watches one of the ranks of a process group, with its collectives."""

    def __init__(self, run: BuiltinRun, group: GroupState) -> None:
        super().__init__(run)
        self._group = group
        self._strict_model = run.model if run.needs_every_gradient else None

    def progress(self) -> object:
        return self._run.position(), flight_recorder.operations_started()

    def activity(self) -> Activity:
        if not (is_waiting := self.waiting() is not None) and not self._run.is_in_loop(self.lines()):
            return Activity.PREPARING
        return self._meter.read(is_waiting, flight_recorder.may_wait_for_nccl(self._group.recorded_before))

    def collectives(self) -> list[Collective]:
        return self._group.collectives()

    def place(self, waiting: Collective | None) -> Whereabouts:
        run, lines = self._run, self.lines()
        past_backward = any(line.function in ("_broadcast_sigterm_tensor", "_pre_forward") for line in lines)
        missed = replicas.without_gradient(self._strict_model) if self._strict_model and past_backward else []
        remark = f"; no gradient for {listed(missed)}" if missed else ""
        origin = flight_recorder.lines_of(waiting, lines)
        received = flight_recorder.signal_in([*origin, *lines]) or ("SIGTERM" if run.received_sigterm() else "")
        loop, batches = run.evaluation()
        loop = loop if any(line.function in ("_evaluation_step", "_predict_step") for line in origin) else ""
        return Whereabouts(_describe(origin), waiting, remark, received, loop, batches)

    def became_idle(self) -> None:
        if self._run.peers.rank == 0:
            self._run.peers.post("metrics", "\n".join(self._run.logged_names()))

    def interrupt(self, ending: Ending, wait_for_stop: Callable[[float], bool]) -> None:
        self._group.abort(ending)
        if not wait_for_stop(5):
            peers = self._run.peers
            exit_with(hang_findings.as_seen_by(peers.rank, ending, peers.interrupted_at), self._run.children)


def _describe(lines: list[Line]) -> str:
    worker = awaited_worker(lines)
    return f"waiting for {worker}" if worker else flight_recorder.describe_code(lines)


class WatchdogCheck(BuiltinCheck):
    """Reports a stall. Among several ranks, it also ends a proved deadlock and a wait for a rank that has failed."""

    name = "watchdog"
    needs = (RankFacts, MetricFacts)
    _has_started = False

    def on_connected(self) -> None:
        run = self.run
        if run.report.finds("the line of a stalled worker", (*torch_internals.WORKER_NAMES, *loader_internals.NAMES)):
            with run.report.optional("the line of a stalled worker"):
                run.patches.enter(answering_workers())
        if run.group is not None and run.report.finds(f"the check {self.name}", torch_internals.COLLECTIVE_NAMES):
            self._watch(GroupRank(run, run.group))
            between_runs.stop(run.group)
            self.patches.on_removal(between_runs.start, run.group, run.report, run.children)
        elif run.group is None and run.report.wants("stall"):
            self._watch_alone()

    def start(self) -> None:
        self._has_started = True
        if self.run.group is None and not self.run.report.stops("stall"):
            self.sleep()  # Nothing will interrupt it.

    def _watch_alone(self) -> None:
        wake_with = getattr(signal, "SIGURG", None) if threading.current_thread() is threading.main_thread() else None
        if wake_with is not None and self.run.report.stops("stall"):
            previous = signal.signal(wake_with, lambda *_: self.on_success())
            self.patches.on_removal(signal.signal, wake_with, previous or signal.SIG_DFL)
        self._watch(LoneRank(self.run, wake_with, lambda: not self._has_started))

    def on_batch(self, batch: object) -> None:
        """Raises if the watchdog has ended a wait, since Lightning's broadcast in each step swallows that error."""
        self.on_success()

    def on_success(self) -> None:
        if (ending := self.run.peers.interrupted) is not None:
            raise LightningSafeError(*ending.findings)

    def on_failure(self) -> None:
        self.patches.remove()

    def explain(self, failure: Failure) -> Iterator[Finding]:
        """Asks whether rank 0 has logged a missing metric. It has posted the names if it waits, not if it failed."""
        quoted = re.search(r"metric `?(.+?)`? which is not available|monitor='(.+?)'", str(failure.error))
        peers = self.run.peers
        if not (quoted and peers.rank and "metric-on-rank-zero" in failure.suspects):
            return
        peers.wait(lambda: peers.read("metrics") is not None, timeouts.IDLE + 2)
        if (name := quoted[1] or quoted[2]) in (peers.read("metrics") or "").splitlines():
            yield Finding(
                "metric-on-rank-zero",
                f"{name!r} is monitored on every rank, but rank {peers.rank} has not logged it and rank 0 has.",
                where=failure.position,
                evidence="confirmed by asking rank 0.",
                fix=f"log it on every rank: self.log({name!r}, value, sync_dist=True), outside `if is_global_zero`.",
            )

    def _watch(self, state: LoneRank) -> None:
        run = self.run
        speaks_for_node = run.group is not None and (run.rank == 1 or (run.rank > 0 and run.local_rank == 0))
        thread = watchdog.Watchdog(run.peers, state, run.report, run.stall_seconds, speaks_for_node)
        thread.start(state.interrupt)
        self.patches.on_removal(thread.stop)
