"""Makes a blocked collective raise. A rank that waits in gloo ignores signals and ``destroy_process_group``."""

import os
import socket
import stat
from collections.abc import Collection
from contextlib import suppress

import torch.distributed as dist

from lightning_safe import torch_internals

# A descriptor and its inode: the number alone may be given to another file later.
Socket = tuple[int, int]


def open_sockets() -> frozenset[Socket]:
    """None can be listed on Windows."""
    found = set()
    with suppress(OSError):
        for name in os.listdir("/dev/fd"):
            with suppress(OSError):
                if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                    found.add((int(name), status.st_ino))
    return frozenset(found)


def shut_down(sockets: Collection[Socket]) -> None:
    """Ends the TCP connections among these, except the store's, which still has to carry the news."""
    store_port = int(os.environ.get("MASTER_PORT", 0))
    for descriptor, _ in open_sockets().intersection(sockets):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
            if is_tcp and store_port not in (connection.getsockname()[1], connection.getpeername()[1]):
                connection.shutdown(socket.SHUT_RDWR)


def abort_nccl() -> None:
    """Stops NCCL's kernels; the next collective then raises. The groups stay registered so that there is a next one."""
    for group in torch_internals.process_groups():
        if "nccl" in dist.get_backend(group):
            with suppress(RuntimeError):
                group.abort()
