"""Finds out what an idle rank is doing, in its own process and in those that it has started.

That tells a rank that works without getting further, as while it compiles, from one that hangs.
"""

import faulthandler
import math
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from time import monotonic, process_time, sleep, thread_time

import psutil

from lightning_safe.core import loader_internals, scoped, torch_internals
from lightning_safe.core.frames import Line, dumped, user_place
from lightning_safe.core.thread_internals import stack_of
from lightning_safe.distributed import timeouts

# The share of one core above which a process is computing rather than waiting; less if the cores are overbooked.
_BUSY, _BUSY_AT_LEAST = 0.1, 0.025
# More bytes between two readings than a log or the job's record takes.
_TRICKLE = 64 * 2**10
DEBUGGERS = ("bdb", "pydevd", "_pydevd", "debugpy")
# Modules that run while code is compiled or tuned, and not while it is used.
COMPILERS = (
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.codecache", "torch.jit._recursive"),
    *("torch._inductor.runtime.benchmarking", "torch.utils.cpp_extension", "triton.compiler", "triton.testing"),
    *("numba.core.compiler", "jax._src.compiler"),
)
_answers: list[int] = []
_asking = threading.Lock()


class Activity(IntEnum):
    """Says what a rank does while it gets no further."""

    NONE = 0
    # Harms nobody, unless another rank waits for it.
    COMPUTING = 1
    # Worth the wait for every rank: a compiler, a child process or a stream is at work.
    PREPARING = 2


class Meter:
    """Judges what a rank has done since the last reading.

    Only an idle rank is read, since a frame keeps its tensors alive.
    """

    def __init__(self, thread_id: int) -> None:
        self._thread_id, self._bytes = thread_id, 0
        self.restart()

    def restart(self) -> None:
        """Starts a new reading. Call it, like `read`, from the watchdog's thread, whose own time is left out."""
        self._since, self._own = monotonic(), process_time() - thread_time()
        self._helpers = math.inf

    def read(self, is_waiting: bool = False, may_spin: bool = False) -> Activity:
        """Reads the clocks and the stack.

        Args:
            is_waiting: The rank has started a collective that is not over.
            may_spin: It may be waiting for another rank's GPU, which takes a whole core.
        """
        computes, is_helped = self._who_has_computed()
        lines = stack_of(self._thread_id, with_variables=True)
        if _is_in(DEBUGGERS, lines[:8]):
            return Activity.COMPUTING
        # A host that waits for its GPU is busy if, and only if, no other rank can be holding that GPU up.
        if lines[0].function == "synchronize" and _is_in(("torch.cuda",), lines[:1]):
            computes = not may_spin
        # A backward pass is compiled on autograd's thread. Only Linux shows whether a compiler's process is at work.
        compiles = _is_in(COMPILERS, stack_of(None))
        if compiles and (computes or is_helped or sys.platform != "linux"):
            return Activity.PREPARING
        if (iterator := loader_internals.awaited_iterator(lines)) is not None:
            # A stream may have a buffer to fill or an episode to play. One sample of a map-style dataset has not.
            is_stream = loader_internals.is_over_stream(iterator)
            return Activity.PREPARING if is_stream and (computes or is_helped) else Activity.NONE
        if is_waiting:
            return Activity.NONE
        return Activity.PREPARING if is_helped else Activity.COMPUTING if computes and not may_spin else Activity.NONE

    def has_moved_data(self) -> bool:
        """Tells whether this process or a child has written a file or grown since the last call, as in a download."""
        before, self._bytes = self._bytes, 0
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with suppress(psutil.Error, AttributeError):  # Only Linux has these counts.
                self._bytes += process.memory_info().rss
                self._bytes += (counts := process.io_counters()).write_chars + counts.read_bytes
        return abs(self._bytes - before) > _TRICKLE

    def _who_has_computed(self) -> tuple[bool, bool]:
        """Returns whether this process has computed, and whether its children have."""
        since, own, helpers = self._since, self._own, self._helpers
        self.restart()
        overbooked = os.getloadavg()[0] / (os.cpu_count() or 1) if hasattr(os, "getloadavg") else 1.0
        least = (self._since - since) * max(_BUSY / max(overbooked, 1.0), _BUSY_AT_LEAST)
        if self._own - own > least:  # Beside a thread that wants the interpreter's lock, reading /proc takes seconds.
            return True, False
        self._helpers = Tree().seconds_of_helpers() + sum(os.times()[2:4])
        return False, self._helpers - helpers > least


def _is_in(modules: tuple[str, ...], lines: Iterable[Line]) -> bool:
    return any(str(line.frame.f_globals.get("__name__")).startswith(modules) for line in lines)


class Tree:
    """Holds the parent and the CPU time of each process on this machine, at one moment."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = defaultdict(list)
        self._seconds: dict[int, float] = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, IndexError):  # It has just ended.
                fields = status_of(pid := int(folder.name))
                self._children[int(fields[1])].append(pid)
                self._seconds[pid] = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def seconds_of(self, pid: int) -> float:
        """Returns the CPU time of a process and of all that it has started, including those that have ended."""
        return self._seconds.get(pid, 0.0) + sum(map(self.seconds_of, self._children.get(pid, ())))

    def seconds_of_helpers(self) -> float:
        """Returns the CPU time of this process's children, apart from the ranks that Lightning has started."""
        own = {None, os.environ.get("LOCAL_RANK"), _first_local_rank(os.getpid())}
        return sum(self.seconds_of(pid) for pid in self._children[os.getpid()] if _first_local_rank(pid) in own)


def status_of(pid: int) -> list[bytes]:
    """Returns the fields of a process's ``stat`` file that follow its name. The second is its parent."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _first_local_rank(pid: int) -> str | None:
    """Returns a process's ``LOCAL_RANK`` as it was when its program started."""
    with suppress(OSError):
        for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if entry.startswith(b"LOCAL_RANK="):
                return os.fsdecode(entry.partition(b"=")[2])
    return None


@scoped.shared
@contextmanager
def answering_workers() -> Iterator[None]:
    """Has each worker that is forked meanwhile write its stack on SIGURG, which any other process ignores."""
    if sys.platform != "linux":  # Elsewhere workers are spawned, and inherit nothing.
        yield
        return
    answers, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # A worker must not wait if the pipe is full.

    def set_up_in_worker(set_up: Callable[[], None]) -> None:
        set_up()
        faulthandler.register(signal.SIGURG, sink, all_threads=True)

    _answers.append(answers)
    try:
        with scoped.wrapped(*torch_internals.worker_signal_setup(), set_up_in_worker):
            yield
    finally:
        with _asking:
            os.close(_answers.pop())
        os.close(sink)


def awaited_worker(lines: Iterable[Line]) -> str:
    """Says which of a loader's workers these calls wait for, and where it is; or nothing if they wait for none."""
    iterators = (line.frame.f_locals.get("self") for line in lines if line.function == "_next_data")
    if not (worker := next(filter(None, map(torch_internals.awaited_worker, iterators)), None)):
        return ""
    number, process = worker
    with _asking, suppress(OSError, ValueError, IndexError):  # The worker or the run may end at any moment.
        if place := _ask_worker(process, _answers[0]):
            return f"the loader's worker {number}, which is at {place}"
    return f"the loader's worker {number} (process {process})"


def _ask_worker(process: int, answers: int) -> str:
    """Signals a worker, and returns the user's line in the stack that it writes."""
    _read(answers)  # What came too late for an earlier question.
    os.kill(process, signal.SIGURG)
    deadline, text = monotonic() + timeouts.WORKER, ""
    while "in _worker_loop" not in text and monotonic() < deadline:
        sleep(0.02)
        text += _read(answers)
    # The frames beyond the worker's loop are those of the fork.
    calls = text.partition("in _worker_loop")[0].rpartition("most recent call first")[2]
    return user_place(dumped(calls))


def _read(answers: int) -> str:
    with suppress(BlockingIOError):
        return os.read(answers, 2**20).decode(errors="replace")
    return ""
