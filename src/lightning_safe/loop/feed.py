"""Follows the batches that the program takes from its loaders, and tells which one a step works on."""

import weakref
from typing import Any

from lightning_safe.core import loader_internals
from lightning_safe.replay.step import RecordedStep


class Feed:
    """Holds the latest batch. It keeps no iterator alive, since that would keep its workers too.

    Attributes:
        new: The batch, until a call of a model has come after it.
        batch: The same from then on, without its large tensors; ``None`` if the program may have read it ahead.
        draw: What `Samples.of` needs for it, if that is known.
        dataset, count: The id of its dataset, and its number in the epoch, from 1.
    """

    def __init__(self) -> None:
        self.new: list[object] = []
        self.batch: RecordedStep | None = None
        self.draw: tuple[Any, ...] | None = None
        self.dataset = self.count = self.fetches = self._waiting = 0
        self.iterator: Any = lambda: None
        self._used = weakref.WeakKeyDictionary[Any, int]()

    def put(self, iterator: Any, batch: object) -> None:
        self.new, self.iterator, self.draw = [batch], weakref.ref(iterator), loader_internals.latest_draw(iterator)
        self.dataset, self.count = loader_internals.batches_given(iterator)
        self.fetches, self._waiting = self.fetches + 1, self._waiting + 1

    def clear(self) -> None:
        self.new, self.batch, self.draw = [], None, None

    def end(self) -> None:
        self.clear()
        self.count = self._waiting = 0

    def take(self) -> list[object]:
        """Returns the new batch in a list, if there is one. A loader that is gone was only looked into."""
        if (iterator := self.iterator()) is None:
            self.end()
        new, self.new = self.new, []
        if new:
            used = self._used[iterator] = 1 if self.count == 1 else self._used.get(iterator, 0) + 1
            self.batch, self._waiting = RecordedStep.of(new) if (used, self._waiting) == (self.count, 1) else None, 0
        return new
