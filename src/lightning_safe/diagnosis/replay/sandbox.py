"""Runs the user's code again where it can do no harm, and for no longer than it is allowed."""

import builtins
import gc
import io
import os
import pickle
import select
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

_REFUSED = (
    *("socket.", "subprocess.", "os.system", "os.exec", "os.fork", "os.posix_spawn", "os.kill"),
    *("shutil.", "os.remove", "os.rename", "os.rmdir", "os.truncate"),
)


def can_fork() -> bool:
    return sys.platform == "linux"


def run_in_sandbox(function: Callable[[], Result], seconds: float, memory: int) -> Result | None:
    """Returns what the function returns, or ``None`` if it overran a bound or died."""
    return _in_a_fork(function, seconds, memory) if can_fork() else _in_a_thread(function, seconds)


def _in_a_fork(function: Callable[[], Result], seconds: float, memory: int) -> Result | None:
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads; a child that hangs is killed below.
        child = os.fork()
    if child == 0:
        try:
            _seal(writer, memory)
            os.write(writer, pickle.dumps(function()))
        finally:
            os._exit(0)
    os.close(writer)
    try:
        waiting = select.poll()
        waiting.register(reader, select.POLLIN)
        answer = os.read(reader, 2**16) if waiting.poll(seconds * 1000) else b""
    finally:
        os.close(reader)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return pickle.loads(answer) if answer else None


def _seal(keep: int, memory: int) -> None:
    """Cuts this forked process off from the terminal, the logs, the other ranks and the disk."""
    import resource

    gc.disable()  # Collecting an inherited CUDA object would call into the parent's context.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {keep, nowhere}:
        os.dup2(nowhere, descriptor)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + memory if ceiling < 0 else min(ceiling, mapped + memory), ceiling))
    real_open = io.open

    def open_without_writing(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = not set(mode).isdisjoint("wax+")
        return real_open(os.devnull if writes else file, mode.replace("x", "w"), *args, **kwargs)

    def refuse(event: str, _: object) -> None:
        if event.startswith(_REFUSED):
            raise PermissionError(f"the step calls {event}, which a replay must not repeat")

    builtins.open = io.open = open_without_writing
    torch.save = lambda *args, **kwargs: None  # It opens its file in C++.
    sys.addaudithook(refuse)


def _in_a_thread(function: Callable[[], Result], seconds: float) -> Result | None:
    results: list[Result] = []
    thread = threading.Thread(target=lambda: results.append(function()), name="lightning-safe-replay", daemon=True)
    with torch.random.fork_rng(devices=[]):
        thread.start()
        thread.join(seconds)
    return results[0] if results else None
