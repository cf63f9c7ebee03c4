"""Keeps the stand-in GPU busy for as long as a test wants. It needs the queue of the `standin_nccl` fixture."""

import ctypes
import threading
import time

from tests.support.programs import LIMIT

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_sleep = _KERNEL(lambda seconds: time.sleep(ctypes.c_double.from_address(seconds).value))


def queue_work(seconds):
    """Gives the GPU work that lasts so long, and returns at once."""
    ctypes.CDLL(None).enqueue(_sleep, ctypes.byref(ctypes.c_double(seconds)), ctypes.c_size_t(8))


class BusyGPU:
    """If the host waits for the GPU between `occupy` and `release`, it goes on after a while, and `waits` counts it."""

    def __init__(self):
        self.waits, self._is_free = 0, threading.Semaphore(0)
        self._kernel, self._is_busy = _KERNEL(self._run), False

    def occupy(self):
        self._is_busy = True
        ctypes.CDLL(None).enqueue(self._kernel, b"", ctypes.c_size_t(0))

    def release(self):
        if self._is_busy:
            self._is_busy = False
            self._is_free.release()
        ctypes.CDLL(None).drain()

    def _run(self, _):
        if not self.waits and not self._is_free.acquire(timeout=LIMIT / 24):
            self.waits += 1
