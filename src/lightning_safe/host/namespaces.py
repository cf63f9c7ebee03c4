"""Makes classes written for ``pytorch_lightning`` work with ``lightning.pytorch``, which rejects them.

The unified version of a class puts the bases from ``lightning.pytorch`` ahead of its own in the method resolution
order, so ``super()`` reaches the right Lightning, and an instance still belongs to the class that the user wrote.
"""

import functools
import importlib
from abc import ABC
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from lightning_safe.core.usercode import items_of

STANDALONE = "pytorch_lightning"
UNIFIED = "lightning.pytorch"
_PACKAGES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}

Instance = TypeVar("Instance")

if TYPE_CHECKING:
    # A base of unknown type lets a type checker accept these classes for the Trainer of either namespace.
    _EitherNamespace = Any
else:
    # The root of Lightning's plugins: Python lets an object change its class only if the two have the same root.
    _EitherNamespace = ABC


class Portable(_EitherNamespace):
    """Marks a class that has a unified version. That one cannot be imported by name, so it pickles as a recipe."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if (origin := origin_of(type(self))) is type(self):
            return super().__reduce_ex__(protocol)
        return blank_unified, (origin,), self.__getstate__()


class _EndOfChain:
    """Stops ``super().__init__()`` in one Lightning from going on into the other."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def origin_of(cls: type) -> type:
    """Returns the class that a unified class was made from, and any other class as it is."""
    origin: type = vars(cls).get("_origin", cls)
    return origin


def namespace_of(value: object) -> str | None:
    """Returns the Lightning that an object is bound to; none for ours, which can still go either way."""
    return _namespace_of_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _namespace_of_class(cls: type) -> str | None:
    if issubclass(cls, Portable):
        return None
    modules = [base.__module__ for base in cls.__mro__]
    if any(module.startswith(tuple(f"{name}." for name in _PACKAGES.values())) for module in modules):
        return UNIFIED
    return STANDALONE if any(module.partition(".")[0] in _PACKAGES for module in modules) else None


def namespace_among(arguments: Iterable[object]) -> str | None:
    return next(filter(None, (namespace_of(item) for value in arguments for item in items_of(value))), None)


def home_of(value: object) -> str:
    """Returns the Lightning that an object, ours included, works with now."""
    return UNIFIED if origin_of(type(value)) is not type(value) else namespace_of(value) or STANDALONE


def counterpart(stock: type, namespace: str = UNIFIED) -> Any:
    """Returns one of Lightning's own classes, in the given namespace."""
    if namespace == STANDALONE:
        return stock
    package, _, module = stock.__module__.partition(".")
    return getattr(importlib.import_module(f"{_PACKAGES[package]}.{module}"), stock.__name__)


def stock_base(cls: type) -> type:
    """Returns the nearest base class that is Lightning's own."""
    return next(base for base in cls.__mro__ if base.__module__.partition(".")[0] in _PACKAGES)


def class_for(cls: type, namespace: str) -> Any:
    """Returns the version of one of our classes for a namespace."""
    return origin_of(cls) if namespace == STANDALONE else _unified_class(origin_of(cls))


@functools.cache
def _unified_class(cls: type) -> type:
    stock = stock_base(cls)
    unified = [base for base in counterpart(stock).__mro__ if base.__module__.startswith("lightning.")]
    body = {"_origin": cls, "__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    metaclass: Any = type(cls)
    derived: type = metaclass(cls.__name__, (cls, *unified, _EndOfChain, stock), body)
    return derived


def blank_unified(origin: type) -> object:
    return object.__new__(_unified_class(origin))


def adopt(plugin: Instance, namespace: str) -> Instance:
    """Moves one of our plugins to a namespace, in place, so that the user's reference to it stays good."""
    if not isinstance(plugin, Portable) or home_of(plugin) == namespace:
        return plugin
    plugin.__class__ = class_for(type(plugin), namespace)
    # The two packages may differ in version, and each makes helpers of its own classes.
    state: Any = vars(plugin)
    for name, default in vars(counterpart(stock_base(type(plugin)), namespace)()).items():
        if name not in state or (namespace_of(default) and type(default).__name__ == type(state[name]).__name__):
            state[name] = default
    return plugin
