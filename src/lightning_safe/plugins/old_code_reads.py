"""Watches what old code reads back from a Trainer that only our translation has let it build.

Stock Lightning would have stopped such a program at that call, so no wrong value may reach it unnoticed. The Trainer's
class is changed at the first such call, and the values that it gives stay the same.
"""

import sys
from contextlib import suppress
from typing import Any

import torch

from lightning_safe.core.frames import Line
from lightning_safe.findings import Finding
from lightning_safe.host.internals import reporter_for
from lightning_safe.migration import Call, old_reads

_KEY = "_lightning_safe_reads"
_LIMITS = ("max_steps", "max_epochs")
_ACCUMULATION = ("accumulate_grad_batches", "estimated_stepping_batches")
# The attributes that showed an argument in 1.x, beside the one of its own name.
_SHOWN_AS = {
    "gpus": ("num_gpus", "on_gpu", "data_parallel_device_ids"),
    "num_processes": (),
    "resume_from_checkpoint": (),
    "tpu_cores": ("on_tpu", "use_tpu"),
}


class Reads:
    """Judges what old code reads from one Trainer. It stays on it, and is pickled with it for spawned processes."""

    def __init__(self, trainer_class: type, missing: list[str], accumulation: dict[int, int]) -> None:
        self._arguments = trainer_class, missing, accumulation
        self.names = {*_LIMITS, "precision", *missing, *(_ACCUMULATION if accumulation else ())}
        self._accumulation = accumulation
        self._judged: set[tuple[str, str, int]] = set()
        for name in self.names:
            if isinstance(vars(trainer_class).get(name, property()), property):  # Not a value that the user has set.
                setattr(trainer_class, name, _Watched(name, vars(trainer_class).get(name)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Reads, self._arguments

    def judge(self, trainer: Any, name: str, value: object, line: Line) -> None:
        """Warns if a read gives old code a wrong value, once for each line.

        Reads by Lightning and by installed packages are not judged.
        """
        if name not in self.names or (place := (name, line.file, line.number)) in self._judged:
            return
        self._judged.add(place)
        finding = None
        with suppress(Exception):  # The value must arrive.
            finding = None if line.in_framework or line.installed else self._finding(trainer, name, value, line)
        reporter_for(trainer).warn(*filter(None, [finding]))

    def _finding(self, trainer: Any, name: str, value: Any, line: Line) -> Finding | None:
        if name in _LIMITS:
            return old_reads.limit(name, value, line)
        if name == "precision":
            return old_reads.precision(value, line)
        if name not in _ACCUMULATION:
            return old_reads.missing(name, line)
        factors = {0: 1} | self._accumulation
        now = factors[max(epoch for epoch in factors if epoch <= trainer.current_epoch)]
        used = vars(trainer)["accumulate_grad_batches"]
        if {used} == ({now} if name == "accumulate_grad_batches" else set(factors.values())):
            return None
        return old_reads.changed_meaning(
            f"trainer.{name} is {value} here, which leaves out accumulate_grad_batches={self._accumulation}. "
            "A count of steps made from it is wrong.",
            line,
            "count the steps of each epoch from your schedule, or pass one number as accumulate_grad_batches.",
        )


class _Watched:
    """Stands for a property, an attribute of the instance or one that has gone, and tells `Reads` of each read."""

    def __init__(self, name: str, stock: Any) -> None:
        self.name, self.stock = name, stock
        self.read = stock and stock.fget  # torch.compile follows a function, but not a property object.

    def __get__(self, trainer: Any, owner: type) -> Any:
        if trainer is None and self.stock:
            return self.stock
        state = {} if trainer is None else trainer.__dict__
        # For state.get, torch 2.9's compiler would call this method again, without end.
        value = self.read(trainer) if self.read else dict.get(state, self.name, self)
        is_users_own = not self.read and value is not self and self.name not in _ACCUMULATION
        if not torch.compiler.is_compiling() and _KEY in state and not is_users_own:
            caller = sys._getframe(1)  # noqa: SLF001
            state[_KEY].judge(trainer, self.name, value, Line(caller, caller.f_lineno))
        if value is self:
            what = f"type object {owner.__name__!r}" if trainer is None else f"{owner.__name__!r} object"
            raise AttributeError(f"{what} has no attribute {self.name!r}")
        return value

    def __set__(self, trainer: Any, value: Any) -> None:
        if self.stock:
            self.stock.__set__(trainer, value)
        else:
            vars(trainer)[self.name] = value

    def __delete__(self, trainer: Any) -> None:
        if self.stock:
            self.stock.__delete__(trainer)
        elif vars(trainer).pop(self.name, self) is self:
            raise AttributeError(self.name)


def watch(trainer: Any, trainer_class: type, call: Call) -> None:
    """Starts to watch the attributes of this Trainer whose meaning has changed since Lightning 1.x."""
    given = call.given
    missing = [name for old, others in _SHOWN_AS.items() if given.get(old) for name in (old, *others)]
    if given.get("num_processes") == 1:  # Any fallback is that too.
        missing.remove("num_processes")
    missing += ["use_ddp"] if trainer.world_size > 1 else []
    missing += ["use_amp"] if trainer.precision.endswith("16-mixed") else []
    vars(trainer)[_KEY] = Reads(trainer_class, missing, call.accumulation)
