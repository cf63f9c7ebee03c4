"""Looks at the user's objects without running their code."""

from collections.abc import MutableSequence
from typing import Any


def inherits(value: object, *names: str) -> bool:
    """Tells whether a value's class or a base has one of these names, which covers both Lightning packages."""
    return any(base.__name__ in names for base in type(value).__mro__)


def items_of(value: Any) -> list[Any]:
    """Returns the items of an argument that takes one object or a list.

    Any other iterable counts as one object, since reading it might use it up.
    """
    if value is None:
        return []
    return list(value) if isinstance(value, MutableSequence | tuple) else [value]
