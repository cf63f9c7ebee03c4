"""Shows what the checks did, so that a test of silence can assert that they looked. Each spy calls the real thing."""

import os
from pathlib import Path

import torch.distributed as dist

from lightning_safe.core import torch_internals
from lightning_safe.core.dispatch import Dispatcher
from lightning_safe.distributed import timeouts, watchdog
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
    """Gives a set, which gains the name of each check or repair that is called from now on."""
    names = set()

    def add_listeners(checks, event, *_):
        names.update(method.__self__.name for method in checks.listeners(event))

    spy(Dispatcher, "call", lambda _, method, *__: names.add(method.__self__.name))
    spy(Dispatcher, "emit", add_listeners)
    spy(Dispatcher, "explain", lambda checks, _: add_listeners(checks, "explain"))
    return names


def collectives():
    """Every collective of this process so far, with its group and sizes. It needs TORCH_FR_BUFFER_SIZE on torch 2.9."""
    entries = torch_internals.flight_recorder(nccl=dist.get_backend() == "nccl") if dist.is_initialized() else []
    return [(entry["process_group"][0], entry["profiling_name"], entry["input_sizes"]) for entry in entries]


def impatient():
    """Has the watchdog look for proof after half a second, and say at each tick that it has."""
    timeouts.IDLE, timeouts.TICK = 0.5, 0.1
    watchdog.TICK = timeouts.TICK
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
