"""Reads the variables that the private functions of Lightning's step hold when they raise."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightning_safe.core.frames import Line


def refused_output(lines: Iterable[Line]) -> Iterator[Any]:
    """Yields what ``training_step`` returned, if these calls were making a loss of it."""
    for line in lines:
        if line.in_framework and line.function == "from_training_step_output":
            yield line.frame.f_locals["training_step_output"]


def metric_being_synced(lines: Iterable[Line]) -> str:
    """Returns the name of the logged tensor that these calls were reducing across ranks, or ""."""
    for line in lines:
        owner: Any = line.frame.f_locals.get("self")
        if line.in_framework and type(owner).__name__ == "_ResultMetric" and owner.is_tensor:
            return str(owner.meta.name)
    return ""


def is_toggled_to_nothing(model: object) -> bool:
    """Tells whether ``toggle_optimizer`` has frozen some parameters, for an optimizer whose own were frozen already."""
    before = getattr(model, "_param_requires_grad_state", {})
    return any(before.values()) and not any(weight.requires_grad for weight in before)
