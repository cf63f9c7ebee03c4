"""Wraps methods of the objects inside one Trainer for one run. No class is changed, and no copy carries a hook."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, Self, TypeVar

from lightning_safe.core import torch_internals

Value = TypeVar("Value")
Function = Callable[..., Any]
When = Literal["before", "around", "after"]
_ABSENT = object()


class Hook:
    """Stands in an object's ``__dict__`` in front of a method, and pickles and copies as that method.

    One hook serves all that patch the method. Each later layer goes around the earlier ones.
    """

    __slots__ = ("__wrapped__", "_chain", "_layers", "_name", "_owner", "_previous")

    def __init__(self, owner: object, name: str) -> None:
        self.__wrapped__ = getattr(owner, name)
        self._owner, self._name, self._previous = owner, name, vars(owner).get(name, _ABSENT)
        self._layers: list[tuple[When, Function]] = []
        self._chain: tuple[tuple[Function, ...], Function, tuple[Function, ...]] = (), self.__wrapped__, ()
        vars(owner)[name] = self

    @classmethod
    def on(cls, owner: object, name: str) -> "Hook":
        """Returns the hook that is in front of this method, after making one if there is none."""
        hook = vars(owner).get(name)
        return hook if type(hook) is cls and hook._owner is owner else cls(owner, name)  # noqa: SLF001

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        before, call, after = self._chain  # The same as `_call_between`, with one frame less in each step.
        for listener in before:
            listener(*args, **kwargs)
        result = call(*args, **kwargs)
        for listener in after:
            listener(*args, **kwargs)
        return result

    def __getattr__(self, name: str) -> Any:
        """Gives the method's ``__name__``, ``__code__`` and the like, for code that looks at it."""
        if name in ("__deepcopy__", "__dict__", "__wrapped__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._previous is _ABSENT:
            return getattr, (self._owner, self._name)
        return operator.getitem, ((self._previous,), 0)

    def add(self, layer: tuple[When, Function]) -> None:
        self._layers.append(layer)
        self._link(*layer)

    def remove(self, layer: tuple[When, Function]) -> None:
        """Takes a layer out, and with the last one the hook. One that the user has wrapped stays, and does nothing."""
        self._layers.remove(layer)
        self._chain = (), self.__wrapped__, ()
        for other in self._layers:
            self._link(*other)
        state = vars(self._owner)
        if self._layers or state.get(self._name) is not self:
            return
        if self._previous is _ABSENT:
            del state[self._name]
        else:
            state[self._name] = self._previous

    def clear(self) -> None:
        for layer in list(self._layers):
            self.remove(layer)

    def _link(self, when: When, function: Function) -> None:
        before, call, after = self._chain
        if when == "before":
            self._chain = (function, *before), call, after
        elif when == "after":
            self._chain = before, call, (*after, function)
        else:
            inner = functools.partial(_call_between, before, call, after) if before or after else call
            self._chain = (), functools.partial(function, inner), ()


def _call_between(before: Any, call: Function, after: Any, /, *args: Any, **kwargs: Any) -> Any:
    for listener in before:
        listener(*args, **kwargs)
    result = call(*args, **kwargs)
    for listener in after:
        listener(*args, **kwargs)
    return result


def unhooked(method: Any) -> Any:
    """Returns the method behind our hook."""
    while type(method) is Hook:
        method = method.__wrapped__
    return method


@functools.cache
def hide_from_compiler() -> None:
    """Keeps ``torch.compile`` from compiling the hooks' shared code once for each hook, with the method inside."""
    torch_internals.never_compile_alone(Hook.__call__, _call_between)


class Patches:
    """The changes of one owner, such as a repair. They are removed together, latest first, also by ``with``.

    Args:
        contain: Is given an error of a listener, and returns whether the run may go on without it.
    """

    def __init__(self, contain: Callable[[BaseException], bool] | None = None) -> None:
        self._contain = contain
        self._undo: list[tuple[Function, tuple[Any, ...]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def around(self, owner: object, name: str, wrapper: Function) -> None:
        """Routes calls of a method through ``wrapper(method, ...)``. Its errors arrive, as they may be the method's."""
        self._add(owner, name, ("around", wrapper))

    def before(self, owner: object, name: str, listener: Function, with_arguments: bool = False) -> None:
        """Calls the listener before each call of a method."""
        self._add(owner, name, ("before", self._guarded(listener, with_arguments)))

    def after(self, owner: object, name: str, listener: Function, with_arguments: bool = False) -> None:
        """Calls the listener after each call of a method that has returned."""
        self._add(owner, name, ("after", self._guarded(listener, with_arguments)))

    def enter(self, context: AbstractContextManager[Value]) -> Value:
        """Enters a context, which lasts as long as the patches."""
        value = context.__enter__()
        self.on_removal(context.__exit__, None, None, None)
        return value

    def on_removal(self, function: Function, *args: Any) -> None:
        self._undo.append((function, args))

    def remove(self) -> None:
        """Undoes every change, also if undoing one raises."""
        while self._undo:
            function, args = self._undo.pop()
            try:
                function(*args)
            except BaseException:
                self.remove()
                raise

    def _add(self, owner: object, name: str, layer: tuple[When, Function]) -> None:
        (hook := Hook.on(owner, name)).add(layer)
        self._undo.append((hook.remove, (layer,)))

    def _guarded(self, listener: Function, with_arguments: bool) -> Function:
        contain = self._contain
        if with_arguments and contain is None:
            return listener

        def guarded(*args: Any, **kwargs: Any) -> None:
            try:
                listener(*args, **kwargs) if with_arguments else listener()
            except BaseException as error:
                if contain is None or not contain(error):
                    raise

        return guarded
