"""Tells what a checkpoint file is, without unpickling it or reading its tensors."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

import torch

FileKind = Literal["missing", "damaged", "unknown", "foreign", "weights", "whole"]
_ZIP = b"PK\x03\x04"


def kind_of(path: Path) -> FileKind:
    """Tells what a file is. It is "unknown" if we cannot judge: a folder, a bare pickle, or unreadable."""
    if not os.path.exists(path):
        return "missing"
    if not path.is_file():
        return "unknown"
    try:
        with path.open("rb") as file:
            start = file.read(512)
            if not start.startswith(_ZIP):
                # A crash of the host can leave a file of the right length that holds only zeros.
                if _ZIP.startswith(start) or not any(start):
                    return "damaged"
                return "unknown" if start.startswith(b"\x80") else "foreign"
            file.seek(0)
            try:
                reader = torch.PyTorchFileReader(file)
                pickled = reader.get_record("data.pkl")
            except (RuntimeError, OSError):  # In a short file, torch seeks to before the start.
                if not _has_index(path):
                    return "damaged"
                return "unknown" if b"/data.pkl" in start else "foreign"
    except OSError:
        return "unknown"
    if b"pytorch-lightning_version" not in pickled:
        return "foreign"
    return "whole" if b"optimizer_states" in pickled else "weights"


def newest_valid(beside: Path, for_training: bool) -> Path | None:
    """Returns the newest other checkpoint in a file's folder that is complete, and has all that the run needs."""
    wanted = ("whole",) if for_training else ("whole", "weights")
    dated = []
    for path in {*beside.parent.glob("*.ckpt"), *(beside.parent.glob(f"*{beside.suffix}") if beside.suffix else ())}:
        with suppress(OSError):
            if path.resolve() != beside.resolve() and not path.name.startswith("."):
                dated.append((path.stat().st_mtime_ns, path))
    return next((path for _, path in sorted(dated, reverse=True) if kind_of(path) in wanted), None)


def pickle_in(file: Path | IO[bytes]) -> bytes:
    """Returns the pickle in one of torch's archives, unread. It holds all but the tensors' values."""
    with zipfile.ZipFile(file) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))


def blocking_classes(path: Path) -> list[str]:
    """Returns what ``weights_only=True`` refuses in this file."""
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except Exception:  # It is not a file of torch's that can be read.
        return []


def _has_index(path: Path) -> bool:
    """Tells whether it ends as a zip archive with no comment does."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 22))
        return file.read(4) == b"PK\x05\x06"
