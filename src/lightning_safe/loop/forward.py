"""Keeps the latest calls of the models, and repeats them on the CPU in place of a step, whose code is not known."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import DataParallel, Module

from lightning_safe.batches import fields
from lightning_safe.batches.shapes import SCALARS
from lightning_safe.core import graphs, tensors, torch_internals
from lightning_safe.core.frames import is_framework
from lightning_safe.loop.internals import ignored_label
from lightning_safe.replay.step import RecordedStep, rebuilt

MOST_CALLS, _MOST_TRIES, _NEAREST = 4, 3, 50


class Call(NamedTuple):
    """A call of a model: its id, the caller's code and line, and its arguments and keywords."""

    root: int
    code: CodeType
    line: int
    inputs: RecordedStep


class Field(NamedTuple):
    """Stands for a tensor on a GPU that was seen to hold the values of a batch's field. ``row`` is its new shape."""

    path: str
    row: torch.Size | None
    dtype: torch.dtype

    @classmethod
    def behind(cls, batches: Iterable[object], value: Any) -> Any:
        """Returns the field with a tensor's values, or a plain value itself. Once the GPU is dead, a size must do."""
        if type(value) in SCALARS:
            return value
        for batch in batches if tensors.is_dense(value) and value.dim() else ():
            alike = [(path, f) for path, f in fields(batch) if tensors.is_dense(f) and f.numel() == value.numel()]
            try:
                with tensors.reading():
                    values = value.detach().cpu().flatten() if alike else value
                alike = [(path, f) for path, f in alike if f.flatten().to(values.dtype).equal(values)][:1]
            except RuntimeError:
                alike = [(path, f) for path, f in alike if f.dtype == value.dtype]
            if len(alike) == 1:
                return cls(alike[0][0], value.shape[1:] if value.shape != alike[0][1].shape else None, value.dtype)
        raise LookupError

    def of(self, batch: object) -> Tensor:
        field: Tensor = dict(fields(batch))[self.path]
        field = field if self.row is None else field.reshape(-1, *self.row)
        return field.to(torch.float32 if self.dtype in (torch.float16, torch.bfloat16) else self.dtype)


class Forward:
    """On the CPU it keeps the inputs themselves. A GPU's are lost with its context, so there it learns their fields."""

    def __init__(self) -> None:
        self.calls: deque[Call] = deque(maxlen=MOST_CALLS)
        self._labels: tuple[Field, int, int] | None = None
        self._tries: dict[int, int] = {}

    def add(self, module: Module, inputs: tuple[Any, Any], frame: FrameType, batches: list[object] | None) -> None:
        while frame.f_back and is_framework(frame.f_globals.get("__name__", "")):
            frame = frame.f_back
        with suppress(LookupError):
            if batches is None:
                kept = RecordedStep.lasting([inputs])
            else:
                kept = RecordedStep([rebuilt(inputs, partial(Field.behind, batches))])
                self._tries[id(module)] = _MOST_TRIES
            self.calls.append(Call(id(module), frame.f_code, frame.f_lineno, kept))

    def has_try_left(self, key: int) -> bool:
        """Counts a try to find the fields behind a model's inputs, or behind the labels. Each waits for the GPU."""
        self._tries[key] = self._tries.get(key, 0) + 1
        return self._tries[key] <= _MOST_TRIES

    def find_labels(self, loss: Tensor, batches: list[object]) -> None:
        """Finds, in the graph of a cross-entropy, the field with its labels and the number of classes."""
        nodes = (node for node in islice(graphs.nodes(loss.grad_fn), _NEAREST) if "NllLoss" in graphs.operation(node))
        for node in nodes if self._labels is None else ():
            scores = torch_internals.results_of(node.next_functions[0][0])[node.next_functions[0][1]].shape
            for saved in (saved for saved in torch_internals.saved_tensors(node) if not saved.is_floating_point()):
                with suppress(LookupError):
                    self._labels = Field.behind(batches, saved), scores[min(1, len(scores) - 1)], ignored_label(node)

    def again(self, model: Module, kept: Iterable[Call]) -> Callable[..., None]:
        """Returns what repeats the calls on a copy of this model, and hands on each output as if it were a loss."""
        paths = {id(layer): path for path, layer in model.named_modules()}
        calls = [(call, step.args[0]) for call in kept if call.root in paths and (step := call.inputs.kept_alive())]

        def run(copy: Module, batch: object, on_loss: Callable[[Tensor], None] | None = None) -> None:
            for call, inputs in calls:
                layer = copy.get_submodule(paths[call.root])
                args, kwargs = rebuilt(inputs, lambda value: value.of(batch) if type(value) is Field else value)
                output = _at_line(
                    call, partial(layer.module if isinstance(layer, DataParallel) else layer, *args, **kwargs)
                )
                for _, part in fields(output) if on_loss else ():
                    if on_loss and tensors.is_plain(part) and not part.isneginf().any():  # That is a mask.
                        on_loss(part.float().mean())
            if self._labels and not on_loss:
                field, classes, ignored = self._labels
                labels = field.of(batch).unique()
                torch.nn.functional.cross_entropy(torch.zeros(len(labels), classes), labels, ignore_index=ignored)
            if not calls:
                raise LookupError("the model's inputs are not known")

        return run


def _at_line(call: Call, function: Callable[[], Any]) -> Any:
    """Calls a function from a frame that seems to be at the caller's line, so that a finding names that line."""
    code = compile("\n" * (call.line - 1) + "function()", call.code.co_filename, "eval")
    return eval(code.replace(co_name=call.code.co_name), {"__name__": "__main__", "function": function})
