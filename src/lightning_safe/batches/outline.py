"""Keeps a batch for later without keeping any object of the user's alive, which may be a file or a pooled buffer."""

import dataclasses
import datetime
import decimal
import enum
import pathlib
import weakref
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_safe.batches.search import LONGEST_SEARCHED, ArraySearch, has_bytes
from lightning_safe.batches.shapes import SCALARS, Kind, NotKept, attributes, contents, fields, places, shape_of
from lightning_safe.batches.traversal import Convert, Memo, Traversal

# Labels and tokens mostly fit, and copying this much takes less time than receiving one tensor from a worker.
LARGEST_COPY, COPIED_BYTES = 2**18, 2**20
# These bound the copying of what holds no tensor or array, so that a vocabulary in every batch costs little.
_MOST_PARTS, _SCALARS_IN_A_PART, _DEEPEST = 512, 16, 16
# They cannot change, and hold nothing else.
_VALUES = SCALARS | {object, range, torch.Size, torch.dtype, torch.device, decimal.Decimal}
_VALUES |= {datetime.date, datetime.datetime, datetime.timedelta}
_VALUES |= {pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath}
_VALUE_BASES = (enum.Enum, np.number, np.bool_, np.character, np.datetime64, np.dtype)


def outline_of(batch: object, search: ArraySearch, convert: Convert) -> object:
    """Returns a copy with its tensors converted and its small arrays copied. It refers weakly to what is not copied."""
    return _Outline(convert, search=search).visit(batch, {}, 0)


def batch_from(outline: object, convert: Convert) -> object:
    """Returns the batch with its tensors converted, and a `NotKept` for each part that has been freed."""
    return _Restoration(convert).visit(outline, {}, 0)


def missing_from(batch: object) -> list[NotKept]:
    """Lists the parts of a restored batch that were not kept."""
    return [part for _, part in fields(batch) if type(part) is NotKept]


def refusal_of(missing: Iterable[NotKept]) -> str:
    """Says why a replay shows nothing, if it has used one of these parts."""
    return next((part.refusal for part in missing if part.refusal), "")


class _Reference:
    """Stands for an object while that lives, and then for its copy, if it has one."""

    def __init__(self, value: object, copy: object = None) -> None:
        self.cls, self.copy = type(value), copy
        self.names = frozenset(attributes(value))
        self.original = weakref.ref(value) if self.cls.__weakrefoffset__ else lambda: None


@dataclasses.dataclass
class _Room:
    parts: int = _MOST_PARTS
    size: int = COPIED_BYTES
    may_find_data: bool = True  # False inside a part that holds none.


class _Whole(Traversal):
    """Copies every object that it can, with or without a tensor."""

    def visit(self, value: Any, memo: Memo, depth: int) -> Any:
        """Points a weak reference to a copied part at the copy. PyTorch Geometric refers to a parent in that way."""
        return weakref.ref(memo[id(value())]) if _leads_to_a_copy(value, memo) else super().visit(value, memo, depth)

    def holds_work(self, root: object, known: dict[int, bool] | None = None) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class _Outline(_Whole):
    room: _Room = dataclasses.field(default_factory=_Room)

    def visit(self, value: Any, memo: Memo, depth: int) -> Any:
        cls = type(value)
        if id(value) in memo or issubclass(cls, Tensor) or _is_usual(value) or _leads_to_a_copy(value, memo):
            return super().visit(value, memo, depth)
        if cls is not tuple and _is_value(value):
            return value
        memo[id(value)] = kept = self._kept(value, memo, depth)
        return kept

    def _kept(self, value: Any, memo: Memo, depth: int) -> Any:
        if type(value) in (np.ndarray, np.memmap):
            if value.nbytes > min(LARGEST_COPY, self.room.size):
                return _Reference(value)
            if value.dtype.hasobject and not SCALARS.issuperset(map(type, value.flat)):
                return _Reference(value)
            self.room.size -= value.nbytes
            return np.array(value)
        if (kind := shape_of(value).kind) in (Kind.OPAQUE, Kind.MODULE):
            return _Reference(value)
        is_builtin, may_find_data = kind is Kind.BUILTIN, self.room.may_find_data
        has_data = may_find_data and self.search.holds(value, has_bytes)
        if not (has_data or self._takes_room(contents(value) if is_builtin else attributes(value).values(), depth)):
            return _Reference(value)
        if is_builtin and not _has_plain_keys(value):
            return _Reference(value)
        self.room.may_find_data = has_data
        copy = super().visit(value, memo, depth)
        self.room.may_find_data = may_find_data
        if copy is value and type(value) is not tuple:
            return _Reference(value)
        # An object without data is often shared by all batches, and the step may compare it by identity.
        return copy if is_builtin or has_data or not depth else _Reference(value, copy)

    def _takes_room(self, items: Any, depth: int) -> bool:
        is_flat = len(items) <= self.room.parts * _SCALARS_IN_A_PART and SCALARS.issuperset(map(type, items))
        cost = len(items) // _SCALARS_IN_A_PART if is_flat else len(items)
        fits = cost <= self.room.parts and depth < _DEEPEST
        self.room.parts -= cost * fits
        return fits


class _Restoration(_Whole):
    def visit(self, value: Any, memo: Memo, depth: int) -> Any:
        if type(value) is not _Reference:
            return super().visit(value, memo, depth)
        if (original := value.original()) is not None:
            return original
        if value.copy is not None:
            return self.visit(value.copy, memo, depth)
        return memo.setdefault(id(value), NotKept(value.cls, value.names))


def _leads_to_a_copy(value: Any, memo: Memo) -> bool:
    target = value() if type(value) is weakref.ref else None
    return target is not None and type(memo.get(id(target))) is type(target)


def _is_usual(value: Any) -> bool:
    """Tells whether it is a plain container that needs no search, because it holds a tensor itself."""
    cls = type(value)
    if cls is dict:
        return Tensor in map(type, islice(value.values(), LONGEST_SEARCHED)) and _has_plain_keys(value)
    return (cls is list or cls is tuple) and Tensor in map(type, value[:LONGEST_SEARCHED])


def _is_value(value: Any) -> bool:
    cls = type(value)
    if cls is tuple:
        return all(map(_is_value, value))
    if cls is slice:
        return _is_value((value.start, value.stop, value.step))
    return cls in _VALUES or issubclass(cls, _VALUE_BASES)


def _has_plain_keys(container: Any) -> bool:
    """Tells whether the keys are plain values. A copy shares a dict's keys, and calls ``__hash__`` of a set's items."""
    if type(container) is dict and SCALARS.issuperset(map(type, container)):
        return True
    if issubclass(type(container), set | frozenset):
        return all(type(item) is Tensor or _is_value(item) for item in contents(container))
    return not issubclass(type(container), Mapping) or all(_is_value(key) for key, _ in places(container))
