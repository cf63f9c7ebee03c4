"""Follows the values that the replay made up through a step, since a fault that rests on them proves nothing."""

import enum
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage

from lightning_safe.core import torch_internals

_COPIES = ("clone", "to", "_to_copy")


class Invented(enum.Flag):
    """Which kinds of made-up values a value was computed from."""

    NOTHING = 0
    WEIGHTS = enum.auto()  # Of a usual size, so what follows from them is plausible.
    RANDOM = enum.auto()  # Drawn as the step draws them, but not the same draw.
    STATE = enum.auto()  # An offset, a table or a counter, whose real value may be anything.

    @property
    def is_arbitrary(self) -> bool:
        """Whether the real value may be anything.

        An activation is plausible even if it has passed a buffer, such as a running mean.
        """
        return Invented.STATE in self and Invented.WEIGHTS not in self


class InventionTracker(torch_internals.dispatch_mode_base()):  # type: ignore[misc]
    """Marks the values that were computed from made-up ones.

    It marks memory rather than tensors, so that views and writes in place are followed too.

    Attributes:
        leaked: What the step has turned into Python numbers, branches or shapes, where it cannot be followed.
        steered: Whether that includes an arbitrary integer or condition. Then even a value straight from the batch may
            have met the wrong bound.
    """

    def __init__(self) -> None:
        super().__init__()
        self._marks: WeakKeyDictionary[UntypedStorage, Invented] = WeakKeyDictionary()
        self._of_the_model: WeakSet[UntypedStorage] = WeakSet()
        self.start_step()

    def start_step(self) -> None:
        self.leaked, self.steered = Invented.NOTHING, False

    def of(self, *values: object) -> Invented:
        """Returns the kinds of made-up values that these tensors were computed from."""
        found = Invented.NOTHING
        for memory in _memory_of(values):
            if mark := self._marks.get(memory):
                found |= mark
        return found

    def mark(self, value: object, invented: Invented) -> None:
        for memory in _memory_of([value]) if invented else ():
            self._marks[memory] = self._marks.get(memory, Invented.NOTHING) | invented

    def belongs_to_the_model(self, tensor: Tensor) -> None:
        """Notes that a tensor is the model's state, so that a write to it makes its value arbitrary."""
        self._of_the_model.update(_memory_of([tensor]))

    def leak(self, values: Iterable[object]) -> None:
        """Notes that these tensors are turned into Python numbers, branches or shapes."""
        for value in values:
            self.leaked |= (invented := self.of(value))
            self.steered |= invented.is_arbitrary and not (isinstance(value, Tensor) and value.is_floating_point())

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Forgets the leaks inside the block. It is for our own looks at a value, which steer nothing."""
        before = self.leaked, self.steered
        yield
        self.leaked, self.steered = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__ if hasattr(func, "overloadpacket") else ""
        if not name or (func.is_view and name != "lift_fresh"):
            return func(*args, **kwargs)
        inputs = [*args, *kwargs.values()]
        if func is torch.ops.aten.index.Tensor:
            self.leak([index for index in args[1] if index is not None and index.dtype == torch.bool])
        elif torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            self.leak(inputs)
        result = func(*args, **kwargs)
        invented = Invented.NOTHING if name.endswith("_like") or name.startswith("new_") else self.of(inputs)
        if name not in _COPIES:
            invented |= self.leaked
        if torch.Tag.nondeterministic_seeded in func.tags:
            invented |= Invented.RANDOM
        self.mark(result, invented)
        if "out" in kwargs or (args and name.endswith("_")):
            self._after_write(name, kwargs["out"] if "out" in kwargs else args[0], inputs[1:], invented, bool(types))
        return result

    def _after_write(self, name: str, target: Any, sources: list[Any], invented: Invented, is_lost: bool) -> None:
        """Marks the target of a write in place. The write ``is_lost`` if an operand has only a shape."""
        for memory in _memory_of([target]):
            if name == "copy_" and not is_lost and target.nbytes == memory.nbytes():
                self._marks[memory] = self.of(sources)  # Such as a static input, whose old value no longer matters.
            else:  # The model has had this step's update once already.
                arbitrary = Invented.STATE if is_lost or memory in self._of_the_model else Invented.NOTHING
                self._marks[memory] = self._marks.get(memory, Invented.NOTHING) | invented | arbitrary


def _memory_of(values: Iterable[object]) -> Iterator[UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _memory_of(value)
        elif type(value) is Tensor:
            with suppress(RuntimeError):  # A sparse tensor has no single storage.
                yield value.untyped_storage()
