import re
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack

from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.distributed import between_runs, watchdog, worker_stacks
from lightning_safe.distributed.rank_state import GroupRank, LoneRank
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, LightningSafeError


class WatchdogCheck(BuiltinCheck):
    """Reports a stall. Among several ranks, it also ends a proved deadlock and a wait for a rank that has failed."""

    name = "watchdog"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._running = ExitStack()

    def on_connected(self) -> None:
        run = self.run
        with run.report.optional("the line of a stalled worker"):
            run.keep_until_the_end(worker_stacks.answering_workers())
        if run.group is not None:
            strict_model = run.model if run.needs_every_gradient else None
            facts = run.logged_names, run.evaluation, run.received_sigterm
            self._watch(GroupRank(run.position, run.group, run.peers, run.children, strict_model, *facts))
            between_runs.stop(run.group)
            self._running.callback(between_runs.start, run.group, run.report, run.children)

    def start(self) -> None:
        """A rank on its own is watched only from here on: before, it may well be downloading its data."""
        if self.run.group is not None or not self.run.report.wants("stall"):
            return
        wake_with = getattr(signal, "SIGURG", None) if threading.current_thread() is threading.main_thread() else None
        if wake_with is not None and "stall" in self.run.report.stop_on:
            previous = signal.signal(wake_with, lambda *_: self.on_success())
            self._running.callback(signal.signal, wake_with, previous or signal.SIG_DFL)
        self._watch(LoneRank(self.run.position, wake_with))

    def on_batch(self, batch: object) -> None:
        """Lightning's broadcast in each step swallows the error by which the watchdog ended a wait."""
        self.on_success()

    def on_success(self) -> None:
        if (ending := self.run.peers.interrupted) is not None:
            raise LightningSafeError(*ending.findings)

    def on_failure(self) -> None:
        self.close()

    def explain(self, failure: Failure) -> Iterator[Finding]:
        """A rank 0 that is waiting has posted the names of its metrics; one that has failed too will not."""
        quoted = re.search(r"metric `?(.+?)`? which is not available|monitor='(.+?)'", str(failure.error))
        peers = self.run.peers
        if not (quoted and peers.rank and "metric-on-rank-zero" in failure.suspects):
            return
        peers.wait(lambda: peers.read("metrics") is not None, watchdog.IDLE_SECONDS + 2)
        if (name := quoted[1] or quoted[2]) in (peers.read("metrics") or "").splitlines():
            yield Finding(
                "metric-on-rank-zero",
                f"{name!r} is monitored on every rank, but rank {peers.rank} has not logged it and rank 0 has.",
                where=failure.position,
                evidence="confirmed by asking rank 0.",
                fix=f"log it on every rank: self.log({name!r}, value, sync_dist=True), outside `if is_global_zero`.",
            )

    def close(self) -> None:
        self._running.close()

    def _watch(self, state: GroupRank | LoneRank) -> None:
        run = self.run
        speaks_for_node = run.group is not None and (run.rank == 1 or (run.rank > 0 and run.local_rank == 0))
        thread = watchdog.Watchdog(run.peers, state, run.report, run.stall_seconds, speaks_for_node)
        thread.start(state.interrupt)
        self._running.callback(thread.stop)
