"""Undoes what a hook does to the state that a checkpoint has restored."""

import copy
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_safe.batches import map_tensors
from lightning_safe.batches.shapes import is_array
from lightning_safe.checkpoints.contents import non_finite
from lightning_safe.checkpoints.resume.attributes import MISSING, NAMESPACES, Attributes, storage_of
from lightning_safe.core import torch_internals


class Backup:
    """Keeps a copy of what a checkpoint restores: weights, optimizers, schedulers and some attributes.

    Weights go back by name and optimizers by position, since a hook may put new objects in their places.
    """

    def __init__(self, trainer: Trainer, attributes: Attributes, paths: Collection[str]) -> None:
        self._trainer = trainer
        self._weights = {name: _on_cpu(tensor) for name, tensor in self._tensors().items()}
        self._optimizers = [(o, map_tensors(_optimizer_state(o), _on_cpu)) for o in trainer.optimizers]
        self._schedules = [(c.scheduler, copy.copy(c.scheduler.state_dict())) for c in trainer.lr_scheduler_configs]
        self._values = [(*attributes.locate(path), attributes.value(path)) for path in paths]
        self._contents = [(part, _shallow_copy(part)) for _, _, value in self._values for part in _mutable(value)]

    def restore_non_finite(self) -> list[str]:
        """Puts back only the weights that have gained a NaN or an infinity, and returns their names."""
        tensors = {name: tensor for name, tensor in self._tensors().items() if name in self._weights}
        names = sorted({name for name, _ in non_finite(tensors) - non_finite(self._weights)})
        for name in names:
            _fill(tensors[name], self._weights[name])
        return names

    @torch.no_grad()
    def restore(self) -> None:
        for name, tensor in self._tensors().items():
            if name in self._weights:
                _fill(tensor, self._weights[name])
        for optimizer, (_, (groups, states)) in zip(self._trainer.optimizers, self._optimizers, strict=False):
            _set_optimizer_state(optimizer, groups, states)
        for config, (scheduler, schedule) in zip(self._trainer.lr_scheduler_configs, self._schedules, strict=False):
            if type(config.scheduler) is type(scheduler):
                config.scheduler.load_state_dict(schedule)
        for holder, name, value in self._values:
            if value is not MISSING:
                storage_of(holder, name)[name] = value
        for part, content in self._contents:
            _fill(part, content)

    def _tensors(self) -> dict[str, Tensor]:
        return torch_internals.saved_tensors_of(self._trainer.lightning_module)


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.detach().to("cpu", copy=True)


def _optimizer_state(optimizer: Any) -> tuple[list[dict[str, Any]], list[Any]]:
    """Returns each group's settings, and each parameter's state with its devices.

    It avoids ``state_dict``, which may be a collective.
    """
    groups = [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]
    states = [optimizer.state.get(parameter, {}) for group in optimizer.param_groups for parameter in group["params"]]
    return groups, [{name: (value, str(getattr(value, "device", ""))) for name, value in s.items()} for s in states]


def _set_optimizer_state(optimizer: Any, groups: list[dict[str, Any]], states: list[Any]) -> None:
    del optimizer.param_groups[len(groups) :]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(parameters) != len(states):
        return
    for group, settings in zip(optimizer.param_groups, groups, strict=False):
        _put_back(group, settings.items())
    for parameter, state in zip(parameters, states, strict=True):
        if state:
            values = ((name, v.to(device) if isinstance(v, Tensor) else v) for name, (v, device) in state.items())
            _put_back(optimizer.state[parameter], values)


def _put_back(target: dict[str, Any], values: Any) -> None:
    """Restores a dict's values. Tensors are written in place, to keep their devices; containers of them are left."""
    for name, value in values:
        if isinstance(value, Tensor) and isinstance(target.get(name), Tensor):
            _fill(target[name], value)
        elif name not in target or not any(isinstance(part, Tensor) for part in _mutable(value)):
            target[name] = value


def _mutable(value: object, depth: int = 0) -> Iterator[Any]:
    """Yields the tensors, arrays and containers in a value, starting with the value itself."""
    value = vars(value) if isinstance(value, NAMESPACES) else value
    if isinstance(value, Tensor | list | dict | deque | set) or is_array(value):
        yield value
    if isinstance(value, list | tuple | dict | deque) and depth < 3:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _mutable(item, depth + 1)


def _shallow_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _on_cpu(value)
    return value.copy() if is_array(value) else dict(value) if isinstance(value, dict) else list(value)


def _fill(target: Any, content: Any) -> None:
    if isinstance(target, Tensor):
        if target.layout is not torch.strided:
            with suppress(RuntimeError):  # Not every sparse layout takes another number of values.
                target.copy_(content)
        elif target.is_meta:
            return
        elif target.shape != content.shape:
            target.data = content.to(target.device)
        elif not torch.equal(target.cpu(), content.cpu()):  # An unchanged one may be a view that takes no write.
            target.data.copy_(content)
    elif is_array(target):
        if target.flags.writeable:
            target[...] = content
    else:
        target.clear()
        target.update(content) if isinstance(target, dict | set) else target.extend(content)
