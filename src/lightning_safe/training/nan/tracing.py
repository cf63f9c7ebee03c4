"""Traces the calls on torch that a replayed step makes, and then its backward pass.

That pass is run node by node, since torch's engine refuses to run in the fork of a process that has seen a GPU.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_safe.core import graphs, torch_internals
from lightning_safe.core.frames import Line, user_line
from lightning_safe.core.tensors import are_finite
from lightning_safe.replay.engine import OnTheCPU
from lightning_safe.replay.step import Replay

_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod", "ifloordiv", "setitem"}
Blame = TypeVar("Blame")


@dataclass(frozen=True, eq=False)
class TorchCall:
    """One call of a function or a method of torch. ``name`` has no underscores around it."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    lines: list[Line]
    is_in_place: bool

    @property
    def inputs(self) -> list[Tensor]:
        return list(tensors_in([*self.args, *self.kwargs.values()]))


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


class Tracer(OnTheCPU):
    """Records each call on torch that a replayed step makes, with the lines that led to it.

    Attributes:
        calls: The call that made each node of the graph.
        losses: What the step would have called backward on.
        failed: The call that raised, if one did.
    """

    def __init__(self, replay: Replay) -> None:
        super().__init__(replay.deadline)
        self.replay = replay
        self.calls: dict[Any, TorchCall] = {}
        self.losses: list[Tensor] = []
        self.failed: TorchCall | None = None
        self._lines: list[Line] = []
        self._layers = {id(module): path for path, module in replay.model.named_modules() if path}

    def trace(self) -> None:
        """Runs the step, and records its calls and its losses."""
        with self:
            self.replay.run(self.losses.append)
        for loss in self.losses:
            self._adopt(loss)

    def _adopt(self, tensor: Tensor) -> None:
        """Gives a call to the nodes behind a tensor that have none, such as that of an autograd.Function.

        They get the lines of the latest call, which was made inside that function's forward.
        """
        for node in list(graphs.nodes(tensor.grad_fn, self.calls)):
            self.calls[node] = TorchCall(graphs.operation(node), [], {}, self._lines, is_in_place=False)

    def before(self, call: TorchCall) -> None: ...

    def after(self, call: TorchCall, results: list[Tensor]) -> None: ...

    def place(self, call: TorchCall) -> str:
        """Names the user's line and the layer that made a call."""
        owners = (id(line.frame.f_locals.get("self")) for line in call.lines)
        layer = next((self._layers[owner] for owner in owners if owner in self._layers), "")
        return ", ".join(filter(None, [str(user_line(call.lines) or ""), layer and f"layer {layer}"]))

    def on_collective(self, name: str, args: list[Any]) -> None:
        """Fills the result of a gather as if every rank had the same values as this one."""
        if name.startswith("all_gather") and len(args) > 1 and isinstance(own := args[1], Tensor):
            for target in tensors_in(args[:1]):
                target.detach().view(-1, own.numel()).copy_(own.detach().flatten())

    def on_backward(self, args: list[Any]) -> None:
        self.losses.extend(tensors_in(args[:1]))

    def call(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        is_in_place = name.strip("_") in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        is_in_place |= bool(kwargs.get("inplace")) or kwargs.get("out") is not None
        # Beyond `trace` are the frames of the real run, which end at the user's call of fit.
        frames = takewhile(lambda step: step[0].f_code is not Tracer.trace.__code__, walk_stack(currentframe()))
        lines = [Line(*step) for step in frames]
        self.failed = call = TorchCall(name.strip("_"), args, kwargs, lines, is_in_place)
        for tensor in call.inputs:
            self._adopt(tensor)
        self._lines = lines
        self.before(call)
        result = func(*args, **kwargs)
        self.failed = None
        results = list(tensors_in([args[0] if name == "__setitem__" else result]))
        for tensor in results:
            if call.name in ("empty", "empty_like", "new_empty"):
                tensor.detach().zero_()  # Stale memory may hold anything.
            self.calls.update(dict.fromkeys(graphs.nodes(tensor.grad_fn, self.calls), call))
        self.after(call, results)
        return result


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
    """Runs one node's backward on the gradients that have arrived, and returns one gradient for each edge."""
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
