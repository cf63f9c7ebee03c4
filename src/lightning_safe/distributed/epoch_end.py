"""Finds out whether what only some ranks do between two steps, such as ending an epoch, concerns the others."""

from collections.abc import Callable, Collection
from time import monotonic

import torch.distributed as dist

from lightning_safe.core import torch_internals
from lightning_safe.distributed import timeouts
from lightning_safe.distributed.store import LONGEST_WAIT, Peers
from lightning_safe.distributed.waiting import Ticker
from lightning_safe.distributed.watchdog import WORK

HARMLESS, SIGNAL = "harmless", "signal"
_COLLECTIVE = "started a collective"


class Trial:
    """Lets the ranks in ``ahead`` go on while the others wait. All then get the same ``result``.

    Args:
        position: Changes when this rank gets further. While it does, the others' wait is no stall.
        settings: Reads what must stay the same on all ranks, by name.
    """

    def __init__(
        self,
        peers: Peers,
        topic: str,
        ahead: Collection[int],
        position: Callable[[], object],
        settings: Callable[[], dict[str, object]] = dict,
    ) -> None:
        self.is_ahead, self.leader = peers.rank in ahead, min(ahead)
        self._peers, self._topic, self._ahead, self._settings = peers, topic, set(ahead), settings
        self._position = position
        # The store, or a group, may go at any moment.
        self._ticker = Ticker("epoch-end", 0.01, self._look, RuntimeError, KeyError)
        self._before: dict[str, object] = {}
        self._operations: int | None = None

    def start(self) -> None:
        """Starts to watch for a collective that needs the other ranks.

        It watches from a thread, since a collective would hold this rank until the others have heard of it.
        """
        self._before, self._operations = self._settings(), self._count_operations()
        self._told, self._told_at = self._position(), monotonic()
        self._ticker.start()

    def stop(self) -> None:
        self._ticker.stop(seconds=None)

    def result(self, own: str = "") -> str:
        """Returns what the ranks ahead did that the others must do too, or an empty string."""
        peers = self._peers
        self.stop()
        if self.is_ahead:
            own = self._change() or own
        elif peers.wait(lambda: peers.read(self._topic) or peers.signal, LONGEST_WAIT):
            own = SIGNAL  # Counts only if there is no result yet. The ranks ahead may be waiting to stop with this one.
        return peers.first(self._topic, own or HARMLESS).removeprefix(HARMLESS)

    def _count_operations(self) -> int:
        """Counts the operations started in groups that include a waiting rank. Other groups need no such rank."""
        groups = [
            g for g in torch_internals.process_groups() if not self._ahead >= set(dist.get_process_group_ranks(g))
        ]
        return sum(map(torch_internals.operations_started, groups))

    def _change(self) -> str:
        """Returns what this rank has done that concerns the others.

        The settings come second, and not from the thread: a collective holds up any read from the GPU.
        """
        if self._operations not in (None, self._count_operations()):
            return _COLLECTIVE
        now = self._settings()
        return next((f"changed its {name}" for name, before in self._before.items() if now[name] != before), "")

    def _look(self) -> None:
        if self._count_operations() != self._operations:
            self._peers.first(self._topic, _COLLECTIVE)
            self.stop()
        elif monotonic() - self._told_at > timeouts.TICK and (position := self._position()) != self._told:
            self._told, self._told_at = position, monotonic()
            self._peers.count(WORK)
