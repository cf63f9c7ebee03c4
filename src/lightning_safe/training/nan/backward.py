"""A backward pass, node by node. torch's engine refuses to run in the fork of a process that has seen a GPU."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_safe.core import graphs, torch_internals
from lightning_safe.core.tensors import are_finite

Blame = TypeVar("Blame")


def first_to_spoil_a_weight(loss: Tensor, blame: Callable[[Any, Tensor], Blame]) -> Blame | None:
    """Follows gradients that are not finite from the node that made them, and gives the first to reach a leaf."""
    root = loss.grad_fn
    waiting = Counter(child for node in graphs.nodes(root) for child in graphs.children(node))
    arrived: dict[Any, dict[int, Tensor]] = {root: {loss.output_nr: torch.ones_like(loss)}}
    blamed: dict[Any, Blame] = {}
    ready = [root] if root is not None else []
    while ready:
        node = ready.pop()
        for (child, slot), gradient in zip(node.next_functions, _apply(node, arrived.pop(node, {})), strict=True):
            if child is None:
                continue
            if gradient is not None and not are_finite([gradient])[0]:
                blamed.setdefault(child, blamed.get(node) or blame(node, gradient))
            if graphs.operation(child) == "AccumulateGrad":
                if child in blamed:
                    return blamed[child]
                continue
            if gradient is not None:
                expected, slots = torch_internals.results_of(child)[slot], arrived.setdefault(child, {})
                slots[slot] = gradient.sum_to_size(expected.shape).to(expected.dtype) + slots.get(slot, 0)
            waiting[child] -= 1
            ready += [] if waiting[child] else [child]
    return None


@torch.no_grad()
def _apply(node: Any, arrived: dict[int, Tensor]) -> list[Tensor | None]:
    if not arrived:
        return [None] * len(node.next_functions)
    results = torch_internals.results_of(node)
    if callable(node):
        return _as_list(node(*(arrived.get(slot) for slot in range(len(results)))))
    # A Function of the user's returns a value for each argument, and its node has an edge only for each tensor.
    given = [arrived.get(slot, torch.zeros(result.shape, dtype=result.dtype)) for slot, result in enumerate(results)]
    needed = (g for g, needs in zip(_as_list(node.apply(*given)), node.needs_input_grad, strict=False) if needs)
    return [None if child is None else next(needed) for child, _ in node.next_functions]


def _as_list(gradients: Any) -> list[Tensor | None]:
    return list(gradients) if isinstance(gradients, tuple) else [gradients]
