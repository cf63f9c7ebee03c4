"""Moves the tensors that Lightning leaves behind in a batch, inside the objects that hold them, for one batch."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_safe.batches.search import LONGEST_SEARCHED, ArraySearch
from lightning_safe.batches.shapes import (
    SCALARS,
    Kind,
    attributes,
    contents,
    fields,
    has_finaliser,
    places,
    shape_of,
)
from lightning_safe.batches.traversal import MAX_DEPTH, mover, with_attributes, with_items
from lightning_safe.core.torch_internals import version_of


class Loans:
    """Puts a copy on the device in each tensor's place, and later the tensor itself, with what was written to the copy.

    The holders stay the user's own objects, so every other write reaches them by itself. What the step deletes from its
    batch is not kept alive, except a whole object that takes no weak reference, such as a SimpleNamespace.
    """

    def __init__(self, device: torch.device) -> None:
        self._mover = mover(device)
        self._out = _Exchange(lambda tensor: tensor.device != device, self._lend_tensor, self._lend_by_its_method)
        self._back = _Exchange(self.is_lent, lambda tensor: self._originals[tensor][0])
        self._originals = WeakTensorKeyDictionary()
        self._holders: list[object] = []

    def is_lent(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._originals

    def lend(self, batch: Any) -> Any:
        """Returns the batch with a copy on the device in the place of each tensor that is elsewhere."""
        seen: dict[int, Any] = {}
        lent = self._out.visit(batch, seen, 0)
        for holder in seen.values():  # The step may take it out of the batch, and the dataset hand it out again.
            if isinstance(holder, Tensor):
                continue
            if type(holder).__weakrefoffset__:
                self._holders.append(weakref.ref(holder))
            elif shape_of(holder).kind is not Kind.BUILTIN:  # Those belong to an object, or are Lightning's copies.
                self._holders.append(holder)
        return lent

    def give_back(self) -> None:
        """Puts the original tensors back, with what was written to their copies."""
        holders, self._holders = [held() if type(held) is weakref.ref else held for held in self._holders], []
        loans = list(self._originals.items())
        seen: dict[int, Any] = {}
        for holder in holders:
            self._back.visit(holder, seen, 0)
        self._originals.clear()
        for lent, (original, version) in loans:
            if version_of(lent) != version:
                # An expanded tensor takes no write, and a failed GPU gives none.
                with torch.inference_mode(), suppress(RuntimeError):
                    if original.shape == lent.shape:
                        original.copy_(lent)
                    else:
                        original.set_(lent.to(original.device))

    def _lend_tensor(self, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):  # A tensor made in that mode does not count its writes.
            return self._record(tensor, self._mover.convert(tensor))

    def _lend_by_its_method(self, value: Any, seen: dict[int, Any]) -> None:
        """Lends the tensors that an object's own ``to`` moves. A PackedSequence keeps its sizes on the CPU."""
        with torch.inference_mode(False):
            moved = dict(fields(self._mover.visit(value, {}, 1)))
        for path, item in fields(value):
            if isinstance(item, Tensor) and id(item) not in seen:
                seen[id(item)] = self._record(item, moved.get(path, item))

    def _record(self, original: Tensor, lent: Tensor) -> Tensor:
        if lent is not original:
            self._originals[lent] = original, version_of(lent)
        return lent


class _Exchange:
    """Replaces the wanted tensors in place. Only a container that cannot be changed is rebuilt."""

    def __init__(
        self,
        wanted: Callable[[Tensor], bool],
        convert: Callable[[Tensor], Tensor],
        before_movable: Callable[[Any, dict[int, Any]], None] = lambda *_: None,
    ) -> None:
        self._wanted = lambda value: isinstance(value, Tensor) and wanted(value)
        self._convert, self._before_movable, self._search = convert, before_movable, ArraySearch()

    def visit(self, value: Any, seen: dict[int, Any], depth: int) -> Any:
        if id(value) in seen:
            return seen[id(value)]
        if self._wanted(value):
            return seen.setdefault(id(value), self._convert(value))
        kind, has_to, _ = shape_of(value)
        if type(value) in SCALARS or kind in (Kind.TENSOR, Kind.MODULE, Kind.OPAQUE) or depth >= MAX_DEPTH:
            return value
        if kind is Kind.INDEXABLE and depth and not has_to:  # Inside a batch, that is taken for a dataset.
            return value
        if has_finaliser(type(value)) and (has_to or isinstance(value, tuple | frozenset)):  # These need a copy.
            return value
        is_short = kind is Kind.BUILTIN and len(contents(value)) <= LONGEST_SEARCHED
        if depth and (has_to or not is_short) and not self._holds_any(value, kind):
            return value
        seen[id(value)] = value
        if has_to:
            self._before_movable(value, seen)
        state = attributes(value)
        with_attributes(value, self._changes(state.items(), seen, depth))
        if kind is Kind.BUILTIN and (changes := self._changes(places(value), seen, depth)):
            seen[id(value)] = with_items(value, changes)
        return seen[id(value)]

    def _holds_any(self, value: Any, kind: Kind) -> bool:
        parts = [value] if kind is Kind.BUILTIN else attributes(value).values()
        return any(self._search.holds(part, self._wanted) for part in parts)

    def _changes(self, items: Any, seen: dict[int, Any], depth: int) -> dict[Any, Any]:
        return {key: new for key, item in items if (new := self.visit(item, seen, depth + 1)) is not item}
