"""Looks at the user's objects without running their code."""

from collections.abc import Iterator
from typing import Any

from torch.nn import Module

_NOT_THE_USERS = frozenset({*vars(Module()), "_hparams", "_hparams_initial", "_trainer"})


def own_attributes(model: Module) -> Iterator[tuple[str, Any]]:
    """What the user has put on the model and its layers, beside parameters, buffers and sublayers."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in _NOT_THE_USERS:
                yield f"{path}.{name}".lstrip("."), value


def inherits(value: object, *names: str) -> bool:
    """Tells whether a value's class or a base has one of these names, which covers both Lightning packages."""
    return any(base.__name__ in names for base in type(value).__mro__)
