"""Lets ``move-objects`` run a failed step again without a trace of its first attempt."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe.batches.search import ArraySearch
from lightning_safe.batches.writes import Writes, stamp
from lightning_safe.resume import generators


class FirstAttempt:
    """What the batch, the model and the random generators are like before a step. It holds no part of the batch."""

    def __init__(self, batch: object, model: Module, device: torch.device) -> None:
        self._writes, self._model, self._model_before = Writes(batch), model, _stamps(model)
        self._generators = generators.global_generators(device)
        self._draws = generators.capture(self._generators)

    @classmethod
    def of(cls, batch: object, model: Module, device: torch.device) -> Self | None:
        """``None`` for the usual batch, whose tensors are all on the device."""
        is_behind = (isinstance(item, Tensor) and item.device != device for item in ArraySearch().arrays(batch))
        return cls(batch, model, device) if any(is_behind) else None

    def undo(self, batch: object) -> bool:
        """False if the step has changed the model, or the batch in a way that cannot be taken back."""
        if _stamps(self._model) != self._model_before or not self._writes.undo(batch):
            return False
        generators.restore(self._draws, self._generators)
        return True


def _stamps(model: Module) -> list[Any]:
    values = [value for layer in model.modules() for value in vars(layer).values() if not callable(value)]
    weights = list(model.parameters())
    tensors = [*weights, *(weight.grad for weight in weights if weight.is_leaf), *model.buffers()]
    return [*map(stamp, [*values, *tensors]), *(len(value) for value in values if type(value) in (list, dict))]
