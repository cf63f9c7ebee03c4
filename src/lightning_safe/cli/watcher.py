"""Waits beside the program that `run` has become, and reports its native crash."""

import os
import select
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from lightning_safe.core import frames
from lightning_safe.core.reporting import Reporter
from lightning_safe.findings import Finding
from lightning_safe.records import crashes, files, reader

# By the start of faulthandler's name for each.
_SIGNALS = {"Segm": "SIGSEGV", "Abor": "SIGABRT", "Bus ": "SIGBUS", "Floa": "SIGFPE", "Ille": "SIGILL"}


def watch(program: int, folder: str) -> None:
    """Returns when the program has ended, and all has been said."""

    def read(name: str) -> str:
        return file.read_text(errors="surrogateescape") if (file := Path(folder, name)).exists() else ""

    try:
        _wait_for_end(program)
        ending, stacks = read(crashes.ENDING), read(crashes.STACKS)
        if stacks and ending != "finished":
            _report(stacks, [path for path in map(Path, read(crashes.WATCHED).splitlines()) if path.exists()])
        elif not ending:
            crashes.say_if_unwatched(folder)
    finally:
        shutil.rmtree(folder)


def _wait_for_end(program: int) -> None:
    """Wakes at once where it can, since a scheduler kills what is left of a job."""
    with suppress(AttributeError, OSError):
        select.select([os.pidfd_open(program)], [], [])
    with suppress(psutil.Error):
        # Its parent may be reading our stderr to the end before it collects the exit code.
        while psutil.Process(program).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)


def _report(stacks: str, records: list[Path]) -> None:
    title, _, stack = stacks.rpartition("Fatal Python error: ")[2].partition("\n")
    # A library's thread has no stack. The main thread, which comes last, is then likely to have called it.
    threads = stack.partition("Extension modules")[0].strip().split("\n\n")
    own = next((thread for thread in threads if thread.startswith("Current thread")), "")
    lines, name = frames.dumped(own or threads[-1]), _SIGNALS.get(title[:4], title)
    finding = Finding(
        "native-crash",
        f"a process of this job was killed by {name}, in code that is not Python.",
        where=frames.user_place(lines),
        evidence=f"{'confirmed' if own else 'likely'}: the innermost Python call was {lines[0]}." if lines else "",
        fix="look at the library that this line calls. Reinstall it for this torch and NumPy, and check its inputs.",
    )
    if Reporter().wants(finding.id):
        with suppress(OSError):
            print("", own or threads[-1], finding, sep="\n", file=sys.stderr)
        unwell = [path for path in records if reader.read(path)["ending"]["state"] != "finished"]
        if len(unwell) == 1:  # Among the jobs of a sweep, it could be any.
            files.append(unwell[0], "finding", finding=asdict(finding))
            files.append(unwell[0], "ending", state="crashed", error=name, where=finding.where)
