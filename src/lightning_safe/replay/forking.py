"""Forks without the program noticing, and without sharing memory with it.

The program's handlers for a fork or a signal could close its files or count the child. And a fork copies private memory
only, so the child gets its own view of the rest: memmaps, shared tensors and locks.
"""

import ctypes
import functools
import gc
import mmap
import os
import signal
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lightning_safe.core import scoped

MOST_COPIED = 2**28
_MAP_NORESERVE, _MREMAP_TO_ADDRESS = 0x4000, 3
_FAILED = ctypes.c_size_t(-1).value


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
    """Keeps the handlers of ``os.register_at_fork`` from running inside the block."""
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
    """Finds the lists behind ``os.register_at_fork`` by what they hold, since Python has no name for them."""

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
    """Turns off the program's SIGCHLD handler inside the block.

    Afterwards the handler is called once if a child of the program's own has ended meanwhile.
    """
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


class _Mapping(NamedTuple):
    size: int
    start: int
    offset: int
    inode: int
    path: str


def unshare() -> None:
    """Makes this process's shared memory private, or read-only where that is not possible.

    Afterwards no write to memory reaches a file or another process.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = libc.mremap.restype = address
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_long
    libc.mremap.argtypes = address, size, size, number, address
    libc.mprotect.argtypes = address, size, number

    def private(mapping: _Mapping, descriptor: int) -> int:
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
        offset = 0 if descriptor < 0 else mapping.offset
        return int(libc.mmap(None, mapping.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset))

    # A deleted file can still be opened through a descriptor.
    links = [link for link in Path("/proc/self/fd").iterdir() if _inode(link)]
    still_open = {os.readlink(link): link for link in links}
    allowance = MOST_COPIED
    for mapping in sorted(_shared_and_writable()):
        view = _FAILED
        if _inode(path := still_open.get(mapping.path, Path(mapping.path))) == mapping.inode:
            with suppress(OSError), path.open("rb") as file:
                view = private(mapping, file.fileno())  # Copy on write, so its size costs nothing.
        if view == _FAILED and mapping.size <= allowance and not _is_device(mapping.path):
            allowance -= mapping.size
            if (view := private(mapping, -1)) != _FAILED:
                ctypes.memmove(view, mapping.start, mapping.size)
        if view != _FAILED:
            view = libc.mremap(view, mapping.size, mapping.size, _MREMAP_TO_ADDRESS, mapping.start)
        if view == _FAILED and libc.mprotect(mapping.start, mapping.size, mmap.PROT_READ):
            raise OSError(ctypes.get_errno(), f"cannot protect {mapping.path}")


def _shared_and_writable() -> Iterator[_Mapping]:
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, access, offset, _, inode, *path = line.split(maxsplit=5)
        if access[1] == "w" and access[3] == "s":
            start, end = (int(bound, 16) for bound in span.split("-"))
            yield _Mapping(end - start, start, int(offset, 16), int(inode), "".join(path))


def _inode(path: Path) -> int | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino if stat.S_ISREG(status.st_mode) else None


def _is_device(path: str) -> bool:
    """Tells whether a mapping is of a device. Even reading the registers of a GPU or a network card may change it."""
    return path.startswith(("/dev/", "/sys/", "anon_inode:")) and not path.startswith(("/dev/shm/", "/dev/zero"))
