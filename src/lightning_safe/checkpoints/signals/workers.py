"""Keeps a loader's workers alive through a scheduler's SIGTERM, since the run still needs a batch or two."""

import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from lightning_safe.core import scoped, torch_internals

# A worker obeys a SIGTERM after this long, unless its run has had a signal too.
_REPRIEVE_SECONDS = 60.0


@contextmanager
def surviving_sigterm() -> Iterator[Callable[[], None]]:
    """Covers the workers that start inside the block. Gives a function that tells them that the run has a signal."""
    # Lightning handles signals only in the main thread.
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    # Each pipe is a flag that is set by writing to it, and that reaches a worker however it is started.
    (is_needed, need), (is_over, end) = multiprocessing.Pipe(duplex=False), multiprocessing.Pipe(duplex=False)
    reprieve = _Reprieve(is_needed, is_over)

    def keep_workers() -> None:
        if not is_needed.closed and not is_needed.poll():
            need.send_bytes(b"")

    with need, end, is_over, is_needed:
        try:
            with (
                scoped.wrapped(*torch_internals.worker_signal_setup(), reprieve.set_up_in_worker),
                torch_internals.sent_to_new_workers(reprieve),
            ):
                yield keep_workers
        finally:
            end.send_bytes(b"")


class _Reprieve:
    """Replaces torch's SIGTERM handler in a worker. A fork inherits the patch, and unpickling applies it."""

    def __init__(self, is_needed: Connection, is_over: Connection) -> None:
        self._is_needed, self._is_over = is_needed, is_over

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        module, name = torch_internals.worker_signal_setup()
        setattr(module, name, functools.partial(self.set_up_in_worker, getattr(module, name)))
        torch_internals.outlive_fork_server(_has_parent)

    def set_up_in_worker(self, set_up: Callable[[], None]) -> None:
        set_up()
        try:
            is_done = torch_internals.worker_shutdown_event()
        except (AttributeError, KeyError):  # Another library's worker, which keeps torch's handler.
            return
        _on_sigterm(lambda: self._exit(is_done))

    def _exit(self, loader_is_done: Any) -> None:
        # A loader sets its event before it ends its workers with SIGTERM, which torch answers with exit code 0.
        deadline = time.monotonic() + _REPRIEVE_SECONDS
        while _has_parent() and not (loader_is_done.is_set() or self._is_over.poll(0.05)):
            if time.monotonic() > deadline and not self._is_needed.poll():
                os._exit(128 + signal.SIGTERM)
        os._exit(0)


def _on_sigterm(action: Callable[[], None]) -> None:
    """Runs the action in a thread, also if the main thread is stuck in compiled code, where no handler runs."""

    def handler(*_: object) -> None:  # Another library may take the wakeup descriptor.
        threading.Thread(target=action, daemon=True).start()

    def watch() -> None:
        while numbers := os.read(woken, 64):
            if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is handler:
                action()

    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    signal.signal(signal.SIGTERM, handler)
    threading.Thread(target=watch, daemon=True).start()


def _has_parent() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive()
