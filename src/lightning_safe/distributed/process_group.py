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
from lightning_safe.distributed import abort
from lightning_safe.distributed.store import Peers


@dataclass
class GroupState:
    started_ns: int = field(default_factory=time.time_ns)
    earlier_sockets: frozenset[abort.Socket] = field(default_factory=abort.open_sockets)
    own_sockets: frozenset[abort.Socket] = frozenset()
    runs: int = 0

    def connect(self) -> Peers:
        store = torch_internals.default_store().clone()
        store.set_timeout(timedelta(seconds=10))
        return Peers(dist.PrefixStore(store_prefix(), store), dist.get_rank(), dist.get_world_size(), self.runs)

    def break_default_group(self) -> None:
        abort.shut_down(self.own_sockets)

    def break_every_group(self) -> None:
        """Subgroups connect at times that we do not see, so this ends every connection made since the first group."""
        abort.shut_down(abort.open_sockets() - self.earlier_sockets)


_states: "weakref.WeakKeyDictionary[Any, GroupState]" = weakref.WeakKeyDictionary()


def is_initialised() -> bool:
    return dist.is_available() and dist.is_initialized()


def store_prefix() -> str:
    """Under torchrun the store survives a restart of the workers."""
    return f"lightning-safe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def current() -> GroupState:
    """If the user made the group, its sockets are unknown, and a deadlock ends the process instead of raising."""
    if dist.group.WORLD not in _states:
        _states[dist.group.WORLD] = GroupState()
    return _states[dist.group.WORLD]


@contextmanager
def creating_group() -> Iterator[None]:
    state = GroupState()
    # torch 2.9 leaves gloo's flight recorder off. It reads this once, when the first group is made.
    chosen = {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"} & set(os.environ)
    with scoped.variables({} if chosen else {"TORCH_FR_BUFFER_SIZE": "2000"}):
        yield
    if is_initialised():
        state.own_sockets = abort.open_sockets() - state.earlier_sockets
        _states[dist.group.WORLD] = state
