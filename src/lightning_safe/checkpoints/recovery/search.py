"""Finds a job's checkpoints: their folders through its records, and the files by the stamp inside each."""

import glob
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.core import url_to_fs

from lightning_safe.checkpoints.files import pickle_in
from lightning_safe.checkpoints.folders import local_path
from lightning_safe.records import files, reader

Stamp = dict[str, Any]
_PREFIX = "lightning-safe job "
# A sweep's folder may hold thousands of other jobs' files, and each has to be opened.
_MOST_SIBLINGS = 500


class Found(NamedTuple):
    path: str
    time: float
    stamp: Stamp


def as_text(stamp: Stamp) -> str:
    return _PREFIX + json.dumps(stamp)


def stamp_of(path: object) -> Stamp:
    """Reads a checkpoint's stamp without unpickling it. It is empty if the file has none, or is cut short."""
    with suppress(Exception):  # Each file system has errors of its own.
        system, name = url_to_fs(str(path))
        # A sharded checkpoint is a folder, whose meta.pt is written last.
        name = name if system.isfile(name) else f"{name}/meta.pt"
        with system.open(name) as file:
            pickled = pickle_in(file)
        if b"optimizer_states" in pickled or name.endswith("/meta.pt"):
            return dict(json.loads(re.findall(_PREFIX.encode() + rb"(\{[^}]*\})", pickled)[0]))
    return {}


def checkpoints(folders: Iterable[str], suffixes: set[str], siblings: Iterable[str] = ()) -> Iterator[Found]:
    """Yields the valid, stamped checkpoints in these folders, newest first. ``siblings`` are patterns of more."""
    dated, more = _dated(map(glob.escape, folders), suffixes), _dated(siblings, suffixes)
    for time, path in sorted({*dated, *sorted(more)[-_MOST_SIBLINGS:]}, reverse=True):
        if stamp := stamp_of(path):
            yield Found(path, time, stamp)


def siblings_of(folder: str, version: object) -> str:
    """Returns a pattern for a folder under any version of its logger, and under any date and time of Hydra's."""
    return re.sub(rf"(?<=/)(version_\d+|\d[\d_-]{{7,}}|{re.escape(str(version))})(?=/|$)", "*", glob.escape(folder))


def _dated(patterns: Iterable[str], suffixes: set[str]) -> Iterator[tuple[float, str]]:
    for pattern in {f"{folder.rstrip('/')}/*{suffix}" for folder in patterns for suffix in suffixes}:
        with suppress(Exception):
            system, name = url_to_fs(pattern)
            for path in system.glob(name):
                with suppress(OSError):  # It has just been removed, or is a link that dangles.
                    yield (
                        system.modified(path).timestamp(),
                        path if local_path(pattern) else system.unstrip_protocol(path),
                    )


class History:
    """Reads what the records say of a job's earlier attempts.

    Attributes:
        finished: When the latest attempt finished that did.
        finished_under: The launchers' jobs and restarts under which one did.
        unfinished_since: When the first attempt after that began.
        running: The record of an attempt that has not ended.
    """

    def __init__(self, job: str) -> None:
        self.folders: set[str] = set()
        self.finished, self.unfinished_since = 0.0, math.inf
        self.finished_under: list[object] = []
        self.running: Path | None = None
        for path in reversed(files.records()):
            with suppress(OSError, KeyError, TypeError):
                if job.encode() in path.read_bytes():
                    self._read(path, job)

    def _read(self, path: Path, job: str) -> None:
        is_open = False
        for entry in files.entries(path):
            if entry["kind"] == "checkpoint" and is_open:
                self.folders.add(os.path.dirname(entry["path"]))
            elif entry["kind"] == "attempt" and entry["job"] == job:
                self.folders.update(entry["folders"])
                is_open, self.unfinished_since = not entry["outcome"], min(self.unfinished_since, entry["time"])
                if entry["outcome"] == "finished":
                    self.finished, self.unfinished_since = entry["time"], math.inf
                    self.finished_under.append(entry["launches"])
        if is_open and reader.is_alive(path):
            self.running = path
