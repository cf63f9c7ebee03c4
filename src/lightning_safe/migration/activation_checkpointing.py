"""Tells whether a model recomputes activations, which DDP's search for unused parameters cannot follow."""

import functools
import inspect
from collections.abc import Iterable
from types import FunctionType, ModuleType

from lightning_safe.core import usercode
from lightning_safe.core.frames import definition

_HOME = "torch.utils.checkpoint"
# Those of transformers and diffusers, and of timm.
_FLAGS = ("gradient_checkpointing", "grad_checkpointing")


def uses_activation_checkpointing(modules: Iterable[object]) -> bool:
    """Tells by a module's flag where it has one, and otherwise by whether its code names torch's functions."""
    classes: set[type] = set()
    pending: list[object] = []
    for module in modules:
        state = vars(module)
        flags = [flag for name in _FLAGS if isinstance(flag := inspect.getattr_static(module, name, None), int)]
        if any(flags):
            return True
        if not flags:
            classes.update(type(module).__mro__)
            pending += state.values()
    # A method such as gradient_checkpointing_enable names them only to set a flag.
    members = (item for cls in classes for item in vars(cls).items())
    return _lead_to_torchs(pending + [member for name, member in members if not any(flag in name for flag in _FLAGS)])


def _lead_to_torchs(pending: list[object]) -> bool:
    seen = set()
    while pending:
        value = usercode.plain_function(pending.pop())
        if type(value) is functools.partial:
            pending.append(value.func)
        elif type(value) is ModuleType and value.__name__ == _HOME:
            return True
        elif type(value) is FunctionType and value not in seen:
            seen.add(value)
            if value.__module__ == _HOME:
                return True
            if definition(value):
                function = inspect.unwrap(value)
                names = usercode.names_in(function)
                if _HOME in names or {"utils", "checkpoint"} <= names or {"torch.utils", "checkpoint"} <= names:
                    return True
                pending += usercode.globals_read_by(function)
    return False
