"""Finds where checkpoints go, and whether they can be written there. Nothing here creates a folder."""

import functools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fsspec.core import strip_protocol
from fsspec.utils import get_protocol


class Plan(NamedTuple):
    """Describes the files that one callback is going to write.

    Attributes:
        files: How many it will add to the folder at most, counting the one that is written before an old one goes.
        is_certain: False if it saves by the clock, so that the run may end first.
    """

    folder: Path
    files: int
    weights_only: bool
    is_certain: bool


def local_path(path: object) -> Path | None:
    """Reads a path as Lightning does, with ``~`` and ``file://``. Returns ``None`` for a URL or a stream."""
    if not isinstance(path, str | os.PathLike):
        return None
    return _parse_absolute(text) if os.path.isabs(text := str(path)) else _parse(text)


def _parse(text: str) -> Path | None:
    return Path(strip_protocol(text)) if get_protocol(text) in ("file", "local") else None


# Several repairs read the path of each save. A relative one depends on the working folder, and is not cached.
_parse_absolute = functools.lru_cache(maxsize=16)(_parse)


def name_of(path: object) -> str:
    """Spells a local path in one way, and leaves a URL as it is."""
    return str(local_path(path) or path)


def why_unwritable(folder: Path) -> str | None:
    nearest = _nearest(folder)
    if not os.path.isdir(nearest):
        return f"{nearest} is not a folder"
    if os.access(nearest, os.W_OK | os.X_OK):
        return None
    if nearest == folder and any(os.access(path, os.W_OK) for path in folder.glob("*.ckpt")):
        return None  # It may be meant to be written in place.
    try:  # A network file system may allow what its modes forbid.
        descriptor, trial = tempfile.mkstemp(dir=nearest)
    except OSError as error:
        return f"creating a file in {nearest} gave: {error.strerror}"
    with suppress(OSError):  # A bucket may allow no delete.
        os.close(descriptor)
        os.unlink(trial)
    return None


def free_space(folder: Path) -> int | None:
    """Returns the free bytes, or ``None`` if the file system does not say, as with a mounted bucket."""
    try:
        usage = shutil.disk_usage(_nearest(folder))
    except OSError:
        return None
    return usage.free if usage.total else None


def has_room(beside: str, files: int) -> bool:
    """Tells whether the disk has room for so many more files of this one's size. True if that is not known."""
    path = local_path(beside)
    if path is None or (free := free_space(path.parent)) is None:
        return True
    try:
        return free >= files * path.stat().st_size
    except OSError:
        return True


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))
