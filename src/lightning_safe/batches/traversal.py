"""Rebuilds a batch with its tensors replaced, keeping every type and leaving the original alone."""

import copy
import dataclasses
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from operator import methodcaller
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_safe.batches.search import ArraySearch
from lightning_safe.batches.shapes import (
    SCALARS,
    Kind,
    attributes,
    base_of,
    blank,
    copies_silently,
    has_finaliser,
    places,
    shape_of,
)
from lightning_safe.findings import Finding, LightningSafeError

MAX_DEPTH = 100

Batch = TypeVar("Batch")
Convert = Callable[[Any], Any]
# From the id of each part met so far to its replacement: this keeps what is shared shared, and ends cycles.
Memo = dict[int, Any]
# No object has this id. Under it, a memo keeps which parts are known to hold a tensor, and which to hold none.
_SEARCHED = 0

_all_scalars = SCALARS.issuperset
_COMPLETE_SEARCH = ArraySearch(bounded=False)


def move_to_device(batch: Batch, device: torch.device | str | int) -> Batch:
    """Returns the batch with every tensor on ``device``.

    Containers, dataclasses and plain objects keep their types, and tensors their dtypes. An object with a ``.to``
    method moves itself. The original is not changed, and datasets and numpy arrays stay where they are.

    Raises:
        LightningSafeError: The batch is nested more than 100 levels deep.
    """
    moved: Batch = mover(device).visit(batch, {}, 0)
    return moved


def map_tensors(batch: Batch, convert: Convert) -> Batch:
    """Returns the batch with ``convert(tensor)`` for every tensor, those inside objects with a ``.to`` too.

    It runs none of the user's code, so a part that cannot be copied without that is left as it is.
    """
    mapped: Batch = Traversal(convert).visit(batch, {}, 0)
    return mapped


def cast_tensors(batch: Batch, convert: Convert) -> Batch:
    """Converts only the tensors that Lightning's precision cast reaches, since casting more would change results."""
    cast: Batch = Traversal(convert, skips_objects=True, runs_users_code=True).visit(batch, {}, 0)
    return cast


@functools.lru_cache(maxsize=64)
def mover(target: torch.device | str | int) -> "Traversal":
    """Returns the traversal that moves tensors to this device."""
    device = torch.device(target)
    # A non-blocking copy to the host can be read before it has arrived, and on MPS that holds in both directions.
    non_blocking = device.type not in ("cpu", "mps")
    return Traversal(methodcaller("to", device, non_blocking=non_blocking), device, non_blocking, runs_users_code=True)


@dataclasses.dataclass(frozen=True, slots=True)
class Traversal:
    """Rebuilds a batch by our rule, with each tensor converted."""

    convert: Convert
    device: torch.device | None = None
    non_blocking: bool = False
    skips_objects: bool = False  # Plain objects and init=False fields, as Lightning does.
    runs_users_code: bool = False  # Constructors and finalisers, where Lightning's own copy would run them.
    search: ArraySearch = _COMPLETE_SEARCH

    def visit(self, value: Any, memo: Memo, depth: int) -> Any:
        """Returns the value rebuilt.

        This is the hot path, so the tensors of exact dicts, lists and tuples are converted in line to save a call each.
        """
        cls = type(value)
        if cls in SCALARS:
            return value
        if (key := id(value)) in memo:
            return memo[key]
        if cls is Tensor:
            memo[key] = converted = self.convert(value)
            return converted
        if depth >= MAX_DEPTH:
            raise LightningSafeError(_too_deep(value))
        if cls is dict:
            memo[key] = rebuilt = value.copy()
            items: Iterable[tuple[Any, Any]] = value.items()
        elif cls is list or cls is tuple:
            if value and type(value[0]) in SCALARS and _all_scalars(map(type, value)):
                return memo.setdefault(key, value[:])
            rebuilt = list(value)
            if cls is list:
                memo[key] = rebuilt
            items = enumerate(value)
        else:
            return memo.setdefault(key, self._visit_other(value, memo, depth + 1))
        for place, item in items:
            if type(item) is not Tensor:
                rebuilt[place] = self.visit(item, memo, depth + 1)
            elif (item_key := id(item)) in memo:
                rebuilt[place] = memo[item_key]
            elif self.device is None:
                rebuilt[place] = memo[item_key] = self.convert(item)
            else:  # What `convert` does, a fifth faster: torch is slow to parse keywords.
                rebuilt[place] = memo[item_key] = item.to(self.device, None, self.non_blocking)
        return memo.setdefault(key, tuple(rebuilt)) if cls is tuple else rebuilt

    def _visit_other(self, value: Any, memo: Memo, depth: int) -> Any:
        kind, has_to, _ = shape_of(value)
        if kind is Kind.TENSOR:
            return self.convert(value)
        if has_to and self.device is not None:
            # Hugging Face and PyTorch Geometric batches move in place, so they are handed a copy to move.
            stays = kind in (Kind.MODULE, Kind.OPAQUE) or has_finaliser(type(value))
            movable = value if stays else _detached_copy(value)
            return movable if (moved := movable.to(self.device)) is None else moved
        if not (self.runs_users_code or copies_silently(value)):
            return value
        if kind is Kind.BUILTIN:
            return self._rebuild_builtin(value, memo, depth)
        if kind is Kind.COLLECTION:
            return self._rebuild_collection(value, memo, depth)
        if kind is Kind.DATACLASS:
            derived = {f.name for f in dataclasses.fields(value) if self.skips_objects and not f.init}
            visited = [name for name in attributes(value) if getattr(name, "__name__", name) not in derived]
            return self.fill(_blank(value), value, visited, memo, depth)
        # Inside a batch, something with a length and an index is taken for a dataset.
        is_data = kind is Kind.OBJECT or (kind is Kind.INDEXABLE and (depth == 1 or has_to))
        if is_data and not self.skips_objects:
            known = memo.setdefault(_SEARCHED, {}) if self.search is _COMPLETE_SEARCH else None
            visited = [name for name, item in attributes(value).items() if self.holds_work(item, known)]
            if visited:
                inside = dataclasses.replace(self, runs_users_code=False) if self.runs_users_code else self
                return inside.fill(_blank(value), value, visited, memo, depth)
        return value

    def fill(self, rebuilt: Any, value: Any, visited: Iterable[Any] | None, memo: Memo, depth: int) -> Any:
        """Gives ``rebuilt`` the attributes of ``value``, and visits the named ones (or all)."""
        memo[id(value)] = rebuilt
        state = attributes(value)
        for name in state if visited is None else visited:
            state[name] = self.visit(state[name], memo, depth)
        return with_attributes(rebuilt, state)

    def _rebuild_builtin(self, value: Any, memo: Memo, depth: int) -> Any:
        """Rebuilds a container with its built-in base's methods. A subclass may take any arguments or refuse writes."""
        cls = type(value)
        if cls is MappingProxyType:
            memo[-id(value)] = items = dict(value) if self.runs_users_code else dict(places(value))
            return MappingProxyType(self.visit(items, memo, depth - 1)) if items else value
        base: Any = next(b for b in (OrderedDict, dict, list, deque, set, tuple, frozenset) if isinstance(value, b))
        if base in (tuple, frozenset):
            visited = [self.visit(item, memo, depth) for item in base.__iter__(value)]
            return self.fill(_immutable(cls, base, visited), value, None, memo, depth)
        memo[id(value)] = rebuilt = base.__new__(cls)
        if issubclass(base, dict):
            for name, item in base.items(value):
                base.__setitem__(rebuilt, name, self.visit(item, memo, depth))
            if isinstance(value, defaultdict):
                object.__setattr__(rebuilt, "default_factory", self.visit(value.default_factory, memo, depth))
            if cls.__dictoffset__ and vars(value) is value:
                object.__setattr__(rebuilt, "__dict__", rebuilt)
        else:
            visited = [self.visit(item, memo, depth) for item in base.__iter__(value)]
            base.__init__(rebuilt, visited, *([value.maxlen] if base is deque else []))
        return self.fill(rebuilt, value, None, memo, depth)

    def _rebuild_collection(self, value: Any, memo: Memo, depth: int) -> Any:
        if dataclasses.replace(self, device=None).holds_work(value):
            return self.fill(_blank(value), value, None, memo, depth)
        if not self.runs_users_code:
            return value
        # Its items are kept out of sight or made on demand, which leaves the constructor, as in Lightning.
        memo[id(value)] = value
        memo[-id(value)] = items = dict(value.items()) if isinstance(value, Mapping) else list(value)
        if self.holds_work(items):
            memo[id(value)] = type(value)(self.visit(items, memo, depth - 1))
        return memo[id(value)]

    def holds_work(self, root: object, known: dict[int, bool] | None = None) -> bool:
        """Tells whether anything under ``root`` would change. It has no depth limit: most objects hold no tensor."""
        return self.search.holds(root, self._is_work, known)

    def _is_work(self, value: Any) -> bool:
        kind, has_to, _ = shape_of(value)
        if kind is Kind.TENSOR:
            return bool(value.device != self.device)
        return has_to and self.device is not None and kind is not Kind.MODULE and self.search is _COMPLETE_SEARCH


def replace_attributes(value: Any, state: Mapping[Any, Any]) -> Any:
    """Returns an object of the same class with this state. Only one that extends a C type is made by its own code."""
    return with_attributes(_blank(value), state)


def _blank(value: Any) -> Any:
    return copy.copy(value) if (empty := blank(type(value))) is None else empty


def with_attributes(target: Any, state: Mapping[Any, Any]) -> Any:
    """Writes state directly, which a frozen dataclass or a custom ``__setattr__`` would refuse."""
    for name, item in state.items():
        if isinstance(name, str):
            object.__getattribute__(target, "__dict__")[name] = item
        else:
            name.__set__(target, item)
    return target


def with_items(container: Any, changes: dict[Any, Any]) -> Any:
    """Returns the container with these items changed, or a new one if it cannot be changed."""
    cls, base = type(container), base_of(container)
    if base in (dict, list, deque):
        for key, item in changes.items():
            base.__setitem__(container, key, item)
        return container
    items = dict(places(container)) | changes
    if base is MappingProxyType:
        return MappingProxyType(items)
    if base is set:
        set.__init__(container, items.values())
        return container
    return with_attributes(_immutable(cls, base, items.values()), attributes(container))


def _immutable(cls: Any, base: Any, items: Iterable[Any]) -> Any:
    """Makes a tuple or a frozenset of this class, without its constructor where that is possible."""
    # torch.return_types and their like are C structures that only their own constructor can make.
    return cls(items) if hasattr(cls, "n_fields") else base.__new__(cls, items)


def _detached_copy(value: Any) -> Any:
    """Returns a copy that shares the tensors but no container with the original."""
    if hasattr(type(value), "__copy__"):
        return copy.copy(value)
    return map_tensors(value, lambda tensor: tensor)


def _too_deep(value: object) -> Finding:
    return Finding(
        "batch-too-deep",
        f"the batch is nested more than {MAX_DEPTH} levels deep; the part at that depth is a {type(value).__name__}.",
        fix="flatten the batch, give its class a .to(device) method, or override transfer_batch_to_device.",
    )
