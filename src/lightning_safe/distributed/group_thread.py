"""Threads that outlive a run, and end with the process group or the program."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress

from lightning_safe.distributed import timeouts
from lightning_safe.distributed.process_group import GroupState

_stops: set[Callable[[], None]] = set()


def start(group: GroupState, name: str, tick: Callable[[], None]) -> None:
    """Calls ``tick`` four times a second, in place of any thread of that name."""
    stop(group, name)
    group.threads[name] = repeat(name, tick, lambda: group.is_current)


def repeat(name: str, tick: Callable[[], None], is_needed: Callable[[], bool] = lambda: True) -> Callable[[], None]:
    """Returns the function that stops the thread."""
    stopped = threading.Event()

    def loop() -> None:
        while not stopped.wait(timeouts.TICK):
            # The user may destroy the group, and the store may go away, at any moment.
            with suppress(RuntimeError, ValueError, TypeError, KeyError):
                if not is_needed():
                    break
                tick()
        _stops.discard(end)

    def end() -> None:
        stopped.set()
        thread.join(timeouts.JOIN)

    thread = threading.Thread(target=loop, name=f"lightning-safe-{name}", daemon=True)
    thread.start()
    _stops.add(end)
    return end


def stop(group: GroupState, name: str) -> None:
    if end := group.threads.pop(name, None):
        end()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside torch when the interpreter shuts down aborts the process.

    It is registered at import so that it runs late: after ``destroy_process_group``, which may hang.
    """
    for end in list(_stops):
        end()
