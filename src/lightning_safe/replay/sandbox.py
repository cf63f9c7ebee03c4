"""Runs the user's code again where it can do no harm, and for no longer than it is allowed."""

import functools
import gc
import math
import mmap
import os
import pickle
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from lightning_safe.replay import forking, syscalls

Result = TypeVar("Result")

_THREAD = "lightning-safe-replay"
# Python's audit events, by prefix.
_REACHING_OUT = ("socket.", "subprocess.", "os.system", "os.exec", "os.fork", "os.posix_spawn", "os.spawn", "os.kill")
_WRITING = (
    *("shutil.", "sqlite3.connect", "os.remove", "os.rename", "os.rmdir", "os.truncate", "os.mkdir", "os.link"),
    *("os.symlink", "os.chmod", "os.chown", "os.utime", "os.setxattr"),
)


class NoAnswer(Exception):
    """Says that the function in the sandbox gave no result, and why."""


class TooLarge(NoAnswer):
    """Says that the function in the sandbox has run out of its time or its memory."""


def can_fork() -> bool:
    return sys.platform == "linux"


def run_in_sandbox(
    function: Callable[[], Result], seconds: float, memory: int, longest_wait: float = math.inf
) -> Result:
    """Returns what the function returns, or raises `NoAnswer`. If the system refuses a fork, that is an `OSError`."""
    return _in_a_fork(function, seconds, memory, longest_wait) if can_fork() else _in_a_thread(function, seconds)


def _in_a_fork(function: Callable[[], Result], seconds: float, memory: int, longest_wait: float) -> Result:
    def in_the_child() -> NoReturn:
        try:
            _seal(writer.fileno(), memory)
            writer.write(pickle.dumps(function()))
        finally:
            os._exit(0)

    ends = os.pipe()
    with (
        open(ends[0], "rb", 0) as reader,
        open(ends[1], "wb", 0) as writer,
        forking.child_running(in_the_child) as child,
    ):
        writer.close()
        waiting = select.poll()
        waiting.register(reader, select.POLLIN)
        deadline, before = time.monotonic() + seconds, None
        while not waiting.poll(max(0, min(deadline - time.monotonic(), longest_wait)) * 1000):
            if time.monotonic() >= deadline:
                raise TooLarge("it did not finish in time")
            if (asleep := _asleep_after(child)) and asleep == before:
                raise NoAnswer("it waits for a thread or a process")
            before = asleep
        if not (answer := reader.read(2**16)):
            raise TooLarge("its process died, as it does past its memory bound or on a write that it cannot contain")
    result: Result = pickle.loads(answer)
    return result


def _asleep_after(process: int) -> list[str]:
    """Returns the processor time that a sleeping process has had; nothing if it is running."""
    state, *figures = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return figures[10:12] if state == "S" else []


def _seal(keep: int, memory: int) -> None:
    """Cuts this forked process off from the terminal, the logs, the other ranks, shared memory and the disk."""
    import resource

    gc.freeze()  # Collecting an inherited CUDA object would call into the parent's context.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    forking.unshare()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, *map(int, os.listdir("/proc/self/fd"))} - {keep, nowhere}:
        os.dup2(nowhere, descriptor)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + memory if ceiling < 0 else min(ceiling, mapped + memory), ceiling))
    if syscalls.forbid_side_effects():
        _copy_databases()
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        torch.save = lambda *args, **kwargs: None  # It truncates its file in C++, where no audit hook sees it.
        sys.addaudithook(_refuse_writing)
    sys.addaudithook(_refuse_reaching_out)  # The kernel's own refusal would not say what was refused, or why.


def _copy_databases() -> None:
    """Makes ``sqlite3.connect`` open a copy in memory.

    SQLite raises on a disk that it cannot write to, which would end the step before its fault.
    """
    if (sqlite := sys.modules.get("sqlite3")) is None:
        return
    connect = sqlite.connect

    def connect_to_a_copy(database: Any, *args: Any, **kwargs: Any) -> Any:
        if os.path.isfile(database) and os.path.getsize(database) > forking.MOST_COPIED:
            return connect(database, *args, **kwargs)
        copy = connect(":memory:", *args, **kwargs)
        # A database with a write-ahead log that nobody has open can be read only as immutable.
        for option in "mode=ro", "immutable=1":
            address = f"{Path(os.fsdecode(database)).absolute().as_uri()}?{option}"
            with suppress(sqlite.Error), closing(connect(database if kwargs.get("uri") else address, uri=True)) as real:
                real.backup(copy)
                break
        return copy

    for module in sqlite, sqlite.dbapi2:
        vars(module)["connect"] = connect_to_a_copy


def _refuse_reaching_out(event: str, _: tuple[Any, ...]) -> None:
    if event.startswith(_REACHING_OUT):
        raise PermissionError(f"the step calls {event}, which a replay must not repeat")


def _refuse_writing(event: str, arguments: tuple[Any, ...]) -> None:
    if event.startswith(_WRITING) or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)):
        raise PermissionError(f"the step writes through {event}, which a replay must not repeat")


def _in_a_thread(function: Callable[[], Result], seconds: float) -> Result:
    """Runs the function on a thread that may not write or reach out. It is for Windows and macOS."""
    if any(type(held) is mmap.mmap and not held.closed and not memoryview(held).readonly for held in gc.get_objects()):
        raise NoAnswer("it was not run, as on this system it could write to the program's memmap or shared memory")
    _watch_the_thread()
    results: list[Result] = []
    thread = threading.Thread(target=lambda: results.append(function()), name=_THREAD, daemon=True)
    with torch.random.fork_rng(devices=[]):
        thread.start()
        thread.join(seconds)
    if not results:
        raise NoAnswer("it did not finish in time")
    return results[0]


@functools.cache
def _watch_the_thread() -> None:
    """Adds the audit hook that guards the replay's thread. It runs once, since such a hook cannot be removed."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event.startswith(("open", *_WRITING, *_REACHING_OUT)) and threading.current_thread().name == _THREAD:
            _refuse_writing(event, arguments)
            _refuse_reaching_out(event, arguments)

    sys.addaudithook(refuse)
