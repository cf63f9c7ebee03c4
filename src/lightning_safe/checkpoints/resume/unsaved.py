"""Tracks what a run changes and no checkpoint holds: plain attributes, and which parameters are frozen."""

import copy
import functools
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset, IterableDataset, Sampler

from lightning_safe.batches import fields
from lightning_safe.checkpoints.resume import attributes
from lightning_safe.checkpoints.resume.attributes import CONTAINERS, MISSING, Attributes, Marks
from lightning_safe.checkpoints.resume.tripwires import Tripwire
from lightning_safe.core import rng, torch_internals
from lightning_safe.findings import listed
from lightning_safe.host import internals, loop_internals

_MOST_RECORDED = 48
_MOST_PARAMETERS = 500
_CLOCKS = (time.time, time.monotonic, time.perf_counter)
# Ends the path by which a metric whose state is left out is watched: reset sets it, and compute reads it.
_METRIC = "._update_count"


class Changes:
    """Follows the attributes of one rank's model, data and callbacks, for the checkpoint.

    Attributes:
        known: The paths that are known to change, although they may be back at their first value.
        by_steps: Those that a training step was seen to change.
        exempt: Those that only the resume has changed.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.attributes = Attributes(_lightnings_names())
        self.known, self.by_steps, self.exempt = set[str](), set[str](), set[str]()
        self._trainer = trainer
        self._started = [clock() for clock in _CLOCKS]
        self._first: Marks = {}
        self._before_step: Marks | None = None
        self._after_step: Marks = {}
        self._collectors: set[str] = set()
        self._parameters: dict[str, tuple[weakref.ref[Module], str]] = {}
        self._trained_at_first: dict[str, bool] | None = None

    def search(self) -> None:
        trainer, model = self._trainer, self._trainer.lightning_module
        roots = {"loaders": loop_internals.given_loaders(trainer), "datamodule": trainer.datamodule}  # type: ignore[attr-defined]
        roots |= {"model": model, **callbacks_by_path(trainer), "validation": internals.validation_loaders(trainer)}
        self.attributes.search({name: root for name, root in roots.items() if root is not None}, model)
        self._list_parameters()

    def begin(self) -> None:
        """Notes what the script itself sets up. Loaders that were made anew start afresh."""
        self._first = self.attributes.read() | {p: marks for p, marks in self._first.items() if p[:7] != "loaders"}
        if self._trained_at_first is None:
            parameters = self._trainer.lightning_module.named_parameters(remove_duplicate=False)
            self._trained_at_first = {name: value.requires_grad for name, value in parameters}

    def before_step(self) -> None:
        self._before_step = marks = self.attributes.read()
        self.known |= attributes.changed(self._first, marks)
        self._first = marks | self._first

    def after_step(self) -> None:
        self._after_step = self.attributes.read()
        self._compare_with_step(self._after_step)
        self._before_step = None

    def set_up_so_far(self) -> tuple[dict[str, Any], list[str]]:
        """Returns the numbers and empty containers that the run has set, and the paths of the objects it has added.

        It is called after an epoch's first hooks, if one of them cannot be run again.
        """
        values, objects = {}, []
        for path in sorted(attributes.changed(self._first, self.attributes.read()))[:_MOST_RECORDED]:
            value, (holder, _, name) = self.attributes.value(path), path.rpartition(".")
            is_setting = type(value) in (bool, int, float) and path not in self.by_steps
            if is_setting or (is_empty(value) and type(value) in (int, float, list, dict, tuple)):
                values[path] = copy.copy(value)
            elif self._first[holder].get(name) is None and path not in self.by_steps and value is not None:
                objects.append(path)
        return values, objects

    def record(self) -> dict[str, Any]:
        """Returns a digest of each attribute that has changed, and which of them may be lost without effect."""
        self._compare_with_step(marks := self.attributes.read(without="validation"))
        changed = (self.known | self.by_steps | attributes.changed(self._first, marks)) - self.exempt
        paths = [path for path in sorted(changed) if not path.startswith("validation")]
        harmless = {path for path in paths if self._is_harmless(path, marks)}
        paths = sorted(paths, key=harmless.__contains__)[:_MOST_RECORDED]
        if any(path.removeprefix("model.") in self._parameters for path in changed):  # As pruning leaves it.
            self._list_parameters()
        first = self._trained_at_first or {}
        flags = ((name, flag) for name, flag in self._trained_now() if first.get(name) != flag)
        return {
            "digests": {path: self.attributes.digest(path) for path in paths},
            "harmless": sorted(harmless.intersection(paths)),
            "by steps": sorted(self.by_steps.intersection(paths)),
            "compiled": torch_internals.has_compiled(),
            "trained": dict(flags),
        }

    def _list_parameters(self) -> None:
        """Lists the parameters to watch; of a very large model, a sample. It lets their layers be freed."""
        layers = self._trainer.lightning_module.named_modules()
        names = [
            (f"{path}.{name}".removeprefix("."), (weakref.ref(layer), name))
            for path, layer in layers
            for name in torch_internals.tensor_stores(layer)[0]
        ]
        self._parameters = dict(names[:: len(names) // _MOST_PARAMETERS + 1])

    def _trained_now(self) -> Iterator[tuple[str, bool]]:
        for path, (reference, name) in self._parameters.items():
            layer = reference()
            if layer is not None and (parameter := torch_internals.tensor_stores(layer)[0].get(name)) is not None:
                yield path, parameter.requires_grad

    def _compare_with_step(self, marks: Marks) -> None:
        if (before := self._before_step) is not None:
            self.by_steps |= (changed := attributes.changed(before, marks))
            self._collectors |= {path for path in changed if attributes.resized(before, marks, path)}

    def _is_harmless(self, path: str, marks: Marks) -> bool:
        """Tells whether it is a list of outputs, a clock's reading, a callback's bookkeeping or a dataset's cache."""
        (holder, _), value = self.attributes.locate(path), self.attributes.value(path)
        if path in self._collectors or any(attributes.resized(m, marks, path) for m in (self._first, self._after_step)):
            return True
        if type(value) is float and any(t <= value <= now() for t, now in zip(self._started, _CLOCKS, strict=True)):
            return True
        if path.startswith("callbacks."):
            return not any(isinstance(leaf, Tensor) for _, leaf in islice(fields(value), 8))
        is_map_style = isinstance(holder, Dataset) and not isinstance(holder, IterableDataset)
        return is_map_style and path in self.by_steps and not rng.is_generator(value)


class Losses:
    """Compares a resumed run with what `Changes` recorded, and finds the lost values that it goes on to use.

    Attributes:
        intact: The paths that have been seen with their recorded value, as the script has loaded or set them.
    """

    def __init__(self, changes: Changes, record: dict[str, Any]) -> None:
        self.intact: set[str] = set()
        self._changes, self._attributes, self._record = changes, changes.attributes, record
        self._digests: dict[str, int] = record["digests"]
        self._wires: list[tuple[Tripwire, str, object]] = []
        self._read: dict[str, bool] = {}
        changes.known |= self._digests.keys()
        changes.by_steps |= set(record["by steps"])

    def compare(self) -> set[str]:
        """Returns the paths that have their recorded value now."""
        self.intact |= (same := set(filter(self._has, self._digests)))
        return same

    def names_of_step_results(self) -> set[str]:
        """Returns the names under which code would reach what the steps of the interrupted epoch had gathered."""
        names = set[str]()
        for path in set(self._record["by steps"]) - self.compare():
            holder, name = self._attributes.locate(path)
            is_helper = not hasattr(type(holder), "state_dict")  # A meter, say, which its own methods read.
            names |= {name, path.split(".")[-2]} if is_helper else {name}
        return names

    def watch(self, metrics: dict[str, Any]) -> None:
        """Starts to note each read of a lost value. ``metrics`` are those whose state was left out."""
        self.compare()
        paths = self._digests.keys() - self.intact - set(self._record["harmless"])
        places = {path: self._attributes.locate(path) for path in paths}
        places |= {path + _METRIC: (metric, _METRIC[1:]) for path, metric in metrics.items()}
        for path, (holder, name) in places.items():
            if holder is None or rng.is_generator(vars(holder).get(name)):
                continue
            on_read = functools.partial(self._note_read, path, isinstance(holder, Sampler))
            if wire := Tripwire.watch(holder, name, on_read):
                self._wires.append((wire, path, holder))
            else:
                on_read()

    def before_first_step(self, is_mid_epoch: bool) -> None:
        """Removes the tripwires if the run is compiled, since compiled code would take them in.

        A lost value then counts as used, unless a hook has set it by now or it is a counter.
        """
        if not self._record["compiled"]:
            return
        for wire, path, holder in self._wires:
            is_counter = path in self._record["by steps"] and type(self._attributes.value(path)) in (int, float)
            if wire.is_watching(holder) and not is_counter and (is_mid_epoch or not path.endswith(_METRIC)):
                self._note_read(path, is_sampler=False)
        self.close()

    def differences(self) -> list[str]:
        """Returns notes on the lost values that were read since the last call.

        A cache that was empty and is filled as before does not count.
        """
        if not self._read:
            return []
        read, self._read = self._read, {}
        lost = sorted(path for path, was_empty in read.items() if not (was_empty and self._has(path)))
        names = [path for path in lost if not path.endswith(_METRIC)]
        metrics = [path.removesuffix(_METRIC) for path in lost if path.endswith(_METRIC)]
        return [
            *(
                [f"the run uses {listed(names)}, which it had changed and the checkpoint does not hold"]
                if names
                else []
            ),
            *(
                [f"the metric {listed(metrics)} starts empty: it keeps samples, or is too large to save"]
                if metrics
                else []
            ),
        ]

    def set_up_without_hook(self, values: dict[str, Any], model: LightningModule) -> None:
        """Gives attributes and ``requires_grad`` the values that a hook which is left out had given them."""
        intact = self.compare()
        for path, value in values.items():
            holder, name = self._attributes.locate(path)
            if holder is not None and path not in intact:
                attributes.storage_of(holder, name)[name] = value
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(self._record["trained"].get(name, parameter.requires_grad))

    def close(self) -> None:
        while self._wires:
            wire, _, holder = self._wires.pop()
            wire.forget(holder)

    @contextmanager
    def comparing_frozen(self, model: LightningModule, differences: list[str]) -> Iterator[None]:
        """Reports the parameters that an epoch's first hooks leave frozen or trained, unlike in the saved run."""
        if not (flags := self._record["trained"]):
            yield
            return
        with _Freezing() as freezing:
            yield
        now = dict(model.named_parameters(remove_duplicate=False))
        other = [n for n in flags if n in now and now[n].requires_grad != flags[n] and id(now[n]) not in freezing.ids]
        if other:
            was, is_now = ("trained", "frozen") if flags[other[0]] else ("frozen", "trained")
            differences.append(f"{listed(other, 3)} had become {was} during the run, and is {is_now} again")
        if gone := [name for name in flags if name not in now]:
            differences.append(f"the run had added {listed(gone, 3)} to the model, as pruning does, and that is gone")

    def _note_read(self, path: str, is_sampler: bool) -> None:
        has_state = any(other.startswith(f"{path}.") for other in self._digests)
        self._read[path] = not (is_sampler or has_state) and is_empty(self._attributes.value(path))

    def _has(self, path: str) -> bool:
        return self._attributes.locate(path)[0] is not None and self._attributes.digest(path) == self._digests.get(path)


class _Freezing(TorchFunctionMode):
    """Collects the tensors whose ``requires_grad`` is set, even to what it was."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            self.ids.add(id(args[0]))
        return func(*args, **kwargs or {})


def is_empty(value: Any) -> bool:
    """Tells whether it is what a program writes for "nothing yet"."""
    return value is MISSING or value is None or (type(value) in (bool, int, float, *CONTAINERS) and not value)


def callbacks_by_path(trainer: Trainer) -> dict[str, Any]:
    """Returns the callbacks by class name, since the resumed script may have them in other positions."""
    found: dict[str, Any] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        path = f"callbacks.{type(callback).__name__}"
        while path in found:
            path += "'"
        found[path] = callback
    return found


@functools.cache
def _lightnings_names() -> frozenset[str]:
    return frozenset({*vars(LightningModule()), *vars(LightningDataModule())})
