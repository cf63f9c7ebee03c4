"""Follows the ranks that Lightning starts as scripts, so that none outlives a job that has failed.

The parent watches its children, and each child watches its parent. A parent may end well before its children, and by
then its store is gone. So it keeps a file for as long as a run lasts, and leaves it behind only if it is killed or
exits with an error code.
"""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from lightning_safe.distributed import hang_findings, process_group, timeouts
from lightning_safe.distributed.store import Ending
from lightning_safe.distributed.waiting import wait_until, within
from lightning_safe.findings import Finding
from lightning_safe.records import job

_PARENT_VARIABLE = "LIGHTNING_SAFE_PARENT"
_FILE_VARIABLE = "LIGHTNING_SAFE_PARENT_FILE"
_own_file: Path | None = None
_in_run = False
_watcher: threading.Thread | None = None
# Held while a run that has failed is being saved, which has a time limit of its own.
saving = threading.RLock()
# For each run, what tells whether it would save once its step has noticed that a rank has gone.
unsaved_runs: set[Callable[[], bool]] = set()


def has_living_parent() -> bool:
    """Returns whether Lightning started this rank as a script, from a parent that is still there to speak for it."""
    return os.environ.get(_PARENT_VARIABLE) == str(os.getppid())


def exit_with(findings: Iterable[Finding], children: "Children | None" = None) -> NoReturn:
    """Prints the findings and exits with 1 at once. It is for when the main thread cannot be made to raise."""
    findings = list(findings)
    saving.acquire()
    within(1, lambda: job.end_at_once(findings))
    if children is not None:
        children.end_all()
    # Either stream may be closed, or a pipe that nobody reads.
    if sys.stdout is not None:
        within(1, sys.stdout.flush)
    if sys.stderr is not None:
        within(2, lambda: print("", *findings, sep="\n", file=sys.stderr, flush=True))
    os._exit(1)


class Children:
    """Follows the ranks that this process has started. The main thread and the observer's thread share it.

    Attributes:
        running: A run is in progress.
        handling: The last run failed in this process too, which will say why.
        dismissed: Lightning has signalled the children itself, after Ctrl-C or SIGTERM.
        stopping: All ranks have agreed to stop after a signal, and will exit with its code.
    """

    def __init__(self, processes: Sequence["subprocess.Popen[bytes]"], own_rank: int) -> None:
        self.own_rank = own_rank
        self.processes = dict(enumerate(processes, start=own_rank + 1))
        self.running = False
        self._in_rendezvous = False
        self.handling = False
        self.dismissed = False
        self.stopping = False
        self.reported = threading.Event()
        self._announced: set[int] = set()

    @contextmanager
    def during_rendezvous(self) -> Iterator[None]:
        """Counts any exit in the block as a failure.

        Until the ranks have met, even a clean exit means that one will never come.
        """
        self._in_rendezvous = True
        try:
            yield
        finally:
            self._in_rendezvous = False

    def exits(self) -> dict[int, int]:
        """Returns the exit code of each rank that has ended."""
        return {rank: code for rank, process in self.processes.items() if (code := process.poll()) is not None}

    def observe(self) -> bool:
        """Passes a child's end on to the other ranks, and ends the job if it failed. Returns true when that is done."""
        exits = self.exits()
        if self.stopping:
            return True
        if failed := [(code, rank) for rank, code in exits.items() if code or self._in_rendezvous]:
            self._fail(*min(failed))
            return True
        for rank in exits.keys() - self._announced if self.running else ():
            self._announced.add(rank)
            _post(Ending((hang_findings.rank_exited(rank, 0),), finished=rank))
        return len(exits) == len(self.processes)

    def wait(self, seconds: float) -> bool:
        """Waits for all children to end, and returns whether they have."""
        return wait_until(lambda: len(self.exits()) == len(self.processes), seconds)

    def end_all(self, seconds: float = 0.0) -> None:
        """Kills the children, after ``seconds`` in which they can print their own errors, so that ours comes last."""
        self.reported.set()
        if not self.wait(seconds):
            for process in self.processes.values():
                process.kill()
            self.wait(1)
        _remove_file()

    def at_exit(self) -> None:
        """Waits for the children, and exits with 1 if one has failed.

        A job must not exit 0 because its first rank did.
        """
        if self.stopping and self.wait(timeouts.CHILDREN_GRACE):
            _remove_file()
        if self.reported.is_set() or self.dismissed or self.stopping:
            return
        if not self.wait(1):
            _post(Ending((hang_findings.rank_exited(self.own_rank, 0),), finished=self.own_rank))
            self.wait(timeouts.CHILDREN_GRACE + 2)
        if self.wait(0):
            _remove_file()
        if failed := [(code, rank) for rank, code in self.exits().items() if code]:
            code, rank = min(failed)
            self.end_all()
            exit_with(_post(Ending((hang_findings.rank_exited(rank, code),))).findings)

    def _fail(self, code: int, rank: int) -> None:
        ending = _post(Ending((hang_findings.rank_exited(rank, code),)))
        _wait_for_saves()
        started = time.monotonic()
        while time.monotonic() - started < (
            timeouts.CHILDREN_GRACE_WHILE_HANDLING if self.handling else timeouts.CHILDREN_GRACE
        ):
            if self.reported.wait(0.1) or self.dismissed:
                return
        exit_with(ending.findings, self)


def _wait_for_saves() -> None:
    wait_until(lambda: not any(is_unsaved() for is_unsaved in list(unsaved_runs)), timeouts.SAVE)


def _post(ending: Ending) -> Ending:
    """Posts an ending and returns the one that stands, which is a child's own if it had time to give one."""
    with suppress(RuntimeError, ValueError, TypeError):  # The main thread may destroy the group at any moment.
        if process_group.is_initialised():
            return process_group.current().post(ending)
    return ending


def variables_for_children() -> dict[str, str]:
    """Returns the variables that tell a child who its parent is, and where the parent's file is."""
    global _own_file
    with suppress(OSError):  # There is no folder for temporary files.
        _own_file = _own_file or Path(tempfile.gettempdir(), f"lightning-safe-{secrets.token_hex(8)}")
    return {_PARENT_VARIABLE: str(os.getpid()), _FILE_VARIABLE: str(_own_file or "")}


@contextmanager
def running(first_rank: int) -> Iterator[None]:
    """Marks the block as a run, in the parent and in its children. ``first_rank`` is the parent's."""
    global _in_run, _watcher
    if _watcher is None and has_living_parent() and (file := os.environ.get(_FILE_VARIABLE)):
        arguments = (Path(file), first_rank)
        _watcher = threading.Thread(target=_watch_parent, args=arguments, name="lightning-safe-parent", daemon=True)
        _watcher.start()
    _in_run, code = True, 0
    _write_file("")
    try:
        yield
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        _in_run = False
        _write_file(str(code)) if code else _remove_file()


def _remove_file() -> None:
    """Removes the parent's file, because the run has ended well or no child is left to read it."""
    if _own_file is not None:
        with suppress(OSError):
            _own_file.unlink()


def _write_file(text: str) -> None:
    if _own_file is not None:
        with suppress(OSError):
            _own_file.write_text(text)


def _watch_parent(file: Path, rank: int) -> None:
    """Ends this rank once the rank that started it has died in the middle of a run."""
    while has_living_parent():
        time.sleep(timeouts.TICK)
    try:
        code = file.read_text()
        time.sleep(timeouts.ORPHAN_GRACE / 2)  # Every child has read it by then.
        file.unlink(missing_ok=True)
    except OSError:
        return
    _wait_for_saves()
    time.sleep(timeouts.ORPHAN_GRACE / 2)
    if not code:
        exit_with([hang_findings.ranks_vanished([rank], "its process, which started this one, ended during a run.")])
    if _in_run:  # One that has left the run may have exited as the parent did, and be clearing up.
        exit_with([hang_findings.rank_exited(rank, int(code))])
