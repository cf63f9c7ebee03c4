"""Reads and sets the private parts of Lightning and torch that saving after a failure, and going on, need."""

import csv
import importlib
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from lightning_fabric.utilities.cloud_io import get_filesystem
from pytorch_lightning import Trainer
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_safe.core import scoped
from lightning_safe.core.patches import Patches
from lightning_safe.core.private import Private
from lightning_safe.core.usercode import inherits

FAILURE_NAMES = (
    Private("torch.utils._python_dispatch", "TorchDispatchMode"),
    Private("torchmetrics.metric", "_defaults _update_count"),
)
RESUME_NAMES = (
    Private(".trainer.connectors.checkpoint_connector", "_ckpt_path"),
    Private(".callbacks.lr_finder", "_early_exit"),
    Private(".loggers.csv_logs", "_experiment"),
    Private("lightning_fabric.loggers.csv_logs", "_check_log_dir_exists"),
)
# The size of the earlier file, for each CSVLogger's writer that has kept one.
_kept: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()


def state_names(metric: Any) -> list[str]:
    return [*metric._defaults, "_update_count", "has_reset"]


class NoCollectives(TorchDispatchMode):
    """Refuses each collective that the thread starts in the block. The other ranks would never join it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("a hook that builds the checkpoint needs the other ranks")
        return func(*args, **kwargs or {})


def is_tuners_fit(trainer: Trainer) -> bool:
    return any(vars(callback).get("_early_exit") for callback in trainer.callbacks)  # type: ignore[attr-defined]


def keeping_loaded_checkpoint(trainer: Trainer) -> Patches:
    """Keeps the checkpoint that is half restored through a ``with`` block, in which the Tuner loads one of its own."""
    connector, patches = trainer._checkpoint_connector, Patches()
    for name in ("_loaded_checkpoint", "_ckpt_path"):
        patches.on_removal(setattr, connector, name, getattr(connector, name))
    return patches


def remove_same_config(trainer: Trainer) -> None:
    """Removes LightningCLI's config file if it is about to write the same one. It would refuse to replace that."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if inherits(callback, "SaveConfigCallback") and callback.save_to_log_dir and not callback.already_saved:
            with suppress(Exception), scoped.attribute(trainer.strategy, "broadcast", lambda value, *_: value):
                system = get_filesystem(path := os.path.join(trainer.log_dir or "", callback.config_filename))
                if system.read_text(path) == callback.parser.dump(callback.config, skip_none=False):
                    system.rm_file(path)


def keeping_csv_logs(package: str) -> AbstractContextManager[None]:
    """Has each CSVLogger that is opened in the block append to an earlier file, which it would delete."""

    def keep(delete: Callable[[Any], None], writer: Any) -> None:
        system, path = get_filesystem(writer.metrics_file_path), writer.metrics_file_path
        with suppress(OSError, ValueError, csv.Error), system.open(path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
        if writer.metrics_keys:
            _kept[writer] = system.size(path)
        else:
            delete(writer)

    kind = importlib.import_module(f"{package}.loggers.csv_logs").ExperimentWriter
    return scoped.wrapped(kind, "_check_log_dir_exists", keep)


def delete_kept_logs(trainer: Trainer) -> None:
    """Does what was put off, for a fit that does not go on. A file that this process has added to stays."""
    for writer in [logger._experiment for logger in trainer.loggers if _kept and inherits(logger, "CSVLogger")]:  # type: ignore[attr-defined]
        path = writer.metrics_file_path if writer is not None and writer in _kept else None
        if path and get_filesystem(path).size(path) == _kept.pop(writer):
            writer.metrics_keys = []
            inspect.unwrap(type(writer)._check_log_dir_exists)(writer)
