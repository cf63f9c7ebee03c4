"""The ranks that this process started as scripts: how they ended, and that none of them is left behind."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from lightning_safe.distributed import hang_findings, process_group, timeouts
from lightning_safe.distributed.store import Ending
from lightning_safe.distributed.waiting import wait_until, within
from lightning_safe.findings import Finding

PARENT_VARIABLE = "LIGHTNING_SAFE_PARENT"


def has_living_parent() -> bool:
    """Returns whether Lightning started this rank as a script, from a parent that is still there to speak for it."""
    return os.environ.get(PARENT_VARIABLE) == str(os.getppid())


def exit_with(findings: Iterable[Finding], children: "Children | None" = None, code: int = 1) -> NoReturn:
    """Prints the findings and ends the process at once. It is for when the main thread cannot be made to raise."""
    if children is not None:
        children.end_all()
    # Either stream may be closed, or a pipe that nobody reads.
    if sys.stdout is not None:
        within(1, sys.stdout.flush)
    if sys.stderr is not None:
        within(2, lambda: print("", *findings, sep="\n", file=sys.stderr, flush=True))
    os._exit(code)


class Children:
    """Follows the ranks that this process has started. The main thread and the observer's thread share it.

    Attributes:
        running: A run is in progress.
        handling: The last run failed in this process too, which will say why.
        dismissed: Lightning has signalled the children itself, after Ctrl-C or SIGTERM.
        stopping: All ranks have agreed to stop after a signal, and will exit with its code.
    """

    def __init__(
        self, processes: Sequence["subprocess.Popen[bytes]"], own_rank: int, when_gone: Callable[[], None]
    ) -> None:
        self._when_gone = when_gone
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
        self._when_gone()

    def at_exit(self) -> None:
        """Waits for the children, and exits with 1 if one has failed.

        A job must not exit 0 because its first rank did.
        """
        if self.stopping and self.wait(timeouts.CHILDREN_GRACE):
            self._when_gone()
        if self.reported.is_set() or self.dismissed or self.stopping:
            return
        if not self.wait(1):
            _post(Ending((hang_findings.rank_exited(self.own_rank, 0),), finished=self.own_rank))
            self.wait(timeouts.CHILDREN_GRACE + 2)
        if self.wait(0):
            self._when_gone()
        if failed := [(code, rank) for rank, code in self.exits().items() if code]:
            code, rank = min(failed)
            self.end_all()
            exit_with(_post(Ending((hang_findings.rank_exited(rank, code),))).findings)

    def _fail(self, code: int, rank: int) -> None:
        ending = _post(Ending((hang_findings.rank_exited(rank, code),)))
        started = time.monotonic()
        while time.monotonic() - started < (
            timeouts.CHILDREN_GRACE_WHILE_HANDLING if self.handling else timeouts.CHILDREN_GRACE
        ):
            if self.reported.wait(0.1) or self.dismissed:
                return
        exit_with(ending.findings, self)


def _post(ending: Ending) -> Ending:
    """Posts an ending and returns the one that stands, which is a child's own if it had time to give one."""
    with suppress(RuntimeError, ValueError, TypeError):  # The main thread may destroy the group at any moment.
        if process_group.is_initialised():
            return process_group.current().post(ending)
    return ending
