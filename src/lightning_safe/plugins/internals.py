"""Lightning's private names. tests/test_internals.py fails when one of them changes.

The only others that we use are those that our strategies and launchers inherit, on ``self``.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning_fabric.strategies.launchers.subprocess_script import _ChildProcessObserver as ChildProcessObserver
from lightning_fabric.utilities.distributed import _set_num_threads_if_needed as share_cores
from lightning_fabric.utilities.seed import _collect_rng_states as collect_rng_states
from lightning_fabric.utilities.seed import _set_rng_states as set_rng_states
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher as ProcessLauncher
from pytorch_lightning.strategies.launchers import _SubprocessScriptLauncher as ScriptLauncher
from pytorch_lightning.utilities.argparse import _parse_env_variables

from lightning_safe import scoped
from lightning_safe.frames import Line

__all__ = ["ChildProcessObserver", "ProcessLauncher", "ScriptLauncher", "collect_rng_states", "set_rng_states"]
__all__ += ["share_cores"]


def arguments_from_variables(trainer_class: type) -> dict[str, Any]:
    return vars(_parse_env_variables(trainer_class))


def own_accelerator(strategy: Any) -> Any:
    return getattr(strategy, "_accelerator", None)


def configure_launcher(strategy: Any) -> None:
    strategy._configure_launcher()


def route_runs_through(trainer: Any, guard: Callable[..., Any]) -> None:
    """``_run`` is inside the worker under every launcher, and inside Lightning's own handling of errors."""
    trainer._run  # noqa: B018
    trainer._run = guard


def guard_of(trainer: Any) -> Any:
    return getattr(trainer, "_run", None)


def run_unguarded(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    return type(trainer)._run(trainer, *args, **kwargs)


def replace_next_teardown(trainer: Any, teardown: Callable[[Callable[[], None]], None]) -> None:
    def once() -> None:
        del trainer._teardown
        teardown(trainer._teardown)

    trainer._teardown = once


def restore_signal_handlers(trainer: Any) -> None:
    trainer._signal_connector.teardown()


def no_distributed_sampler(trainer: Any) -> AbstractContextManager[None]:
    return scoped.attribute(trainer._accelerator_connector, "use_distributed_sampler", False)


def wrapping_of_xla_closure(precision: Any, wrap: Callable[..., Any]) -> AbstractContextManager[None]:
    return scoped.attribute(precision, "_xla_wrap_closure", wrap)


def builds_ddp_itself(strategy_class: type, stock: Any) -> bool:
    return strategy_class._setup_model is not stock._setup_model  # type: ignore[attr-defined]


def check_batch_hooks(trainer: Any) -> None:
    """Raises now if a name that each step relies on has gone."""
    datamodule_of(trainer.lightning_module)
    position(trainer)
    trainer.lightning_module._call_batch_hook  # noqa: B018


def is_tuner_exit(error: BaseException) -> bool:
    """The Tuner ends its own fit with an exception, which is no failure."""
    return type(error).__name__ == "_TunerExitException"


def datamodule_of(model: Any) -> Any:
    return getattr(model._trainer, "datamodule", None)


def call_batch_hook(model: Any, name: str, *args: Any) -> Any:
    return model._call_batch_hook(name, *args)


def detach_for_replay(module: Any, trainer: object) -> None:
    """Points the twin of a LightningModule, or a data module, away from the real Trainer and device."""
    state = vars(module)
    state.update({name: trainer for name in ("_trainer", "trainer") if name in state})
    if "_device" in state:
        state["_device"] = torch.device("cpu")


def position(trainer: Any) -> tuple[Any, int, int]:
    """The stage, the epoch, and the batches begun in this pass over the data (over all loaders, in an evaluation)."""
    stage, fit_loop = trainer.state.stage, trainer.fit_loop
    loop = fit_loop.epoch_loop if getattr(stage, "_value_", None) == "train" else trainer._active_loop
    return stage, fit_loop.epoch_progress.current.completed, loop.batch_progress.current.ready if loop else 0


def batch_in_progress(lines: Iterable[Line]) -> Iterator[object]:
    """The batch as the step received it, if these frames go through one of Lightning's steps."""
    for line in lines:
        is_step = line.function in ("advance", "_evaluation_step", "_predict_step") and line.in_framework
        if is_step and "batch" in line.frame.f_locals:
            yield line.frame.f_locals["batch"]


def active_loaders(trainer: Any) -> list[Any]:
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return list(combined.flattened) if combined is not None else []


def validation_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return list(combined.flattened) if combined is not None else []


def training_fetcher(trainer: Any) -> Any:
    return trainer.fit_loop._data_fetcher


def logged_names(trainer: Any) -> list[str]:
    """Unlike ``trainer.callback_metrics``, this computes nothing."""
    return list(trainer._logger_connector._callback_metrics)


def result_collections(trainer: Any) -> list[Any]:
    epoch_loop = trainer.fit_loop.epoch_loop
    return [loop._results for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)]


def is_computed(metric: Any) -> bool:
    return metric._computed is not None
