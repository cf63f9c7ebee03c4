"""Finds out whether the ranks that have ended an epoch start a collective before their next step.

A change of the learning rate counts too, as the replicas would then drift apart.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from lightning_safe.distributed.flight_recorder import operations_started
from lightning_safe.distributed.store import Peers

_TOPIC = "epoch end synchronises"
# On stock the other ranks would wait as long, in the next step's collective.
_LONGEST_EPOCH_END = 1800.0


class EpochEndProbe:
    """The ranks that go ahead call `start`. All then get the same `result`."""

    def __init__(self, peers: Peers, learning_rates: Callable[[], object]) -> None:
        self._peers = peers
        self._state = lambda: (operations_started(), learning_rates())
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning-safe-epoch-end", daemon=True)
        self._before: object = None

    def start(self) -> None:
        """From a thread, since a collective would hold this rank until the others have heard of it."""
        self._before = self._state()
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def result(self) -> bool:
        self.stop()
        if self._before is None:
            self._peers.wait(lambda: self._peers.read(_TOPIC), _LONGEST_EPOCH_END)
        return self._peers.first(_TOPIC, str(self._before not in (None, self._state()))) == "True"

    def _watch(self) -> None:
        with suppress(RuntimeError):
            while not self._stopped.wait(0.01):
                if self._state() != self._before:
                    self._peers.first(_TOPIC, "True")
                    return
