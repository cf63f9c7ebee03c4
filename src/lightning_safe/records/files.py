"""Writes and reads the files of records. Each line is one JSON object, and docs/records.md gives the format."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from time import time
from typing import Any

import platformdirs

FORMAT = 1
_MOST_BYTES = 64 * 2**20
# A small record counts as this much, so that the folder is always quick to list.
_LEAST_BYTES = 128 * 2**10
# A run writes at least once a minute, so a record that is older belongs to none.
QUIET_SECONDS = 300


def heartbeat_seconds(age: float) -> float:
    """Returns the time between two heartbeats of a run that is so many seconds old."""
    return min(math.sqrt(age) / 10, 60)


def folder() -> Path:
    home = os.environ.get("LIGHTNING_SAFE_HOME") or platformdirs.user_state_dir("lightning-safe")
    return Path(os.path.expanduser(home), "jobs")


def records() -> list[Path]:
    """Returns the files of all jobs, the latest to start first."""
    return sorted(folder().glob(f"{'[0-9]' * 8}-{'[0-9]' * 6}-*.jsonl"), reverse=True)


def create(**header: Any) -> Path:
    """Makes a record that only its owner can read, and deletes the oldest ones beyond the limit."""
    _prune()
    folder().mkdir(0o700, parents=True, exist_ok=True)
    path = folder().absolute() / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{os.getpid()}.jsonl"
    path.touch(0o600, exist_ok=False)
    append(path, "job", format=FORMAT, **header)
    return path


def _prune() -> None:
    total = 0
    for path in records():
        with suppress(OSError):  # Another job may be pruning too.
            status = path.stat()
            total += max(status.st_size, _LEAST_BYTES)
            if total > _MOST_BYTES - _LEAST_BYTES and time() - status.st_mtime > QUIET_SECONDS:
                path.unlink()


def append(path: Path | None, kind: str, /, **fields: Any) -> None:
    """Adds an entry in one write, if the file is there and takes it. A torn last line is ended first."""
    if path is None:
        return
    line = json.dumps({"kind": kind, "time": round(time(), 2), **fields}, default=str).encode() + b"\n"
    with suppress(OSError):
        file = os.open(path, os.O_RDWR | os.O_APPEND)
        try:
            is_torn = os.lseek(file, 0, os.SEEK_END) and os.lseek(file, -1, os.SEEK_END) and os.read(file, 1) != b"\n"
            os.write(file, b"\n" + line if is_torn else line)
        finally:
            os.close(file)


def entries(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the entries of a file, and passes over torn lines."""
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                if isinstance(entry := json.loads(line), dict) and "kind" in entry:
                    yield entry
