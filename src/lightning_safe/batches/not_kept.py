"""What a replayed step gets in place of a part of its batch that has been freed."""

from typing import Any, NoReturn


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
