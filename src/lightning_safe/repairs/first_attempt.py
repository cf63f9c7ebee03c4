"""Takes back what a failed step has written, so that ``move-objects`` can run it again without a trace."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe.batches.checksum import checksum_of
from lightning_safe.batches.search import LONGEST_SEARCHED, MOST_PARTS, ArraySearch, walk
from lightning_safe.batches.shapes import SCALARS, Kind, attributes, contents, is_array, places, shape_of
from lightning_safe.batches.traversal import with_attributes, with_items
from lightning_safe.core import rng
from lightning_safe.core.torch_internals import version_of
from lightning_safe.replay.step import RecordedStep

# Not their subclasses, whose methods are the user's code.
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_HOLDERS = (Kind.BUILTIN, Kind.COLLECTION, Kind.DATACLASS, Kind.OBJECT, Kind.INDEXABLE)


class FirstAttempt:
    """Records the batch, the model and the random generators before a step. It holds no large tensor."""

    def __init__(self, batch: object, model: Module, device: torch.device) -> None:
        self._writes, self._model, self._model_before = Writes(batch), model, _stamps(model)
        self._containers = RecordedStep.of([batch])
        self._needs_gradient = [weight.requires_grad for weight in model.parameters()]
        own = [part for part in [*holders_in(batch), *_holders_of(model)] if rng.is_generator(part)]
        self._knows_all_draws = all(type(part) in _GENERATORS for part in own)
        self._generators = rng.global_generators(device)
        self._generators |= {str(id(part)): part for part in own if type(part) in _GENERATORS}
        self._draws = rng.capture(self._generators)

    @classmethod
    def of(cls, batch: object, model: Module, device: torch.device) -> Self | None:
        """Returns a record, or ``None`` for the usual batch, whose tensors are all on the device."""
        is_behind = (isinstance(item, Tensor) and item.device != device for item in ArraySearch().arrays(batch))
        return cls(batch, model, device) if any(is_behind) else None

    def undo(self, batch: object) -> tuple[object, bool]:
        """Returns the batch for the second attempt, and whether all that the first has changed was taken back."""
        for weight, needs_gradient in zip(self._model.parameters(), self._needs_gradient, strict=False):
            weight.requires_grad_(needs_gradient)  # As toggle_optimizer changes it.
        if not self._writes.undo(batch):  # The step may have popped or replaced a field.
            return earlier.args[0] if (earlier := self._containers.kept_alive()) else batch, False
        rng.restore(self._draws, self._generators)
        return batch, self._knows_all_draws and _stamps(self._model) == self._model_before


def _holders_of(model: Module) -> list[Any]:
    seen: set[int] = set()
    return [part for layer in model.modules() for value in vars(layer).values() for part in holders_in(value, seen)]


def _stamps(model: Module) -> list[Any]:
    values = [value for layer in model.modules() for value in vars(layer).values() if not callable(value)]
    weights = list(model.parameters())
    tensors = [*weights, *(weight.grad for weight in weights if weight.is_leaf), *model.buffers()]
    return [*map(stamp, [*values, *tensors]), *map(state_of, _holders_of(model))]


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
