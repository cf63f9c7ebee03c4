"""Changes that last for one ``with`` block and then leave no trace."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

_ABSENT = object()


@contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadows an attribute on one object. Its class, and so every other instance, is left alone."""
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


@contextmanager
def variables(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables (``None`` unsets one), and puts back what they were whatever the block does."""
    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


def variables_kept(*names: str) -> AbstractContextManager[None]:
    """Undoes what the block does to these environment variables."""
    return variables({name: os.environ.get(name) for name in names})


def assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
