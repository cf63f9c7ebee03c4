"""Runs the last few batches again on the CPU, where a bad index raises on the spot instead of killing the context."""

import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from lightning_safe import torch_internals
from lightning_safe.batches import map_tensors
from lightning_safe.diagnosis import ranges
from lightning_safe.diagnosis.failure import Failure
from lightning_safe.diagnosis.replay import sandbox
from lightning_safe.diagnosis.replay.cpu_model import Weights, cpu_copy_of, to_host
from lightning_safe.findings import Finding, summarise

SECONDS = 6.0
MEMORY = 4 * 2**30


@dataclass(frozen=True)
class Step:
    """A step to repeat: its batch before the move to the device, its position in words, and how to run it."""

    batch: object
    position: str
    run: Callable[[Module, Any], object]


def replay(model: Module, steps: Sequence[Step], seconds: float = SECONDS, memory: int = MEMORY) -> Finding | str:
    """Returns the fault that the steps (oldest first) show on the CPU, or else says why there is no answer."""
    deadline = time.monotonic() + seconds
    try:
        steps = [replace(step, batch=map_tensors(step.batch, to_host)) for step in steps]
    except RuntimeError:
        return "the CPU replay was inconclusive: the batches were made on the GPU and can no longer be read"
    # Without a fork nothing bounds the memory of real arithmetic, so only shapes and indices are replayed.
    weights = Weights(model, memory // 2 if sandbox.can_fork() else 0)
    outcome = sandbox.run_in_sandbox(
        lambda: _search(model, weights, steps, deadline), max(0, deadline - time.monotonic()) + 0.5, memory
    )
    return outcome or f"the CPU replay was inconclusive: it did not finish within {seconds:g} s and its memory bound"


def _search(model: Module, weights: Weights, steps: Sequence[Step], deadline: float) -> Finding | str:
    obstacle = ""
    for stand_in in [weights.shape_only, weights.with_values] if weights.fit_in_memory else [weights.shape_only]:
        obstacle = ""
        cpu_model = cpu_copy_of(model, stand_in)
        for step in steps:
            try:
                with torch.inference_mode(False), torch.no_grad(), _NoCollectives(), _OnTheCPU(stand_in, deadline):
                    step.run(cpu_model, map_tensors(step.batch, torch.clone))
            except Exception as error:
                if finding := _judge(Failure(error, cpu_model, step.batch, step.position), weights):
                    return finding
                obstacle = summarise(error, limit=120)
    if obstacle:
        return f"the CPU replay was inconclusive: it stopped at {obstacle}"
    return f"the CPU replay was inconclusive: the forward pass of the last {len(steps)} batch(es) showed no fault"


def _judge(failure: Failure, weights: Weights) -> Finding | None:
    finding = ranges.out_of_range(failure) or ranges.sequence_too_long(failure)
    if finding is None and ranges.is_about_a_range(failure) and "CUDA" not in str(failure.error):
        message = f"an index is out of range. On the CPU the same step raises {summarise(failure.error)}"
        finding = Finding("index-out-of-range", message, fix="check the index against the size that the error gives.")
    if finding is None:
        return None
    # A value that came straight from the batch is wrong whatever the weights are.
    if weights.readable or finding.message.startswith("batch") or "(batch" in finding.message:
        evidence = "confirmed by running this batch again on the CPU. The CUDA error above is a consequence."
    else:
        evidence = "likely: it happens on the CPU with stand-in weights; the real ones could no longer be read."
    return replace(failure.locate(finding), evidence=evidence)


class _OnTheCPU(TorchFunctionMode):
    """Redirects whatever names the GPU, and raises for a bad index even where the weights have only shapes."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], deadline: float) -> None:
        self.stand_in = stand_in
        self.deadline = deadline

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.monotonic() > self.deadline:
            raise TimeoutError("its time limit")
        module, name = getattr(func, "__module__", None) or "", getattr(func, "__name__", "")
        if module.startswith("torch.distributed") or name == "backward":
            return None
        args = [self._redirect(value) for value in args]
        kwargs = {key: self._redirect(value) for key, value in (kwargs or {}).items()}
        if name in ("cuda", "pin_memory"):
            return args[0]
        if module == "torch.nn.functional" and name in ranges.CHECKS:
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            if ranges.CHECKS[name](call.arguments):
                raise IndexError("index out of range in self")
        return func(*args, **kwargs)

    def _redirect(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.stand_in(value) if value.is_cuda else value
        return "cpu" if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda" else value


class _NoCollectives(torch_internals.dispatch_mode_base()):  # type: ignore[misc]
    """The other ranks must never see a replay. This catches the collectives that function modes do not."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise PermissionError("a collective, which a replay must not repeat")
        return func(*args, **(kwargs or {}))
