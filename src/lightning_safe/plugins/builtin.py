"""Lists our checks and repairs for a Trainer."""

import functools
from typing import Any

from lightning_safe.check import Check
from lightning_safe.checkpoints.atomic_save import AtomicSave
from lightning_safe.checkpoints.folder_check import CheckpointFolder
from lightning_safe.checkpoints.keep_good_checkpoint import KeepGoodCheckpoint
from lightning_safe.checkpoints.last_checkpoint import LastCheckpoint
from lightning_safe.checkpoints.loading_check import CheckpointLoading
from lightning_safe.checkpoints.recovery.auto_resume import AutoResume
from lightning_safe.checkpoints.recovery.save_on_failure import SaveOnFailure
from lightning_safe.checkpoints.resume.exact_resume import ExactResume
from lightning_safe.checkpoints.signals.save_on_signal import SaveOnSignal
from lightning_safe.core import valid_options
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.options import Options
from lightning_safe.cuda.errors import GPUErrors
from lightning_safe.cuda.warmup import Warmup
from lightning_safe.distributed.data_division import DataOverlap, DataSplit, StreamShards
from lightning_safe.distributed.metric_names import MetricNames
from lightning_safe.distributed.nccl_errors import NCCLErrors
from lightning_safe.distributed.rendezvous import RendezvousCheck
from lightning_safe.distributed.replicas import ParameterShapes, ReplicaDrift, UnusedParameters
from lightning_safe.distributed.watched_rank import WatchdogCheck
from lightning_safe.errors.causes import ErrorCause, FailedStep, SampleIndices
from lightning_safe.errors.empty_loader import EmptyLoader
from lightning_safe.evaluation.exact_metrics import ExactMetrics
from lightning_safe.evaluation.metric_use import MetricUse
from lightning_safe.evaluation.model_choice import ModelChoice
from lightning_safe.host.run import Repair
from lightning_safe.migration.old_hooks import OldHooks
from lightning_safe.repairs.even_epochs import EvenEpochs
from lightning_safe.repairs.fresh_store import FreshStore
from lightning_safe.repairs.metric_order import MetricOrder
from lightning_safe.repairs.move_objects import MoveObjects
from lightning_safe.timing.record_run import RecordRun
from lightning_safe.training.eval_mode import EvalMode
from lightning_safe.training.loss_mistakes import LossMistakes
from lightning_safe.training.memory_growth import MemoryGrowth
from lightning_safe.training.nan.loss import Loss
from lightning_safe.training.schedules import Schedules
from lightning_safe.training.stale_gradients import StaleGradients
from lightning_safe.training.untrained_layers import ModelStructure, UntrainedLayers
from lightning_safe.training.weight_changes import WeightChanges
from lightning_safe.training.worker_generators import WorkerGenerators
from lightning_safe.training.worker_shards import WorkerShards
from lightning_safe.xla import topology
from lightning_safe.xla.recompiles import XLACompilations
from lightning_safe.xla.runtime import XLAPrecisionCheck

# AtomicSave replaces the write, so it is hooked before those that wrap it.
REPAIRS: tuple[type[Repair], ...] = (
    MoveObjects,
    EvenEpochs,
    MetricOrder,
    ExactMetrics,
    AtomicSave,
    KeepGoodCheckpoint,
    LastCheckpoint,
    AutoResume,
    ExactResume,
    SaveOnFailure,
    SaveOnSignal,
    FreshStore,
)
# Events reach them in this order, and the first that can explain an error does.
CHECKS: tuple[type[BuiltinCheck], ...] = (
    RecordRun,
    OldHooks,
    CheckpointLoading,
    SampleIndices,
    Loss,
    MemoryGrowth,
    ErrorCause,
    GPUErrors,
    RendezvousCheck,
    NCCLErrors,
    UnusedParameters,
    WatchdogCheck,
    ModelStructure,
    Warmup,
    ParameterShapes,
    MetricNames,
    CheckpointFolder,
    EmptyLoader,
    DataSplit,
    StreamShards,
    UntrainedLayers,
    WeightChanges,
    StaleGradients,
    Schedules,
    EvalMode,
    LossMistakes,
    ReplicaDrift,
    WorkerShards,
    WorkerGenerators,
    DataOverlap,
    MetricUse,
    ModelChoice,
    XLAPrecisionCheck,
    XLACompilations,
    FailedStep,
)
# Repairs come first, so that none of the user's lines is blamed for what a repair did.
_BUILTIN: tuple[type[Check[Any]], ...] = (*REPAIRS, *CHECKS)


def enabled(options: Options) -> list[type[Check[Any]]]:
    """Returns the checks and repairs that a run with these options is to have, in their order."""
    disabled = options.disabled()
    return [cls for cls in (*_BUILTIN, *options.checks) if cls.name not in disabled]


def names() -> list[str]:
    """Returns the names that ``disable=`` takes. The launcher's repair acts before any run, and so has no class."""
    return [*(cls.name for cls in _BUILTIN), topology.REPAIR]


checked_options = functools.partial(valid_options.checked_options, names)
misspelt_in_variables = functools.partial(valid_options.misspelt_in_variables, names)
