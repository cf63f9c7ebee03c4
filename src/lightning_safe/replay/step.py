"""Records a step of a living run, and runs it again in a fork that can change nothing, to see what it did."""

import random
import sys
import weakref
from collections import OrderedDict, UserDict
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightning_safe.batches import map_tensors
from lightning_safe.batches.outline import missing_from, refusal_of
from lightning_safe.batches.shapes import SCALARS, attributes, copies_silently
from lightning_safe.batches.traversal import replace_attributes
from lightning_safe.check import Position
from lightning_safe.core import rng, torch_internals
from lightning_safe.core.tensors import reading

STEPS_PER_COMPARISON = 16
# Python's generator counts as in use for so many steps after it was seen to change, and at the start of a run.
STEPS_IN_USE = 4 * STEPS_PER_COMPARISON
Result = TypeVar("Result")
# Runs the step on a model with these arguments, and hands each loss to the function instead of to backward.
RunStep = Callable[[Module, Sequence[Any], Callable[[Tensor], None]], None]

SECONDS = 15.0
MEMORY = 4 * 2**30
# A fork has none of the threads of its parent, so a step that waits for one would wait until its time is up.
LONGEST_WAIT = 0.5
_CONTAINERS = (list, tuple, dict, OrderedDict)
_MOST_FIELDS = 32
# A step may drop a larger field from its batch in order to get its memory back.
_LARGEST_KEPT = 2**22


class RandomState(NamedTuple):
    """The state of the three global generators. ``is_older`` means that Python's was copied before an earlier step."""

    of_torch: Tensor
    of_python: Any
    of_numpy: Any
    is_older: bool

    def is_exact(self) -> bool:
        """Tells whether it is that step's state. An older copy is, if its generator has not moved since."""
        return not self.is_older or self.of_python == random.getstate()

    def restore(self) -> None:
        rng.restore({"torch": self.of_torch, "python": self.of_python, "numpy": self.of_numpy}, rng.global_generators())


class RandomStates:
    """Copies the states. Python's is slow to copy and most runs never change it, so it is copied while it is in use."""

    def __init__(self) -> None:
        self._python: tuple[Any, ...] = ()
        self._compared = self._python
        self._steps = self._in_use_until = 0

    def before_step(self) -> RandomState:
        step, self._steps = self._steps, self._steps + 1
        is_compared = step % STEPS_PER_COMPARISON == 0
        if is_fresh := is_compared or step < self._in_use_until:
            self._python = random.getstate()
        if is_compared and self._python != self._compared:
            self._compared, self._in_use_until = self._python, step + STEPS_IN_USE
        return RandomState(torch.default_generator.get_state(), self._python, rng.numpy_state(), not is_fresh)

    def on_epoch_start(self) -> None:
        """Has Python's state copied in the next steps, since a late augmentation mostly begins with an epoch."""
        self._in_use_until = max(self._in_use_until, self._steps + STEPS_PER_COMPARISON + 1)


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
        return cls((rebuilt(args[0], _weak_if_large), *args[1:]), random_state)

    @classmethod
    def lasting(cls, args: Sequence[Any]) -> "RecordedStep":
        """Is `of` for a record that may outlive its step. It keeps nothing alive but small tensors and plain values."""
        return cls((rebuilt(args[0], _let_go), *args[1:]))

    def kept_alive(self) -> "RecordedStep | None":
        """Returns this step with strong references to all of its batch; ``None`` if a part has been freed."""
        try:
            return self._replace(args=(rebuilt(self.args[0], _strong), *self.args[1:]))
        except ReferenceError:
            return None


class _Weak(weakref.ref[Any]):
    view: tuple[Any, ...] = ()


_GONE = _Weak(set())


def _let_go(value: Any) -> Any:
    """Returns what stands for a value without holding a graph, or memory that the program may free or close."""
    if (kind := type(value)) is Tensor:
        return _weak_if_shared(value)
    if _is_named_tuple(kind):
        return tuple.__new__(kind, map(_let_go, value))
    if kind in _CONTAINERS:  # It is too long or too deep to copy.
        return (
            value if type(next(iter(value.values() if issubclass(kind, dict) else value), None)) in SCALARS else _GONE
        )
    return _Weak(value) if kind.__weakrefoffset__ and not issubclass(kind, Parameter | _Weak) else value


def _is_named_tuple(kind: Any) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__


def _weak_if_shared(value: Tensor) -> Any:
    """Lets go of a tensor in a large or borrowed storage. A slice lasts as long as the tensor behind it."""
    try:
        storage = value.untyped_storage()
    except RuntimeError:
        storage = None
    if storage is None or (storage.resizable() and storage.nbytes() <= _LARGEST_KEPT):
        return _weak_if_large(value)
    if type(whole := torch_internals.base_of(value)) is not Tensor or whole.dtype != value.dtype or whole.is_nested:
        return _Weak(value)
    kept = _Weak(whole)
    kept.view = value.shape, value.stride(), value.storage_offset()
    return kept


def _weak_if_large(value: Any) -> Any:
    if type(value) is not Tensor:
        return value
    if value.numel() * value.element_size() > _LARGEST_KEPT:
        return _Weak(value)
    return value.detach() if value.requires_grad and not value.is_leaf else value


def _strong(value: Any) -> Any:
    if type(value) is not _Weak:
        return tuple.__new__(type(value), map(_strong, value)) if _is_named_tuple(type(value)) else value
    if (tensor := value()) is None:
        raise ReferenceError
    return tensor.detach().as_strided(*value.view) if value.view else tensor


def rebuilt(value: Any, convert: Callable[[Any], Any], depth: int = 3) -> Any:
    """Copies a batch's small built-in containers, with ``convert`` applied to everything else in them."""
    if type(value) is Tensor:
        return convert(value)
    if (
        depth and type(value) not in _CONTAINERS and issubclass(type(value), UserDict) and copies_silently(value)
    ):  # As a tokenizer returns.
        state = attributes(value)
        return replace_attributes(value, state | {"data": rebuilt(state.get("data"), convert, depth)})
    if not depth or type(value) not in _CONTAINERS or len(value) > _MOST_FIELDS:
        return convert(value)
    if isinstance(value, dict):
        return type(value)({key: rebuilt(item, convert, depth - 1) for key, item in value.items()})
    return type(value)([rebuilt(item, convert, depth - 1) for item in value])


class Replay(NamedTuple):
    """Holds the model, batch and step that an analysis is given in the fork.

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


def analyse_step(
    step: RecordedStep,
    model: Module,
    device: torch.device,
    run: RunStep,
    analyse: Callable[[Replay], Result],
    seconds: float = SECONDS,
) -> Result | str:
    """Replays a step in a fork under an analysis. Returns what that returns, or else says why there is no answer."""
    # They derive from private classes of torch, so they are imported where a failure costs only one check.
    from lightning_safe.replay import cpu_model, engine, sandbox

    if not sandbox.can_fork() or device.type not in ("cpu", "cuda"):
        return "it needs Linux, and the CPU or a CUDA device"
    if (whole := step.kept_alive()) is None:
        return "the step has freed a part of its batch"
    args, is_from_gpu = whole.args, device.type == "cuda"
    if is_from_gpu:
        if reason := cpu_model.why_not_copied(model, args, MEMORY // 2):
            return reason
        with reading():
            copies = cpu_model.ExactCopies()
            model, args = cpu_model.cpu_copy_of(model, copies), map_tensors(args, copies)
    deadline = monotonic() + seconds

    def run_with(batch: object, on_loss: Callable[[Tensor], None]) -> None:
        if step.random_state is not None:
            step.random_state.restore()
        run(model, (batch, *args[1:]), on_loss)

    def in_the_fork() -> Result | str:
        if "torch._dynamo" in sys.modules:
            torch.compiler.set_stance("force_eager")
        missing = missing_from(args[0])
        result = analyse(Replay(model, args[0], run_with, deadline, args[0]))
        return refusal_of(missing) or result

    return engine.run(in_the_fork, deadline, MEMORY, is_from_gpu=is_from_gpu, longest_wait=LONGEST_WAIT)
