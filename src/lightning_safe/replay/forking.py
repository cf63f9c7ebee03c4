"""Forks without the program noticing. Its handlers for a fork or a signal could close its files or count the child."""

import functools
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from lightning_safe.core import scoped


@contextmanager
def child_running(function: Callable[[], NoReturn]) -> Iterator[int]:
    """Gives the id of a process that runs the function, and kills that process at the end of the block."""
    with _without_sigchld():
        # Python warns of other threads; a child that hangs for want of one is killed below.
        with _without_fork_handlers(), scoped.silenced_warnings():
            if (child := os.fork()) == 0:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                function()
        try:
            yield child
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # A program that ignores SIGCHLD has no zombies.
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


@contextmanager
def _without_fork_handlers() -> Iterator[None]:
    registered = [(handlers, handlers.copy()) for handlers in _fork_handlers()]
    for handlers, _ in registered:
        handlers.clear()
    try:
        yield
    finally:
        for handlers, before in registered:
            handlers[:0] = before


@functools.cache
def _fork_handlers() -> list[list[Any]]:
    """The lists behind ``os.register_at_fork``. Python has no name for them, so they are found by what they hold."""

    def marker() -> None: ...

    def holders() -> list[list[Any]]:
        return [holder for holder in gc.get_referrers(marker) if type(holder) is list]

    os.register_at_fork(before=marker, after_in_parent=marker, after_in_child=marker)
    if len(found := holders()) < 3 and gc.get_freeze_count():
        gc.unfreeze()  # What is frozen cannot be searched.
        found = holders()
        gc.freeze()
    return found


@contextmanager
def _without_sigchld() -> Iterator[None]:
    """Afterwards the handler is called once if a child of the program's own has ended meanwhile."""
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        with suppress(ChildProcessError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                signal.raise_signal(signal.SIGCHLD)
