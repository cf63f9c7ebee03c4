"""A result of ``training_step`` that is no loss."""

import ast
from collections.abc import Mapping

from torch import Tensor

from lightning_safe.core.frames import Line, user_line
from lightning_safe.errors import source, step_internals
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_SKIP = "To skip a batch, return None on one device, and a loss times 0 among several ranks."


def wrong_result(failure: Failure) -> Finding | None:
    if not (problem := _refused(failure) or _not_one_value(failure)):
        return None
    message, fix = problem
    return Finding(
        "step-return-value",
        message,
        where=failure.where if user_line(failure.lines) else failure.at(_return_line(failure)),
        evidence="confirmed by the value itself.",
        fix=fix,
    )


def _refused(failure: Failure) -> tuple[str, str] | None:
    if "returning None in distributed training" in str(failure.error):
        message = "training_step returned None on this rank, and the other ranks would wait for its gradients."
        return message, "return a loss on every path. To skip a batch, return the loss times 0."
    for output in step_internals.refused_output(failure.lines):
        if isinstance(output, Tensor):
            return None
        start = f"training_step returned {_describe(output)}"
        if not getattr(failure.model, "automatic_optimization", True):
            return f"{start}.", "with manual optimisation, return a tensor, a dict or nothing."
        if isinstance(output, Mapping) and "loss" not in output:
            keys = f"the keys {listed([repr(key) for key in output])}" if output else "no keys"
            return f"{start} with {keys}, and no 'loss'.", "put the loss under the key 'loss'."
        if isinstance(output, Mapping):
            message = f"{start} whose 'loss' is {_describe(output['loss'])}."
            return None if isinstance(output["loss"], Tensor) else (message, "give it the tensor, without .item().")
        if isinstance(output, tuple | list):
            return f"{start}, not a tensor.", "return the loss alone, or {'loss': loss, ...} with the other values."
        return f"{start}, not a tensor.", f"return the loss as a tensor, without .item(). {_SKIP}"
    return None


def _not_one_value(failure: Failure) -> tuple[str, str] | None:
    if "only for scalar outputs" not in str(failure.error):
        return None
    losses = (line.frame.f_locals.get("self") for line in failure.lines if line.function == "backward")
    if (loss := next((loss for loss in losses if isinstance(loss, Tensor)), None)) is None:
        return None
    what = "backward was called on" if user_line(failure.lines) else "training_step returned"
    return f"{what} a tensor of shape {tuple(loss.shape)}, not one value.", "reduce the loss with .mean() or .sum()."


def _describe(value: object) -> str:
    if value is None or type(value) in (bool, int, float):
        return "None" if value is None else f"the {type(value).__name__} {value!r}"
    return f"a {type(value).__name__}" + (f" of {len(value)} values" if isinstance(value, tuple | list) else "")


def _return_line(failure: Failure) -> Line | None:
    """The step's only return statement, or else its first line."""
    if (step := source.training_step(failure.model)) is None:
        return None
    returns = [node for node in step.nodes() if isinstance(node, ast.Return)]
    return step.line(returns[0]) if len(returns) == 1 else step.start
