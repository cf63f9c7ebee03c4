"""Finds the objects of a program that may hold state, and tells which of their attributes have changed.

No checkpoint holds a plain attribute unless the script saves it. A digest of each tells whether it came back.
"""

import argparse
import functools
import math
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, Sampler

from lightning_safe.batches.shapes import SCALARS, is_array
from lightning_safe.core import rng, torch_internals
from lightning_safe.core.frames import is_installed
from lightning_safe.core.tensors import is_dense, reading

CONTAINERS = (list, tuple, dict, deque, set)
# Read as the dicts that they are.
NAMESPACES = (argparse.Namespace, SimpleNamespace)
MISSING = object()
_DEEPEST = 6
_MOST_OBJECTS = 20_000
# Of a longer container, the search enters the rest only if it starts with a dataset, a layer or a generator.
_SHORT = 64
# The work of one reading of all attributes, in numbers read. A tensor or an array counts as _ARRAY_COST.
_MOST_WORK = 1000
_ARRAY_COST = 16
_SAMPLED = 2039
# Most attributes are of these types, and are compared as they are.
_OWN_MARKS = frozenset({int, bool, type(None)})
_NEVER_ENTERED = (Tensor, type, ModuleType, FunctionType, MethodType)
# The Trainer leads everywhere, and a running iterator belongs to one process.
_FRAMEWORK_NAMES = {"trainer", "_trainer", "_iterator", *vars(nn.Module())}
_LIGHTNING = ("pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics")

Marks = dict[str, dict[str, object]]


class Attributes:
    """Watches the attributes of every object that some named roots lead to.

    Each is known by a path, such as ``model.net.scale``, which is the same in every process.

    Args:
        ignored: Names that belong to the framework.

    Attributes:
        generators: The random number generators that the latest search found, by each path that leads to them.
    """

    def __init__(self, ignored: frozenset[str] = frozenset()) -> None:
        self.generators: dict[str, Any] = {}
        self._ignored = ignored | _FRAMEWORK_NAMES
        # Weak, so that a model or a dataset that the script replaces is freed when it would be without us.
        self._holders: dict[str, weakref.ref[Any]] = {}
        self._saved_layers: set[int] = set()
        self._work = 0

    def search(self, roots: Mapping[str, object], model: nn.Module | None = None) -> None:
        """Finds the holders and the generators. ``model`` is the one whose parameters and buffers are saved."""
        self._saved_layers = set(map(id, model.modules())) if model is not None else set()
        self.generators, holders = {}, dict[int, tuple[str, object]]()
        for root, start in roots.items():
            for path, value in _walk(root, start, {id(other) for other in roots.values() if other is not start}):
                if rng.is_generator(value):
                    self.generators[path] = value
                elif type(value).__weakrefoffset__ and _is_watched(type(value), value is start):  # type: ignore[arg-type]
                    holders.setdefault(id(value), (path, value))
        for module in sorted({type(value).__module__ for _, value in holders.values()}):
            variables = {} if is_installed(module) else vars(sys.modules[module])
            self.generators |= {f"{module}.{n}": v for n, v in variables.items() if rng.is_generator(v)}
        # The script's own classes come first, as a reading may not get to the end.
        ordered = sorted(holders.values(), key=lambda item: type(item[1]).__module__.startswith("torch.nn."))
        self._holders = {path: weakref.ref(value) for path, value in ordered}

    def holders(self) -> Iterator[tuple[str, Any]]:
        return ((path, holder) for path, reference in self._holders.items() if (holder := reference()) is not None)

    def locate(self, path: str) -> tuple[Any, str]:
        """Returns the object that has this attribute, or ``None``, and the attribute's name."""
        holder, _, name = path.rpartition(".")
        return self._holders[holder]() if holder in self._holders else None, name

    def value(self, path: str) -> Any:
        holder, name = self.locate(path)
        return MISSING if holder is None else _value_of(holder, name)

    def digest(self, path: str) -> int:
        return digest(self.value(path))

    def read(self, is_bounded: bool = True, without: str | tuple[str, ...] = ()) -> Marks:
        """Returns for each holder a mark of each attribute, which changes with its value. It never waits for a GPU.

        Holders whose path starts with ``without`` are left out.
        """
        marks: Marks = {}
        self._work = 0
        for path, holder in self.holders():
            if path.startswith(without):
                continue
            state = vars(holder)
            if isinstance(holder, nn.Module):
                state = torch_internals.unsaved_tensors(holder, id(holder) in self._saved_layers) | state
                state |= (
                    () if type(holder).__module__.startswith("torch.") else torch_internals.children_of(holder).items()
                )
            marks[path] = found = {}
            for name, value in state.items():
                if name in self._ignored:
                    continue
                if type(value) in _OWN_MARKS:
                    found[name], self._work = value, self._work + 1
                else:
                    found[name] = _outline(value, self._mark)
                if self._work > _MOST_WORK and is_bounded:
                    return marks
            self._work += 3
        return marks

    def _mark(self, value: Any) -> object:
        self._work += _ARRAY_COST if isinstance(value, Tensor) or is_array(value) else 1
        if isinstance(value, Tensor):
            return torch_internals.version_of(value), _content(value) if value.is_cpu else id(value)
        return id(value) if rng.is_generator(value) else _content(value)


def changed(before: Marks, after: Marks) -> set[str]:
    """Returns the paths of the attributes that differ between two readings, among the holders that both have read."""
    return {
        f"{path}.{name}"
        for path in before.keys() & after.keys()
        if before[path] != after[path]
        for name, mark in after[path].items()
        if before[path].get(name) != mark
    }


def resized(before: Marks, after: Marks, path: str) -> bool:
    """Tells whether a list, dict or set has another length, as one that collects outputs has."""
    holder, _, name = path.rpartition(".")
    old, new = (marks.get(holder, {}).get(name) for marks in (before, after))
    if not (isinstance(old, list) and isinstance(new, list)):
        return False
    return _lengths(old) != _lengths(new)


def storage_of(holder: object, name: str) -> dict[str, Any]:
    """Returns the dict in which an object keeps an attribute, or would keep it."""
    stores = (
        (*torch_internals.tensor_stores(holder), torch_internals.children_of(holder))
        if isinstance(holder, nn.Module)
        else ()
    )
    return next((store for store in stores if name in store), vars(holder))


def _value_of(holder: object, name: str) -> Any:
    """Returns an attribute's value, or `MISSING`. A number that the class has as the default counts too."""
    if name in (store := storage_of(holder, name)):
        return store[name]
    default = getattr(type(holder), name, MISSING)
    return default if type(default) in SCALARS else MISSING


def digest(value: object) -> int:
    """Returns a checksum of a sample of the value, which is the same in every process."""
    return zlib.crc32(repr(_outline(value, _content)).encode(errors="replace"))


def sample_of(tensor: Tensor) -> Tensor:
    """Copies some elements from all over a tensor, on its device. Returns an empty one if it cannot be read."""
    if not is_dense(tensor) or tensor.is_quantized:
        return torch.empty(0)
    if (length := tensor.numel()) > 2**22 and not tensor.is_contiguous():
        return torch.empty(0)
    values = tensor.detach().reshape(-1)
    return (values[:: _stride(length)] if length >= _SAMPLED else values).clone(memory_format=torch.contiguous_format)


def checksum_of_sample(sample: Tensor) -> int:
    with nullcontext() if sample.is_cpu else reading():
        return zlib.crc32(sample.cpu().view(torch.uint8).numpy().data) if sample.numel() else 0


def _stride(length: int) -> int:
    """Returns a step that shares no factor with the length, so the sample is not the same corner of each image."""
    stride = length // _SAMPLED + 1
    while math.gcd(stride, length or 1) > 1:
        stride += 1
    return stride


def _content(value: Any) -> object:
    if isinstance(value, Tensor):
        sample = sample_of(value)
        return sample.numel() and (value.numel(), checksum_of_sample(sample))
    if is_array(value):
        return value.shape, b"" if value.dtype.hasobject else value.flat[:: _stride(value.size)].tobytes()
    if rng.is_generator(value):
        return rng.digest(value)
    if value is None or value is MISSING or (callable(value) and not isinstance(value, nn.Module)):
        return None
    if type(value) in SCALARS or type(value).__module__ == "numpy":
        return repr(value[:200] if isinstance(value, str | bytes) else value)
    return type(value).__name__  # It is a holder of its own, or is not watched.


def _outline(value: Any, leaf: Callable[[Any], object], depth: int = 0) -> object:
    """Sums up a container as its length and its first items: in a list if it can grow, and else in a tuple."""
    value = vars(value) if isinstance(value, NAMESPACES) else value
    if not isinstance(value, CONTAINERS) or depth > 2:
        return leaf(value)
    base: Any = next(kind for kind in CONTAINERS if isinstance(value, kind))
    parts = () if base is set else dict.values(value) if isinstance(value, dict) else base.__iter__(value)
    items = islice(parts, _SHORT if base is dict and not depth else 8)
    outline = [base.__len__(value), *(_outline(item, leaf, depth + 1) for item in items)]
    return tuple(outline) if base is tuple else outline


def _lengths(outline: list[Any]) -> list[Any]:
    return [outline[0], *(_lengths(item) for item in outline[1:] if isinstance(item, list))]


def _walk(root: str, start: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yields each object that ``start`` leads to, nearest first. Layers do not count towards the depth."""
    queue = [(root, start, 0)]
    for path, value, depth in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if len(queue) < _MOST_OBJECTS and depth < _DEEPEST and not rng.is_generator(value):
            queue += [
                (f"{path}.{name}", part, depth + (not issubclass(type(part), nn.Module)))
                for name, part in islice(_parts(value), _MOST_OBJECTS)
                if type(part) not in SCALARS and not issubclass(type(part), _NEVER_ENTERED)
            ]


def _parts(value: Any) -> Iterator[tuple[object, object]]:
    kind = type(value)
    if kind in (list, tuple, dict):
        first = next(iter(value.values() if kind is dict else value), None)
        if len(value) <= _SHORT or issubclass(type(first), Dataset | nn.Module) or rng.is_generator(first):
            yield from ((_shown(key, value), part) for key, part in value.items()) if kind is dict else enumerate(value)
    elif kind.__dictoffset__ and not issubclass(kind, _NEVER_ENTERED):
        state = list(islice(dict.items(object.__getattribute__(value, "__dict__")), 4 * _SHORT))
        yield from ((name, part) for name, part in state if name not in _FRAMEWORK_NAMES)
        if issubclass(kind, nn.Module):
            yield from torch_internals.children_of(value).items()


def _shown(key: object, among: dict[Any, Any]) -> object:
    """Returns a dict's key as it appears in a path. It may be the user's data, so only a few names stay readable."""
    return key if type(key) is str and key.isidentifier() and len(among) <= 8 else digest(key)


@functools.lru_cache(maxsize=1024)
def _is_watched(kind: type, is_root: bool) -> bool:
    """Tells whether it is a layer, data or a class of the script's. Others, such as a logger, do not train."""
    if not kind.__dictoffset__ or issubclass(kind, CONTAINERS) or kind.__module__.partition(".")[0] in _LIGHTNING:
        return False
    if any(base.__name__ == "Metric" for base in kind.__mro__):
        return False
    is_loader = kind.__name__.endswith("Loader")
    return (
        is_root
        or is_loader
        or issubclass(kind, nn.Module | Dataset | Sampler | LRScheduler)
        or not is_installed(kind.__module__)
    )
