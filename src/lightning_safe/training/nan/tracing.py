"""Sees each call on torch that a replayed step makes, with the user's line and the layer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from inspect import currentframe
from itertools import takewhile
from time import monotonic
from traceback import walk_stack
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_safe.core import graphs
from lightning_safe.core.frames import Line, user_line
from lightning_safe.replay import no_gpu
from lightning_safe.replay.step import Replay

_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod", "ifloordiv", "setitem"}


@dataclass(frozen=True, eq=False)
class Call:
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


class Tracer(TorchFunctionMode):
    """Keeps the step on the CPU and away from the other ranks.

    Attributes:
        calls: The call that made each node of the graph.
        losses: What the step would have called backward on.
        failed: The call that raised, if one did.
    """

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.calls: dict[Any, Call] = {}
        self.losses: list[Tensor] = []
        self.failed: Call | None = None
        self._lines: list[Line] = []
        self._layers = {id(module): path for path, module in replay.model.named_modules() if path}

    def trace(self) -> None:
        with self:
            self.replay.run(self.losses.append)
        for loss in self.losses:
            self._adopt(loss)

    def _adopt(self, tensor: Tensor) -> None:
        """The node of an autograd.Function comes from no call. The latest call was made inside its forward."""
        for node in list(graphs.nodes(tensor.grad_fn, self.calls)):
            self.calls[node] = Call(graphs.operation(node), [], {}, self._lines, is_in_place=False)

    def before(self, call: Call) -> None: ...

    def after(self, call: Call, results: list[Tensor]) -> None: ...

    def place(self, call: Call) -> str:
        owners = (id(line.frame.f_locals.get("self")) for line in call.lines)
        layer = next((self._layers[owner] for owner in owners if owner in self._layers), "")
        return ", ".join(filter(None, [str(user_line(call.lines) or ""), layer and f"layer {layer}"]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if monotonic() > self.replay.deadline:
            raise TimeoutError("its time limit")
        name = getattr(func, "__name__", "")
        args, kwargs = no_gpu.on_the_cpu(name, args, kwargs or {})
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            return _stand_in_for_collective(name, args)
        if name == "backward":
            return self.losses.extend(tensors_in(args[:1]))
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        is_in_place = name.strip("_") in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        is_in_place |= bool(kwargs.get("inplace")) or kwargs.get("out") is not None
        # Beyond `trace` are the frames of the real run, which end at the user's call of fit.
        frames = takewhile(lambda step: step[0].f_code is not Tracer.trace.__code__, walk_stack(currentframe()))
        lines = [Line(*step) for step in frames]
        self.failed = call = Call(name.strip("_"), args, kwargs, lines, is_in_place)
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


def _stand_in_for_collective(name: str, args: list[Any]) -> None:
    """As if every rank had the same values as this one."""
    if name.startswith("all_gather") and len(args) > 1 and isinstance(own := args[1], Tensor):
        for target in tensors_in(args[:1]):
            target.detach().view(-1, own.numel()).copy_(own.detach().flatten())
