"""Explains a failed backward pass: a tensor changed in place, a loss with no graph, or a graph that was freed."""

import ast
import itertools
import math
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_safe.batches import fields
from lightning_safe.core.frames import Line
from lightning_safe.core.torch_internals import own_attributes
from lightning_safe.errors import source, step_internals
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_CHANGED = re.compile(r"\[([\d, ]*)\]\](?:, which is output \d+ of (\w+?)(?:Backward\d*)?,)?")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_HARMLESS = {"requires_grad_", "detach_", "share_memory_", "clip_grad_norm_", "clip_grad_value_"}
_COPY = "write it out of place (x = x + y, torch.where, inplace=False), or .clone() the tensor first."
_CUTS = {"detach", "detach_", "item", "numpy", "tolist", "argmax", "argmin"}
_REBUILDS = {"float", "torch.tensor", "torch.Tensor", "torch.FloatTensor", "torch.from_numpy"}
_WITHOUT_GRAD = ("no_grad", "inference_mode()", "inference_mode(True)", "set_grad_enabled(False)")
_START = "the backward pass goes through a graph that an earlier one has freed"


class _Suspect(NamedTuple):
    """A place that may have changed the tensor. ``fit`` counts how well it agrees with the error's operation."""

    fit: int
    text: str
    line: Line | None
    fix: str = _COPY


def in_place_change(failure: Failure) -> Finding | None:
    """Finds the code or the layer that changed a tensor that the backward pass needs."""
    if "modified by an inplace operation" not in (text := str(failure.error)):
        return None
    changed = _CHANGED.search(text)
    shape = tuple(map(int, re.findall(r"\d+", changed[1]))) if changed else None
    operation = (changed and changed[2]) or ""
    step = source.training_step(failure.model)
    suspects = [*(_in_code(step, operation.lower(), shape) if step else ())]
    suspects += _in_layers(failure.model, operation.lower())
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


def _in_code(step: source.Function, operation: str, shape: tuple[int, ...] | None) -> Iterator[_Suspect]:
    """Yields the step's changes in place, rated by the operation that the error names.

    The error names the operation that made the tensor, or else the one that changed it.
    """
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
            if isinstance(held, Tensor) and held.numel() < math.prod(shape or ()):
                fit -= 1  # Too small to hold the changed tensor, unless that was expanded from it.
            yield _Suspect(fit, source.quote(line := function.line(node)), line)


def _changes(node: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """Yields what a statement or a call changes in place, and the name that autograd has for the change."""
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
    """Yields the layers with ``inplace=True``. One is harmless unless it follows a layer that keeps its own output."""
    for (_, before), (path, layer) in itertools.pairwise(model.named_modules()):
        if vars(layer).get("inplace") is True:
            kinds = type(before).__name__.lower(), type(layer).__name__.lower()
            fit = 2 if kinds[0] == operation else 0 if kinds[1] == operation else -1
            yield _Suspect(fit, f"{path}: {layer}", None, f"pass inplace=False to {path}.")


def _optimizer_steps(step: source.Function, failure: Failure, shape: tuple[int, ...] | None) -> Iterator[_Suspect]:
    """Yields the optimizer steps before the failing line.

    With manual optimisation, one may change weights between a forward pass and its backward pass.
    """
    shapes = {tuple(weight.shape) for weight in failure.model.parameters()}
    if not shape or not {shape, shape[::-1]} & shapes:
        return
    failing = {line.frame.f_code: line.number for line in failure.lines}
    for function, node in source.walk(step):
        if source.method_of(node) == "step" and node.lineno < failing.get(function.start.frame.f_code, 0):
            fix = "this step changes weights that the later loss was computed with. Compute that loss after it, or "
            yield _Suspect(2, source.quote(line := function.line(node)), line, f"{fix}call every backward first.")


def loss_without_graph(failure: Failure, loop: str) -> Finding | None:
    """Says why a loss has no graph: the loop runs without gradients, the weights are frozen, or the step cuts it."""
    has_none = "empty parameter list" in str(failure.error)
    if "loss-without-graph" not in failure.suspects and not has_none:
        return None
    weights = dict(failure.model.named_parameters())
    trainable = [name for name, weight in weights.items() if weight.requires_grad]
    if failure.in_step and loop != "training":
        return Finding(
            "loss-without-graph",
            f"the step needs gradients, and Lightning runs the {loop} without them.",
            evidence="likely: the error is of this kind, and outside training.",
            fix="compute them inside `with torch.enable_grad():`, and pass Trainer(inference_mode=False).",
        )
    if step_internals.is_toggled_to_nothing(failure.model):
        return Finding(
            "loss-without-graph",
            "toggle_optimizer was called for an optimizer whose parameters were frozen, and has frozen the others.",
            evidence="likely: an earlier toggle_optimizer froze them, and was not undone.",
            fix="call self.untoggle_optimizer(optimizer) after each optimizer's step, before toggling the next.",
        )
    if weights and not trainable:
        return Finding(
            "loss-without-graph",
            f"every parameter is frozen: requires_grad is False for {listed(list(weights), 4)}.",
            evidence="confirmed by looking at the model.",
            fix="call .requires_grad_(True) on the layers that should learn, after freezing the rest.",
        )
    if not weights or "does not have a grad_fn" not in str(failure.error):
        return None
    step = source.training_step(failure.model)
    cuts = list({str(line): line for line in _cuts(step)}.values())[:3] if step else []
    frozen = len(trainable) < len(weights)
    details = (*map(source.quote, cuts), *([f"only {listed(trainable, 4)} can be trained"] if frozen else []))
    if frozen and not cuts:
        evidence = "likely: the loss comes from frozen layers alone."
        fix = "unfreeze a layer that the loss depends on, or check that the step uses the trainable ones."
    else:
        evidence = "likely: this code is on the way from the model to the loss, and drops the graph." if cuts else ""
        fix = (
            "keep .detach(), .item(), argmax, torch.tensor(...) and no_grad out of the path from the model to the loss."
        )
    return Finding(
        "loss-without-graph",
        "the loss has no graph, so it depends on no trainable parameter.",
        where=failure.at(cuts[0] if cuts else None),
        evidence=evidence or "confirmed: backward refused it. The code that drops the graph was not found.",
        fix=fix,
        details=details,
    )


def _cuts(step: source.Function) -> Iterator[Line]:
    """Yields the lines that drop the graph, nearest to the loss first."""
    blocks: dict[Any, list[Any]] = {}
    for function, node in source.walk(step, _feeding_the_result):
        if function.tree not in blocks:
            blocks[function.tree] = [block for block in function.nodes() if _is_block_without_grad(block)]
            switches = [part.value for part in function.nodes() if isinstance(part, ast.Expr)]
            switches = [switch for switch in switches if source.method_of(switch) == "set_grad_enabled"]
            yield from map(function.line, filter(_turns_grad_off, [*function.tree.decorator_list, *switches]))
        if isinstance(node, ast.Call):
            around = (block for block in blocks[function.tree] if block.lineno <= node.lineno <= block.end_lineno)
            yield from map(function.line, around)
        if _is_cut(node):
            yield function.line(node)


def _feeding_the_result(function: source.Function) -> Iterator[ast.AST]:
    """Yields the expressions that a function's result or its backward call is computed from, up to the first cuts."""
    results: list[ast.AST] = []
    for node in function.nodes():
        if source.method_of(node) in ("backward", "manual_backward"):
            results += node.args[:1] or [node.func]
        elif isinstance(node, ast.Return) and node.value:
            results.append(_loss_in(node.value))
    pending, assignments = deque(results), function.assignments()
    while pending:
        yield (node := pending.popleft())
        if not _is_cut(node):
            pending.extend(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name | ast.Attribute):
            pending.extend(assignments.pop(ast.unparse(node), ()))


def _loss_in(result: ast.expr) -> ast.expr:
    pairs = zip(result.keys, result.values, strict=True) if isinstance(result, ast.Dict) else ()
    return next((value for key, value in pairs if getattr(key, "value", None) == "loss"), result)


def _is_cut(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return source.method_of(node) in _CUTS or ast.unparse(node.func) in _REBUILDS
    return isinstance(node, ast.Attribute) and node.attr == "data"


def _is_block_without_grad(node: ast.AST) -> bool:
    return isinstance(node, ast.With) and any(_turns_grad_off(item.context_expr) for item in node.items)


def _turns_grad_off(node: ast.expr) -> bool:
    return any(word in ast.unparse(node) for word in _WITHOUT_GRAD)


def second_backward(failure: Failure) -> Finding | None:
    """Says why the backward pass goes through a graph that an earlier one has freed."""
    if "second-backward" not in failure.suspects:
        return None
    step = source.training_step(failure.model)
    code = list(source.walk(step)) if step else []
    calls = [function.line(node) for function, node in code if _frees_the_graph(node)]
    if calls and getattr(failure.model, "automatic_optimization", False):
        fix = "remove it and return the loss, or set self.automatic_optimization = False in __init__."
        return _finding(failure, "the step calls backward, and Lightning calls it again", calls[0], fix)
    if paths := [path for path, item in failure.fields if _has_graph(item)]:
        fix = "compute the dataset's tensors under torch.no_grad(), or .detach() them."
        return _finding(failure, f"{listed(paths)} comes from the dataset with a graph attached", None, fix)
    failing = {(line.frame.f_code, line.number) for line in failure.lines}
    earlier = [call for call in calls if any(code is call.frame.f_code and call.number < at for code, at in failing)]
    kept = _kept(failure, code)
    if kept and not (earlier and len(calls) > 1):
        name, line = kept[0]
        fix = f"detach it before the next step uses it ({name}.detach(), for each tensor in it), or compute it anew."
        return _finding(failure, f"{name} keeps a graph from before this step", line, fix)
    if earlier:
        fix = ".detach() what the two losses share, compute it twice, or pass retain_graph=True to the first call."
        return _finding(failure, "two losses share a part of their graph", earlier[-1], fix)
    return None


def _finding(failure: Failure, cause: str, line: Line | None, fix: str) -> Finding:
    return Finding(
        "second-backward",
        f"{_START}: {cause}.",
        details=(source.quote(line),) if line else (),
        where=failure.at(line),
        evidence="likely: read from the step's code and the tensors that it holds.",
        fix=fix,
    )


def _frees_the_graph(node: ast.AST) -> bool:
    is_backward = isinstance(node, ast.Call) and source.method_of(node) in ("backward", "manual_backward")
    return is_backward and not any(word.arg in ("retain_graph", "create_graph") for word in node.keywords)  # type: ignore[attr-defined]


def _has_graph(value: object) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _kept(failure: Failure, code: list[tuple[source.Function, ast.AST]]) -> list[tuple[str, Line | None]]:
    """Finds the attributes that hold a graph and that the step reads, each with the line that assigns it.

    Those that the step reads before it assigns them come first.
    """
    held = [*own_attributes(failure.model), *failure.model.named_buffers()]
    with_graph = {id(value): name for name, value in held if any(_has_graph(item) for _, item in fields(value))}
    only_appended = {id(node.func.value) for _, node in code if source.method_of(node) == "append"}  # type: ignore[attr-defined]
    reads: dict[str, Line] = {}
    stores: dict[str, Line] = {}
    for function, node in code:
        if isinstance(node, ast.Attribute) and id(node) not in only_appended:
            if name := with_graph.get(id(function.value_of(node))):
                (stores if isinstance(node.ctx, ast.Store) else reads).setdefault(name, function.line(node))
        elif isinstance(node, ast.AugAssign) and (name := with_graph.get(id(function.value_of(node.target)))):
            reads.setdefault(name, function.line(node))

    def is_fresh(name: str) -> bool:
        store, read = stores.get(name), reads[name]
        return store is not None and store.frame is read.frame and store.number < read.number

    names = sorted(reads, key=is_fresh)
    return [(f"self.{name}", stores.get(name, reads[name])) for name in names]
