"""Three ways to wait: for a condition, for a call that may never return, and between the calls of a thread."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import TypeVar

from lightning_safe.core import interpreter
from lightning_safe.distributed import timeouts

Result = TypeVar("Result")
_LONGEST_PAUSE = 0.02


def wait_until(condition: Callable[[], object], seconds: float, gives_up: Callable[[], object] = bool) -> bool:
    """Polls a condition, and returns whether it came true in time. The pauses grow, so a short wait ends promptly.

    Args:
        gives_up: Ends the wait early. It is asked only after 0.1 s, so that it costs a short wait nothing.
    """
    started = monotonic()
    while not condition():
        waited = monotonic() - started
        if waited >= seconds or (waited > 0.1 and gives_up()):
            return False
        sleep(min(waited / 8, _LONGEST_PAUSE))
    return True


def within(seconds: float, function: Callable[[], Result]) -> Result | None:
    """Calls a function in a thread and returns its result, or ``None`` if it fails or is not back in time.

    It is for calls with no time limit of their own, such as a request to a frozen store or a write to a full pipe.
    """
    results: list[Result] = []

    def call() -> None:
        with suppress(RuntimeError, ValueError, OSError):
            results.append(function())

    thread = threading.Thread(target=call, name="lightning-safe-call", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread from an exit handler.
        call()
    else:
        thread.join(seconds)
    return results[0] if results else None


class Ticker:
    """Calls a function from a daemon thread, with a pause before each call, until it is stopped.

    Args:
        ends_on: The errors of ``tick`` that end the thread quietly.
    """

    def __init__(self, name: str, pause: float, tick: Callable[[], None], *ends_on: type[Exception]) -> None:
        self.stopped, self.pause = threading.Event(), pause
        self._running = threading.Lock()  # Unlike a wait for an event, a wait for this makes no object.
        self._running.acquire()
        arguments = tick, ends_on
        self._thread = threading.Thread(target=self._loop, args=arguments, name=f"lightning-safe-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, seconds: float | None = timeouts.JOIN) -> None:
        """Ends the thread, and waits so long for a call that is under way. ``tick`` itself may call this."""
        self.stopped.set()
        with suppress(RuntimeError):  # It has been stopped before.
            self._running.release()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _loop(self, tick: Callable[[], None], ends_on: tuple[type[Exception], ...]) -> None:
        with suppress(*ends_on):
            while not self._running.acquire(True, self.pause):
                interpreter.put_off_collections()
                try:
                    tick()
                finally:
                    interpreter.restore()
