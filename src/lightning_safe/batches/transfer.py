"""Moves a batch inside a Trainer, with Lightning's result wherever Lightning has one, and one like it elsewhere."""

import copy
import dataclasses
import functools
from abc import ABC
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_safe.batches.search import LONGEST_SEARCHED, ArraySearch
from lightning_safe.batches.shapes import SCALARS, attributes
from lightning_safe.batches.traversal import Traversal, mover, replace_attributes

# What Lightning's walk raises for a container that it cannot rebuild.
CANNOT_REBUILD = (TypeError, ValueError, AttributeError, KeyError, RecursionError)
_all_scalars = SCALARS.issuperset


class _Leaf(ABC):  # noqa: B024
    """Matches what `apply_to_collection` is to hand to us instead of rebuilding it."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        if callable(getattr(other, "to", None)):
            return True
        if dataclasses.is_dataclass(other):
            return other.__dataclass_params__.frozen or not all(f.init for f in dataclasses.fields(other))  # type: ignore[attr-defined]
        return not issubclass(other, Mapping | Sequence)


class Transfer:
    """Moves batches to one device. Like Lightning, it passes plain objects on as they are."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._others: Traversal = dataclasses.replace(mover(device), search=ArraySearch(), skips_objects=True)
        self._non_blocking = self._others.non_blocking
        self._in_users_code = False

    def __call__(self, batch: Any) -> Any:
        self._in_users_code = False
        try:
            return self._visit(batch)
        except RecursionError:  # It holds itself.
            return self._others.visit(batch, {}, 0)

    def _visit(self, value: Any) -> Any:
        cls = type(value)
        if cls is Tensor:
            return value.to(self.device, None, self._non_blocking)
        if cls in SCALARS:
            return value
        if cls is dict:
            if len(value) > LONGEST_SEARCHED and _all_scalars(map(type, value.values())):
                return value.copy()
            return {key: self._visit(item) for key, item in value.items()}
        if cls is list or cls is tuple:
            if value and type(value[0]) in SCALARS and _all_scalars(map(type, value)):
                return value[:]
            return cls(map(self._visit, value))
        try:
            return apply_to_collection(value, _Leaf, self._visit_leaf)
        except CANNOT_REBUILD:
            if self._in_users_code:
                raise
        return self._others.visit(value, {}, 1)

    def _visit_leaf(self, value: Any) -> Any:
        if callable(getattr(value.__class__, "to", None)):
            self._in_users_code = True
            options = {"non_blocking": True} if self._non_blocking and isinstance(value, Tensor) else {}
            moved = value.to(self.device, **options)
            self._in_users_code = False
            return value if moved is None else moved
        if not dataclasses.is_dataclass(type(value)):
            return value
        fields, state = {field.name: field for field in dataclasses.fields(value)}, {}
        for key, item in attributes(value).items():
            name = getattr(key, "__name__", key)
            if name in fields:
                state[key] = self._visit(item) if fields[name].init else item
            elif not isinstance(getattr(type(value), name, None), functools.cached_property):
                # As Lightning does, for the dataclasses that it can rebuild.
                state[key] = item if value.__dataclass_params__.frozen else copy.deepcopy(item)
        return replace_attributes(value, state)
