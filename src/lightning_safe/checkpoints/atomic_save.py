"""Replaces a file or a link in one step, through a temporary file beside it.

It takes no lock, which can block for ever on NFS, and closes a file before it renames it, as SMB demands.
"""

import errno
import functools
import hashlib
import io
import operator
import os
import re
import secrets
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from pytorch_lightning import Trainer

from lightning_safe.checkpoints import checkpoint_internals, contents, folders
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.patches import Hook, Patches
from lightning_safe.core.reporting import Reporter
from lightning_safe.findings import Finding, in_units
from lightning_safe.host.run import Repair, TrainerRun

Fill = Callable[[BinaryIO], object]

# On Windows, os.kill cannot ask whether a process exists.
IS_SUPPORTED = sys.platform != "win32"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_PREFIX = ".lightning-safe-"
# Only its age shows that another host's temporary file is abandoned.
_ABANDONED_SECONDS = 3600
_DATA_LOST = (*_NO_SPACE, errno.EIO, errno.ESTALE)
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV)
_has_rename: dict[Path, bool] = {}


class AtomicSave(Repair):
    """Streams a local checkpoint to a file beside its target, syncs it and renames it. Raises every write error."""

    name = "atomic-save"
    needs = (TrainerRun, *checkpoint_internals.NAMES)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return IS_SUPPORTED and run.device.type != "xla"

    def start(self) -> None:
        attach(self.run.trainer, self.patches, self.run.report)


def attach(trainer: Trainer, patches: Patches, report: Reporter) -> None:
    io = checkpoint_internals.torch_io(trainer, "save_checkpoint")
    if IS_SUPPORTED and io is not None and not isinstance(io.save_checkpoint, Hook):
        patches.around(io, "save_checkpoint", functools.partial(save, report))


def save(report: Reporter, proceed: Callable[..., Any], checkpoint: Any, path: Any, storage_options: Any = None) -> Any:
    target = folders.local_path(path)
    # A device or a pipe must not be renamed over.
    if target is None or storage_options is not None or (os.path.exists(target) and not target.is_file()):
        return proceed(checkpoint, path, storage_options=storage_options)
    try:
        if not os.path.isdir(target.parent):  # Asking is quicker than a mkdir that fails.
            os.makedirs(target.parent, exist_ok=True)
        fill: Fill = functools.partial(_stream, checkpoint)
        if threading.current_thread() is not threading.main_thread():  # Training may go on, and change the tensors.
            fill = operator.methodcaller("write", in_memory(fill))
        write(target, fill)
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


def write(target: Path, fill: Fill) -> None:
    """Writes a file in one step, or in place where the folder takes no rename or has no room for two copies."""
    # Stock renames over a link if its temporary folder is on the same file system, and otherwise writes through it.
    if target.is_symlink() and os.stat(tempfile.gettempdir()).st_dev != target.parent.stat().st_dev:
        target = target.resolve()
    if target.parent not in _has_rename and (file := _try_rename(target)):
        _fill_new(target, file, fill)
    elif not (_has_rename.get(target.parent, True) and _replace(target, fill)):
        _overwrite(target, in_memory(fill))


def link(target: str, name: Path) -> bool:
    """Points a symbolic link at ``target`` in one step. Returns False if the folder does not allow it."""
    if not _has_rename.get(name.parent, True):
        return False
    temporary = _temporary_name(name.parent)
    try:
        name.parent.mkdir(parents=True, exist_ok=True)  # An asynchronous save may not have made it yet.
        temporary.symlink_to(target)
        temporary.replace(name)
    except OSError:
        _discard(temporary)
        return False
    _sync_folder(name.parent)
    return True


def _try_rename(target: Path) -> BinaryIO | None:
    """Finds out whether the folder takes a rename. Where it takes none, returns the target, open, if that is new.

    A mounted bucket may allow neither a delete nor a second write, so the trial uses the target's own name if it can.
    """
    folder, is_new = target.parent, not os.path.lexists(target)
    trial, renamed = target if is_new else _temporary_name(folder), _temporary_name(folder)
    if _refuses_rename(renamed, _temporary_name(folder)):  # Some refuse even before they look for the file.
        _has_rename[folder] = False
        return None
    try:
        file = trial.open("xb")
    except OSError:
        return None
    _has_rename[folder] = not _refuses_rename(trial, renamed)
    if is_new and not _has_rename[folder]:
        return file
    file.close()
    _discard(renamed if renamed.exists() else trial)
    return None


def _refuses_rename(old: Path, new: Path) -> bool:
    """Tries a rename. Errors that concern only this file, such as that it is open, are no refusal."""
    try:
        old.replace(new)
    except OSError as error:
        return error.errno in _NO_RENAME
    return False


def _replace(target: Path, fill: Fill) -> bool:
    """Writes the target through a temporary file. Returns False if the folder refuses that file or its rename."""
    _sweep(target.parent)
    temporary = _temporary_name(target.parent)
    is_filling = is_renamed = False
    try:
        file = temporary.open("xb")
        is_filling = True
        _fill(file, fill)
        is_filling = False
        temporary.replace(target)
        is_renamed = True
    except OSError as error:
        if error.errno not in _NO_SPACE:
            if is_filling:
                raise
            return False
        freed, data = _discard(temporary), in_memory(fill)
        if not os.path.lexists(target):  # Beside an asynchronous save, an old file may have gone by now.
            _fill_new(target, target.open("wb"), lambda file: file.write(data))
        elif len(data) <= freed + target.lstat().st_size:
            _overwrite(target, data)
        else:
            raise  # Writing in place would only destroy the old file.
    finally:
        if not is_renamed:
            _discard(temporary)
            if temporary.exists():  # It cannot be deleted, so let it be the only one.
                _has_rename[target.parent] = False
    _sync_folder(target.parent)
    return True


def in_memory(fill: Fill) -> memoryview:
    """Builds the whole file first, so that a value that cannot be pickled does not cost the old file."""
    fill(buffer := io.BytesIO())
    return buffer.getbuffer()


def _overwrite(target: Path, data: memoryview) -> None:
    if target.is_symlink():
        target.unlink()
    _fill(target.open("wb"), lambda file: file.write(data))


def _fill_new(target: Path, file: BinaryIO, fill: Fill) -> None:
    try:
        _fill(file, fill)
    except BaseException:
        _discard(target)
        raise


def _fill(file: BinaryIO, fill: Fill) -> None:
    with file:
        fill(file)
        file.flush()
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno in _DATA_LOST:  # Any other means that this file system does not sync.
                raise


def _sync_folder(folder: Path) -> None:
    """Puts the new name on the disk, which must come before an older checkpoint is removed."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _temporary_name(folder: Path) -> Path:
    return folder / f"{_host_prefix()}{os.getpid()}-{secrets.token_hex(6)}.tmp"


def _sweep(folder: Path) -> None:
    """Removes the temporary files that killed processes have left."""
    names = []
    with suppress(OSError):
        names = os.listdir(folder)
    for path in (folder / name for name in names if name.startswith(_PREFIX) and name.endswith(".tmp")):
        with suppress(OSError):
            if _owner_is_gone(path) or time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def _owner_is_gone(path: Path) -> bool:
    if owner := re.match(rf"{re.escape(_host_prefix())}(\d{{1,9}})-", path.name):
        try:
            os.kill(int(owner[1]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _discard(path: Path) -> int:
    """Removes a file if it can, and returns the bytes that this frees."""
    try:
        size = path.lstat().st_size
        path.unlink()
    except OSError:
        return 0
    return size


def _host_prefix() -> str:
    return f"{_PREFIX}{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"
