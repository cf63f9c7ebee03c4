"""Reads the facts about a run from a Trainer."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast

import torch
from pytorch_lightning import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_safe.check import Layout, Position, Stage
from lightning_safe.checkpoints import checkpoint_internals
from lightning_safe.core import torch_internals
from lightning_safe.core.builtin import BuiltinRun, Length
from lightning_safe.core.patches import Hooks
from lightning_safe.core.reporting import Reporter
from lightning_safe.cuda.recent_batches import RecentBatches
from lightning_safe.distributed import process_group, watchdog
from lightning_safe.distributed.children import Children
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.rendezvous import Rendezvous
from lightning_safe.distributed.store import Peers
from lightning_safe.host import internals, sample_internals
from lightning_safe.host.replay_step import replay_step, step_in_a_fork
from lightning_safe.replay.step import SECONDS, RecordedStep, Replay, analyse_step

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}
_SHARDING = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
Fact = TypeVar("Fact")


def _fact(read: Callable[[Any], Fact]) -> Fact:
    """A cached property, typed as the plain attribute that `BuiltinRun` declares."""
    return cast(Fact, functools.cached_property(read))


class Guarded(Protocol):
    def __call__(self, method: Any, /, *args: Any) -> Any:
        """Calls a method of a check or a repair, and drops its owner if it raises."""


class TrainerRun(BuiltinRun):
    """Repairs, unlike checks, may also use ``trainer``, ``hooks`` and ``call``."""

    def __init__(
        self,
        trainer: Trainer,
        report: Reporter,
        peers: Peers,
        group: GroupState | None,
        position: Callable[[], Position],
        hooks: Hooks,
        call: Guarded,
    ) -> None:
        self.trainer, self.strategy = trainer, trainer.strategy
        self.report, self.peers, self.group, self.position = report, peers, group, position
        self.hooks, self.call, self.keep_until_the_end = hooks, call, hooks.enter
        self.loaders = functools.partial(internals.active_loaders, trainer)
        self.samples = functools.partial(sample_internals.samples, trainer)
        self.sample_indices = functools.partial(sample_internals.sample_indices, trainer)
        self.loaders_without_batches = functools.partial(sample_internals.loaders_without_batches, trainer)
        self.empty_validation_loaders = functools.partial(sample_internals.empty_validation_loaders, trainer)
        self.validation_loaders = functools.partial(internals.validation_loaders, trainer)
        self.logged_names = functools.partial(internals.logged_names, trainer)
        self.evaluation = functools.partial(internals.evaluation, trainer)
        self.received_sigterm = lambda: trainer.received_sigterm
        self.replay_step = functools.partial(replay_step, trainer)
        self.schedules = self._schedules
        self.owners = lambda: [self.model, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
        self.replay, self.length = self._replay, self._length
        self.is_cut_short = lambda: trainer.should_stop or trainer.limit_train_batches != 1.0
        self.optimizers = lambda: trainer.optimizers
        self.batches_trained = lambda: trainer.fit_loop.total_batch_idx + 1
        self.hook_owners = lambda: [self.model, self.strategy, trainer, trainer.datamodule, *trainer.callbacks]  # type: ignore[attr-defined]
        self.unprepared = self._unprepared
        self.checkpoint_plans = lambda: list(checkpoint_internals.plans(trainer))
        self.saves_model_as_it_is = functools.partial(checkpoint_internals.saves_model_as_it_is, trainer)
        self.saved_buffers = functools.partial(checkpoint_internals.saved_buffers, trainer)
        self.hyperparameters = functools.partial(checkpoint_internals.hyperparameters, trainer)
        self.loads_weights_only = checkpoint_internals.loads_weights_only
        self.failed_load = functools.partial(checkpoint_internals.failed_load, trainer)

    @_fact
    def model(self) -> LightningModule:  # type: ignore[override]
        return self.trainer.lightning_module

    @_fact
    def device(self) -> torch.device:
        return torch.device(self.strategy.root_device)

    @_fact
    def stage(self) -> Stage:
        return cast(Stage, getattr(self.trainer.state.fn, "value", self.trainer.state.fn))

    @_fact
    def layout(self) -> Layout:
        if self.world_size == 1:
            return "single"
        return "sharded" if internals.inherits(self.strategy, *_SHARDING) else "replicated"

    @_fact
    def rank(self) -> int:
        return self.trainer.global_rank

    @_fact
    def local_rank(self) -> int:
        return self.trainer.local_rank

    @_fact
    def world_size(self) -> int:
        return self.trainer.world_size

    @_fact
    def children(self) -> Children | None:
        children = getattr(self.strategy.launcher, "children", None)
        return children if isinstance(children, Children) else None

    @_fact
    def makes_group(self) -> bool:
        return hasattr(self.strategy, "cluster_environment") and not process_group.is_initialised()

    @_fact
    def rendezvous(self) -> Rendezvous:
        cluster = self.strategy.cluster_environment  # type: ignore[attr-defined]
        # A subclass may still change the ranks before it makes the group.
        is_final = internals.is_stock(getattr(self.strategy, "setup_distributed", self.strategy.setup_environment))
        place = cluster.main_address, cluster.main_port
        launcher, nodes = type(cluster).__name__, self.trainer.num_nodes
        return Rendezvous(*place, self.rank, self.local_rank, self.world_size, nodes, launcher, is_final)

    @_fact
    def stall_seconds(self) -> float:
        return watchdog.stall_seconds(getattr(self.strategy, "stall_seconds", None))

    @_fact
    def wants_warmup(self) -> bool:
        switched_off = os.environ.get("LIGHTNING_SAFE_WARMUP", "").strip().lower() in ("0", "false", "no", "off")
        return not switched_off and bool(getattr(self.strategy.accelerator, "warmup", True))

    @_fact
    def precision(self) -> str:
        return str(self.trainer.precision)

    @_fact
    def compute_dtype(self) -> torch.dtype:
        return _DTYPES.get(self.precision.partition("-")[0], torch.float32)

    @_fact
    def wraps_whole_model(self) -> bool:
        strategy = self.strategy
        if self.layout != "replicated" or not internals.inherits(strategy, "DDPStrategy"):
            return False
        options = internals.ddp_options(strategy)
        is_stock = internals.is_stock(strategy.setup) and not internals.builds_ddp_itself(type(strategy))
        return is_stock and options.get("init_sync", True) and options.get("process_group") is None

    @_fact
    def needs_every_gradient(self) -> bool:
        if self.stage != "fit" or not self.wraps_whole_model:
            return False
        return not any(map(internals.ddp_options(self.strategy).get, ["find_unused_parameters", "static_graph"]))

    @_fact
    def splits_data(self) -> bool:
        sampling = getattr(self.strategy, "distributed_sampler_kwargs", None) or {}
        return bool(sampling.get("num_replicas") == self.world_size)

    @_fact
    def reduces_in_group(self) -> bool:
        return internals.is_stock(self.strategy.reduce)

    @_fact
    def scaler(self) -> Any:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None

    @_fact
    def is_smoke_test(self) -> bool:
        return bool(self.trainer.fast_dev_run)  # type: ignore[attr-defined]

    @_fact
    def clears_gradients_itself(self) -> bool:
        return not (self.model.automatic_optimization and internals.is_stock(self.model.optimizer_zero_grad))

    @_fact
    def wrapper(self) -> DistributedDataParallel | None:
        wrapper = torch_internals.uncompiled(self.strategy.model) if self.strategy.model is not None else None
        return wrapper if isinstance(wrapper, DistributedDataParallel) else None

    @_fact
    def recent_batches(self) -> RecentBatches:
        return RecentBatches(self.device)

    def _replay(self, step: RecordedStep, analyse: Callable[[Replay], Any], seconds: float = SECONDS) -> Any:
        run = step_in_a_fork(self.trainer, step.at or self.position(), step.is_before_move)
        return analyse_step(step, self.model, self.device, run, analyse, seconds)

    def _schedules(self) -> list[tuple[Any, bool]]:
        configs, is_automatic = self.trainer.lr_scheduler_configs, self.model.automatic_optimization
        return [(config.scheduler, is_automatic and config.interval == "step") for config in configs]

    def _length(self) -> Length:
        """``estimated_stepping_batches`` would set the loaders up, and log."""
        trainer = self.trainer
        epochs, steps = (math.inf if n is None or n < 0 else n for n in (trainer.max_epochs, trainer.max_steps))
        batches = trainer.num_training_batches
        per_epoch = math.ceil(batches / trainer.accumulate_grad_batches) if math.isfinite(batches) else math.inf
        if 0 < per_epoch < math.inf:
            steps = min(steps, epochs * per_epoch)
            epochs = math.ceil(steps / per_epoch) if math.isfinite(steps) else math.inf
        return Length(epochs, batches, per_epoch, steps)

    def _unprepared(self) -> Iterator[object]:
        trainer = self.trainer
        for owner in (trainer.datamodule, self.model):  # type: ignore[attr-defined]
            if owner is not None and (trainer.local_rank or (trainer.node_rank and not owner.prepare_data_per_node)):
                yield owner
