"""Waits beside the program that `run` has become, and reports its native crash."""

import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress

from lightning_safe.records import crashes

# As faulthandler calls them.
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}


def start() -> dict[str, str]:
    """Starts the watcher of this process, and returns the variable by which the program finds it."""
    if os.path.isdir(os.environ.get(crashes.VARIABLE, "").partition(" ")[2]):  # A `run` further out has one.
        return {}
    program, folder = os.getpid(), tempfile.mkdtemp(prefix="lightning-safe-")
    if child := os.fork():
        os.waitpid(child, 0)
        return {crashes.VARIABLE: f"{program} {folder}"}
    try:
        os.setsid()
        if not os.fork():  # The program must not find a child that it has not started.
            _watch(program, folder)
    finally:
        os._exit(0)


def _watch(program: int, folder: str) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # A scheduler sends these to a whole job.
        signal.signal(number, signal.SIG_IGN)
    os.closerange(0, 2)
    os.closerange(3, 2**16)
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(program)
        # Its parent may be reading our stderr to the end before it collects the exit code.
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    try:
        ending, stacks = _read(folder, crashes.ENDING), _read(folder, crashes.STACKS)
        if stacks and ending != "finished":
            _report(stacks, _read(folder, crashes.WATCHED).splitlines())
        elif not ending:
            crashes.say_if_unwatched(folder)
    finally:
        shutil.rmtree(folder)
        sys.stderr.flush()


def _read(folder: str, name: str) -> str:
    with suppress(FileNotFoundError), open(os.path.join(folder, name), errors="surrogateescape") as file:
        return file.read()
    return ""


def _report(stacks: str, records: list[str]) -> None:
    from dataclasses import asdict
    from pathlib import Path

    from lightning_safe.core import frames
    from lightning_safe.core.reporting import Reporter
    from lightning_safe.findings import Finding
    from lightning_safe.records import files, reader

    title, _, stack = stacks.rpartition("Fatal Python error: ")[2].partition("\n")
    lines, name = frames.dumped(stack), _SIGNALS.get(title, title)
    finding = Finding(
        "native-crash",
        f"a process of this job was killed by {name}, in code that is not Python.",
        where=frames.user_place(lines),
        evidence=f"confirmed: the innermost Python call was {lines[0]}." if lines else "",
        fix="look at the library that this line calls. Reinstall it for this torch and NumPy, and check its inputs.",
    )
    if Reporter().wants(finding.id):
        jobs = {path: reader.read(path) for path in map(Path, records) if path.exists()}
        unwell = [path for path, job in jobs.items() if job["ending"]["state"] in ("vanished", "failed")]
        if len(unwell) == 1:  # Among the jobs of a sweep, it could be any.
            files.append(unwell[0], "finding", finding=asdict(finding))
            files.append(unwell[0], "ending", state="crashed", error=name, where=finding.where)
        print("", finding, sep="\n", file=sys.stderr)
