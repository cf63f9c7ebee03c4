"""Tells what kind of thing a part of a batch is, and what it holds."""

import array
import dataclasses
import enum
import functools
import gc
import inspect
import logging
import types
from collections import UserDict, UserList, UserString, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

SCALARS = frozenset({str, int, float, bool, bytes, complex, type(None)})
# These may hold tensors, but are what a batch refers to rather than what it is made of.
_REFERRED_TO = (Dataset, DataLoader, Sampler, torch.optim.Optimizer, logging.Logger, types.ModuleType, type, enum.Enum)
_FLAT = (str, bytes, bytearray, memoryview, range, array.array, UserString, torch.Size)
_BASES = (dict, list, tuple, deque, set, frozenset, types.MappingProxyType)
_CODE = (types.FunctionType, types.MethodType, functools.partial)


class Kind(enum.Enum):
    TENSOR = enum.auto()
    MODULE = enum.auto()
    BUILTIN = enum.auto()  # dict, list, tuple, set, frozenset, deque, a mapping proxy, and their subclasses
    COLLECTION = enum.auto()  # any other Mapping or Sequence
    DATACLASS = enum.auto()
    OBJECT = enum.auto()
    INDEXABLE = enum.auto()  # an object with a map-style dataset's methods
    OPAQUE = enum.auto()


class Shape(NamedTuple):
    kind: Kind
    has_to: bool = False
    slots: tuple[Any, ...] = ()


def shape_of(value: object) -> Shape:
    """Returns the kind of a value, whether it has a ``to`` method, and its slots."""
    cls: Any = type(value)
    return _shape_of_class(cls)


# Bounded, because PyTorch Geometric and others make classes at run time.
@functools.lru_cache(maxsize=1024)
def _shape_of_class(cls: type) -> Shape:
    if issubclass(cls, torch.Tensor):
        return Shape(Kind.TENSOR)
    has_to = callable(getattr(cls, "to", None))
    if issubclass(cls, _REFERRED_TO):
        return Shape(Kind.OPAQUE)
    slots = tuple(
        member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if inspect.ismemberdescriptor(member)
    )
    return Shape(_kind_of(cls), has_to, slots)


def _kind_of(cls: type) -> Kind:
    if issubclass(cls, torch.nn.Module):
        return Kind.MODULE
    if issubclass(cls, (*_FLAT, *_CODE, NotKept)):
        return Kind.OPAQUE
    if issubclass(cls, _BASES):
        return Kind.BUILTIN
    if issubclass(cls, Mapping | Sequence):
        return Kind.COLLECTION
    if dataclasses.is_dataclass(cls):
        return Kind.DATACLASS
    if has_finaliser(cls) or hasattr(cls, "__array_interface__") or _is_from_lightning(cls):
        return Kind.OPAQUE
    return Kind.INDEXABLE if _defines(cls, "__len__") and _defines(cls, "__getitem__") else Kind.OBJECT


def has_finaliser(cls: type) -> bool:
    """Tells whether the class has ``__del__``. A copy of such an object would release what the original still uses."""
    return hasattr(cls, "__del__")


def copies_silently(value: object) -> bool:
    """Tells whether a copy of a container or object can be made and freed without running any code of its class."""
    cls: Any = type(value)
    return _copies_silently(cls)


@functools.lru_cache(maxsize=1024)
def _copies_silently(cls: type) -> bool:
    return not has_finaliser(cls) and (issubclass(cls, _BASES) or blank(cls) is not None)


def blank(cls: Any) -> Any:
    """Returns an object with no attributes, or ``None`` if its class extends a C type that has state of its own."""
    try:
        return (types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object).__new__(cls)
    except TypeError:
        return None


def _defines(cls: type, name: str) -> bool:
    """Tells whether a class has a name. ``hasattr`` would run a descriptor, and a MagicMock's makes mocks for ever."""
    return any(name in vars(base) for base in cls.__mro__)


def _is_from_lightning(cls: type) -> bool:
    """Tells whether a class derives from Lightning's. A Trainer or a data module leads to the model and to datasets."""
    return any(base.__module__.startswith(("pytorch_lightning.", "lightning.")) for base in cls.__mro__)


def attributes(value: object) -> dict[Any, Any]:
    """Returns the object's own state, read without running its code. The key of a slot is its descriptor."""
    try:
        state = object.__getattribute__(value, "__dict__")
    except AttributeError:
        state = {}
    found = {} if state is value else dict(state)
    for slot in shape_of(value).slots:
        with suppress(AttributeError):
            found[slot] = slot.__get__(value)
    return found


def base_of(container: Any) -> Any:
    """Returns a container's built-in class. Walkers use its methods, since those of a subclass may load or count."""
    cls = type(container)
    return cls if cls in _BASES else next(base for base in _BASES if issubclass(cls, base))


def contents(container: Any) -> Collection[Any]:
    """Returns the items of a built-in container, without their keys."""
    base = base_of(container)
    if base is types.MappingProxyType:
        return dict.values(_behind(container))
    if base is dict:
        return dict.values(container)
    cls = type(container)
    is_plain = cls is base or (cls.__iter__ is base.__iter__ and cls.__len__ is base.__len__)
    items: Collection[Any] = container if is_plain else list(base.__iter__(container))
    return items


def places(container: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the keys or positions of a built-in container, with its items."""
    base = base_of(container)
    if base is types.MappingProxyType:
        return iter(dict.items(_behind(container)))
    return iter(dict.items(container)) if base is dict else enumerate(base.__iter__(container))


def _behind(proxy: Any) -> dict[Any, Any]:
    """Returns the dict that a mapping proxy shows, whose methods the proxy's own would call."""
    [mapping] = gc.get_referents(proxy)
    shown = mapping if isinstance(mapping, dict) else attributes(mapping).get("data")
    return shown if isinstance(shown, dict) else {}


def parts(value: Any, kind: Kind) -> Iterator[tuple[str, Any]]:
    """Yields what a container or object holds, each with the Python syntax that reaches it. No method of it is run."""
    if issubclass(type(value), UserDict | UserList) and isinstance(data := attributes(value).get("data"), _BASES):
        value, kind = data, Kind.BUILTIN
    if kind is not Kind.BUILTIN:
        yield from ((f".{getattr(name, '__name__', name)}", item) for name, item in attributes(value).items())
    elif issubclass(type(value), Mapping):
        yield from ((f"[{key!r}]", item) for key, item in places(value))
    elif names := getattr(type(value), "_fields", None):
        yield from ((f".{name}", item) for name, item in zip(names, contents(value), strict=False))
    else:
        yield from ((f"[{index}]", item) for index, item in places(value) if type(item) not in SCALARS)


def fields(batch: object, name: str = "batch", seen: dict[int, object] | None = None) -> Iterator[tuple[str, Any]]:
    """Yields the tensors and other leaves of a batch, in order, each with its path: ``batch['image']``, ``batch[1]``.

    Calls that share ``seen`` walk no container twice.
    """
    # Values are kept so that a temporary's id cannot come up again.
    seen = {} if seen is None else seen
    pending = [(name, batch)]
    while pending:
        path, value = pending.pop()
        kind = shape_of(value).kind
        if type(value) in SCALARS:
            continue
        if kind in (Kind.TENSOR, Kind.MODULE, Kind.OPAQUE):
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            pending += reversed([(path + step, item) for step, item in parts(value, kind)])


def is_array(value: object) -> bool:
    return type(value).__name__ == "ndarray"


def is_dense_on_cpu(value: object) -> bool:
    if type(value) is not torch.Tensor:
        return False
    return value.is_cpu and value.layout == torch.strided and not (value.is_nested or value.is_quantized)


class NotKept:
    """Answers ``isinstance`` and ``hasattr`` of a missing name as the part did, and refuses any other use.

    Attributes:
        refusal: Set by the first use, since a step may catch the error and go on with values that it never had.
    """

    __slots__ = ("_cls", "_names", "refusal")

    def __init__(self, cls: type, names: frozenset[object]) -> None:
        self._cls, self._names, self.refusal = cls, names, ""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._cls

    def __getattr__(self, name: str) -> NoReturn:
        if name in self._names or any(vars(base).keys() & {name, "__getattr__"} for base in self._cls.__mro__):
            self._refuse()
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"NotKept({self._cls.__name__})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refusal = f"the step uses a part of its batch that was not kept ({self._cls.__name__})"
        raise ReferenceError(self.refusal)

    __bool__ = __len__ = __iter__ = __next__ = __contains__ = __getitem__ = __call__ = __enter__ = __exit__ = _refuse
    __eq__ = __hash__ = __str__ = __format__ = __fspath__ = __index__ = __float__ = _refuse
