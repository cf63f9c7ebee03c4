"""Reads a few numbers from many tensors, with one wait for their device."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

_WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a tensor, detached. Reading a whole DTensor would start a collective."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]


def own_values(tensor: Tensor) -> Tensor:
    """Returns the values that this rank stores, as a dense tensor. A DTensor would ask the other ranks for theirs."""
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def is_dense(value: Any) -> TypeGuard[Tensor]:
    """Tells whether it is a dense tensor with values. A subclass is not, since reading one runs its code."""
    if type(value) not in (Tensor, Parameter):
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_meta)


def is_plain(value: object) -> bool:
    """Tells whether it is a dense tensor of floats with 16 bits or more."""
    return is_dense(value) and value.is_floating_point() and value.element_size() > 1


def is_capturing(device: torch.device) -> bool:
    """Tells whether a CUDA graph is being captured.

    Nothing has a value then, and a call of ours would join the graph or break it.
    """
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def held_by(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Returns the weights of these optimizers."""
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def updates(optimizer: Optimizer, model: Module) -> bool:
    """Tells whether an optimizer holds any weight of a model."""
    return not set(map(id, held_by([optimizer]))).isdisjoint(map(id, Module.parameters(model)))


def all_optimizers() -> list[Optimizer]:
    """Finds every optimizer of the process, as a helper or a closure may hold one. It is slow."""
    return [part for part in gc.get_objects() if Optimizer in type(part).__mro__ and hasattr(part, "param_groups")]


def numbers(scalars: Sequence[Tensor]) -> list[Any]:
    """Reads one-element tensors as numbers. Their kernels are all queued by now, so only the first read waits."""
    with reading():
        return [scalar.item() for scalar in scalars]


def are_finite(tensors: Iterable[Tensor]) -> list[bool]:
    """Tells for each tensor whether it is finite, or cannot be read. The extremes show it, and need no copy."""
    values = list(map(_values_of, tensors))
    readable = [is_plain(value) and value.numel() > 0 for value in values]
    extremes = iter(numbers([end for v, can in zip(values, readable, strict=True) if can for end in torch.aminmax(v)]))
    return [not can or next(extremes) * 0 + next(extremes) * 0 == 0 for can in readable]


def are_zero(tensors: Iterable[Tensor]) -> bool:
    return not any(numbers([value.any() for value in map(_values_of, tensors) if is_plain(value)]))


def _values_of(tensor: Tensor) -> Tensor:
    if is_lazy(tensor):
        return tensor
    tensor = own_values(tensor.detach())
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def checksum(tensor: Tensor) -> Tensor:
    """Returns the sum of a plain tensor's bits, which wraps around and so is exact.

    It stays on the device, so nothing waits.
    """
    bits = tensor.detach().view(_WHOLE_NUMBERS[tensor.element_size()])
    return bits.sum(dtype=bits.dtype)


def has_changed(tensor: Tensor, earlier_checksum: Tensor) -> bool:
    return not is_plain(tensor) or len(set(numbers([checksum(tensor), earlier_checksum]))) > 1


@contextmanager
def reading() -> Iterator[None]:
    """Turns off torch's reports of waits for the GPU in the block. A user who asked for them wants their own."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
