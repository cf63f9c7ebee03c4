"""Our threads beside the thread that trains."""

import gc
import threading
import time
import weakref

import pytest
import torch

from lightning_safe.core import interpreter
from lightning_safe.core.thread_internals import stack_of
from lightning_safe.distributed.waiting import Ticker
from tests.support.programs import wait_for


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0001)


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)


def test_a_collection_that_lets_the_thread_move_on_does_not_crash_python(cpu):
    """A plain walk over ``f_back`` ends in SIGSEGV here, on Python 3.11."""

    def program():
        def look(main=threading.get_ident()):  # noqa: B008
            for _ in range(2000):
                Garbage()
                depths.add(len(stack_of(main)))

        gc.set_threshold(10)
        depths, thread = set(), threading.Thread(target=look)
        thread.start()
        while thread.is_alive():
            descend(300)
            descend(3)
        return max(depths), gc.isenabled()

    depth, collects = cpu.run(program).healthy()
    assert depth > 300 and collects


@pytest.mark.parametrize("collects", [False, True])
def test_the_collector_is_left_as_it_was_also_after_an_error(collects):
    gc.enable() if collects else gc.disable()
    try:
        stack_of(None)
        with pytest.raises(KeyError):
            stack_of(1)
        assert gc.isenabled() == collects
    finally:
        gc.enable()


def test_a_stack_keeps_no_tensor_alive():
    def step():
        activations = torch.zeros(1)
        return weakref.ref(activations), stack_of(threading.get_ident())

    tensor, lines = step()
    assert tensor() is None and lines[1].function == "step"


def test_a_ticker_sets_off_no_collection_and_leaves_the_programs_threshold(cpu):
    """A collection finalises the program's objects, and those of Tk abort the process in any thread but their own."""

    def program():
        threads, ticks = [], []
        ticker = Ticker("test", 0.001, lambda: ticks.append(len([[] for _ in range(2000)])))
        ticker.start()
        assert wait_for(lambda: ticks)
        gc.callbacks.append(lambda *_: threads.append(threading.current_thread().name))
        assert wait_for(lambda: len(ticks) > 50)
        seen = set(threads)
        ticker.stop()
        interpreter.put_off_collections()
        gc.set_threshold(123)
        interpreter.restore()
        return seen - {"MainThread"}, gc.get_threshold()[0]

    assert cpu.run(program).healthy() == (set(), 123)
