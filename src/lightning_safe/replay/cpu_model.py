"""Copies a model to the CPU, whether or not its weights can still be read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightning_safe.batches import fields, map_tensors
from lightning_safe.core import tensors, torch_internals
from lightning_safe.core.torch_internals import own_attributes
from lightning_safe.replay.invented import Invented, InventionTracker

HALF = (torch.float16, torch.bfloat16)
LARGEST_TABLE = 2**20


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
    """Copies a tensor to ordinary memory, with half precision widened. A fork does not inherit pinned memory."""
    if tensor.is_quantized:
        return tensor.cpu().dequantize()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copy.to(_replay_dtype(tensor))


def _replay_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype in HALF or tensor.is_quantized else tensor.dtype


def _size(tensor: Tensor) -> int:
    return tensor.numel() * _replay_dtype(tensor).itemsize


class Weights:
    """The model's tensors as far as they can be read from the device, and stand-ins for the others."""

    def __init__(self, model: Module, budget: int, tracker: InventionTracker, arithmetic: bool) -> None:
        # They are kept, so that an id cannot come up again.
        self._tensors = {id(tensor): tensor for tensor in _tensors_of(model)}
        self.fit_in_memory = arithmetic and sum(map(_size, self._tensors.values())) <= budget
        self._parameters = {id(weight) for weight in model.parameters()}
        self._tracker = tracker
        self._tables: set[int] = set()
        left = budget // 8
        for tensor in sorted(filter(_may_be_a_table, self._tensors.values()), key=_size):
            if (left := left - _size(tensor)) >= 0:
                self._tables.add(id(tensor))
        self._read: dict[int, Tensor] = {}
        for key in self._tensors if self.fit_in_memory else self._tables:
            with suppress(RuntimeError):  # The context is dead.
                self._read[key] = to_host(self._tensors[key])
                tracker.belongs_to_the_model(self._read[key])

    def shape_only(self, tensor: Tensor) -> Tensor:
        """Returns a stand-in with the tensor's shape and no values. A small table of integers keeps its values."""
        if id(tensor) in self._tables or (id(tensor) not in self._tensors and _may_be_a_table(tensor)):
            return self.with_values(tensor)
        return ShapeOnly(torch.empty(tensor.shape, dtype=_replay_dtype(tensor), device="meta"))

    def with_values(self, tensor: Tensor) -> Tensor:
        """Returns the copy that was read from the device, or else invented values that are marked as such."""
        if (key := id(tensor)) not in self._read:
            self._tensors[key], self._read[key] = tensor, self._invent(tensor)
            self._tracker.mark(self._read[key], Invented.WEIGHTS if key in self._parameters else Invented.STATE)
        return self._read[key]

    def _invent(self, tensor: Tensor) -> Tensor:
        """Makes up values: weights of a usual size, variances of 1, and the index 0, which is always in range."""
        made = torch.full(tensor.shape, int(tensor.is_floating_point()), dtype=_replay_dtype(tensor), device="cpu")
        if id(tensor) in self._parameters and made.dtype in (torch.float32, torch.float64) and made.dim() > 1:
            bound = (3 / max(1, made.shape[1:].numel())) ** 0.5
            made.uniform_(-bound, bound, generator=torch.Generator().manual_seed(0))
        return made


def _may_be_a_table(tensor: Tensor) -> bool:
    """Tells whether a tensor may decide indices, as offsets, masks and maps of labels do.

    Larger integer tensors are quantised weights.
    """
    return not (tensor.is_floating_point() or tensor.is_quantized) and tensor.numel() <= LARGEST_TABLE


def _tensors_of(model: Module) -> Iterator[Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    yield from (item for _, item in fields([value for _, value in own_attributes(model)]) if isinstance(item, Tensor))


def why_not_copied(model: Module, args: Sequence[Any], budget: int) -> str:
    """Says why the model cannot be copied to the CPU, if it cannot. Every tensor that the copy would read counts."""
    found: dict[int, Tensor] = {}
    parts = [args, *(dict(vars(layer)) for layer in model.modules())]
    map_tensors(parts, lambda tensor: found.setdefault(id(tensor), tensor))
    dense = [tensor for tensor in found.values() if tensor.layout == torch.strided]
    # Even on one GPU, FSDP frees the memory behind tensors that keep their shape. A copy would read a null pointer.
    if any(tensors.is_plain(tensor) and tensor.numel() and not tensor.untyped_storage().size() for tensor in dense):
        return "the weights are sharded"
    is_too_large = sum(tensor.nbytes for tensor in dense) > budget
    return "the model and its batch are too large to copy to the CPU" if is_too_large else ""


class ExactCopies(dict[int, tuple[Tensor, Tensor]]):
    """Copies each tensor to the CPU once, so that tied weights stay tied. A fork has no GPU or pinned memory."""

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self:
            copy = tensor.detach().to("cpu", copy=True)
            copy = Parameter(copy, False) if isinstance(tensor, Parameter) else copy
            self[id(tensor)] = tensor, copy.requires_grad_(tensor.requires_grad)
        return self[id(tensor)][1]


def cpu_copy_of(model: Module, stand_in: Callable[[Tensor], Tensor]) -> Module:
    """Copies a model's structure, with ``stand_in(tensor)`` in place of each tensor.

    ``deepcopy`` would read the device, and fails on many attributes.
    """
    layers = {id(layer): layer for layer in map(torch_internals.uncompiled, model.modules())}
    copies = {key: object.__new__(type(layer)) for key, layer in layers.items()}
    # In one traversal, so that what many layers share is walked once.
    states = map_tensors([dict(vars(layer)) for layer in layers.values()], stand_in)
    for copy, state in zip(copies.values(), states, strict=True):
        # Lightning's DDP leaves `forward` on the instance, bound to the real model.
        for name, method in state.items():
            if isinstance(method, MethodType) and id(method.__self__) in copies:
                state[name] = MethodType(method.__func__, copies[id(method.__self__)])
        if getattr(state.get("forward"), "__module__", None) == "torch.cuda.graphs":
            del state["forward"]  # From make_graphed_callables; the class still has the layer's own.
        vars(copy).update(state)
        torch_internals.forget_compilation(copy)
        children = torch_internals.children_of(copy)
        for name, child in children.items():
            children[name] = None if child is None else copies[id(torch_internals.uncompiled(child))]
    return copies[id(torch_internals.uncompiled(model))]
