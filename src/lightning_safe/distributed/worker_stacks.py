"""Asks a loader's worker, which is another process, where it is."""

import faulthandler
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from lightning_safe.core import scoped, torch_internals
from lightning_safe.core.frames import Line, recorded, user_place

_SECONDS = 1.0
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_answers: list[int] = []
_asking = threading.Lock()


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


def awaited(lines: Iterable[Line]) -> str:
    """If these calls wait for a worker, says which and where it is."""
    iterators = (line.frame.f_locals.get("self") for line in lines if line.function == "_next_data")
    if not (worker := next(filter(None, map(torch_internals.awaited_worker, iterators)), None)):
        return ""
    number, process = worker
    with _asking, suppress(OSError, ValueError, IndexError):  # The worker or the run may end at any moment.
        if place := _ask(process, _answers[0]):
            return f"the loader's worker {number}, which is at {place}"
    return f"the loader's worker {number} (process {process})"


def _ask(process: int, answers: int) -> str:
    _read(answers)  # What came too late for an earlier question.
    os.kill(process, signal.SIGURG)
    deadline, text = time.monotonic() + _SECONDS, ""
    while "in _worker_loop" not in text and time.monotonic() < deadline:
        time.sleep(0.02)
        text += _read(answers)
    # The frames beyond the worker's loop are those of the fork.
    calls = text.partition("in _worker_loop")[0].rpartition("most recent call first")[2]
    frames = [{"filename": file, "line": int(line), "name": name} for file, line, name in _FRAME.findall(calls)]
    return user_place(recorded(frames))


def _read(answers: int) -> str:
    with suppress(BlockingIOError):
        return os.read(answers, 2**20).decode(errors="replace")
    return ""
