"""Reads and sets the private parts of Lightning and torch that saving after a failure, and going on, need."""

import csv
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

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


def open_csv_logs(trainer: Trainer, package: str) -> Iterator[Callable[[bool], None]]:
    """Opens each CSVLogger that would delete an earlier file. Yields what to tell whether that is to go on."""
    for logger in trainer.loggers:
        if inherits(logger, "CSVLogger") and logger._experiment is None:  # type: ignore[attr-defined]
            yield from _open_csv_log(logger, package)


def _open_csv_log(logger: Any, package: str) -> Iterator[Callable[[bool], None]]:
    def settle(goes_on: bool) -> None:
        if not goes_on:
            writer._check_log_dir_exists()
            return
        with suppress(OSError), system.open(path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
        if not writer.metrics_keys:  # A kill has left it without a header.
            system.rm_file(path)

    path = os.path.join(logger.log_dir, "metrics.csv")
    if (system := get_filesystem(path)).isfile(path):
        kind = importlib.import_module(f"{package}.loggers.csv_logs").ExperimentWriter
        with scoped.wrapped(kind, "_check_log_dir_exists", lambda *_: None):
            writer = logger.experiment
        yield settle
