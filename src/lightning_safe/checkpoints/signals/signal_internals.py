"""Reads the private parts of Lightning's signal handlers, loops and writers that a stop on a signal needs."""

import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.core import scoped
from lightning_safe.core.frames import unwound
from lightning_safe.core.patches import Patches, unhooked
from lightning_safe.core.private import Private
from lightning_safe.core.usercode import inherits

# Methods that are hooked.
SIGTERM_HANDLER = "_sigterm_notifier_fn"
REQUEUE_HANDLER = "_slurm_sigusr_handler_fn"
EVALUATION_STEP = "_evaluation_step"
EVALUATED_LOADER = "_store_dataloader_outputs"
FIND_LAST = "_find_last_checkpoints"
# The name that ``Trainer.save_checkpoint`` gives its closing barrier.
SAVE_BARRIER = "Trainer.save_checkpoint"
NAMES = (
    Private(".trainer.trainer", "_signal_connector"),
    Private(".trainer.connectors.signal_connector", f"{SIGTERM_HANDLER} {REQUEUE_HANDLER}"),
    Private(".loops.evaluation_loop", f"{EVALUATION_STEP} {EVALUATED_LOADER}"),
    Private(".loops.training_epoch_loop", "_is_training_done"),
    Private(".utilities.combined_loader", "_state_dicts"),
)


def signal_connector(trainer: Trainer) -> Any:
    connector = trainer._signal_connector
    return connector.real if isinstance(connector, _ShownToHooks) else connector


class _ShownToHooks:
    """Stands in for the signal connector, and pickles as it."""

    def __init__(self, real: Any) -> None:
        vars(self)["real"] = real

    def __getattr__(self, name: str) -> Any:
        if name != "received_sigterm":
            return getattr(self.real, name)
        reader = sys._getframe(2).f_globals.get("__name__", "")  # Frame 1 is the Trainer's property.
        return self.real.received_sigterm or not reader.startswith(
            ("pytorch_lightning.loops", "lightning.pytorch.loops")
        )

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.real, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.real,), 0)


def sigterm_shown_to_hooks(trainer: Trainer) -> AbstractContextManager[None]:
    """Makes ``trainer.received_sigterm`` true for all but Lightning's loops, which would raise before we can save."""
    return scoped.attribute(trainer, "_signal_connector", _ShownToHooks(signal_connector(trainer)))


def epoch_is_ending(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._is_training_done


def is_from_loading(error: BaseException) -> bool:
    """Tells whether a worker has died or a fetch has failed, as when the signal also ended a program that reads."""
    in_fetch = any(line.in_framework and line.file.endswith("fetchers.py") for line in unwound(error))
    return in_fetch or str(error).startswith("DataLoader worker (pid")


def requeue_path(trainer: Trainer) -> str:
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def requeue(trainer: Trainer, number: int) -> None:
    """Runs Lightning's handler of the requeue signal without its save."""
    with scoped.attribute(trainer, "save_checkpoint", lambda *_, **__: None):
        unhooked(getattr(signal_connector(trainer), REQUEUE_HANDLER))(number, None)


def without_save_barrier(trainer: Trainer) -> Patches:
    """Leaves out the barrier after a save, for a ``with`` block. A rank whose save has raised would not come to it."""

    def barrier(proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if args != (SAVE_BARRIER,):
            proceed(*args, **kwargs)

    (patches := Patches()).around(trainer.strategy, "barrier", barrier)
    return patches


def wait_for_writes(trainer: Trainer, take_error: bool = False) -> BaseException | None:
    """Waits for AsyncCheckpointIO, and returns its error. One that is taken is not raised again at the teardown."""
    io: Any = trainer.strategy.checkpoint_io
    if not inherits(io, "AsyncCheckpointIO") or io._executor is None:
        return None
    try:
        last = io._executor.submit(lambda: None)
    except RuntimeError:  # Lightning 2.4 keeps the executor after it has shut it down.
        return None
    last.result()
    error: BaseException | None = io._error
    if take_error:
        io._error = None
    return error
