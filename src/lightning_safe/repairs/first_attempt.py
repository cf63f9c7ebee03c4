"""Lets ``move-objects`` run a failed step again without a trace of its first attempt."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe.batches.search import ArraySearch
from lightning_safe.batches.writes import Writes, stamp
from lightning_safe.diagnosis.replay.step import RecordedStep
from lightning_safe.resume import generators


class FirstAttempt:
    """What the batch, the model and the random generators are like before a step. No large tensor is held."""

    def __init__(self, batch: object, model: Module, device: torch.device) -> None:
        self._writes, self._model, self._model_before = Writes(batch), model, _stamps(model)
        self._containers = RecordedStep.of([batch])
        self._needs_gradient = [weight.requires_grad for weight in model.parameters()]
        self._generators = generators.global_generators(device)
        self._draws = generators.capture(self._generators)

    @classmethod
    def of(cls, batch: object, model: Module, device: torch.device) -> Self | None:
        """``None`` for the usual batch, whose tensors are all on the device."""
        is_behind = (isinstance(item, Tensor) and item.device != device for item in ArraySearch().arrays(batch))
        return cls(batch, model, device) if any(is_behind) else None

    def undo(self, batch: object) -> tuple[object, bool]:
        """Returns the batch for the second attempt, and whether all that the first has changed was taken back."""
        for weight, needs_gradient in zip(self._model.parameters(), self._needs_gradient, strict=False):
            weight.requires_grad_(needs_gradient)  # As toggle_optimizer changes it.
        if not self._writes.undo(batch):  # The step may have popped or replaced a field.
            return earlier.args[0] if (earlier := self._containers.kept_alive()) else batch, False
        generators.restore(self._draws, self._generators)
        return batch, _stamps(self._model) == self._model_before


def _stamps(model: Module) -> list[Any]:
    values = [value for layer in model.modules() for value in vars(layer).values() if not callable(value)]
    weights = list(model.parameters())
    tensors = [*weights, *(weight.grad for weight in weights if weight.is_leaf), *model.buffers()]
    return [*map(stamp, [*values, *tensors]), *(len(value) for value in values if type(value) in (list, dict))]
