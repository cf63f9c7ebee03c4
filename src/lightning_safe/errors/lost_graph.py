"""A loss that depends on no trainable parameter."""

import ast
from collections import deque
from collections.abc import Iterator
from typing import Any

from lightning_safe.core.frames import Line
from lightning_safe.errors import source, step_internals
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_CUTS = {"detach", "detach_", "item", "numpy", "tolist", "argmax", "argmin"}
_REBUILDS = {"float", "torch.tensor", "torch.Tensor", "torch.FloatTensor", "torch.from_numpy"}
_WITHOUT_GRAD = ("no_grad", "inference_mode()", "inference_mode(True)", "set_grad_enabled(False)")


def loss_without_graph(failure: Failure, loop: str) -> Finding | None:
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
    """The lines that drop the graph, nearest to the loss first."""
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
    """The expressions that a function's result or its own backward call is computed from, up to the first cuts."""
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
