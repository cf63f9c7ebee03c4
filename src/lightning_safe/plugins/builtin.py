"""Lists our checks and repairs, and refuses options that name none of them."""

import os
from collections.abc import Iterable, Iterator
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
from lightning_safe.core import catalogue
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.options import VARIABLES, Names, Options
from lightning_safe.core.reporting import split_names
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
from lightning_safe.findings import ArgumentError, Finding, did_you_mean, listed
from lightning_safe.host.record_run import RecordRun
from lightning_safe.host.run import Repair
from lightning_safe.migration.old_hooks import OldHooks
from lightning_safe.repairs.even_epochs import EvenEpochs
from lightning_safe.repairs.fresh_store import FreshStore
from lightning_safe.repairs.metric_order import MetricOrder
from lightning_safe.repairs.move_objects import MoveObjects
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


def checked_options(
    ignore: Names, stop_on: Names, disable: Names, checks: Iterable[type[Check]], resume: bool
) -> Options:
    """Builds the options from a plugin's arguments. It refuses a misspelt name, which would do nothing."""
    given: Any = tuple(checks) if isinstance(checks, Iterable) else (checks,) if checks else ()
    options = Options(
        split_names(ignore or ()), split_names(stop_on or ()), split_names(disable or ()), given, bool(resume)
    )
    problems = [problem for name in VARIABLES for problem in _misspelt(name, f"{name}=", getattr(options, name))]
    if resume not in (None, False, True):
        fix = "pass resume=True. To start from a file, give it to fit as ckpt_path."
        problems.append(Finding("invalid-argument", f"resume={resume!r} is neither True nor False.", fix=fix))
    if problems := [*problems, *_unusable(given)]:
        raise ArgumentError(*problems)
    return options


def misspelt_in_variables() -> Iterator[Finding]:
    """Yields warnings, not errors: a variable may have been set for another program, with checks of its own."""
    for option, variable in VARIABLES.items():
        yield from _misspelt(option, variable, split_names(os.environ.get(variable, "")))


def _misspelt(option: str, source: str, words: frozenset[str]) -> Iterator[Finding]:
    if not words:
        return
    # Every check that has been defined counts, since `checks=` may be given to another plugin of the same Trainer.
    own = list(_users_checks(Check))
    if option == "disable":
        # The launcher's repair acts before there is a run, and so has no class.
        kind, known = "the name of a check or a repair", [*(cls.name for cls in (*_BUILTIN, *own)), topology.REPAIR]
        advice = f"choose from {listed(known, most=len(known))}."
    else:
        kind, known = "a finding id", [*catalogue.entries(), *(name for cls in own for name in (cls.name, *cls.ids))]
        known += ["all"] * (option == "stop_on")
        advice = "use the id in square brackets at the start of a finding; a check of your own lists its ids in `ids`."
    for word in sorted(words.difference(known)):
        fix = did_you_mean(word, known) or advice
        yield Finding("unknown-argument", f"{source} names {word!r}, which is not {kind}.", fix=fix)


def _users_checks(base: type[Check]) -> Iterator[type[Check]]:
    for cls in base.__subclasses__():
        if cls is not BuiltinCheck:
            yield from [cls] if isinstance(getattr(cls, "name", None), str) else []
            yield from _users_checks(cls)


def _unusable(checks: Iterable[object]) -> Iterator[Finding]:
    for check in checks:
        if not (isinstance(check, type) and issubclass(check, Check)):
            fix = "pass the class itself, as in checks=[MyCheck]. It is built anew for each run and rank."
            yield Finding("invalid-argument", f"checks= holds {check!r}, which is not a subclass of Check.", fix=fix)
        elif not isinstance(getattr(check, "name", None), str):
            fix = 'give the class one, such as name = "my-check".'
            yield Finding("invalid-argument", f"the check {check.__name__} has no name.", fix=fix)
