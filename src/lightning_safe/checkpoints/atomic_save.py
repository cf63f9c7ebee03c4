import functools
import operator
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from pytorch_lightning import Trainer

from lightning_safe.checkpoints import atomic, checkpoint_internals, contents, folders
from lightning_safe.core.builtin import BuiltinRun
from lightning_safe.core.hooks import Hook, Hooks
from lightning_safe.core.reporting import Reporter
from lightning_safe.findings import Finding, in_units
from lightning_safe.host.repair import Repair


class AtomicSave(Repair):
    """Streams a local checkpoint to a file beside its target, syncs it and renames it. Raises every write error."""

    name = "atomic-save"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return atomic.IS_SUPPORTED and run.device.type != "xla"

    def start(self) -> None:
        attach(self.run.trainer, self.run.hooks, self.run.report)


def attach(trainer: Trainer, hooks: Hooks, report: Reporter) -> None:
    io = checkpoint_internals.torch_io(trainer, "save_checkpoint")
    if atomic.IS_SUPPORTED and io is not None and not isinstance(io.save_checkpoint, Hook):
        hooks.around(io, "save_checkpoint", functools.partial(_save, report))


def _save(
    report: Reporter, proceed: Callable[..., Any], checkpoint: Any, path: Any, storage_options: Any = None
) -> Any:
    target = folders.local_path(path)
    # A device or a pipe must not be renamed over.
    if target is None or storage_options is not None or (os.path.exists(target) and not target.is_file()):
        return proceed(checkpoint, path, storage_options=storage_options)
    try:
        os.makedirs(target.parent, exist_ok=True)
        fill: atomic.Fill = functools.partial(_stream, checkpoint)
        if threading.current_thread() is not threading.main_thread():  # Training may go on, and change the tensors.
            fill = operator.methodcaller("write", atomic.in_memory(fill))
        atomic.write(target, fill)
    except OSError as error:
        if isinstance(error, PermissionError) and not report.wants("checkpoint-unwritable"):
            return proceed(checkpoint, path)  # Lightning may go on without the file.
        if error.errno:  # Or else it is the script's own, such as an alarm's TimeoutError.
            report.annotate(error, [_failure(target, checkpoint, error)])
        raise
    return None


def _stream(checkpoint: Any, file: BinaryIO) -> None:
    earlier = sys.exception()
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:
        # After a write has failed, or a signal handler has raised in it, torch fails again as it closes the archive.
        if (first := error.__context__) is not None and first is not earlier and "inline_container" in str(error):
            raise first from None
        raise


def _failure(target: Path, checkpoint: Any, error: OSError) -> Finding:
    size, free = contents.size_of(value for _, value in contents.leaves(checkpoint)), folders.free_space(target.parent)
    space = "unknown" if free is None else in_units(free)
    return Finding(
        "checkpoint-unwritable",
        f"{target} could not be written: {error.strerror or error}.",
        evidence=f"its tensors take {in_units(size)}, and the free space is {space}.",
        fix="free some space, check your quota and the folder's permissions, or save to another folder.",
    )
