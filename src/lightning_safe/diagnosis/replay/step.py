"""Runs a step of a living run once more, in a fork that can change nothing, to see what its operations did."""

import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightning_safe.batches import map_tensors
from lightning_safe.diagnosis import tensors
from lightning_safe.diagnosis.replay.random_states import RandomState
from lightning_safe.findings import in_units, summarise
from lightning_safe.gpu_waits import reading

Result = TypeVar("Result")
# Runs the step on a model with these arguments, and hands each loss to the function instead of to backward.
RunStep = Callable[[Module, Sequence[Any], Callable[[Tensor], None]], None]

SECONDS = 15.0
MEMORY = 4 * 2**30
# A fork has none of the threads of its parent, so a step that waits for one would wait until its time is up.
LONGEST_WAIT = 0.5
_MOST_FIELDS = 32


class RecordedStep(NamedTuple):
    """The arguments of a step, and the host's random state before it."""

    args: Sequence[Any]
    random_state: RandomState | None = None

    @classmethod
    def of(cls, args: Sequence[Any], random_state: RandomState | None = None) -> "RecordedStep":
        return cls((_with_own_containers(args[0], depth=2), *args[1:]), random_state)


def _with_own_containers(value: Any, depth: int) -> Any:
    """Steps pop and replace the fields of their batch."""
    if type(value) is Tensor:
        return value
    if isinstance(value, UserDict):  # As a tokenizer returns.
        return UserDict.__copy__(value)
    if not depth or type(value) not in (dict, OrderedDict, list, tuple) or len(value) > _MOST_FIELDS:
        return value
    if isinstance(value, dict):
        return type(value)({key: _with_own_containers(item, depth - 1) for key, item in value.items()})
    return type(value)([_with_own_containers(item, depth - 1) for item in value])


class Replay(NamedTuple):
    """What an analysis is given in the fork. ``run`` takes the function that gets each loss."""

    model: Module
    batch: object
    run: Callable[[Callable[[Tensor], None]], None]
    deadline: float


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
    from lightning_safe.diagnosis.replay import cpu_model, no_gpu, sandbox

    if not sandbox.can_fork() or device.type not in ("cpu", "cuda"):
        return "it needs Linux, and the CPU or a CUDA device"
    args, answers = step.args, []
    if device.type == "cuda":
        if reason := _why_not_copied(model):
            return reason
        with reading():
            copies = _HostCopies()
            model, args, answers = cpu_model.cpu_copy_of(model, copies), map_tensors(args, copies), no_gpu.answers()
    deadline = monotonic() + seconds

    def run_with(on_loss: Callable[[Tensor], None]) -> None:
        if step.random_state is not None:
            step.random_state.restore()
        run(model, args, on_loss)

    def in_the_fork() -> Result | str:
        with ExitStack() as stack:
            try:
                if answers:
                    stack.enter_context(no_gpu.answering(answers))
                if "torch._dynamo" in sys.modules:
                    torch.compiler.set_stance("force_eager")
                return analyse(Replay(model, args[0], run_with, deadline))
            except Exception as error:
                if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
                    return f"it needs more than the {in_units(MEMORY)} that a replay may use"
                return f"it stopped at {summarise(error, limit=120)}"

    try:
        return sandbox.run_in_sandbox(in_the_fork, seconds + 0.5, MEMORY, LONGEST_WAIT)
    except sandbox.NoAnswer as reason:
        return str(reason)


def _why_not_copied(model: Module) -> str:
    """Says why the model cannot be copied to the CPU, if it cannot. Every tensor that the copy would read counts."""
    found: dict[int, Tensor] = {}
    map_tensors([dict(vars(layer)) for layer in model.modules()], lambda tensor: found.setdefault(id(tensor), tensor))
    dense = [tensor for tensor in found.values() if tensor.layout == torch.strided]
    # Even on one GPU, FSDP frees the memory behind tensors that keep their shape. A copy would read a null pointer.
    if any(tensors.is_plain(tensor) and tensor.numel() and not tensor.untyped_storage().size() for tensor in dense):
        return "the weights are sharded"
    return "the model is too large to copy to the CPU" if sum(tensor.nbytes for tensor in dense) > MEMORY // 2 else ""


class _HostCopies(dict[int, tuple[Tensor, Tensor]]):
    """One copy of each tensor, so that tied weights stay tied. A fork inherits neither GPU nor pinned memory."""

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self:
            copy = tensor.detach().to("cpu", copy=True)
            copy = Parameter(copy, False) if isinstance(tensor, Parameter) else copy
            self[id(tensor)] = tensor, copy.requires_grad_(tensor.requires_grad)
        return self[id(tensor)][1]
