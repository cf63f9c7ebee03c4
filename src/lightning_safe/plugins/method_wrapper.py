"""The base of what stays in a Trainer's ``__dict__`` in front of one of its public methods."""

import inspect
from types import MethodType
from typing import Any

from pytorch_lightning import Trainer


class MethodWrapper:
    """``inspect`` takes it for the bound method. A real one would be pickled by its name, and lose the wrapper."""

    def __init__(self, trainer: Trainer, name: str) -> None:
        self.trainer, self.name = trainer, name

    def __init_subclass__(cls) -> None:
        cls.__doc__ = property(lambda self: self.__wrapped__.__doc__)  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    @property
    def __wrapped__(self) -> Any:
        method = inspect.getattr_static(type(self.trainer), self.name)
        return method.__get__(self.trainer, type(self.trainer)) if hasattr(method, "__get__") else method

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__func__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.trainer, self.name), vars(self)
