"""Threads that outlive a run, and end with the process group or the program."""

import atexit
import weakref
from collections.abc import Callable
from contextlib import suppress

from lightning_safe.distributed import timeouts
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.waiting import Ticker

# A thread holds its ticker for as long as it runs.
_tickers: "weakref.WeakSet[Ticker]" = weakref.WeakSet()


def start(group: GroupState, name: str, tick: Callable[[], None]) -> None:
    """Calls ``tick`` four times a second, in place of any thread of that name."""
    stop(group, name)
    group.threads[name] = repeat(name, tick, lambda: group.is_current)


def repeat(name: str, tick: Callable[[], None], is_needed: Callable[[], bool] = lambda: True) -> Callable[[], None]:
    """Calls ``tick`` from a thread for as long as it is needed. Returns the function that stops the thread."""

    def tick_if_needed() -> None:
        # The user may destroy the group, and the store may go away, at any moment.
        with suppress(RuntimeError, ValueError, TypeError, KeyError):
            tick() if is_needed() else ticker.stop()

    _tickers.add(ticker := Ticker(name, timeouts.TICK, tick_if_needed))
    ticker.start()
    return ticker.stop


def stop(group: GroupState, name: str) -> None:
    if end := group.threads.pop(name, None):
        end()


@atexit.register
def _stop_all() -> None:
    """Stops all these threads. One that is inside torch when the interpreter shuts down aborts the process.

    It is registered at import so that it runs late: after ``destroy_process_group``, which may hang.
    """
    for ticker in list(_tickers):
        ticker.stop()
