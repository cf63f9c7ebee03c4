"""Shows what the checks did, so that a test of silence can assert that they looked. Each spy calls the real thing."""

import functools
import inspect
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_safe.core.options import Options
from lightning_safe.distributed import timeouts, watchdog
from lightning_safe.plugins.builtin import enabled
from tests.support.programs import wait_for


def spy(owner, name, listener):
    """For forked programs only: it is never undone."""
    real = getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = real(*args, **kwargs)
        listener(*args)
        return result

    setattr(owner, name, wrapper)


def checks_that_look():
    """Gives a set, which gains the name of each check or repair that looks at the run from now on.

    A check has looked once an event has made it call something outside its own file. One that returns at once has not.
    """
    names = set()
    for cls in enabled(Options()):
        for event in cls.events:
            setattr(cls, event, _noting(getattr(cls, event), cls.name, names))
    return names


def _noting(method, name, names):
    def profile(frame, event, called):
        is_ours = frame.f_code.co_filename == method.__code__.co_filename
        is_resting = frame.f_code.co_filename.endswith(("builtin.py", "dispatch.py", "spies.py"))
        of_torch = event == "c_call" and isinstance(getattr(called, "__self__", None), torch.Tensor)
        if of_torch or (event == "call" and not is_ours and not is_resting):
            names.add(name)
            sys.setprofile(None)

    @functools.wraps(method)
    def wrapper(*args):
        if name in names:
            return method(*args)
        sys.setprofile(profile)
        try:
            result = method(*args)
            return list(result) if inspect.isgenerator(result) else result
        finally:
            sys.setprofile(None)

    return wrapper


def impatient():
    """Has the watchdog look for proof after half a second, and say at each tick that it has."""
    timeouts.IDLE, timeouts.TICK = 0.5, 0.1
    spy(watchdog.Watchdog, "look", lambda dog, _: dog._idle.seen_query is None or say(f"rank {dog.peers.rank} looked"))


def say(words):
    os.write(1, f"{words}\n".encode())


def until_every_watchdog_has_looked():
    """Holds this rank back until each has been idle and looked for a deadlock, or has said that it is done."""
    log = Path(os.environ["TESTS_LOG"])
    start = len(log.read_bytes())

    def has_looked(rank):
        text = log.read_bytes()
        return f"rank {rank} looked".encode() in text[start:] or f"rank {rank} is done".encode() in text

    assert wait_for(lambda: all(map(has_looked, range(dist.get_world_size() if dist.is_initialized() else 1))))
