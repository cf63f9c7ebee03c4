"""Tells whether a resumed run uses an attribute whose value the interruption has lost.

Many attributes are set again before anything reads them, or only count, so a lost value alone changes nothing.
"""

import dis
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from lightning_safe.checkpoints.resume.attributes import MISSING

_BYSTANDERS = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_safe", "copy", "inspect")
# Methods that set a value in place.
_OVERWRITING = ("zero_", "fill_", "copy_", "fill", "clear")
_COPY = dis.opmap["COPY"]
_lock = threading.RLock()


class Tripwire:
    """Replaces an attribute in a class until each watched object has had it read or set. It changes no value."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name, self._pid = kind, name, os.getpid()
        self._own, self._default = vars(kind).get(name, MISSING), inspect.getattr_static(kind, name, MISSING)
        if isinstance(self._default, Tripwire):  # That of a base class.
            self._default = self._default.__get__(None) if hasattr(kind, name) else MISSING
        self._watched: dict[int, tuple[object, Callable[[], None]]] = {}
        self._is_updating = False

    @classmethod
    def watch(cls, holder: object, name: str, on_read: Callable[[], None]) -> "Tripwire | None":
        """Has ``on_read`` called when the object's attribute is first used, and returns the tripwire.

        Returns ``None`` if the class cannot be changed, or has a descriptor of that name.
        """
        kind = type(holder)
        with _lock:
            if not isinstance(wire := vars(kind).get(name), cls):
                wire = cls(kind, name)
                if hasattr(type(wire._default), "__get__"):
                    return None
                try:
                    type.__setattr__(kind, name, wire)
                except TypeError:
                    return None
            wire._watched[id(holder)] = holder, on_read
        return wire

    def is_watching(self, holder: object) -> bool:
        return id(holder) in self._watched

    def forget(self, holder: object) -> None:
        """Stops watching one object. Runs in threads share the class, so the last object takes the tripwire off."""
        if os.getpid() != self._pid:  # In a loader's forked worker, the lock may be held for good.
            return
        with _lock:
            if self._watched.pop(id(holder), None) and not self._watched and vars(self._kind).get(self._name) is self:
                if self._own is MISSING:
                    type.__delattr__(self._kind, self._name)
                else:
                    type.__setattr__(self._kind, self._name, self._own)

    def __get__(self, holder: object, kind: type | None = None) -> Any:
        if id(holder) in self._watched and os.getpid() == self._pid:
            self._note_read(holder, inspect.currentframe().f_back)  # type: ignore[union-attr,arg-type]
        value = self._default if holder is None else vars(holder).get(self._name, self._default)
        if value is MISSING:
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {self._name!r}")
        return value

    def __set__(self, holder: object, value: object) -> None:
        vars(holder)[self._name] = value
        if not self._is_updating:
            self.forget(holder)
        self._is_updating = False

    def __delete__(self, holder: object) -> None:
        if vars(holder).pop(self._name, MISSING) is MISSING:
            raise AttributeError(self._name)
        self.forget(holder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the class's own default, since cloudpickle pickles a script's classes by value."""
        return next, (iter([None if self._default is MISSING else self._default]),)

    def _note_read(self, holder: object, caller: FrameType) -> None:
        if str(caller.f_globals.get("__name__")).partition(".")[0] in _BYSTANDERS:
            return
        code, at = caller.f_code, caller.f_lasti
        is_setter = code.co_name == "set_epoch"
        # `self.count += 1` passes the lost value on, and uses it for nothing yet.
        self._is_updating = code.co_code[at - 2] == _COPY and not is_setter
        if self._is_updating:
            return
        following = next((step.argval for step in dis.get_instructions(code) if step.offset > at), None)
        if not is_setter and str(following) not in _OVERWRITING:
            with suppress(KeyError):  # Another thread may have come first.
                self._watched[id(holder)][1]()
        self.forget(holder)
