"""Runs a replay in the sandbox, keeps its calls on the CPU, and says why it gave no answer.

The search for a NaN and the search for a bad index after a CUDA error both run on this.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from time import monotonic
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from lightning_safe.findings import in_units, summarise
from lightning_safe.replay import no_gpu, sandbox

Result = TypeVar("Result")

# A replay stops itself at its deadline, and gets this long to say so before the sandbox ends it.
_GRACE_SECONDS = 0.5
# The last is how oneDNN says it.
_NO_MEMORY = ("DefaultCPUAllocator", "bad_alloc", "could not create a primitive")


class OverLimit(str):
    """Says which limit a replay has reached. A smaller batch might stay within it."""


def run(
    search: Callable[[], Result], deadline: float, memory: int, *, is_from_gpu: bool, longest_wait: float = math.inf
) -> Result | str:
    """Runs ``search`` in the sandbox. Returns its result, or else says why there is none.

    With ``is_from_gpu``, its calls on ``torch.cuda`` are answered without a GPU. It must import nothing new: another
    thread may have held an import lock at the fork.
    """
    answers = no_gpu.answers() if is_from_gpu else None

    def in_the_sandbox() -> Result | str:
        try:
            with no_gpu.answering(answers) if answers else nullcontext():
                return search()
        except Exception as error:
            if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
                return OverLimit(f"it needs more than the {in_units(memory)} that a replay may use")
            return OverLimit("it did not finish in time") if monotonic() > deadline else stopped_at(error)

    seconds = max(0, deadline - monotonic()) + _GRACE_SECONDS
    try:
        return sandbox.run_in_sandbox(in_the_sandbox, seconds, memory, longest_wait)
    except sandbox.NoAnswer as reason:
        return OverLimit(reason) if isinstance(reason, sandbox.TooLarge) else str(reason)
    except OSError as error:
        return f"no process could be started for it ({error})"


def stopped_at(error: BaseException) -> str:
    """Says that a replay has ended with an error that explains nothing."""
    return f"it stopped at {summarise(error, limit=120)}"


class OnTheCPU(TorchFunctionMode):
    """Keeps a step's calls on torch on the CPU, away from the other ranks, and within the deadline.

    No collective and no backward pass is run. A subclass says what happens in their place, and runs the other calls.
    """

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if monotonic() > self.deadline:
            raise TimeoutError("its time limit")
        name = getattr(func, "__name__", "")
        args = [_cpu_for_gpu(value, name == "to" and place == 1) for place, value in enumerate(args)]
        kwargs = {key: _cpu_for_gpu(value, key == "device") for key, value in (kwargs or {}).items()}
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            return self.on_collective(name, args)
        if name == "backward":
            return self.on_backward(args)
        args, kwargs = list(map(self.argument, args)), {key: self.argument(value) for key, value in kwargs.items()}
        return args[0] if name in ("cuda", "pin_memory") else self.call(func, name, args, kwargs)

    def on_collective(self, name: str, args: list[Any]) -> None: ...

    def on_backward(self, args: list[Any]) -> None: ...

    def argument(self, value: Any) -> Any:
        """Returns what a call is given in place of this argument."""
        return value

    def call(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _cpu_for_gpu(value: Any, may_be_an_index: bool) -> Any:
    names_a_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if names_a_gpu or (may_be_an_index and type(value) is int) else value
