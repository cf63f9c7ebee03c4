"""A fork copies private memory only. This gives it its own view of the rest: memmaps, shared tensors and locks."""

import ctypes
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MOST_COPIED = 2**28
_MAP_NORESERVE, _MREMAP_TO_ADDRESS = 0x4000, 3
_FAILED = ctypes.c_size_t(-1).value


class _Mapping(NamedTuple):
    size: int
    start: int
    offset: int
    inode: int
    path: str


def unshare() -> None:
    """Afterwards no write to memory reaches a file or another process. What cannot be made private is read-only."""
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
    """Even reading the registers of a GPU or a network card may change it."""
    return path.startswith(("/dev/", "/sys/", "anon_inode:")) and not path.startswith(("/dev/shm/", "/dev/zero"))
