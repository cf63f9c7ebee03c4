"""Reads and calls what Lightning's Trainer keeps private. Whoever calls a function here declares its names."""

import functools
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import Strategy

from lightning_safe.check import Position
from lightning_safe.core import scoped
from lightning_safe.core.facts import SyncedMetric
from lightning_safe.core.frames import Line, is_lightning, stack
from lightning_safe.core.options import Options
from lightning_safe.core.patches import Hook, unhooked
from lightning_safe.core.private import Private
from lightning_safe.core.reporting import Reporter
from lightning_safe.core.usercode import inherits
from lightning_safe.records.journal import Journal

_LOOPS: dict[str | None, Any] = {
    "train": "training",
    "sanity_check": "sanity check",
    "validate": "validation",
    "test": "test",
    "predict": "prediction",
    None: "",
}
# Methods that are hooked.
AFTER_CLOSURE = "_after_closure"
TEARDOWN = "_teardown"
XLA_CLOSURE = "_xla_wrap_closure"

# Without these no run is watched: the host would take the end of the Tuner's work for a failure.
RUN_NAMES = (Private(".trainer.trainer", "_run"), Private(".utilities.exceptions", "_TunerExitException"))
TUNER_NAMES = (Private(".tuner.lr_finder", "_try_loop_run"), Private(".tuner.batch_size_scaling", "_try_loop_run"))
UPDATE_NAMES = (Private(".plugins.precision.precision", AFTER_CLOSURE),)
DDP_NAMES = (Private(".strategies.ddp", "_ddp_kwargs _setup_model"),)
REPLAY_NAMES = (
    Private(".core.module", "_trainer"),
    Private(".trainer.trainer", "_loggers"),
    Private("torch.utils._python_dispatch", "TorchDispatchMode"),
    Private("torch._C", "_disabled_torch_function_impl _make_wrapper_subclass"),
    Private("lightning_fabric.utilities.device_dtype_mixin", "_device"),
)
LOGGED_NAMES = (
    Private(".trainer.trainer", "_logger_connector"),
    Private(".trainer.connectors.logger_connector.logger_connector", "_callback_metrics"),
)
TIMING_NAMES = (
    Private(".trainer.trainer", "_logger_connector"),
    Private(".loops.fit_loop", "_combined_loader"),
    Private(".loops.evaluation_loop", "_combined_loader"),
    Private(".callbacks.model_checkpoint", "_every_n_train_steps"),
)
METRIC_NAMES = (
    Private(".loops.training_epoch_loop", "_results"),
    Private(".loops.evaluation_loop", "_results"),
    Private("torchmetrics.metric", "_computed"),
)
BATCH_NAMES = (
    Private(".core.module", "_apply_batch_transfer_handler _call_batch_hook _current_fx_name"),
    Private(".loops.evaluation_loop", "_evaluation_step"),
    Private(".loops.prediction_loop", "_predict_step"),
)


def arguments_from_variables(trainer_class: type) -> dict[str, Any]:
    try:
        from pytorch_lightning.utilities.argparse import _parse_env_variables
    except ImportError:  # Lightning still reads them; only our checks do without.
        return {}
    return vars(_parse_env_variables(trainer_class))


def is_stock(method: object) -> bool:
    """Tells whether a bound method is still Lightning's own. The code is asked, since ``wraps`` copies the name."""
    if type(method) is not MethodType:
        method = unhooked(method)
    return type(method) is MethodType and _is_from_lightning(method.__func__)


@functools.lru_cache(maxsize=256)
def _is_from_lightning(function: object) -> bool:
    return is_lightning(str(getattr(function, "__globals__", {}).get("__name__")))


def own_accelerator(strategy: object) -> Any:
    return getattr(strategy, "accelerator", None) if inherits(strategy, "Strategy") else None


def configure_launcher(strategy: Strategy) -> None:
    strategy._configure_launcher()


def route_runs_through(trainer: Trainer, guard: object) -> None:
    """Puts the guard before ``_run``, which is inside each worker, and inside Lightning's own handling of errors."""
    vars(trainer)["_run"] = guard


def guard_of(trainer: Trainer | None) -> Any:
    """Returns the Trainer's ``_run``, which is our guard if it has one."""
    return getattr(trainer, "_run", None)


def unguarded_run(trainer: Trainer) -> Callable[..., Any]:
    return MethodType(type(trainer)._run, trainer)


def restore_signal_handlers(trainer: Trainer) -> None:
    trainer._signal_connector.teardown()


def sigterm_handler_before_run(trainer: Trainer) -> Any:
    """Returns the SIGTERM handler that Lightning has replaced, or ``None`` if its own are not in place."""
    return trainer._signal_connector._original_handlers.get(signal.SIGTERM)


@contextmanager
def no_distributed_sampler(trainer: Trainer) -> Iterator[bool]:
    """Keeps Lightning from dividing loaders in the block, and gives whether it would have."""
    divides = trainer._accelerator_connector.use_distributed_sampler
    with scoped.attribute(trainer._accelerator_connector, "use_distributed_sampler", False):
        yield divides


def builds_ddp_itself(strategy_class: Any) -> bool:
    methods = [getattr(strategy_class, name, None) for name in ("_setup_model", "configure_ddp")]
    return not all(map(_is_from_lightning, methods))


def ddp_options(strategy: Strategy) -> dict[str, Any]:
    return dict(strategy._ddp_kwargs)  # type: ignore[attr-defined]


def is_tuner_exit(error: BaseException) -> bool:
    """Tells whether it is the exception with which the Tuner ends its own fit, which is no failure."""
    return type(error).__name__ == "_TunerExitException"


def is_tuning(lines: Iterable[Line] | None = None) -> bool:
    """Tells whether these calls, or else the caller, are in a trial of the learning-rate or batch-size finder."""
    return any(line.function == "_try_loop_run" for line in (stack() if lines is None else lines))


def user_hook(model: Any, datamodule: Any, name: str) -> Any:
    """Returns the user's version of a batch hook; as in Lightning, the data module's comes first."""
    if datamodule is not None and not is_stock(hook := getattr(datamodule, name)):
        return hook
    return None if is_stock(hook := getattr(model, name)) else hook


def moves_batches_itself(model: Any, datamodule: Any) -> bool:
    return bool(user_hook(model, datamodule, "transfer_batch_to_device")) or not is_stock(
        model._apply_batch_transfer_handler
    )


def batch_methods(trainer: Trainer) -> list[tuple[Any, str]]:
    """Returns for each loop the method that covers one batch, from its move to the last hook that is given it."""
    epoch_loop = trainer.fit_loop.epoch_loop
    evaluations = epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
    steps = [(loop, "_evaluation_step") for loop in evaluations]
    return [(epoch_loop, "advance"), *steps, (trainer.predict_loop, "_predict_step")]


def call_batch_hook(model: Any, name: str, *args: Any) -> Any:
    outer = model._current_fx_name
    try:
        return model._call_batch_hook(name, *args)
    except Exception:
        model._current_fx_name = outer  # The hook may be called again.
        raise


def detach_for_replay(module: object, trainer: object) -> None:
    """Points the copy of a LightningModule, or of a data module, away from the real Trainer and device."""
    state = vars(module)
    state.update({name: trainer for name in ("_trainer", "trainer") if name in state})
    if "_device" in state:
        state["_device"] = torch.device("cpu")


def position(trainer: Trainer) -> Position:
    """Returns how far the run has come. In an evaluation, the batches are counted over all loaders."""
    name, fit_loop = _LOOPS[getattr(trainer.state.stage, "_value_", None)], trainer.fit_loop
    loop = fit_loop.epoch_loop if name == "training" else active_loop(trainer)
    batch = loop.batch_progress.current.completed if loop else 0
    return Position(name, fit_loop.epoch_progress.current.completed, batch, trainer.global_step, 0)


def active_loop(trainer: Trainer) -> Any:
    """Returns the loop that is running, or ``None``."""
    return trainer.fit_loop if trainer.training else evaluation_loop(trainer) if trainer.state.stage else None


def evaluation_loop(trainer: Trainer) -> Any:
    loops = {"validate": trainer.validate_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}
    return loops.get(getattr(trainer.state.fn, "value", ""), trainer.fit_loop.epoch_loop.val_loop)


def evaluation(trainer: Trainer) -> tuple[str, int]:
    """Returns the name of the run's evaluation loop, and how many batches that has begun."""
    name = _LOOPS.get(getattr(trainer.state.fn, "value", None), "validation")
    return name, evaluation_loop(trainer).batch_progress.current.ready


def batch_in_progress(lines: Iterable[Line]) -> Iterator[object]:
    """Yields the batch as the step received it, if these frames go through one of Lightning's steps."""
    for line in lines:
        is_step = line.function in ("advance", "_evaluation_step", "_predict_step") and line.in_framework
        if is_step and "batch" in line.frame.f_locals:
            yield line.frame.f_locals["batch"]


def active_loaders(trainer: Trainer) -> list[Any]:
    combined = getattr(active_loop(trainer), "_combined_loader", None)
    return list(combined.flattened) if combined is not None else []


def validation_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def training_fetcher(trainer: Trainer) -> Any:
    return trainer.fit_loop._data_fetcher


def is_stopping(trainer: Trainer) -> bool:
    """Tells whether the step that has just ended is the run's last."""
    return (trainer.should_stop and trainer.fit_loop._can_stop_early) or trainer.global_step >= trainer.max_steps >= 0


def broadcasts_every_step(trainer: Trainer) -> bool:
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def logged_names(trainer: Trainer) -> list[str]:
    """Returns the names of the logged values. Unlike ``trainer.callback_metrics``, it computes nothing."""
    return list(trainer._logger_connector._callback_metrics)


def result_collections(trainer: Trainer) -> list[Any]:
    epoch_loop = trainer.fit_loop.epoch_loop
    return [loop._results for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)]


def step_metric(results: Any, key: str) -> SyncedMetric | None:
    """Returns the value under this key, if logging it starts a collective."""
    item = results[key]
    return _synced(key, item) if item.is_tensor and item.meta.on_step else None


def epoch_metrics(results: Any) -> list[SyncedMetric]:
    """Returns the values that Lightning is about to reduce across ranks, in its order. It has cached the others."""
    due = ((key, item) for key, item in results.valid_items() if item.meta.on_epoch and item._computed is None)
    return [metric for key, item in due if (metric := _synced(key, item))]


def _synced(key: str, item: Any) -> SyncedMetric | None:
    meta = item.meta
    if item.is_tensor:
        if not meta.sync.should or meta.sync.rank_zero_only:
            return None
        group, attribute = meta.sync.group, None
    else:
        parts = (part for part in item.value.modules() if getattr(part, "sync_on_compute", False))
        if not any(part.metric_state and part._computed is None and part.distributed_available_fn() for part in parts):
            return None
        group, attribute = item.value.process_group, meta.metric_attribute or meta.name
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):  # This rank is not a member.
        return None
    suffix = f"/dataloader_idx_{meta.dataloader_idx}" if meta.dataloader_idx and meta.add_dataloader_idx else ""
    return SyncedMetric(key, f"{meta.name}{suffix}", meta.fx, group.group_name, attribute)


def has_process_launcher(trainer: Trainer) -> bool:
    return inherits(trainer.strategy.launcher, "_MultiProcessingLauncher")


def options_of(trainer: Trainer | None) -> Options:
    return getattr(guard_of(trainer), "options", None) or Options()


def journal_of(trainer: Trainer | None) -> Journal:
    return getattr(guard_of(trainer), "journal", None) or Journal(records=False)


def is_leader(trainer: Trainer | None) -> bool:
    """Tells whether this is the first rank. The global rank is not known until the ranks have met."""
    return trainer is None or not (trainer.local_rank or trainer.node_rank)


def reporter_for(trainer: Trainer | None) -> Reporter:
    options = options_of(trainer)
    return Reporter(options.ignore, options.stop_on, is_leader(trainer), journal_of(trainer).keep)


def is_in_run(trainer: Trainer) -> bool:
    """Tells whether a host is watching this Trainer now."""
    return type(vars(trainer.strategy).get("setup")) is Hook


def metric_logging(trainer: Trainer) -> tuple[object, str]:
    """Returns the owner and the name of the method that hands values to the loggers."""
    return trainer._logger_connector, "log_metrics"


def steps_between_saves(trainer: Trainer) -> int:
    """Returns the least ``every_n_train_steps`` of the checkpoint callbacks, or 0 if none has one."""
    return min(
        filter(None, (vars(saver).get("_every_n_train_steps") for saver in trainer.checkpoint_callbacks)), default=0
    )
