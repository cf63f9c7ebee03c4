"""Finds the line at which a layer's output is cut from the graph on its way to a layer that is trained."""

import ast
import linecache
from collections.abc import Mapping
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightning_safe.core import graphs
from lightning_safe.core.frames import stack, user_line
from lightning_safe.training.observer import Marks, Observer

_CUTS = ("detach", "data", "tensor", "new_tensor")
_MOST_NODES = 50_000


class Cut(NamedTuple):
    """A call that dropped a graph, with the names of the weights in that graph and the user's calls that led to it."""

    place: str
    behind: frozenset[str]
    calls: tuple[tuple[CodeType, int], ...]

    def may_be_meant(self) -> bool:
        """A cut under a condition is an option, or a stage that this run did not get past."""
        return any(_is_conditional(code, number) for code, number in self.calls)


class Cuts(Observer):
    """Follows what is computed from each cut that has one of the ``idle`` weights, given by id, behind it.

    Attributes:
        feeding: The cuts whose result has gone into a trained layer, which a backward pass has then gone through. Any
            other result is a target, or is logged.
    """

    def __init__(self, model: Module, idle: Mapping[int, str]) -> None:
        super().__init__(model)
        self.feeding: set[Cut] = set()
        self._idle = idle
        self._marks = Marks()
        self._nodes_left = _MOST_NODES

    def see(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        cuts = {cut for tensor in inputs for cut in self._marks.get(tensor) or ()}
        if name in _CUTS and inputs and inputs[-1].dim() and (cut := self._cut(inputs[-1])):
            cuts.add(cut)
        if not cuts:
            return
        if any(type(w) is Parameter and w.requires_grad and w.dim() > 1 and id(w) not in self._idle for w in inputs):
            self._await_backward(results[0].grad_fn, cuts)
        for result in results:
            if type(result) is Tensor and result.is_floating_point() and result.dim():
                self._marks.put(result, cuts)

    def _await_backward(self, node: Any, cuts: set[Cut]) -> None:
        if graphs.operation(node) == "View":  # A later change in place takes a view's own node out of the graph.
            [node] = graphs.children(node)
        if node is not None:
            node.register_prehook(lambda _: self.feeding.update(cuts))

    def _cut(self, tensor: Tensor) -> Cut | None:
        nodes = list(islice(graphs.nodes(tensor.grad_fn), self._nodes_left))
        self._nodes_left -= len(nodes)
        weights = (id(getattr(node, "variable", None)) for node in nodes)
        if not (behind := frozenset(self._idle[weight] for weight in weights if weight in self._idle)):
            return None
        if (line := user_line(lines := stack())) is None or line.installed:
            return None
        # The calls beyond the step lead to `fit`.
        step = max((n for n, line in enumerate(lines) if line.function == "training_step"), default=len(lines))
        own = [line for line in lines[: step + 1] if not (line.in_framework or line.installed)]
        return Cut(self.place(lines), behind, tuple((line.frame.f_code, line.number) for line in own))


def _is_conditional(code: CodeType, number: int) -> bool:
    """Inside a branch, or after one in its function that returns. True where the source cannot be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return True
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.Match) and code.co_firstlineno <= node.lineno <= number:
            returns = any(isinstance(part, ast.Return) for part in ast.walk(node))
            if returns or number <= (node.end_lineno or 0):
                return True
    return not tree.body
