"""Reads the facts about a run from a Trainer, and holds the base classes of the checks that need that Trainer."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar, cast

import torch
from pytorch_lightning import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_safe.check import Layout, Position, Stage
from lightning_safe.core import torch_internals
from lightning_safe.core.builtin import BuiltinCheck, Needs, TrainingCheck
from lightning_safe.core.facts import BuiltinRun, DataFacts, Length, MetricFacts, RankFacts, RecordFacts, ReplayFacts
from lightning_safe.core.frames import Line
from lightning_safe.core.patches import Patches
from lightning_safe.core.private import Private, missing
from lightning_safe.core.samples import Samples
from lightning_safe.core.usercode import inherits, returns_only_none
from lightning_safe.cuda.recent_batches import RecentBatches
from lightning_safe.distributed import process_group, watchdog
from lightning_safe.distributed.children import Children
from lightning_safe.distributed.rendezvous import Rendezvous
from lightning_safe.host import internals, sample_internals
from lightning_safe.host.replay_step import replay_step, step_in_a_fork
from lightning_safe.host.spans import Spans
from lightning_safe.records.journal import Journal
from lightning_safe.replay.step import SECONDS, RecordedStep, Replay, analyse_step
from lightning_safe.timing.clock import Clock

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}
SHARDING = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
Fact = TypeVar("Fact")


def _fact(read: Callable[[Any], Fact]) -> Fact:
    """Makes a cached property that is typed as the plain attribute which `BuiltinRun` declares."""
    return cast(Fact, functools.cached_property(read))


class TrainerRun(BuiltinRun):
    """Has every group of facts. Repairs may also use the Trainer itself.

    Attributes:
        arguments: The keywords of the call that has started the run, such as ``ckpt_path``.
    """

    private: ClassVar[Mapping[object, tuple[Private, ...]]] = {
        DataFacts: sample_internals.LOADER_NAMES,
        MetricFacts: internals.LOGGED_NAMES,
        RankFacts: internals.DDP_NAMES,
        RecordFacts: internals.TIMING_NAMES,
        ReplayFacts: internals.REPLAY_NAMES,
        TrainingCheck: internals.TUNER_NAMES,
        "before_optimizer_step": internals.UPDATE_NAMES,
        "before_update": internals.UPDATE_NAMES,
        "before_epoch_metrics": internals.METRIC_NAMES,
        "before_training_step": torch_internals.COMPILER_NAMES,
    }

    def __init__(
        self, trainer: Trainer, package: str, position: Callable[[], Position], arguments: dict[str, Any]
    ) -> None:
        self.trainer, self.strategy, self.package = trainer, trainer.strategy, package
        self.position, self.arguments = position, arguments

    def loaders(self) -> list[Any]:
        return internals.active_loaders(self.trainer)

    def validation_loaders(self) -> list[Any]:
        return internals.validation_loaders(self.trainer)

    def loaders_without_batches(self) -> list[Any]:
        return sample_internals.loaders_without_batches(self.trainer)

    def empty_validation_loaders(self) -> list[Any]:
        return sample_internals.empty_validation_loaders(self.trainer)

    def samples(self) -> Samples | None:
        return None if missing(sample_internals.SAMPLE_NAMES, self.package) else sample_internals.samples(self.trainer)

    def logged_names(self) -> list[str]:
        return internals.logged_names(self.trainer)

    def evaluation(self) -> tuple[str, int]:
        return internals.evaluation(self.trainer)

    def received_sigterm(self) -> bool:
        return self.trainer.received_sigterm

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self.trainer.optimizers

    def batches_trained(self) -> int:
        return self.trainer.fit_loop.total_batch_idx + 1

    def is_cut_short(self) -> bool:
        return self.trainer.should_stop or self.trainer.limit_train_batches != 1.0

    def owners(self) -> list[object]:
        return [self.model, self.trainer.datamodule, *self.trainer.callbacks]  # type: ignore[attr-defined]

    def hook_owners(self) -> list[object]:
        return [self.model, self.strategy, self.trainer, *self.owners()[1:]]

    def replay_step(self, at: Position) -> Callable[[Any, Any], object]:
        return replay_step(self.trainer, at)

    def step_of_replicas(self) -> object:
        return self.progress.batches

    def is_in_loop(self, lines: list[Line]) -> bool:
        return True

    def new_spans(self, clock: Clock, patches: Patches) -> Spans:
        return Spans(self.trainer, clock, patches)

    def error(self) -> BaseException | None:
        return None if (error := sys.exception()) is None or internals.is_tuner_exit(error) else error

    @_fact
    def journal(self) -> Journal:
        return internals.journal_of(self.trainer)

    @_fact
    def ranks_per_node(self) -> int:
        return self.trainer.num_devices

    @_fact
    def has_process_launcher(self) -> bool:
        return internals.has_process_launcher(self.trainer)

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
        return "sharded" if inherits(self.strategy, *SHARDING) else "replicated"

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
        return bool(getattr(self.strategy.accelerator, "warmup", True))

    @_fact
    def precision(self) -> str:
        return str(self.trainer.precision)

    @_fact
    def compute_dtype(self) -> torch.dtype:
        return _DTYPES.get(self.precision.partition("-")[0], torch.float32)

    @_fact
    def wraps_whole_model(self) -> bool:
        strategy = self.strategy
        if self.layout != "replicated" or not inherits(strategy, "DDPStrategy"):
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
    def saves_checkpoints(self) -> bool:
        return any(inherits(callback, "ModelCheckpoint") for callback in self.trainer.checkpoint_callbacks)

    @_fact
    def is_smoke_test(self) -> bool:
        return bool(self.trainer.fast_dev_run)  # type: ignore[attr-defined]

    @_fact
    def clears_gradients_itself(self) -> bool:
        return not (self.model.automatic_optimization and internals.is_stock(self.model.optimizer_zero_grad))

    @_fact
    def lacks_return(self) -> bool:
        return self.model.automatic_optimization and returns_only_none(self.model.training_step)

    @_fact
    def wrapper(self) -> DistributedDataParallel | None:
        wrapper = torch_internals.uncompiled(self.strategy.model) if self.strategy.model is not None else None
        return wrapper if isinstance(wrapper, DistributedDataParallel) else None

    @_fact
    def recent_batches(self) -> RecentBatches:
        return RecentBatches(self.device)

    def replay(self, step: RecordedStep, analyse: Callable[[Replay], Any], seconds: float = SECONDS) -> Any:
        if gone := missing(internals.REPLAY_NAMES, self.package):
            return gone.removesuffix(".")
        run = step_in_a_fork(self.trainer, step.at or self.position(), step.is_before_move)
        return analyse_step(step, self.model, self.device, run, analyse, seconds)

    def schedules(self) -> list[tuple[Any, bool]]:
        configs, is_automatic = self.trainer.lr_scheduler_configs, self.model.automatic_optimization
        return [(config.scheduler, is_automatic and config.interval == "step") for config in configs]

    def length(self) -> Length:
        """Counts from the limits, since ``estimated_stepping_batches`` would set the loaders up, and log."""
        trainer = self.trainer
        epochs, steps = (math.inf if n is None or n < 0 else n for n in (trainer.max_epochs, trainer.max_steps))
        batches = trainer.num_training_batches
        per_epoch = math.ceil(batches / trainer.accumulate_grad_batches) if math.isfinite(batches) else math.inf
        if 0 < per_epoch < math.inf:
            steps = min(steps, epochs * per_epoch)
            epochs = math.ceil(steps / per_epoch) if math.isfinite(steps) else math.inf
        return Length(epochs, batches, per_epoch, steps)

    def unprepared(self) -> Iterator[object]:
        trainer = self.trainer
        for owner in (trainer.datamodule, self.model):  # type: ignore[attr-defined]
            if owner is not None and (trainer.local_rank or (trainer.node_rank and not owner.prepare_data_per_node)):
                yield owner


class TrainerCheck(BuiltinCheck):
    """May use ``run.trainer``, and so applies under no other host."""

    needs: ClassVar[Needs] = (TrainerRun,)
    run: TrainerRun


class Repair(TrainerCheck):
    """Changes a run where stock Lightning would fail or be wrong. It is chosen, called and dropped as a check is."""
