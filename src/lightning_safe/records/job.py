"""Opens the record of this process when it is first needed, and writes its ending."""

import os
import platform
import sys
import time as clocks
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.util import Finalize
from pathlib import Path
from time import time
from typing import Any

import psutil

from lightning_safe import __version__
from lightning_safe.core.frames import unwound, user_place
from lightning_safe.findings import Finding
from lightning_safe.records import crashes, files
from lightning_safe.records.privacy import public_fields, public_words, without_secrets

_PACKAGES = ("torch", "pytorch_lightning", "lightning", "torch_xla")
_jobs: dict[tuple[int, str | None], "Job"] = {}


def working_folder() -> list[str]:
    with suppress(OSError):
        return [os.getcwd()]
    return []


# Hydra moves to another folder before the first run.
_FIRST_FOLDER = working_folder()


@dataclass
class Job:
    """Holds the path of a record, the moment up to which its time is accounted for, and counts of its runs."""

    path: Path | None
    since: float
    runs: int = 0
    open_runs: int = 0


def current_job() -> Job:
    key = os.getpid(), os.environ.get("LIGHTNING_SAFE_HOME")
    if key not in _jobs:
        job = _jobs[key] = Job(None, time())
        with suppress(Exception):  # The home may be absent, full or read-only, and a test may have mocked `open`.
            job.since, job.path = _process_start(), _create()
            crashes.announce(job.path)
            Finalize(None, _end, (job.path,), exitpriority=0)  # Unlike atexit, it also runs in a pool's worker.
    return _jobs[key]


def _process_start() -> float:
    """Corrects psutil's answer on Linux, where it rests on a boot time in whole seconds."""
    started: float = psutil.Process().create_time()
    if sys.platform == "linux":
        started += time() - clocks.clock_gettime(clocks.CLOCK_BOOTTIME) - psutil.boot_time()
    return started


def _create() -> Path:
    versions = {name: getattr(sys.modules[name], "__version__", "") for name in _PACKAGES if sys.modules.get(name)}
    return files.create(
        command=without_secrets(list(public_words(list(map(str, sys.argv))))),
        folders=list(dict.fromkeys(working_folder() + _FIRST_FOLDER)),
        versions={"lightning_safe": __version__, "python": platform.python_version(), **versions},
        host=platform.node(),
        pid=os.getpid(),
        started=psutil.Process().create_time(),
    )


def _end(path: Path) -> None:
    error = crashes.uncaught_error()
    files.append(path, "ending", state="failed" if error else "finished", **describe(error))


def describe(error: BaseException | None) -> dict[str, Any]:
    """Returns the type and the place of an error. Its text may quote the user's data."""
    return {"error": type(error).__name__, "where": user_place(unwound(error))} if error else {}


def end_at_once(findings: list[Finding]) -> None:
    """Records that we are about to end this process, without its exit handlers."""
    for path in [job.path for (pid, _), job in _jobs.items() if pid == os.getpid()]:
        for finding in findings:
            files.append(path, "finding", finding=without_secrets(public_fields(finding, is_warning=False)))
        files.append(path, "ending", state="failed", error="LightningSafeError", where="")
