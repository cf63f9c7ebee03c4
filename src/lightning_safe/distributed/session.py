"""What we remember of the default process group, which outlives each run."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_safe import scoped, torch_internals
from lightning_safe.distributed import release
from lightning_safe.distributed.board import Board


@dataclass
class Session:
    started_ns: int = field(default_factory=time.time_ns)
    earlier_sockets: frozenset[release.Socket] = field(default_factory=release.open_sockets)
    own_sockets: frozenset[release.Socket] = frozenset()
    runs: int = 0

    def connect(self) -> Board:
        store = torch_internals.default_store().clone()
        store.set_timeout(timedelta(seconds=10))
        return Board(dist.PrefixStore(store_prefix(), store), dist.get_rank(), dist.get_world_size(), self.runs)

    def break_default_group(self) -> None:
        release.shut_down(self.own_sockets)

    def break_every_group(self) -> None:
        """Subgroups connect at times that we do not see, so this ends every connection made since the first group."""
        release.shut_down(release.open_sockets() - self.earlier_sockets)


_sessions: "weakref.WeakKeyDictionary[Any, Session]" = weakref.WeakKeyDictionary()


def store_prefix() -> str:
    """Under torchrun the store survives a restart of the workers."""
    return f"lightning-safe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def current() -> Session:
    """If the user made the group, its sockets are unknown, and a deadlock ends the process instead of raising."""
    if dist.group.WORLD not in _sessions:
        _sessions[dist.group.WORLD] = Session()
    return _sessions[dist.group.WORLD]


@contextmanager
def creating_group() -> Iterator[None]:
    session = Session()
    # torch 2.9 leaves gloo's flight recorder off. It reads this once, when the first group is made.
    chosen = {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"} & set(os.environ)
    with scoped.variables({} if chosen else {"TORCH_FR_BUFFER_SIZE": "2000"}):
        yield
    session.own_sockets = release.open_sockets() - session.earlier_sockets
    _sessions[dist.group.WORLD] = session
