"""Runs a step of a living run once more, in a fork that can change nothing, to see what its operations did."""

import sys
import weakref
from collections import OrderedDict, UserDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightning_safe.batches import map_tensors
from lightning_safe.batches.outline import missing_from, refusal_of
from lightning_safe.batches.shapes import attributes, copies_silently
from lightning_safe.batches.traversal import replace_attributes
from lightning_safe.check import Position
from lightning_safe.core import tensors
from lightning_safe.core.tensors import reading
from lightning_safe.findings import in_units, summarise
from lightning_safe.replay.random_states import RandomState

Result = TypeVar("Result")
# Runs the step on a model with these arguments, and hands each loss to the function instead of to backward.
RunStep = Callable[[Module, Sequence[Any], Callable[[Tensor], None]], None]

SECONDS = 15.0
MEMORY = 4 * 2**30
# A fork has none of the threads of its parent, so a step that waits for one would wait until its time is up.
LONGEST_WAIT = 0.5
# The last is how oneDNN says it.
_NO_MEMORY = ("DefaultCPUAllocator", "bad_alloc", "could not create a primitive")
_MOST_FIELDS = 32
# A step may drop a larger field from its batch in order to get its memory back.
_LARGEST_KEPT = 2**22


class RecordedStep(NamedTuple):
    """The arguments of a step, and the host's random state before it.

    Attributes:
        at: Its position, if it may be over by the time of the replay.
        is_before_move: The batch has yet to go through the hooks that move it.
    """

    args: Sequence[Any]
    random_state: RandomState | None = None
    at: Position | None = None
    is_before_move: bool = False

    @classmethod
    def of(cls, args: Sequence[Any], random_state: RandomState | None = None) -> "RecordedStep":
        """Copies the batch's containers, since steps pop and replace its fields. Large tensors are not kept alive."""
        return cls((_rebuilt(args[0], _weak_if_large), *args[1:]), random_state)

    def kept_alive(self) -> "RecordedStep | None":
        """The same with all of its batch; ``None`` if a part has gone."""
        try:
            return self._replace(args=(_rebuilt(self.args[0], _strong), *self.args[1:]))
        except ReferenceError:
            return None


class _Weak(weakref.ref[Tensor]):
    pass


def _weak_if_large(value: Any) -> Any:
    is_large = type(value) is Tensor and value.numel() * value.element_size() > _LARGEST_KEPT
    return _Weak(value) if is_large else value


def _strong(value: Any) -> Any:
    if type(value) is _Weak and (value := value()) is None:
        raise ReferenceError
    return value


def _rebuilt(value: Any, convert: Callable[[Any], Any], depth: int = 3) -> Any:
    if type(value) is Tensor:
        return convert(value)
    if depth and issubclass(type(value), UserDict) and copies_silently(value):  # As a tokenizer returns.
        state = attributes(value)
        return replace_attributes(value, state | {"data": _rebuilt(state.get("data"), convert, depth)})
    if not depth or type(value) not in (dict, OrderedDict, list, tuple) or len(value) > _MOST_FIELDS:
        return convert(value)
    if isinstance(value, dict):
        return type(value)({key: _rebuilt(item, convert, depth - 1) for key, item in value.items()})
    return type(value)([_rebuilt(item, convert, depth - 1) for item in value])


class Replay(NamedTuple):
    """What an analysis is given in the fork.

    Attributes:
        step: Runs the step on a batch, and hands each loss to a function.
        whole: The real batch, of which ``batch`` may hold only some rows.
    """

    model: Module
    batch: object
    step: Callable[[object, Callable[[Tensor], None]], None]
    deadline: float
    whole: object

    def run(self, on_loss: Callable[[Tensor], None]) -> None:
        self.step(self.batch, on_loss)


class OverLimit(str):
    """Says which limit a replay has reached. A smaller batch might stay within it."""


def replay(
    step: RecordedStep,
    model: Module,
    device: torch.device,
    run: RunStep,
    analyse: Callable[[Replay], Result],
    seconds: float = SECONDS,
) -> Result | str:
    """Returns what the analysis returns, or else says why there is no answer."""
    # They derive from private classes of torch, so they are imported where a failure costs only one check.
    from lightning_safe.replay import cpu_model, no_gpu, sandbox

    if not sandbox.can_fork() or device.type not in ("cpu", "cuda"):
        return "it needs Linux, and the CPU or a CUDA device"
    if (whole := step.kept_alive()) is None:
        return "the step has freed a part of its batch"
    args, answers = whole.args, []
    if device.type == "cuda":
        if reason := _why_not_copied(model, args):
            return reason
        with reading():
            copies = _HostCopies()
            model, args, answers = cpu_model.cpu_copy_of(model, copies), map_tensors(args, copies), no_gpu.answers()
    deadline = monotonic() + seconds

    def run_with(batch: object, on_loss: Callable[[Tensor], None]) -> None:
        if step.random_state is not None:
            step.random_state.restore()
        run(model, (batch, *args[1:]), on_loss)

    def in_the_fork() -> Result | str:
        with ExitStack() as stack:
            try:
                if answers:
                    stack.enter_context(no_gpu.answering(answers))
                if "torch._dynamo" in sys.modules:
                    torch.compiler.set_stance("force_eager")
                missing = missing_from(args[0])
                result = analyse(Replay(model, args[0], run_with, deadline, args[0]))
                return refusal_of(missing) or result
            except Exception as error:
                if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
                    return OverLimit(f"it needs more than the {in_units(MEMORY)} that a replay may use")
                if monotonic() > deadline:
                    return OverLimit("it did not finish in time")
                return f"it stopped at {summarise(error, limit=120)}"

    try:
        return sandbox.run_in_sandbox(in_the_fork, seconds + 0.5, MEMORY, LONGEST_WAIT)
    except sandbox.NoAnswer as reason:
        return OverLimit(reason) if isinstance(reason, sandbox.TooLarge) else str(reason)
    except OSError as error:
        return f"no process could be started for it ({error})"


def _why_not_copied(model: Module, args: Sequence[Any]) -> str:
    """Says why the model cannot be copied to the CPU, if it cannot. Every tensor that the copy would read counts."""
    found: dict[int, Tensor] = {}
    parts = [args, *(dict(vars(layer)) for layer in model.modules())]
    map_tensors(parts, lambda tensor: found.setdefault(id(tensor), tensor))
    dense = [tensor for tensor in found.values() if tensor.layout == torch.strided]
    # Even on one GPU, FSDP frees the memory behind tensors that keep their shape. A copy would read a null pointer.
    if any(tensors.is_plain(tensor) and tensor.numel() and not tensor.untyped_storage().size() for tensor in dense):
        return "the weights are sharded"
    is_too_large = sum(tensor.nbytes for tensor in dense) > MEMORY // 2
    return "the model and its batch are too large to copy to the CPU" if is_too_large else ""


class _HostCopies(dict[int, tuple[Tensor, Tensor]]):
    """One copy of each tensor, so that tied weights stay tied. A fork inherits neither GPU nor pinned memory."""

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self:
            copy = tensor.detach().to("cpu", copy=True)
            copy = Parameter(copy, False) if isinstance(tensor, Parameter) else copy
            self[id(tensor)] = tensor, copy.requires_grad_(tensor.requires_grad)
        return self[id(tensor)][1]
