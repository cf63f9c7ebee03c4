"""Explains a hook that breaks Lightning's rules: a step's result, a monitored name, or state from ``prepare_data``."""

import ast
import difflib
import dis
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_safe.core.frames import Line, user_line
from lightning_safe.errors import empty_loader, source, step_internals
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_SKIP = "To skip a batch, return None on one device, and a loss times 0 among several ranks."
_MONITORED = re.compile(r"conditioned on metric `?(.+?)`? which is not available|monitor='(.+?)'")


def wrong_result(failure: Failure) -> Finding | None:
    """Explains a result of ``training_step`` that cannot be used as a loss."""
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
    """Returns the step's only return statement, or else its first line."""
    if (step := source.training_step(failure.model)) is None:
        return None
    returns = [node for node in step.nodes() if isinstance(node, ast.Return)]
    return step.line(returns[0]) if len(returns) == 1 else step.start


def metric_not_logged(
    failure: Failure, logged: Sequence[str], validation_loaders: Sequence[Any], has_validated: bool
) -> Finding | None:
    """Explains why a monitored name has not been logged, and suggests the nearest one that has."""
    if "metric-not-logged" not in failure.suspects or not (quoted := _MONITORED.search(str(failure.error))):
        return None
    name = quoted[1] or quoted[2]
    details: tuple[str, ...] = ()
    so_far = f"only {listed([repr(key) for key in logged])}" if logged else "nothing"
    message = f"{name!r} is monitored, but {so_far} has been logged by now."
    longer = [key for key in logged if key.startswith(name)]
    nearest = longer or difflib.get_close_matches(name, logged, n=1, cutoff=0.8)
    if not has_validated and "val" in name.lower() and not nearest:
        message = f"{name!r} is monitored, but no validation batch has run, and {so_far} has been logged."
        empty = list(filter(empty_loader.is_empty, validation_loaders))
        details = tuple(empty_loader.empty_loader(loader, "validation").message for loader in empty[:1])
        fix = (
            "give the validation loader some batches."
            if empty
            else "give fit a validation loader and the module a validation_step. If validation runs only now and then, "
            "set the scheduler's 'frequency' to check_val_every_n_epoch, or monitor a training metric."
        )
    elif nearest:
        fix = f"monitor {nearest[0]!r}, or log the value under the name {name!r}."
    else:
        fix = f"monitor one of those, or call self.log({name!r}, value); a value that a step returns is not logged."
    return Finding(
        "metric-not-logged", message, failure.where, "confirmed by the names that this rank has logged.", fix, details
    )


def prepared_state(failure: Failure, unprepared: Iterable[object]) -> Finding | None:
    """Finds an attribute that this rank lacks because ``prepare_data`` assigns it.

    ``unprepared`` are the module and the data module whose ``prepare_data`` this rank has not run.
    """
    text = str(failure.error)
    missing = failure.error.name if isinstance(failure.error, AttributeError) else None
    for owner in unprepared:
        assigned = _assigned_by(type(owner), "prepare_data", set())
        # nn.Module raises its own AttributeError, which has no `name` on some Python versions.
        for name in sorted(assigned):
            if not hasattr(owner, name) and (name == missing or f"no attribute {name!r}" in text):
                evidence = "confirmed: this rank did not run prepare_data, and has no such attribute."
                return _finding(owner, name, evidence)
        for name in sorted(assigned & _read_by(failure, owner)) if "NoneType" in text else ():
            if vars(owner).get(name, ...) is None:
                return _finding(owner, name, "likely: this rank did not run prepare_data, and it is still None.")
    return None


def _assigned_by(cls: type, method: str, visited: set[str]) -> set[str]:
    """Returns the attributes that a method assigns, itself or through the methods that it calls."""
    function = inspect.getattr_static(cls, method, None)
    if method in visited or not inspect.isfunction(function):
        return set()
    visited.add(method)
    code = inspect.unwrap(function).__code__
    stored = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    return stored.union(*(_assigned_by(cls, name, visited) for name in code.co_names))


def _read_by(failure: Failure, owner: object) -> set[str]:
    """Returns the names that the failing code uses.

    A None travels before it fails, so the hooks that hand data on count as readers too.
    """
    hooks = [name for name in dir(type(owner)) if name == "setup" or name.endswith("_dataloader")]
    codes = [line.frame.f_code for line in failure.lines if not line.in_framework]
    codes += [code for hook in hooks if (code := getattr(getattr(type(owner), hook), "__code__", None))]
    return {name for code in codes for name in code.co_names}


def _finding(owner: object, name: str, evidence: str) -> Finding:
    return Finding(
        "state-in-prepare-data",
        f"{type(owner).__name__}.{name} is assigned in prepare_data, which runs in one process only.",
        evidence=evidence,
        fix=f"assign self.{name} in setup, which runs on every rank; keep prepare_data for writing files.",
    )
