"""Looks at what goes into a checkpoint."""

import io
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from lightning_safe.core.tensors import is_dense, is_plain, reading

_SCALARS = frozenset({int, float, bool, str, type(None)})
_DEEPEST = 8


def leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Yields each value inside dicts, lists and tuples, and those too, with the subscripts that lead to it."""
    yield path, value
    if depth < _DEEPEST and isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]", depth + 1)


def size_of(values: Iterable[object]) -> int:
    """Returns the bytes of the plain tensors among these. Memory that several of them share counts once."""
    return sum({value.data_ptr(): value.nbytes for value in values if _is_readable(value)}.values())


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and running statistics. Other buffers, such as masks, may be infinite on purpose."""
    statistics = {
        name: value for name, value in model.named_buffers() if name.endswith(("running_mean", "running_var"))
    }
    return {**dict(model.named_parameters()), **statistics}


@reading()
def non_finite(tensors: Mapping[str, object]) -> set[tuple[str, str]]:
    """Returns the name of each non-finite tensor, with "nan" or "inf".

    A finite sum rules out both in one step. The extremes tell them apart, and need no memory of the tensor's size.
    """
    found = set()
    for name, tensor in tensors.items():
        if _is_readable(tensor) and is_plain(tensor) and not math.isfinite(tensor.detach().sum().item()):
            extremes = tensor.detach().aminmax()
            found |= {(name, str(abs(value))) for end in extremes if not math.isfinite(value := end.item())}
    return found


def sample_of(model: nn.Module) -> list[Tensor]:
    """Copies a few values of each parameter, with no wait for the device."""
    flat = (weight.detach().flatten() for weight in model.parameters() if _is_readable(weight))
    return [values[:: len(values) // 61 + 1].clone() for values in flat]


@reading()
def has_changed(model: nn.Module, sample: list[Tensor]) -> bool:
    """Tells whether the parameters differ from an earlier `sample_of` them."""
    now = sample_of(model)
    return len(now) != len(sample) or not all(
        (old.device, old.dtype) == (new.device, new.dtype) and old.equal(new)
        for old, new in zip(sample, now, strict=True)
    )


@reading()
def gradient_overflowed(parameter: Tensor) -> bool:
    """Tells whether the norm of the parameter's latest gradient is NaN, or too large for its type."""
    gradient = parameter.grad
    return _is_readable(gradient) and not math.isfinite(torch.linalg.vector_norm(gradient))


def holds_only_plain_types(value: object) -> bool:
    """Tells quickly that ``weights_only=True`` takes a value. torch's own test reads a pickle in pure Python."""
    pending, seen = [value], set[int]()
    while pending:
        part: Any = pending.pop()
        if type(part) in (dict, OrderedDict, list, tuple):
            if id(part) not in seen:
                seen.add(id(part))
                items = [
                    *part,
                    *(part.values() if isinstance(part, dict) else ()),
                    *getattr(part, "__dict__", {}).values(),
                ]
                pending += [item for item in items if type(item) not in _SCALARS]
        elif type(part) not in _SCALARS and not (type(part) is Tensor and _is_readable(part) and not vars(part)):
            return False
    return True


def blocking_classes(value: object) -> list[str]:
    """Returns what ``weights_only=True`` would refuse in this value."""
    if holds_only_plain_types(value):
        return []
    file = io.BytesIO()
    try:
        torch.save(type(value) if isinstance(value, nn.Module) else value, file)  # A module's weights may be huge.
        file.seek(0)
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    except Exception:  # What cannot be pickled is for the save to report.
        return []


def _is_readable(value: object) -> TypeGuard[Tensor]:
    """Tells whether it is a tensor that is safe to read. A DTensor may start a collective, and XLA a compilation."""
    return is_dense(value) and value.device.type != "xla"
