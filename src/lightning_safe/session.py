"""Runs the checks of one run in one process, and connects them to the other ranks. It knows no Trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from lightning_safe.check import Check
from lightning_safe.core import torch_internals
from lightning_safe.core.builtin import Event
from lightning_safe.core.dispatch import Dispatcher
from lightning_safe.core.facts import BaseFacts
from lightning_safe.core.patches import Patches
from lightning_safe.core.reporting import Reporter
from lightning_safe.distributed import process_group, store_shutdown
from lightning_safe.distributed.store import MemoryStore, Peers

Facts = TypeVar("Facts", bound=BaseFacts)
_COMPARISONS = "every comparison of ranks"


class Session(ABC, Generic[Facts]):
    """The part of a host that is the same for any training loop.

    A host subclasses it to give the facts. It calls `connect`, `prepare` and `start` as the run is set up, hands the
    events of the loop to ``checks``, and ends with `close`.
    """

    def __init__(self, checks: Iterable[type[Check[Any]]], report: Reporter, is_fit: bool = True) -> None:
        self.report, self.patches = report, Patches()
        self.checks = Dispatcher(checks, self.describe, report, is_fit)
        self.peers = Peers(MemoryStore(), 0, 1)
        self.group: process_group.GroupState | None = None
        self.is_connected = self.has_started = False

    @abstractmethod
    def new_facts(self) -> Facts:
        """Returns the host's own facts, none of which has been read yet."""

    def describe(self) -> Facts:
        """Returns the facts as they are now. They change during the set-up, so each event there gets new ones."""
        run = self.new_facts()
        run.report, run.patches, run.checks = self.report, self.patches, self.checks
        run.progress, run.peers, run.group = self.checks.progress, self.peers, self.group
        return run

    def prepare(self, event: Event) -> None:
        """Builds and calls the checks that listen to an event of the set-up."""
        if not self.has_started:
            self.checks.build(event)
            self.checks.emit(event)

    def make_group(self, make: Callable[[], Any]) -> Any:
        """Watches the call that makes the default process group."""
        with ExitStack() as stack:
            with self.report.optional("the watch over the rendezvous"):
                if children := self.describe().children:
                    stack.enter_context(children.during_rendezvous())
                stack.enter_context(process_group.creating_group())
                self.prepare("before_rendezvous")
            result = make()
        self.checks.emit("after_rendezvous")
        return result

    def connect(self, has_store: bool, after_barrier: bool) -> None:
        """Joins the job's store. If rank 0 is late, the host calls this again after a barrier."""
        if self.has_started or self.is_connected:
            return
        run = self.describe()
        self.report.leader = run.rank == 0
        if run.world_size != 1 and has_store and self.report.finds(_COMPARISONS, torch_internals.STORE_NAMES):
            with self.report.optional(_COMPARISONS):
                if not self._share_store(run, after_barrier):
                    return
        self.is_connected = True
        self.prepare("on_connected")

    def start(self) -> None:
        """Builds the remaining checks, and starts all."""
        self.has_started = True
        self.checks.build()
        self.checks.emit("start")

    def close(self, failed: bool) -> None:
        try:
            self.checks.close(failed)
            if self.group is not None and not failed:
                store_shutdown.finish_run(self.group, self.peers)
        finally:
            self.patches.remove()
            self.peers.close()
            if children := self.describe().children:
                children.running = False

    def _share_store(self, run: Facts, after_barrier: bool) -> bool:
        """Returns False if rank 0 is late."""
        evidence = ""
        if not process_group.is_initialised() or (dist.get_rank(), dist.get_world_size()) != (run.rank, run.world_size):
            evidence = f"the {run.world_size} ranks of this strategy are not those of torch's default process group."
        elif not process_group.current().agree_on_name(after_barrier):
            if not after_barrier:
                return False
            evidence = "rank 0 runs without a safe plugin."
        if evidence:
            self.report.unavailable(_COMPARISONS, evidence, 'pass ignore="check-unavailable".')
            return True
        group = process_group.current()
        group.runs, group.unwinding = group.runs + 1, False
        spare, group.spare_connection = group.spare_connection, None
        self.peers, self.group = group.connect(spare=spare), group
        self.report.claim = self.peers.claim
        if run.children is not None:
            run.children.running, run.children.handling = True, False
        return True
