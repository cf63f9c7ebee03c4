"""Wraps methods of the objects inside one Trainer for one run. No class is changed, and no copy carries a hook."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from lightning_safe.core import torch_internals

Value = TypeVar("Value")
_ABSENT = object()


class Hook:
    """Stands in an object's ``__dict__`` in front of a method, and pickles and copies as that method."""

    __slots__ = ("__wrapped__", "_name", "_owner", "_previous", "_wrapper")

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self.__wrapped__ = getattr(owner, name)
        self._owner, self._name, self._previous = owner, name, vars(owner).get(name, _ABSENT)
        self._wrapper: Callable[..., Any] = wrapper
        vars(owner)[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """``__name__``, ``__code__`` and the like, for code that looks at the method."""
        if name in ("__deepcopy__", "__dict__", "__wrapped__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._previous is _ABSENT:
            return getattr, (self._owner, self._name)
        return operator.getitem, ((self._previous,), 0)

    def remove(self) -> None:
        """If it has since been wrapped in turn, it does nothing from now on, and goes when a later hook goes."""
        self._wrapper = operator.call
        state = vars(self._owner)
        if state.get(self._name) is not self:
            return
        if self._previous is _ABSENT:
            del state[self._name]
        else:
            state[self._name] = self._previous
            if type(self._previous) is Hook and self._previous.is_removed:
                self._previous.remove()

    @property
    def is_removed(self) -> bool:
        return self._wrapper is operator.call


def unhooked(method: Any) -> Any:
    while isinstance(method, Hook):
        method = method.__wrapped__
    return method


class Hooks:
    def __init__(self) -> None:
        self._stack = ExitStack()

    def around(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Routes calls of a method through ``wrapper(method, ...)``."""
        self._stack.callback(Hook(owner, name, wrapper).remove)

    def before(self, owner: object, name: str, listener: Callable[..., object]) -> None:
        """The listener gets the call's arguments."""
        self.around(owner, name, functools.partial(_before, listener))

    def after(self, owner: object, name: str, listener: Callable[[], object]) -> None:
        self.around(owner, name, functools.partial(_after, listener))

    def after_with_arguments(self, owner: object, name: str, listener: Callable[..., object]) -> None:
        self.around(owner, name, functools.partial(_after_with_arguments, listener))

    def enter(self, context: AbstractContextManager[Value]) -> Value:
        return self._stack.enter_context(context)

    def remove(self) -> None:
        self._stack.close()


def _before(listener: Callable[..., object], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    listener(*args, **kwargs)
    return method(*args, **kwargs)


def _after(listener: Callable[[], object], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    listener()
    return result


def _after_with_arguments(
    listener: Callable[..., object], method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    result = method(*args, **kwargs)
    listener(*args, **kwargs)
    return result


def hide_from_compiler() -> None:
    """All hooks share these functions, which would otherwise be compiled once for each, with the method inside."""
    torch_internals.never_compile_alone(Hook.__call__, _before, _after, _after_with_arguments)
