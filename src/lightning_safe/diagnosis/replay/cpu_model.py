"""A copy of a model on the CPU, whether or not its weights can still be read."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe import torch_internals
from lightning_safe.batches import fields, map_tensors
from lightning_safe.diagnosis.failure import own_attributes


class ShapeOnly(Tensor):
    """A CPU tensor with a shape and no values, whose operations cost nothing.

    Labels and tokens do not depend on the weights, so a model with such weights finds a bad one without doing any of
    its arithmetic. It differs from a meta tensor in mixing with real tensors, and in making new ones on the CPU.
    """

    meta: Tensor
    __torch_function__ = torch_internals.no_torch_function()

    @staticmethod
    def __new__(cls, like: Tensor) -> "ShapeOnly":
        shape_only: ShapeOnly = torch_internals.storageless_tensor(cls, like)
        shape_only.meta = like
        return shape_only

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # The shape of a selection depends on the values of its mask.
        keeps_masks = func is torch.ops.aten.index.Tensor

        def meta_of(tensor: Tensor) -> Tensor:
            if isinstance(tensor, ShapeOnly):
                return tensor.meta
            return tensor if keeps_masks and tensor.dtype == torch.bool else tensor.to("meta")

        kwargs = {name: torch.device("meta") if name == "device" else value for name, value in (kwargs or {}).items()}
        return map_tensors(func(*map_tensors(args, meta_of), **map_tensors(kwargs, meta_of)), ShapeOnly)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShapeOnly{tuple(self.shape)}"


def to_host(tensor: Tensor) -> Tensor:
    """A private copy in ordinary memory (a fork does not inherit pinned memory), with half precision widened."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copy.to(_replay_dtype(tensor))


def _replay_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype


class Weights:
    """The model's tensors as far as they can be read from the device, and stand-ins for the others."""

    def __init__(self, model: Module, budget: int) -> None:
        tensors = {id(tensor): tensor for tensor in _tensors_of(model)}
        self.fit_in_memory = sum(4 * tensor.numel() for tensor in tensors.values()) <= budget
        wanted = {key: t for key, t in tensors.items() if self.fit_in_memory or not t.is_floating_point()}
        self._trainable = {id(weight) for weight in model.parameters()}
        try:
            self._read = {key: to_host(tensor) for key, tensor in wanted.items()}
            self.readable = True
        except RuntimeError:  # The context is dead.
            self._read = {key: to_host(tensor) for key, tensor in wanted.items() if tensor.device.type == "cpu"}
            self.readable = False

    def shape_only(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return ShapeOnly(torch.empty(tensor.shape, dtype=_replay_dtype(tensor), device="meta"))
        return self.with_values(tensor)

    def with_values(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._read:
            self._read[id(tensor)] = self._invent(tensor)
        return self._read[id(tensor)]

    def _invent(self, tensor: Tensor) -> Tensor:
        """Weights of a usual size, variances of 1, and the one index that is always in range."""
        made = torch.full(tensor.shape, int(tensor.is_floating_point()), dtype=_replay_dtype(tensor), device="cpu")
        if id(tensor) in self._trainable and made.is_floating_point() and made.dim() > 1 and made.numel():
            bound = (3 / made[0].numel()) ** 0.5
            made.uniform_(-bound, bound, generator=torch.Generator().manual_seed(0))
        return made


def _tensors_of(model: Module) -> Iterator[Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    yield from (item for _, value in own_attributes(model) for _, item in fields(value) if isinstance(item, Tensor))


def cpu_copy_of(model: Module, stand_in: Callable[[Tensor], Tensor]) -> Module:
    """Copies the structure only. ``deepcopy`` would read the device, and fails on many attributes."""

    @functools.cache
    def copy_of(module: Module) -> Module:
        module = torch_internals.uncompiled(module)
        cpu_model = object.__new__(type(module))
        vars(cpu_model).update(map_tensors(dict(vars(module)), stand_in))
        torch_internals.forget_compilation(cpu_model)
        children = torch_internals.children_of(cpu_model)
        children.update({name: copy_of(child) for name, child in children.items() if child is not None})
        return cpu_model

    return copy_of(model)
