"""Finds the user's line in a large span, by looking at the stack from a thread. It needs no signal and no timer."""

import _thread
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter, sleep

from lightning_safe.core import interpreter, scoped, torch_internals
from lightning_safe.core.frames import Line, user_place
from lightning_safe.core.thread_internals import stack_of
from lightning_safe.distributed.activity import COMPILERS, DEBUGGERS
from lightning_safe.timing.clock import COMPUTING, LARGE, Clock

# What a stack is doing if a module or a function of these names is in it. The first that fits counts.
_KINDS = {
    "other": DEBUGGERS,
    "compiling": COMPILERS,
    "start-up": ("importlib._bootstrap", "_frozen_importlib"),
    "waiting": ("torch.distributed.distributed_c10d", "_broadcast_sigterm_tensor", "_pre_forward"),
}
# The frames from which a run and a loader's worker start. Beyond them is the line that called `fit`.
_ROOTS = ("_run", "_worker_loop")
# A busy machine makes a look late too, but seldom by so many seconds.
_HELD_UP = 0.05
_pipes: list[tuple[int, int]] = []
_asking = threading.Lock()


def _lines_of(thread: int, is_sharp: bool, late: float = 0.0) -> list[Line]:
    """Returns the calls that a thread is in.

    Python lets another thread in where the running one calls torch, or else after 5 ms. So a shorter stretch of Python
    would have the next line blamed. A sharp look has Python switch threads sooner, and waits for a moment that is
    as random as this thread was late.
    """
    if is_sharp and interpreter.switch_threads_sooner():
        sleep(perf_counter() % max(late, interpreter.USUAL_SWITCH))
    lines = stack_of(thread)
    roots = (depth for depth, line in enumerate(lines) if line.function in _ROOTS and line.in_framework)
    return lines[: next(roots, None)]


class Sampler:
    """Samples the thread that made it.

    Attributes:
        shared_seconds: The time in collectives and in backward passes, where a rank may be waiting for the others.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock, self._thread = clock, threading.get_ident()
        self._last = self._looked = perf_counter()
        self.shared_seconds = 0.0

    def sample(self, pause: float) -> None:
        """Takes one look. One that is very late was held up by a long call, and is taken at once to find that call."""
        clock, now = self._clock, perf_counter()
        seconds, self._last, large = now - self._last, now, max(LARGE * clock.elapsed(), 0.3)
        is_sharp = any(span.seconds > large and span.phase not in (*COMPUTING, "start-up") for span in clock.spans)
        is_sharp &= (late := now - self._looked - pause) < _HELD_UP
        lines = _lines_of(self._thread, is_sharp, late) if is_sharp or clock.current.is_notable() else []
        self._looked = perf_counter()
        if not (lines and (span := clock.current).is_notable()):
            return
        names = [line.module for line in lines] + [line.function for line in lines if line.in_framework]
        kind = next((kind for kind, starts in _KINDS.items() if any(name.startswith(starts) for name in names)), "")
        self.shared_seconds += seconds * (kind == "waiting" or "_engine_run_backward" in names)
        place = "" if kind else _ask_a_worker() if "_try_get_data" in names else user_place(lines)
        if span is clock.current:
            span.samples[kind, place] = span.samples.get((kind, place), 0.0) + seconds


@scoped.shared
@contextmanager
def sampled_workers() -> Iterator[None]:
    """Gives each worker that is forked meanwhile a thread that sleeps until it is asked for the worker's line."""
    if sys.platform != "linux":  # Elsewhere workers are spawned, and inherit nothing.
        yield
        return
    (questions, ask), (answers, answer) = os.pipe(), os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    os.set_blocking(ask, False)

    def serve(worker: int) -> None:
        with suppress(Exception):
            while os.read(questions, 1):
                interpreter.put_off_collections()
                place = user_place(_lines_of(worker, is_sharp=True))
                interpreter.restore()
                if place:
                    os.write(answer, os.fsencode(place) + b"\0")

    def set_up_in_worker(set_up: Callable[[], None]) -> None:
        set_up()
        with suppress(RuntimeError):  # The worker may start no more threads.
            _thread.start_new_thread(serve, (threading.get_ident(),))

    _pipes.append((ask, answers))
    try:
        with scoped.wrapped(*torch_internals.worker_signal_setup(), set_up_in_worker):
            yield
    finally:
        with _asking:
            for end in (*_pipes.pop(), questions, answer):
                os.close(end)


def _ask_a_worker() -> str:
    """Asks whichever worker hears first, and returns the answer to the question before."""
    with _asking, suppress(OSError, IndexError):
        os.write(_pipes[0][0], b"?")
        return os.fsdecode(os.read(_pipes[0][1], 2**16).split(b"\0")[-2])
    return ""
