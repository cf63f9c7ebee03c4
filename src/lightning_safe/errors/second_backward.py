"""A backward pass through a graph that an earlier one has freed."""

import ast

from torch import Tensor

from lightning_safe.batches import fields
from lightning_safe.core.frames import Line
from lightning_safe.core.objects import own_attributes
from lightning_safe.errors import source
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_START = "the backward pass goes through a graph that an earlier one has freed"


def second_backward(failure: Failure) -> Finding | None:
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
    """Attributes that hold a graph and that the step reads before it assigns them, each with that assignment."""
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
