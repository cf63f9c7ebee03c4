"""Mistakes in a loss that raise no error, and show in the last nodes of its graph."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn import Module

from lightning_safe.core import tensors, torch_internals
from lightning_safe.core.builtin import TrainingCheck
from lightning_safe.core.facts import BuiltinRun, LearningFacts
from lightning_safe.core.graphs import children, nodes, operation
from lightning_safe.findings import Finding
from lightning_safe.training.observer import Marks, Observer

# A GAN has several losses, and some only in every few steps.
LOSSES = 8
_NEAREST = 200
_KEEPS_ORDER = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy"}
_RESHAPES = {*_KEEPS_ORDER, "Select", "Slice", "Permute", "Transpose", "T"}
_DISTANCES = {"Sub", "MseLoss", "SmoothL1Loss", "HuberLoss"}
# A pairwise loss does more with its matrix than these: it weighs it, or takes a minimum or a softmax along one side.
_ONLY_SIZES = {"Pow", "Abs", "Sqrt", "LinalgVectorNorm", "Mean", "Sum"}
_ADDS_AN_AXIS = {"unsqueeze", "getitem", "view", "reshape"}
# The key of an observer's note in the metadata of a node, which is freed with the graph.
_NOTE = "lightning_safe"


class LossMistakes(TrainingCheck):
    """Warns of a loss whose input has the wrong activation, or is a column that it broadcasts against a row."""

    name = "loss-mistakes"
    needs = (LearningFacts, *torch_internals.FUNCTION_MODE_NAMES)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._left = LOSSES
        # A graph shows neither lines nor the shapes of targets, so the step after a suspect one is observed.
        self._is_suspect = False
        self._observer: Notes | None = None
        self._findings: dict[str, Finding] = {}

    def before_training_step(self, args: Sequence[Any]) -> None:
        if self._is_suspect and self._observer is None:
            self._observer = Notes(self.run.model)
            self._observer.start()

    def before_backward(self, loss: Tensor) -> None:
        if not self._left and self._observer is None:
            return
        if self._observer is not None and not self.run.clears_gradients_itself:  # Otherwise more losses may come.
            self._observer.stop()
        self._left = max(self._left - 1, 0)
        if type(loss) is not Tensor or tensors.is_capturing(self.run.device):
            return
        for finding in mistakes(loss):
            at = f"rank {self.run.rank}, {self.run.position()}"
            self._findings[finding.id] = replace(finding, where="; ".join(filter(None, [finding.where, at])))
        may_broadcast = self.run.report.wants("broadcast-in-loss") and any(suspect_distances(loss))
        self._is_suspect |= may_broadcast or any(map(self.run.report.wants, self._findings))

    def on_batch_end(self) -> None:
        if self._observer is not None:
            self.close()
            self._left, self._is_suspect = 0, False
            self.on_success()
        if not (self._left or self._is_suspect):
            self.sleep()

    def on_success(self) -> None:
        self.run.report.warn(*self._findings.values())

    def on_failure(self) -> None:
        self.close()

    def close(self) -> None:
        if self._observer is not None:
            self._observer.stop()
            self._observer = None


def mistakes(loss: Tensor) -> Iterator[Finding]:
    """Yields the mistakes in a loss. A broadcast, and any line, show only in a graph that was made under `Notes`."""
    for node, finding in _activated_twice(loss):
        yield replace(finding, where=node.metadata.get(_NOTE, ""))
    if node := _not_logarithms(loss):
        yield _needs_logarithms(operation(node), node.metadata.get(_NOTE, ""))
    for node in suspect_distances(loss):
        if _NOTE in node.metadata:
            yield node.metadata[_NOTE]


def _activated_twice(loss: Tensor) -> Iterator[tuple[Any, Finding]]:
    """Yields each activation before a loss that applies its own, with the node of the one that is too many."""
    for node in islice(nodes(loss.grad_fn), _NEAREST):
        if (name := operation(node)) not in ("LogSoftmax", "BinaryCrossEntropyWithLogits"):
            continue
        given, keeps_order = node.next_functions[0][0], True
        while given is not None and operation(given) in _RESHAPES:
            keeps_order &= operation(given) in _KEEPS_ORDER
            given = given.next_functions[0][0]
        if (name, operation(given)) == ("LogSoftmax", "Softmax") and _is_same_axis(node, given, keeps_order):
            yield given, _twice("softmax", "cross-entropy")
        if (name, operation(given)) == ("BinaryCrossEntropyWithLogits", "Sigmoid"):
            yield given, _twice("sigmoid", "binary cross-entropy with logits")


def _not_logarithms(loss: Tensor) -> Any:
    """Returns the node that gives ``nll_loss`` other values. As part of a larger loss, it may only pick them out."""
    node = loss.grad_fn
    while operation(node) in ("Div", "Mean") and len(children(node)) == 1:
        [node] = children(node)
    if operation(node) not in ("NllLoss", "NllLoss2D"):
        return None
    [node] = children(node)
    while operation(node) in _RESHAPES:
        [node] = children(node)
    return node if operation(node) in ("Softmax", "Sigmoid", "Addmm", "Mm", "Convolution", "Relu") else None


def _is_same_axis(one: Any, other: Any, keeps_order: bool) -> bool:
    """Compares two axes by their length and the values behind them; after a transpose, only by a unique length."""
    marks = []
    for node in (one, other):
        if not (shape := _shape(node)):
            return False
        axis = torch_internals.axis_of(node) % len(shape)
        if not keeps_order and shape.count(shape[axis]) > 1:
            return False
        marks.append((shape[axis], math.prod(shape[axis + 1 :]) if keeps_order else 0))
    return marks[0] == marks[1]


def suspect_distances(loss: Tensor) -> Iterator[Any]:
    """Nodes that subtract a vector and a target to give a square matrix, of which the loss only takes the size."""
    pending, found = [loss.grad_fn], []
    for node in islice(pending, _NEAREST):
        name, inputs = operation(node), children(node) if node is not None else []
        if name in _DISTANCES and inputs:
            shape = _shape(inputs[0]) if name != "Sub" else _shape(node)
            vector = inputs[0]
            while operation(vector) in ("ToCopy", "Expand"):
                vector = children(vector)[0]
            if len(shape) == 2 and shape[0] == shape[1] > 1 and _shape(vector) in (shape[:1], (shape[0], 1)):
                if len(inputs) > 1:  # The predictions are compared with each other too, as in an energy score.
                    return
                found.append(node)
                continue
        if inputs and not _shape(node) and name not in ("Min", "Max", "Logsumexp", "Trace"):
            pending += inputs
        elif inputs and (name in _ONLY_SIZES or _only_scales(node)):
            pending += inputs[:1]
    yield from found


class Notes(Observer):
    """Notes on the graph the line of each activation, and each distance between a column and a row."""

    def __init__(self, model: Module) -> None:
        super().__init__(model)
        # The columns that the step has made of rows, which is how a pairwise loss is written.
        self._columns = Marks()

    def see(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        if not inputs or type(result := results[0]) is not Tensor:
            return
        if operation(result.grad_fn) in ("Softmax", "Sigmoid"):
            result.grad_fn.metadata.setdefault(_NOTE, self.here())  # type: ignore[union-attr]
        if (name in _ADDS_AN_AXIS and inputs[0].dim() == 1) or any(
            self._columns.get(tensor) and tensor.shape[:1] == result.shape[:1] for tensor in inputs
        ):
            self._columns.put(result, True)
        if len(inputs) < 2:
            return
        row, column = sorted(inputs[:2], key=Tensor.dim)
        is_meant = self._columns.get(column) and name.endswith(("sub", "subtract"))
        if row.dim() == 1 and column.shape == (len(row), 1) and not is_meant:
            for node in islice(nodes(result.grad_fn, {row.grad_fn, column.grad_fn}), _NEAREST):
                if operation(node) in _DISTANCES:
                    node.metadata[_NOTE] = _broadcast(len(row), self.here())


def _only_scales(node: Any) -> bool:
    is_product = operation(node) in ("Mul", "Div") and len(children(node)) == 1
    return is_product and any(saved.numel() == 1 for saved in torch_internals.saved_tensors(node))


def _shape(node: Any) -> tuple[int, ...]:
    results = torch_internals.results_of(node)
    return tuple(results[0].shape) if results else ()


def _twice(activation: str, loss: str) -> Finding:
    return Finding(
        "activation-before-loss",
        f"the output of a {activation} goes into {loss}, which applies {activation} again. The loss cannot get near 0, "
        "and the gradients are weak.",
        evidence="confirmed by the graph of the loss.",
        fix=f"give the loss the raw scores, and apply {activation} only where you need probabilities.",
    )


def _needs_logarithms(given: str, place: str) -> Finding:
    layer = "linear layer" if given in ("Addmm", "Mm") else given.lower()
    return Finding(
        "wrong-loss-input",
        f"nll_loss takes log-probabilities, but is given the output of a {layer}.",
        where=place,
        evidence="confirmed by the graph of the loss.",
        fix="apply log_softmax to the raw scores, or give them to cross_entropy.",
    )


def _broadcast(rows: int, place: str) -> Finding:
    return Finding(
        "broadcast-in-loss",
        f"the loss broadcasts a column of shape ({rows}, 1) against a row of shape ({rows},), so it compares every "
        "prediction with every target. The model can only learn their mean.",
        where=place,
        evidence="confirmed by the shapes in this step.",
        fix="give both the same shape, as with prediction.squeeze(-1) or target.unsqueeze(-1).",
    )
