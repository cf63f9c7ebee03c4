"""Reads the facts about a run from what the watcher has seen of the program."""

import math
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from lightning_safe.core.facts import BuiltinRun, Length
from lightning_safe.core.frames import stack
from lightning_safe.core.samples import Samples
from lightning_safe.distributed import process_group, watchdog
from lightning_safe.distributed.rendezvous import Rendezvous
from lightning_safe.replay.step import SECONDS, RecordedStep, Replay, analyse_step

if TYPE_CHECKING:
    from lightning_safe.loop.sessions import Sessions

# Fewer batches are a look at the model, in a notebook or a test.
_FEWEST_BATCHES = 8
_READ_THEIR_VARIABLES = {"locals", "vars", "exec", "eval"}


def _variables(_: object) -> dict[str, Any]:
    """Returns the variables of the user's functions that are running, and of their modules."""
    found: dict[str, Any] = {}
    for line in (line for line in reversed(stack()) if not (line.in_framework or line.installed)):
        found |= line.frame.f_globals
        if _READ_THEIR_VARIABLES.isdisjoint((code := line.frame.f_code).co_names) and code.co_flags & 1:
            found |= (snapshot := line.frame.f_locals)
            # Before Python 3.13 the frame keeps it, and with it each value. The program may hold it too.
            if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
                snapshot.clear()
    return found or vars(sys.modules["__main__"])


# It has no name, so that a finding names a variable alone.
_VARIABLES = type("", (), {"__dict__": property(_variables)})()


class LoopRun(BuiltinRun):
    """Reads the model anew each time, since the program may free it at any moment."""

    stage, is_smoke_test, clears_gradients_itself, needs_every_gradient = "fit", False, True, False
    has_other_passes = True

    def __init__(self, watcher: "Sessions") -> None:
        self._watcher, self._parts, strategy = watcher, watcher.parts, watcher.strategy()
        self.position, self.is_in_loop, self.journal = watcher.position, watcher.is_in_loop, watcher.journal
        self.device, self.has_process_launcher = watcher.device, watcher.has_process_launcher
        self.stall_seconds, self.new_spans = watchdog.stall_seconds(None), watcher.spans.on
        self.makes_group = hasattr(strategy, "cluster_environment") and not process_group.is_initialised()
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if process_group.is_initialised() else (0, 1)
        )
        self.local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", self.rank)))
        self.ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size))
        if cluster := getattr(strategy, "cluster_environment", None):
            self.rank, self.local_rank, self.world_size = strategy.global_rank, strategy.local_rank, strategy.world_size
            nodes, self.device = getattr(strategy, "num_nodes", 1), strategy.root_device
            self.ranks_per_node, place = self.world_size // nodes, (cluster.main_address, cluster.main_port)
            self.rendezvous = Rendezvous(
                *place, self.rank, self.local_rank, self.world_size, nodes, type(cluster).__name__
            )
        self.wraps_whole_model = self.wrapper is not None
        # Without DDP, nothing shows that the ranks hold the same weights.
        is_sharded = watcher.is_sharded or (self.world_size > 1 and not self.wraps_whole_model)
        self.layout = "sharded" if is_sharded else "replicated" if self.world_size > 1 else "single"
        if (training := watcher.training) is not None:
            self._training, self.recent_batches, self.compute_dtype = training, training.recent, training.dtype
        self.validation_loaders = self.unprepared = self.logged_names = list
        self.received_sigterm, self.evaluation = bool, lambda: ("", 0)

    model = property(lambda self: self._parts.model())
    wrapper = property(lambda self: self._parts.wrapper())
    scaler = property(lambda self: self._parts.scaler())

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._parts.optimizers.values())

    def schedules(self) -> list[tuple[Any, bool]]:
        return [(scheduler, False) for scheduler in self._parts.schedules()]

    def owners(self) -> list[object]:
        return [self.model, _VARIABLES]

    def loaders(self) -> list[Any]:
        return self._watcher.loaders

    def samples(self) -> Samples | None:
        return self._training.samples()

    def step_of_replicas(self) -> object:
        return self._watcher.replica_steps

    def length(self) -> Length:
        """Is known only once the loop is over."""
        at, batches = self.position(), self.progress.batches
        if not (self._training.is_over and at.step):
            return Length(math.inf, math.inf, math.inf, math.inf)
        return Length(at.epoch + 1, batches / (at.epoch + 1), at.step / (at.epoch + 1), at.step)

    def is_cut_short(self) -> bool:
        """Backward passes with no step may be there to explain or attack a model, unless they fill several epochs."""
        is_training = self.progress.updates or (self.progress.epochs > 1 and self.model.training)
        return self.progress.batches < _FEWEST_BATCHES or not is_training

    def replay_step(self, _: object) -> Callable[[Any, Any], object]:
        return self._training.forward.again(self.model, self._training.forward.calls)

    def replay(self, step: RecordedStep, analyse: Callable[[Replay], Any], seconds: float = SECONDS) -> Any:
        forward, model = self._training.forward, self.model
        if not (calls := step.args[1] if len(step.args) == 2 else forward.calls):
            return "the model's inputs are not known"
        again, step = forward.again(model, calls), step._replace(args=step.args[:1])
        return analyse_step(
            step, model, self.device, lambda copy, args, end: again(copy, args[0], end), analyse, seconds
        )
