"""Reads a batch's samples again, in the replay's sandbox, to learn what only a worker has seen."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from lightning_safe.core.samples import Samples
from lightning_safe.replay import engine, sandbox
from lightning_safe.replay.step import MEMORY

Result = TypeVar("Result")
SECONDS = 5.0


def attempt(function: Callable[[], Result]) -> Result | None:
    """Runs a function in the sandbox. Returns its result, or ``None`` if it raises, crashes or takes too long."""
    outcome = engine.run(function, time.monotonic() + SECONDS - engine.GRACE_SECONDS, MEMORY, is_from_gpu=False)
    return None if isinstance(outcome, str) else outcome


def those_that(samples: Samples, holds: Callable[[Any], bool]) -> list[Any]:
    """Reads the samples again, and returns the keys of those for which ``holds`` is true."""

    def search() -> list[int]:
        return [row for row, key in enumerate(samples.keys) if holds(samples.read(key))]

    return [samples.keys[row] for row in (attempt(search) if samples.one_by_one else None) or ()]


def that_crashes(samples: Samples) -> list[Any]:
    """Finds, by bisection, the first key whose reading ends a process. Returns a list of it, or an empty one."""
    deadline = time.monotonic() + SECONDS

    def crashes(keys: Sequence[Any]) -> bool:
        def read() -> bool:
            for key in keys:
                with suppress(Exception):
                    samples.read(key)
            return True

        try:
            return not sandbox.run_in_sandbox(read, max(0, deadline - time.monotonic()), MEMORY)
        except sandbox.NoAnswer:
            if time.monotonic() >= deadline:
                raise TimeoutError from None
            return True

    if not (sandbox.can_fork() and samples.one_by_one):
        return []
    keys = list(samples.keys)
    with suppress(OSError):
        while len(keys) > 1:
            half = len(keys) // 2
            keys = keys[:half] if crashes(keys[:half]) else keys[half:]
        # If no other sample can be read there either, the sandbox itself may be why.
        others = [key for key in samples.keys if key != keys[0]][:3]
        if crashes(keys) and not (others and all(crashes([key]) for key in others)):
            return keys
    return []
