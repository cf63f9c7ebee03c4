"""Holds what the rules look at after an error: its traceback, the model and the batch."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import Module

from lightning_safe.batches import fields
from lightning_safe.core import signatures
from lightning_safe.core.frames import Line, definition, printed, unwound, user_place
from lightning_safe.core.samples import Samples
from lightning_safe.findings import Finding, summarise

_FROM_WORKER = re.compile(r"Caught \w+ in (DataLoader worker process|replica \d+ on device) \d+\.\n")


@dataclass(frozen=True)
class Failure:
    """Holds an error of a run with its model and batch. `Check.explain` is given one.

    Attributes:
        batch: As the step received it; ``None`` if the error did not come from a step.
        position: The rank, loop, epoch and batch, in words. ``where`` adds the user's line and the layer.
        caller: What ``where`` gives if the traceback has no line of the user's.
        samples: Those of ``batch``, where they are known.
    """

    error: BaseException
    model: Module
    batch: object = None
    position: str = ""
    in_step: bool = False
    caller: str = ""
    samples: Samples | None = None

    @cached_property
    def lines(self) -> list[Line]:
        """The calls that the error came through, innermost first."""
        return unwound(self.error)

    @cached_property
    def worker_traceback(self) -> str:
        """The traceback in a loader's worker or a replica, or "". torch raises the error anew, with that text."""
        text = str(self.error)
        return text.rpartition("Traceback (most recent call last):\n")[2] if _FROM_WORKER.search(text) else ""

    @cached_property
    def lines_with_workers(self) -> list[Line]:
        """The calls in a loader's worker, if the error came from one, and then ``lines``."""
        return [*printed(self.worker_traceback), *self.lines]

    @cached_property
    def summary(self) -> str:
        """The error's type and the first line of its text, as it was first raised."""
        original = next((line for line in self.worker_traceback.splitlines() if line[:1].strip()), "")
        kind, colon, text = original.partition(": ")
        return f"{kind.rpartition('.')[2]}{colon}{text.strip()[:300]}" if original else summarise(self.error)

    @cached_property
    def suspects(self) -> set[str]:
        """The ids of everything that is known to cause an error with this text."""
        return signatures.suspects(self.error)

    @cached_property
    def fields(self) -> list[tuple[str, Any]]:
        return list(fields(self.batch))

    @cached_property
    def layers(self) -> list[tuple[str, Module, Line]]:
        """The model's layers that were running, innermost first, each with its path and its frame."""
        # A bare number, as in a Sequential, does not read as a name.
        paths = {id(layer): "model." * path[0].isdigit() + path for path, layer in self.model.named_modules() if path}
        owners = ((line.frame.f_locals.get("self"), line) for line in self.lines)
        return [(paths[id(owner)], owner, line) for owner, line in owners if owner is not None and id(owner) in paths]

    @property
    def layer(self) -> str:
        return self.layers[0][0] if self.layers else ""

    @property
    def where(self) -> str:
        line = user_place(self.lines_with_workers) or self._step_behind_backward() or self.caller
        code = ", ".join(filter(None, [line, self.layer and f"layer {self.layer}"]))
        return "; ".join(filter(None, [code, self.position]))

    def _step_behind_backward(self) -> str:
        """Names the training step, if the error came from backward.

        Lightning calls backward after the step has returned, so no line of the user's is in the traceback.
        """
        step = definition(getattr(type(self.model), "training_step", None))
        return (
            f"the backward pass of {step}" if step and any(line.function == "backward" for line in self.lines) else ""
        )

    def at(self, line: Line | None) -> str:
        """Returns a place like ``where``, for a cause at another line than the one that raised."""
        return "; ".join(filter(None, [str(line), self.position])) if line else self.where

    def locate(self, finding: Finding) -> Finding:
        """Gives the error's place to a finding that has none."""
        return replace(finding, where=finding.where or self.where)

    def field_that_is(self, value: object) -> str | None:
        """Returns the path of the field that is this value, or of which it is a view."""
        if path := self._paths_by_id.get(id(value)):
            return path
        return self._paths_by_memory.get(memory) if (memory := _memory_of(value)) else None

    @cached_property
    def _paths_by_id(self) -> dict[int, str]:
        return {id(item): path for path, item in reversed(self.fields)}

    @cached_property
    def _paths_by_memory(self) -> dict[int, str]:
        return {_memory_of(item): path for path, item in reversed(self.fields)}


def _memory_of(value: object) -> int:
    try:
        return value.untyped_storage().data_ptr() if type(value) is Tensor and value.device.type != "xla" else 0
    except RuntimeError:  # Sparse and other tensors have no single storage.
        return 0
