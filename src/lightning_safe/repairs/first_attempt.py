"""Lets ``move-objects`` run a failed step again without a trace of its first attempt."""

import random
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe.batches.search import ArraySearch
from lightning_safe.batches.writes import Writes, holders_in, stamp, state_of
from lightning_safe.core import rng
from lightning_safe.replay.step import RecordedStep

# Not their subclasses, whose methods are the user's code.
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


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
