"""Runs the last few batches again on the CPU, where a bad index raises on the spot instead of killing the context."""

import functools
import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe.batches import fields, map_tensors
from lightning_safe.batches.outline import missing_from, refusal_of
from lightning_safe.core import torch_internals
from lightning_safe.core.samples import Samples
from lightning_safe.errors import inputs, ranges
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, summarise
from lightning_safe.replay import engine, sandbox
from lightning_safe.replay.cpu_model import HALF, Weights, cpu_copy_of, to_host
from lightning_safe.replay.invented import Invented, InventionTracker
from lightning_safe.replay.step import MEMORY

SECONDS = 6.0
_CONFIRMED = "confirmed by running this batch again on the CPU. The CUDA error above is a consequence."


@dataclass(frozen=True)
class Step:
    """A step to repeat: its batch before the move to the device, its position in words, and how to run it."""

    batch: object
    position: str
    run: Callable[[Module, Any], object]
    samples: Samples | None = None


def find_fault(model: Module, steps: Sequence[Step], seconds: float = SECONDS, memory: int = MEMORY) -> Finding | str:
    """Returns the fault that the steps (oldest first) show on the CPU, or else says why there is no answer."""
    # torch imports its compiler at the first call under a dispatch mode. That takes seconds, and writes to the disk.
    with _NoCollectives():
        torch.empty(0, device="cpu")
    deadline = time.monotonic() + seconds
    try:
        steps = [
            replace(step, batch=map_tensors(step.batch, lambda t: t if t.is_meta else to_host(t))) for step in steps
        ]
    except RuntimeError:
        return "the CPU replay was inconclusive: the batches were made on the GPU and can no longer be read"
    tracker = InventionTracker()
    # Without a fork nothing bounds the memory of real arithmetic, so only shapes and indices are replayed.
    weights = Weights(model, memory // 2, tracker, arithmetic=sandbox.can_fork())
    search = functools.partial(_search, model, weights, tracker, steps, deadline)
    outcome = engine.run(search, deadline, memory, is_from_gpu=True)
    return outcome if isinstance(outcome, Finding) else f"the CPU replay was inconclusive: {outcome}"


def _search(
    model: Module, weights: Weights, tracker: InventionTracker, steps: Sequence[Step], deadline: float
) -> Finding | str:
    """Runs the steps with weights that have only shapes, and then, if that finds nothing, with values."""
    for stand_in in [weights.shape_only, weights.with_values] if weights.fit_in_memory else [weights.shape_only]:
        best: Finding | str = f"the forward pass of the last {len(steps)} batch(es) showed no fault"
        for step in steps:
            # A copy for each step, or a counter on the model would run on to values that it never had.
            cpu_model = cpu_copy_of(model, stand_in)
            batch = map_tensors(step.batch, functools.partial(_private, stand_in))
            missing = missing_from(batch)
            calls = _RangeChecker(stand_in, tracker, deadline)
            tracker.start_step()
            try:
                with torch.inference_mode(False), torch.no_grad(), _NoCollectives(), tracker, calls:
                    step.run(cpu_model, batch)
            except Exception as error:
                failure = Failure(error, cpu_model, step.batch, step.position, samples=step.samples)
                outcome = refusal_of(missing) or _judge(failure, calls.culprit, tracker.steered)
                if isinstance(outcome, Finding) and outcome.evidence == _CONFIRMED:
                    return outcome
                best = best if isinstance(best, Finding) else outcome
            if isinstance(best, str):
                best = refusal_of(missing) or best
        if isinstance(best, Finding):
            break
    return best


def _private(stand_in: Callable[[Tensor], Tensor], field: Tensor) -> Tensor:
    """Copies a field for one run. A field of which only the shape was kept is invented, as a lost buffer is."""
    return stand_in(field) if field.is_meta else field.clone()


def _judge(failure: Failure, culprit: Invented, steered: bool) -> Finding | str:
    """Turns an error of the replay into a finding that says how sure it is, or says why it proves nothing.

    ``culprit`` is what the failing call's index, label or probability was made from.
    """
    finding = ranges.out_of_range(failure)
    if finding is None and (finding := ranges.sequence_too_long(failure) or inputs.linear_shape(failure)):
        culprit = Invented.NOTHING  # The lengths alone show it.
    if finding is None and ranges.is_about_a_range(failure) and "CUDA" not in str(failure.error):
        message = f"an index is out of range. On the CPU the same step raises {summarise(failure.error)}"
        finding = Finding("index-out-of-range", message, fix="check the index against the size that the error gives.")
    if finding is None:
        return engine.stopped_at(failure.error)
    if culprit.is_arbitrary:
        return "the step's indices depend on a buffer whose value at that step is lost"
    if Invented.WEIGHTS in culprit:
        evidence = "likely: it happens on the CPU with stand-in weights; the real ones could no longer be read."
    elif culprit:
        evidence = "likely: it happens on the CPU with other random numbers than the step drew."
    elif steered:
        evidence = "likely: it happens on the CPU, but the step reads a buffer whose value at that step is lost."
    else:
        evidence = _CONFIRMED
    return replace(failure.locate(finding), evidence=evidence)


class _RangeChecker(engine.OnTheCPU):
    """Puts stand-ins in place of GPU tensors, and raises for a bad index even where the weights have only shapes."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], tracker: InventionTracker, deadline: float) -> None:
        super().__init__(deadline)
        self.stand_in = stand_in
        self.tracker = tracker
        self.culprit = Invented.NOTHING

    def call(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # The weights were widened, and no autocast is at work to make the two meet.
        if name in ("half", "bfloat16"):
            return args[0].float()
        if name != "view":
            args = [_widened(value) for value in args]
            kwargs = {key: _widened(value) for key, value in kwargs.items()}
        if name in ("tolist", "numpy", "__array__", "__dlpack__"):
            self.tracker.leak(args[:1])
        if name in ranges.CHECKS and getattr(func, "__module__", None) == "torch.nn.functional":
            bound = inspect.signature(func).bind(*args, **kwargs)
            bound.apply_defaults()
            with self.tracker.aside():
                bad = ranges.CHECKS[name](bound.arguments)
            if bad:
                self.culprit = self.tracker.of(bad.tensor)
                raise IndexError("index out of range in self")
        try:
            return func(*args, **kwargs)
        except Exception:
            given = [item for _, item in fields([args[1:], kwargs]) if isinstance(item, Tensor)]
            indices = [tensor for tensor in given if not tensor.is_floating_point()]
            self.culprit = self.tracker.of(indices) if indices else self.tracker.of(args) | self.tracker.leaked
            raise

    def argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.stand_in(value) if value.is_cuda else value
        if type(value) in (list, tuple) and any(isinstance(item, Tensor) for item in value):
            return type(value)(map(self.argument, value))
        return value


def _widened(value: object) -> object:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value


class _NoCollectives(torch_internals.dispatch_mode_base()):  # type: ignore[misc]
    """Refuses the collectives that function modes do not see. The other ranks must never notice a replay."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise PermissionError("a collective, which a replay must not repeat")
        return func(*args, **(kwargs or {}))
