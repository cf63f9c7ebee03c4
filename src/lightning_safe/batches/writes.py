"""Tells what a step has written to its batch, and takes back the writes that need no copy of the data."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import Tensor

from lightning_safe.batches.checksum import checksum_of
from lightning_safe.batches.search import LONGEST_SEARCHED, MOST_PARTS, walk
from lightning_safe.batches.shapes import SCALARS, Kind, attributes, contents, is_array, places, shape_of
from lightning_safe.batches.traversal import with_attributes, with_items
from lightning_safe.core.torch_internals import version_of

_HOLDERS = (Kind.BUILTIN, Kind.COLLECTION, Kind.DATACLASS, Kind.OBJECT, Kind.INDEXABLE)


def stamp(value: Any) -> Any:
    """Returns a number or string itself, and for anything else a tuple that shows a change without keeping it alive."""
    if type(value) in SCALARS:
        return value
    if is_array(value) or (isinstance(value, Tensor) and value.is_inference()):  # These count no writes.
        return id(value), checksum_of(value) or object()
    return id(value), version_of(value) if isinstance(value, Tensor) else 0


class Writes:
    """Remembers a batch as it is now."""

    def __init__(self, batch: object) -> None:
        self._before = {id(holder): state_of(holder) for holder in holders_in(batch)}

    def undo(self, batch: object) -> bool:
        """Resets numbers and strings, and removes what was added. Does nothing unless that restores the batch."""
        holders = [(holder, self._before[id(holder)]) for holder in holders_in(batch) if id(holder) in self._before]
        if len(holders) < len(self._before) or not all(self._can_undo(*pair) for pair in holders):
            return False
        for holder, (length, before) in holders:
            now = _contents(holder)
            changes = {key: old for key, old in before.items() if type(old) in SCALARS and now.get(key, ()) is not old}
            if type(holder) is list:
                del holder[length:]
            elif type(holder) is dict:
                for key in list(holder)[length:]:
                    del holder[key]
            elif shape_of(holder).kind is not Kind.BUILTIN:
                for key in now.keys() - before.keys():
                    object.__delattr__(holder, getattr(key, "__name__", key))
            if changes:
                (with_items if shape_of(holder).kind is Kind.BUILTIN else with_attributes)(holder, changes)
        return True

    @staticmethod
    def _can_undo(holder: Any, state: tuple[int, dict[Any, Any]]) -> bool:
        (length, before), (new_length, now) = state, state_of(holder)
        fits = new_length >= length if type(holder) in (list, dict) else new_length == length
        return fits and all(key in now and (type(old) in SCALARS or now[key] == old) for key, old in before.items())


def state_of(holder: Any) -> tuple[int, dict[Any, Any]]:
    """Returns the length of a container, and a stamp of each of its first items or of an object's attributes."""
    length = len(contents(holder)) if shape_of(holder).kind is Kind.BUILTIN else 0
    return length, {key: stamp(item) for key, item in _contents(holder).items()}


def _contents(holder: Any) -> dict[Any, Any]:
    is_builtin = shape_of(holder).kind is Kind.BUILTIN
    return dict(islice(places(holder), LONGEST_SEARCHED)) if is_builtin else attributes(holder)


def holders_in(batch: object, seen: set[int] | None = None) -> Iterator[Any]:
    """Yields the containers and objects near the top of a batch. Calls that share ``seen`` yield none twice."""

    def items_in(value: Any) -> Any:
        kind = shape_of(value).kind
        is_holder = kind in _HOLDERS and (kind is not Kind.INDEXABLE or value is batch)
        return _contents(value).values() if is_holder else None

    return (value for value, is_holder in walk(batch, items_in, MOST_PARTS, seen) if is_holder)
