"""A tensor that the backward pass needs, and that was changed in place. torch names neither it nor the line."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from lightning_safe.core.frames import Line
from lightning_safe.errors import source
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding

_CHANGED = re.compile(r"\[([\d, ]*)\]\](?:, which is output \d+ of (\w+?)(?:Backward\d*)?,)?")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_HARMLESS = {"requires_grad_", "detach_", "share_memory_", "clip_grad_norm_", "clip_grad_value_"}
_COPY = "write it out of place (x = x + y, torch.where, inplace=False), or .clone() the tensor first."


class _Suspect(NamedTuple):
    """``fit`` counts how well it agrees with the operation that the error names."""

    fit: int
    text: str
    line: Line | None
    fix: str = _COPY


def in_place_change(failure: Failure) -> Finding | None:
    if "modified by an inplace operation" not in (text := str(failure.error)):
        return None
    changed = _CHANGED.search(text)
    shape = tuple(map(int, re.findall(r"\d+", changed[1]))) if changed else None
    operation = (changed and changed[2]) or ""
    step = source.training_step(failure.model)
    suspects = [*(_in_code(step, operation.lower()) if step else ()), *_in_layers(failure.model, operation.lower())]
    suspects += _optimizer_steps(step, failure, shape) if step else ()
    best = max((suspect.fit for suspect in suspects), default=0)
    chosen = list({suspect.text: suspect for suspect in suspects if suspect.fit == best}.values())
    tensor = "a tensor" + (f" of shape {shape}" if shape is not None else "") + (f" from {operation}" * bool(operation))
    verdict = "likely: this changes a tensor in place" if len(chosen) == 1 else "likely one of these changes in place"
    return Finding(
        "in-place-change",
        f"{tensor} was changed in place, and the backward pass needs it as it was.",
        details=tuple(suspect.text for suspect in chosen[:5]),
        where=failure.at(chosen[0].line if chosen else None),
        evidence=f"{verdict}." if chosen else "confirmed by torch. No such change was found in the step's own code.",
        fix=chosen[0].fix if chosen else f"Trainer(detect_anomaly=True) shows where it was made. Then {_COPY}",
    )


def _in_code(step: source.Function, operation: str) -> Iterator[_Suspect]:
    """The error names the operation that made the tensor, or else the one that changed it."""
    assignments: dict[ast.AST, dict[str, list[ast.expr]]] = {}
    for function, node in source.walk(step):
        for target, how in _changes(node):
            held = function.value_of(target)
            if ast.unparse(target).startswith("self.") and not isinstance(held, Tensor):
                continue  # A counter, a list or a dict.
            if function.tree not in assignments:
                assignments[function.tree] = function.assignments()
            earlier = [v for v in assignments[function.tree].get(ast.unparse(target), ()) if v.lineno < node.lineno]
            if earlier and all(isinstance(value, ast.Constant | ast.List | ast.Dict) for value in earlier[:1]):
                continue  # It starts as a number or a container, as a sum of losses does.
            makers = {_operation_of(function, value) for value in earlier}
            fit = 2 * (operation in makers - {""}) + (operation == how)
            yield _Suspect(fit, source.quote(line := function.line(node)), line)


def _changes(node: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """What a statement or a call changes in place, and the name that autograd has for the change."""
    if isinstance(node, ast.Assign | ast.AugAssign):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Subscript):
                if not isinstance(target.slice, ast.JoinedStr) and not isinstance(
                    getattr(target.slice, "value", 0), str
                ):
                    yield target.value, "copyslices"
            elif isinstance(node, ast.AugAssign):
                yield target, _OPERATORS.get(type(node.op), "?")
    elif isinstance(node, ast.Call):
        name = source.method_of(node)
        if any(word.arg == "inplace" and getattr(word.value, "value", True) for word in node.keywords) and node.args:
            yield node.args[0], name.replace("_", "")
        elif re.fullmatch(r"[a-z]\w*[^_]_", name) and name not in _HARMLESS and isinstance(node.func, ast.Attribute):
            is_function = ast.unparse(node.func.value) in ("torch", "F", "functional") and node.args
            if getattr(target := node.args[0] if is_function else node.func.value, "attr", "") not in ("data", "grad"):
                yield target, name.replace("_", "")


def _operation_of(function: source.Function, value: ast.expr) -> str:
    if isinstance(value, ast.BinOp):
        return _OPERATORS.get(type(value.op), "")
    if isinstance(value, ast.Call) and isinstance(layer := function.value_of(value.func), nn.Module):
        return type(list(layer.modules())[-1]).__name__.lower()
    return source.method_of(value).replace("_", "")


def _in_layers(model: nn.Module, operation: str) -> Iterator[_Suspect]:
    """An activation in place is usual and harmless, unless it follows a layer that keeps its own output."""
    for (_, before), (path, layer) in itertools.pairwise(model.named_modules()):
        if vars(layer).get("inplace") is True:
            kinds = type(before).__name__.lower(), type(layer).__name__.lower()
            fit = 2 if kinds[0] == operation else 0 if kinds[1] == operation else -1
            yield _Suspect(fit, f"{path}: {layer}", None, f"pass inplace=False to {path}.")


def _optimizer_steps(step: source.Function, failure: Failure, shape: tuple[int, ...] | None) -> Iterator[_Suspect]:
    """With manual optimisation, an optimizer may change weights between a forward pass and its backward pass."""
    shapes = {tuple(weight.shape) for weight in failure.model.parameters()}
    if not shape or not {shape, shape[::-1]} & shapes:
        return
    failing = {line.frame.f_code: line.number for line in failure.lines}
    for function, node in source.walk(step):
        if source.method_of(node) == "step" and node.lineno < failing.get(function.start.frame.f_code, 0):
            fix = "this step changes weights that the later loss was computed with. Compute that loss after it, or "
            yield _Suspect(2, source.quote(line := function.line(node)), line, f"{fix}call every backward first.")
