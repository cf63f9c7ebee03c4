"""Makes changes that last for one ``with`` block and then leave no trace.

Runs in threads begin and end in any order, so all but `attribute` allow for blocks that overlap.
"""

import functools
import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

_ABSENT = object()
_lock = threading.RLock()
_patches: dict[tuple[int, str], "_Patch"] = {}
# For each open block of `variables`, oldest first: what it is to put back.
_earlier_values: dict[object, dict[str, str | None]] = {}


def _new_lock() -> None:
    """Replaces the lock in a fork, which has none of the threads that may hold the old one."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


@contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadows an attribute on an object that belongs to one run. Its class is left alone."""
    getattr(owner, name)  # Shadowing a name that no longer exists would fail silently.
    state = vars(owner)
    before = state.get(name, _ABSENT)
    state[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            state.pop(name, None)
        else:
            state[name] = before


class _Patch:
    """Stands in for one function, and calls it through the wrappers that are wanted now."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name, self._own = owner, name, vars(owner).get(name, _ABSENT)
        self._original = self._call = getattr(owner, name)
        self.wrappers: dict[object, Callable[..., Any]] = {}
        self._stand_in = functools.wraps(self._original)(lambda *args, **kwargs: self._call(*args, **kwargs))
        self._put(self._stand_in)

    def update(self) -> None:
        """Rebuilds the chain of wrappers, and puts the original back once there is none.

        If the user has wrapped the stand-in in turn, it stays inside their wrapper, and only passes calls on.
        """
        call = self._original
        for wrapper in self.wrappers.values():
            call = functools.partial(wrapper, call)
        self._call = call
        if not self.wrappers and vars(self._owner).get(self._name) is self._stand_in:
            self._put(self._own)

    def _put(self, value: object) -> None:
        owner, name = self._owner, self._name
        # A proxy's own __setattr__ would pass the value on to another object.
        if value is _ABSENT:
            delattr(owner, name) if isinstance(owner, type) else operator.delitem(vars(owner), name)
        else:
            setattr(owner, name, value) if isinstance(owner, type) else operator.setitem(vars(owner), name, value)


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Routes calls through ``wrapper(function, ...)``, on a module, a class or an object that all runs share."""
    key, block = (id(owner), name), object()
    with _lock:
        patch = _patches[key] = _patches.get(key) or _Patch(owner, name)
        patch.wrappers[block] = wrapper
        patch.update()
    try:
        yield
    finally:
        with _lock:
            del patch.wrappers[block]
            patch.update()
            if not patch.wrappers:
                del _patches[key]


def shared(make: Callable[[], AbstractContextManager[None]]) -> Callable[[], AbstractContextManager[None]]:
    """Has blocks that overlap share one context, which the first enters and the last leaves."""
    stack, users = ExitStack(), 0

    @contextmanager
    @functools.wraps(make)
    def use() -> Iterator[None]:
        nonlocal users
        with _lock:
            if not users:
                stack.enter_context(make())
            users += 1
        try:
            yield
        finally:
            with _lock:
                users -= 1
                if not users:
                    stack.close()

    return use


@contextmanager
def variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables (``None`` unsets one), and puts back what they were whatever the block does."""
    block = object()
    with _lock:
        _earlier_values[block] = {name: os.environ.get(name) for name in values}
        assign(values)
    try:
        yield
    finally:
        with _lock:
            later = list(_earlier_values.values())[list(_earlier_values).index(block) + 1 :]
            for name, value in _earlier_values.pop(block).items():
                if heir := next((earlier for earlier in later if name in earlier), None):
                    heir[name] = value
                else:
                    assign({name: value})


def users_variables() -> dict[str, str]:
    """Returns the environment without what the open blocks have set, which may end at any moment."""
    with _lock:
        found: dict[str, str | None] = dict(os.environ)
        for earlier in reversed(_earlier_values.values()):
            found |= earlier
    return {name: value for name, value in found.items() if value is not None}


def variables_kept(*names: str) -> AbstractContextManager[None]:
    """Undoes what the block does to these environment variables."""
    return variables({name: os.environ.get(name) for name in names})


def assign(values: Mapping[str, str | None]) -> None:
    """Sets environment variables for good; ``None`` unsets one."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class _ThisThread:
    """Takes the place of the regular expression in a filter of warnings."""

    pattern = "(?!)"  # For libraries that copy the filters.

    def __init__(self, texts: list[str]) -> None:
        self._texts, self._thread = texts, threading.get_ident()

    def match(self, text: str) -> bool:
        if is_ours := threading.get_ident() == self._thread:
            self._texts.append(text)
        return is_ours


@contextmanager
def silenced_warnings() -> Iterator[list[str]]:
    """Hides this thread's warnings, and gives their texts.

    ``catch_warnings`` would hide other threads' too, and for good if one of them used it at the same time.
    """
    texts: list[str] = []
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _ThisThread(texts), Warning, None, 0))
    try:
        yield texts
    finally:
        latest: Any = warnings.filters  # Another thread may have put a copy in its place.
        for current in filters, latest:
            with suppress(ValueError):
                current.remove(entry)
