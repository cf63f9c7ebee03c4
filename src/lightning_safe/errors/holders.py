"""Finds the user's attributes that hold tensors or their graphs, and estimates how much."""

import math
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe.batches.shapes import is_array
from lightning_safe.core import graphs, torch_internals
from lightning_safe.findings import in_units

_MODULES_OWN = frozenset({*vars(Module()), "_hparams", "_hparams_initial"})
_ITEMS_SAMPLED, _PARTS_OF_AN_ITEM, _MOST_NODES = 4, 200, 20_000
_CONTAINERS: tuple[Any, ...] = (list, dict, deque)
_BYTES_OF_A_NODE = 1000
_HOST = torch.device("cpu")


class Holder(NamedTuple):
    """An attribute, or an entry of an attribute's small dict."""

    path: str
    owner: weakref.ref[Any]
    attribute: str
    key: Any = None

    @property
    def value(self) -> Any:
        value = getattr(self.owner(), "__dict__", {}).get(self.attribute)
        return value if self.key is None else dict.get(value, self.key) if isinstance(value, dict) else None


class Size(NamedTuple):
    """The bytes on the device where a holder has the most."""

    bytes: int
    device: torch.device
    items: int
    has_graphs: bool

    def __str__(self) -> str:
        items = f" in {self.items} items" * (self.items > 1)
        return f"about {in_units(self.bytes)} on {self.device}{items}{', with their graphs' * self.has_graphs}"


def find(owners: Iterable[object]) -> Iterator[Holder]:
    """Yields the attributes of these objects, and of their layers, that are a tensor or a container with items."""
    for owner in owners:
        parts = owner.named_modules(prefix="self") if isinstance(owner, Module) else [(type(owner).__name__, owner)]
        for path, part in parts:
            if not type(part).__weakrefoffset__:
                continue
            state, reference = getattr(part, "__dict__", {}), weakref.ref(part)
            for name in sorted(state.keys() - _MODULES_OWN):
                value, whole = state[name], f"{path}.{name}".lstrip(".")
                # Only the built-in classes' methods are called, never those of the user's subclass.
                if (
                    issubclass(kind := type(value), dict)
                    and dict.__len__(value) <= 32
                    and list in map(type, dict.values(value))
                ):
                    yield from (Holder(f"{whole}[{key!r}]", reference, name, key) for key in [*dict.keys(value)])
                elif kind is Tensor or any(issubclass(kind, c) and c.__len__(value) for c in _CONTAINERS):
                    yield Holder(whole, reference, name)


def measure(value: Any) -> Size:
    """Estimates the memory that a value holds. A container is judged by its last few items."""
    if issubclass(type(value), list | dict | deque):  # `isinstance` would wake a lazy proxy.
        base: Any = next(kind for kind in _CONTAINERS if isinstance(value, kind))
        count = base.__len__(value)
        items = reversed(dict.values(value)) if isinstance(value, dict) else base.__reversed__(value)
        sampled = list(islice(items, _ITEMS_SAMPLED + 1))
    else:
        count, sampled = 1, [value]
    # What the items share, as views of a dataset do, counts with the first alone.
    seen: dict[object, object] = {}
    first, *others = [_bytes_of(item, seen) for item in sampled] or [Counter[torch.device]()]
    devices = {device for sizes in (first, *others) for device in sizes}
    rest = (count - 1) / max(len(others), 1)
    totals = {device: first[device] + rest * sum(sizes[device] for sizes in others) for device in devices}
    device = max(totals, key=totals.__getitem__, default=_HOST)
    return Size(int(totals.get(device, 0)), device, count, any(not isinstance(key, tuple) for key in seen))


def _bytes_of(item: object, seen: dict[object, object]) -> Counter[torch.device]:
    sizes: Counter[torch.device] = Counter()
    pending: list[Any] = [item]
    for value in islice(pending, _PARTS_OF_AN_ITEM):
        if type(value) is Tensor:
            held = [value]
            with suppress(RuntimeError):  # A view of FSDP's flat parameter has no grad_fn after the optimizer's step.
                for node in islice(graphs.nodes(value.grad_fn, seen), _MOST_NODES):
                    seen[node] = None
                    sizes[_HOST] += _BYTES_OF_A_NODE
                    held += torch_internals.saved_tensors(node)
            for tensor in held:
                if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.device.type in ("cpu", "cuda"):
                    with suppress(RuntimeError):  # A wrapper of torch's own has no storage.
                        storage = tensor.untyped_storage()
                        if (key := (tensor.device, storage.data_ptr())) not in seen:
                            seen[key] = None
                            sizes[tensor.device] += storage.nbytes()
        elif is_array(value):
            sizes[_HOST] += value.nbytes if not is_array(value.base) else 0
        elif issubclass(type(value), dict | list | tuple):
            pending += islice(dict.values(value) if isinstance(value, dict) else value, _PARTS_OF_AN_ITEM)
    return sizes


def largest(owners: Iterable[object], device: torch.device, at_least: int) -> str:
    """Names the attribute that holds the most on a device."""
    sizes = [(size, holder.path) for holder in find(owners) if (size := measure(holder.value)).device == device]
    large = sorted((size.bytes, f"{path} holds {size}") for size, path in sizes if size.bytes >= at_least)
    return large[-1][1] if large else ""


def free_memory(device: torch.device) -> float:
    """Returns the bytes that this process can still get on a device; infinity where that is not known."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = math.inf
    with suppress(OSError, ValueError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
        # A container's or a scheduler's limit is on this process's control group, or on one above it.
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip())
        for folder in (folder for folder in (group, *group.parents) if (folder / "memory.max").exists()):
            if (limit := (folder / "memory.max").read_text().strip()) != "max":
                free = min(free, int(limit) - int((folder / "memory.stat").read_text().split()[1]))
    return free
