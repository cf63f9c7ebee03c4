"""Finds the tensors in a batch, at a cost that does not grow with a large object that rides along in it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from lightning_safe.batches.shapes import SCALARS, Kind, attributes, contents, is_array, shape_of
from lightning_safe.core.rng import is_generator

# Of a longer container, one item of each type among its first few hundred stands for the rest.
LONGEST_SEARCHED = 256
MOST_PARTS = 2_000


def walk(
    root: object, items_in: Callable[[Any], Iterable[Any] | None], most: int | None = None, seen: set[int] | None = None
) -> Iterator[tuple[Any, bool]]:
    """Yields the parts of ``root``, nearest first, each with whether it holds others. Numbers and strings are left out.

    Args:
        root: Where to start.
        items_in: Returns what a holder holds, or ``None`` for a part that is no holder.
        most: How many parts to look at.
        seen: The ids of the holders that were yielded. Calls that share it yield none twice.
    """
    pending, seen = [root], set() if seen is None else seen
    for value in islice(pending, most):
        if type(value) in SCALARS or id(value) in seen:
            continue
        if (items := items_in(value)) is not None:
            seen.add(id(value))
            pending += [item for item in items if type(item) not in SCALARS]
        yield value, items is not None


class ArraySearch:
    """Searches batches for a whole run. It remembers the objects that were too large, and does not keep them alive."""

    def __init__(self, bounded: bool = True) -> None:
        self._longest, self._most = (LONGEST_SEARCHED, MOST_PARTS) if bounded else (sys.maxsize, sys.maxsize)
        self._too_large: dict[int, int] = {}

    def holds(self, root: object, wanted: Callable[[Any], bool], known: dict[int, bool] | None = None) -> bool:
        """Tells whether ``root``, or anything near the top of it, is wanted.

        ``known`` gathers answers by id, so that what many roots share is searched once. They must outlive it.
        """
        if id(root) in self._too_large and self._too_large[id(root)] == _mark(root):
            return False
        pending, seen = [root], set()
        for value in islice(pending, self._most):
            if type(value) in SCALARS or id(value) in seen or (known and known.get(id(value)) is False):
                continue
            if wanted(value) or (known and id(value) in known):
                if known is not None:
                    known[id(root)] = True
                return True
            seen.add(id(value))
            items = _items(value)
            if len(items) > self._longest:
                items = {type(item): item for item in islice(items, LONGEST_SEARCHED)}.values()
            if len(pending) <= self._most and not SCALARS.issuperset(map(type, items)):
                pending += items
        if len(pending) > self._most:
            self._too_large = dict([*self._too_large.items(), (id(root), _mark(root))][-8:])
        elif known is not None:
            known.update(dict.fromkeys(seen, False))
        return False

    def arrays(self, batch: object) -> Iterator[Any]:
        """Yields the batch's tensors and numpy arrays."""

        def worth_searching(value: Any) -> Any:
            if has_bytes(value):
                return None
            items = attributes(value).values() if value is batch and not _items(value) else _items(value)
            if shape_of(value).kind is not Kind.BUILTIN:
                return [item for item in items if self.holds(item, has_bytes)]
            return items if len(items) <= LONGEST_SEARCHED or self.holds(value, has_bytes) else ()

        return (value for value, is_holder in walk(batch, worth_searching) if not is_holder)


def generators_in(root: object) -> dict[str, Any]:
    """Returns the random generators near the top of a dataset, a model or a helper, by their paths."""
    pending, found = [(type(root).__name__, root)], {}
    for path, value in islice(pending, MOST_PARTS // 4):
        kind = shape_of(value).kind
        if is_generator(value):
            found[path] = value
        elif kind is Kind.BUILTIN and len(contents(value)) <= LONGEST_SEARCHED:
            pending += [(f"{path}[...]", item) for item in contents(value) if type(item) not in SCALARS]
        elif isinstance(value, Dataset) or kind in (Kind.OBJECT, Kind.INDEXABLE, Kind.DATACLASS, Kind.MODULE):
            pending += [
                (f"{path}.{name}", part) for name, part in attributes(value).items() if type(part) not in SCALARS
            ]
    return found


def _mark(value: object) -> int:
    """Returns a number that tells an object from a later one at the same address."""
    items = _items(value)
    return hash((id(type(value)), len(items), *map(id, islice(items, LONGEST_SEARCHED))))


def has_bytes(value: object) -> bool:
    """Tells whether it is a tensor or a numpy array."""
    return issubclass(type(value), Tensor) or is_array(value)


def _items(value: Any) -> Any:
    kind, has_to, _ = shape_of(value)
    if kind is Kind.BUILTIN:
        return contents(value)
    is_data = kind in (Kind.COLLECTION, Kind.DATACLASS, Kind.OBJECT) or (kind is Kind.INDEXABLE and has_to)
    return attributes(value).values() if is_data else ()
