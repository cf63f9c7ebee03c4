"""Brings the ranks to one place after a signal to any of them, with no collective.

The ranks compare places in rounds, through the store. Those that are behind go on to the furthest place, and compare
again. A rank may be blocked in a collective that needs the others to go on, so a thread gives its first answer for it.
No wait has a time limit, since a rank may be in a long hook. A wait ends when a rank has failed or left.
"""

import json
import math
import signal
import threading
from collections.abc import Callable
from typing import Any

from lightning_safe.distributed import timeouts
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.store import Peers
from lightning_safe.distributed.waiting import Ticker, within

_SIGNAL, _LEFT = "signal", "left"

# Places are ordered as the run passes them.
StopPoint = tuple[int, ...]


class Agreement:
    """Shares one rank's signal, place and opinions with the other ranks.

    Args:
        on_news: Called from either thread when this rank has learnt of a signal, or has been abandoned.

    Attributes:
        place: The last place that this rank has reached.
        is_abandoned: Another rank has stopped for the signal, or the store is lost, so this rank must stop unsaved.
    """

    def __init__(self, peers: Peers, on_news: Callable[[], None]) -> None:
        self.place: StopPoint = (0,)
        self.is_abandoned = False
        self._peers, self._on_news = peers, on_news
        self._target: StopPoint = ()
        self._round = 0
        self._first_answer = threading.Lock()  # Taken for good by the thread that gives it.
        self._ticker = Ticker("signals", timeouts.SIGNAL_POLL, self._look, StoreLost)
        if peers.world_size > 1:
            self._ticker.start()

    def note(self, number: int) -> None:
        """Records a signal. The requeue signal outranks SIGTERM, since it asks for more."""
        if number and self._peers.signal in (0, signal.SIGTERM):
            self._peers.signal = number
            self._on_news()

    def ask(self, opinion: object, seconds: float = math.inf) -> list[Any] | None:
        """Returns every rank's opinion if all meet at this place, and ``None`` if this rank has to go on."""
        if self._peers.world_size == 1:
            return [opinion]
        try:
            while self.place >= self._target:
                if self._round or self._first_answer.acquire(blocking=False):
                    self._answer(self.place, opinion)
                if not (answers := self._collect(seconds)):
                    self._target = (2**63,)
                    break
                self._target = max(tuple(place) for place, _ in answers)
                if all(tuple(place) == self.place for place, _ in answers):
                    return [theirs for _, theirs in answers]
        except StoreLost:
            self.is_abandoned = True
        return None

    def close(self, stopping_seconds: float = 0.0) -> None:
        """Tells the others not to wait for this rank.

        Args:
            stopping_seconds: Given if it stops for the signal: how long it waits for the others to do the same. A
                launcher may end every rank as soon as one has exited, and the store goes with rank 0.
        """
        peers = self._peers

        def say() -> None:
            if stopping_seconds:
                peers.first(_SIGNAL, str(peers.signal))
            peers.first(_LEFT, "stopped" if stopping_seconds else "ended")
            if stopping_seconds:
                peers.count(_LEFT)
                peers.wait(lambda: peers.counted(_LEFT) >= peers.world_size, stopping_seconds)

        if not self._ticker.stopped.is_set() and peers.world_size > 1:
            self._ticker.stop()
            within(stopping_seconds + timeouts.POST, say)

    def _answer(self, place: StopPoint, opinion: object) -> None:
        peers, topic = self._peers, f"stop/{self._round}"
        peers.first(_SIGNAL, str(peers.signal))
        peers.add_to(f"{peers.run}/{topic}", json.dumps([peers.signal, place, opinion]))
        peers.count(topic)

    def _collect(self, seconds: float) -> list[Any]:
        """Returns the places and opinions of this round, or nothing if some rank will not answer."""
        peers, topic = self._peers, f"stop/{self._round}"

        def is_complete() -> bool:
            return peers.counted(topic) >= peers.world_size

        peers.wait(lambda: is_complete() or self._has_one_left(), seconds)
        if not is_complete() or peers.ending():
            return []
        self._round += 1
        answers = [json.loads(item) for item in peers.items_of(f"{peers.run}/{topic}")]
        for number, _, _ in answers:
            self.note(number)
        return [answer[1:] for answer in answers]

    def _has_one_left(self) -> bool:
        if (how := self._peers.read(_LEFT)) == "stopped":
            self.is_abandoned = True
            self._on_news()
        return how is not None

    def _look(self) -> None:
        self.note(int(self._peers.read(_SIGNAL) or 0))
        if self._peers.signal:
            # The signal is set before the place is read, so the other thread cannot pass the next one unawares.
            if self._first_answer.acquire(blocking=False):
                self._answer((*self.place, 0), None)  # After the last place, and before any later one.
            self._has_one_left()
