"""One rank's side of a run: what the watchdog sees of it, and how it learns why a collective failed."""

import threading
import time
from collections.abc import Callable, Iterable

from torch.nn import Module

from lightning_safe import torch_internals
from lightning_safe.distributed import parameters, places, release, session, verdicts
from lightning_safe.distributed.board import Ending
from lightning_safe.distributed.children import Children, exit_with
from lightning_safe.distributed.places import Collective, Place
from lightning_safe.distributed.watchdog import QUIET_SECONDS, STORE_LOST, Watchdog
from lightning_safe.findings import Finding, listed, summarise
from lightning_safe.frames import stack
from lightning_safe.reporting import Reporter

_WAIT_FOR_NEWS = 2.0


class RankMonitor:
    """Watches the calling thread from `start` to `close`.

    Args:
        strict_model: The model, if DDP expects a gradient for each of its parameters in every step.
        metric_names: Gives the names of the metrics that this rank has logged, without a collective.
    """

    def __init__(
        self,
        reporter: Reporter,
        stall_seconds: float,
        children: Children | None,
        strict_model: Module | None,
        metric_names: Callable[[], Iterable[str]],
    ) -> None:
        self.session = session.current()
        self.session.runs += 1
        self.board = self.session.connect()
        self.batches = 0
        self.watchdog = Watchdog(self.board, self, reporter, stall_seconds)
        self._children = children
        self._strict_model = strict_model
        self._metric_names = metric_names
        self._thread_id = threading.get_ident()

    def start(self) -> None:
        if self._children is not None:
            self._children.running, self._children.handling = True, False
        self.watchdog.start()

    def close(self) -> None:
        self.watchdog.stop()
        if self._children is not None:
            self._children.running = False
        self.board.close()

    def progress(self) -> object:
        return self.batches, places.operations_started()

    def collectives(self) -> list[Collective]:
        return places.recent_collectives(self.session.started_ns)

    def place(self, waiting: Collective | None) -> Place:
        lines = stack(torch_internals.frame_of_thread(self._thread_id))
        past_backward = any(line.function in ("_broadcast_sigterm_tensor", "_pre_forward") for line in lines)
        missed = parameters.without_gradient(self._strict_model) if self._strict_model and past_backward else []
        return Place(places.describe_code(lines), waiting, f"; no gradient for {listed(missed)}" if missed else "")

    def went_quiet(self) -> None:
        if self.board.rank == 0:
            self.board.post("metrics", "\n".join(self._metric_names()))

    def interrupt(self, ending: Ending, patience: Callable[[float], bool]) -> None:
        # An abort waits for NCCL's own threads, which may be stuck too.
        threading.Thread(target=release.abort_nccl, name="lightning-safe-abort", daemon=True).start()
        self.session.break_default_group()
        if not patience(1):
            self.session.break_every_group()
        if not patience(4):
            if self._children is not None:
                self._children.end_all()
            exit_with(ending.findings)

    def metrics_of_first_rank(self) -> list[str]:
        """Rank 0 posts them once it is waiting; if it has failed too, it will not."""
        deadline = time.monotonic() + QUIET_SECONDS + 2
        while self.board.rank and time.monotonic() < deadline and self.board.ending() is None:
            if (names := self.board.word_on("metrics")) is not None:
                return names.splitlines()
            time.sleep(0.1)
        return []

    def why_a_peer_is_gone(self, error: BaseException) -> Ending:
        """For a closed connection. If nobody gives a reason, the ranks that are left work out who is missing."""
        try:
            self.board.add_to(f"alive/{self.board.run}", str(self.board.rank))
            if ending := self._await_ending(_WAIT_FOR_NEWS):
                return ending
            if not self.board.claim("vanished") and (ending := self._await_ending(_WAIT_FOR_NEWS)):
                return ending
            alive = set(map(int, self.board.items_of(f"alive/{self.board.run}")))
            missing = set(range(self.board.world_size)) - alive
            evidence = f"rank {self.board.rank} got {summarise(error, limit=160)}"
            lost = Finding(
                "rank-failed", "all ranks are alive, but a connection between them broke.", evidence=evidence
            )
            return self.board.end(Ending((verdicts.ranks_vanished(missing, evidence) if missing else lost,)))
        except RuntimeError:
            return STORE_LOST

    def _await_ending(self, seconds: float) -> Ending | None:
        deadline = time.monotonic() + seconds
        while (ending := self.board.ending()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return ending
