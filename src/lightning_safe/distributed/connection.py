"""Connects to the job's store beside torch, and fails quietly once the store has gone."""

import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from time import monotonic, sleep
from typing import Any

import torch.distributed as dist

from lightning_safe.core import torch_internals
from lightning_safe.core.frames import is_from_signal_handler
from lightning_safe.core.reporting import Unremarkable
from lightning_safe.distributed import timeouts
from lightning_safe.distributed.waiting import within

# The key that rank 0 sets when it is about to exit, and how often a connection that is in use looks for it.
CLOSING, _LOOK_SECONDS = "closing", 0.4
# A store that is closing may still accept a connection, and drops it a moment later.
_CLOSING_SECONDS = 0.1


class StoreLost(Unremarkable):
    """Raised when a request to the store cannot be made.

    Attributes:
        closed: Its machine answers, and nothing listens there. Otherwise it may only be cut off.
    """

    def __init__(self, closed: bool) -> None:
        super().__init__("the job's store has closed" if closed else "the job's store does not answer")
        self.closed = closed


class Connection:
    """Passes a store's methods on, and raises `StoreLost` in place of a request that would fail.

    torch logs a stack trace for each request that fails, so we try to make none.

    A second connection, which carries nothing, shows without a request whether the other end has closed. A proxy or a
    firewall may also close idle connections to a store that lives on, so both are then made again.

    Attributes:
        address: Where a process serves the store. None if none does, as for a file.
    """

    def __init__(self, prefix: str) -> None:
        self._lost: bool | None = None
        self._idle: socket.socket | None = None
        self.address = torch_internals.store_address()
        try:
            self._idle = self._dial()
        except ConnectionRefusedError:
            raise StoreLost(closed=True) from None
        self._lock = threading.Lock()
        self._looked = monotonic()
        try:
            self._store: dist.Store = dist.PrefixStore(prefix, torch_internals.default_store().clone())
        except RuntimeError as error:
            if is_from_signal_handler(error):
                raise
            raise StoreLost(self._is_refused()) from None
        self._store.set_timeout(timedelta(seconds=timeouts.CONNECTION))

    def extend_prefix(self, name: str) -> None:
        """Makes this the connection that a prefix ending in ``/name`` would give, without connecting again."""
        self._store = dist.PrefixStore(name, self._store)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        getattr(self._store, name)
        return partial(self._guarded, name)

    def __del__(self) -> None:
        if self._idle is not None:
            self._idle.close()

    def _guarded(self, name: str, *args: Any) -> Any:
        if self._lost is None and self._is_open():
            try:
                if not self._is_closing():
                    return getattr(self._store, name)(*args)
                self._lost = True
            except RuntimeError as error:
                if is_from_signal_handler(error):
                    raise
                sleep(_CLOSING_SECONDS)
        if self._lost is None:
            self._lost = self._is_refused()
        raise StoreLost(self._lost)

    def _is_closing(self) -> bool:
        if (now := monotonic()) - self._looked < _LOOK_SECONDS:
            return False
        self._looked = now
        return self._store.check([CLOSING])

    def _is_open(self) -> bool:
        with self._lock:  # Several threads share a connection.
            if self._idle is None or not self._has_hung_up(self._idle):
                return True
            try:
                idle = self._dial()
            except ConnectionRefusedError:
                return False
            if idle is None:
                return False
            self._idle.close()
            self._idle = idle
            sleep(_CLOSING_SECONDS)
            if self._has_hung_up(idle) or (store := within(timeouts.CONNECTION, self._store.clone)) is None:
                return False
            self._store = store
            return True

    @staticmethod
    def _has_hung_up(idle: socket.socket) -> bool:
        try:
            return not idle.recv(1)
        except BlockingIOError:
            return False
        except OSError:
            return True

    def _is_refused(self) -> bool:
        try:
            if probe := self._dial():
                probe.close()
        except ConnectionRefusedError:
            return True
        return False

    def _dial(self) -> socket.socket | None:
        if self.address is None:
            return None
        try:
            connection = socket.create_connection(self.address, timeouts.CONNECTION)
        except ConnectionRefusedError:
            raise
        except OSError:
            return None
        connection.setblocking(False)
        return connection
