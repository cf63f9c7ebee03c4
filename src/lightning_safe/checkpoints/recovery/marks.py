"""Keeps what a step changes before it updates the weights, so that a run that fails can be saved as it was."""

import enum
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_safe.checkpoints.recovery import internals
from lightning_safe.checkpoints.resume import attributes, loaders, metric_internals
from lightning_safe.checkpoints.resume.recorder import Phase, Recorder
from lightning_safe.core import rng, torch_internals
from lightning_safe.core.builtin import is_power_of_two
from lightning_safe.core.tensors import is_dense, is_plain
from lightning_safe.core.usercode import inherits
from lightning_safe.findings import listed
from lightning_safe.host import loop_internals

# These keep a mark cheap. What a step changes beyond them is named at the resume.
_LARGEST, _MOST_BYTES, _MOST_PLACES, _MOST_GENERATORS = 2**14, 2**19, 512, 8
_WITNESSES = 7
Place = tuple[dict[str, Any], str]


class Moment(enum.IntEnum):
    """Where a mark is taken. After one batch they come in this order."""

    BATCH_END, VALIDATION, EPOCH_END, AFTER_EPOCH, STEP = range(5)


class Kept(NamedTuple):
    """Lists what goes into a mark.

    Attributes:
        dicts: Those that are small enough to copy whole, such as Lightning's counters.
        tensors: In groups that can be stacked.
        witnesses: A few parameters, whose versions or values show whether the weights have changed.
        too_large: Each buffer that is left out, by name, with its place, identity and version.
    """

    dicts: list[dict[Any, Any]]
    numbers: list[Place]
    tensors: list[list[Place]]
    generators: dict[str, Any]
    witnesses: list[Tensor]
    too_large: dict[str, tuple[Place, object]]


class Mark(NamedTuple):
    """Holds the values that `Kept` lists, at one moment. ``place`` is the same on every rank."""

    place: tuple[int, Moment]
    phase: Phase
    updates: int
    kept: Kept
    dicts: list[dict[Any, Any]]
    numbers: list[Any]
    tensors: list[Tensor]
    random: rng.Snapshot
    weights: list[Any]


class Marks:
    """Takes one rank's marks. It keeps the latest few, since another rank may fail while this one is ahead."""

    def __init__(self, recorder: Recorder) -> None:
        self.latest: deque[Mark] = deque(maxlen=len(Moment))
        self._recorder, self._trainer = recorder, recorder.trainer
        self._progress = recorder.trainer.fit_loop.epoch_loop.batch_progress
        self._is_automatic = recorder.trainer.lightning_module.automatic_optimization
        self._results = metric_internals.training_results(recorder.trainer)
        self._versions: dict[str, object] = {}
        self._kept, self._count, self._logged = self._list(), 0, len(self._results)

    def take(self, moment: Moment, phase: Phase, updates: int) -> None:
        self._count += 1
        if is_power_of_two(self._count) or len(self._results) != self._logged:
            self._kept, self._logged = self._list(), len(self._results)
        try:
            tensors = self._copy() if self._kept.tensors else []
        except (KeyError, RuntimeError, TypeError):  # An attribute has gone, or holds something else now.
            self._kept = self._list()
            tensors = self._copy()
        kept, place = self._kept, (self._progress.total.ready, moment)
        weights = self._traces(kept.witnesses, moment)
        dicts, numbers = list(map(dict.copy, kept.dicts)), [store.get(name) for store, name in kept.numbers]
        random = rng.capture(kept.generators)
        self.latest.append(Mark(place, phase, updates, kept, dicts, numbers, tensors, random, weights))

    def has_same_weights(self, mark: Mark) -> bool:
        pairs = zip(mark.weights, self._traces(mark.kept.witnesses, mark.place[1]), strict=True)
        return all(old.cpu().equal(new.cpu()) if isinstance(old, Tensor) else old == new for old, new in pairs)

    def skips_batches(self, mark: Mark) -> int:
        """Returns how many batches a resume must leave out. A loader's own state cannot be turned back."""
        is_stateful = any(map(loaders.is_stateful, loop_internals.training_loaders(self._trainer)))
        return self._trainer.accumulate_grad_batches if is_stateful and mark.place[1] is Moment.STEP else 0

    @contextmanager
    def rewound(self, mark: Mark, phase: Phase) -> Iterator[None]:
        """Shows the run as it was at a mark, for the block. No tensor is written, and all is put back afterwards."""
        kept = mark.kept
        values = [*zip(kept.numbers, mark.numbers, strict=True)]
        for places, tensors in zip(kept.tensors, mark.tensors, strict=True):
            values += zip(places, map(Tensor.clone, tensors.unbind()), strict=True)
        with ExitStack() as stack:
            for store, earlier in zip(kept.dicts, mark.dicts, strict=True):
                stack.callback(_fill, store, store.copy())
                _fill(store, earlier)
            for (store, name), value in (item for item in values if item[0][1] in item[0][0]):
                stack.callback(store.__setitem__, name, store[name])
                store[name] = value
            self._recorder.phase = phase
            if skipped := self.skips_batches(mark):
                loop_internals.set_count(self._progress, self._progress.current.completed + skipped)
            yield

    def state(self, mark: Mark) -> dict[str, Any]:
        """Returns this rank's resume state. Call it inside `rewound`."""
        state = self._recorder.state()
        state["random"] |= rng.to_plain(mark.random)
        if mark.place[1] is Moment.STEP:  # The loaders have moved on.
            state |= {"indices": None, "next batch": None, "fetched": state["batches"]}
        moved = [name for name, (place, version) in mark.kept.too_large.items() if _version(place) != version]
        moved += sorted(mark.random.keys() ^ self._recorder.generators.keys())
        if moved:
            state["notes"].append(f"the step that failed may have changed {listed(moved, 3)}, which we did not keep")
        if self.skips_batches(mark):
            state["notes"].append("a loader's state had moved on, so the batches of the step that failed are left out")
        return state

    def _copy(self) -> list[Tensor]:
        with torch.no_grad():
            return [torch.stack([store[name] for store, name in places]) for places in self._kept.tensors]

    def _traces(self, weights: list[Tensor], moment: Moment) -> list[Any]:
        """Returns some values of the weights, which show even a write through ``data``; in a step, their versions."""
        if moment is Moment.STEP and self._is_automatic:
            return list(map(torch_internals.version_of, weights))
        return [weight.detach()[(slice(-16, None),) * weight.dim()].clone() for weight in weights]

    def _list(self) -> Kept:
        trainer, recorder, model = self._trainer, self._recorder, self._trainer.lightning_module
        places: dict[str, Place] = {}
        for path, metric in (*recorder.metrics.items(), *self._results.items()):
            places |= {f"{path}.{name}": (vars(metric), name) for name in internals.state_names(metric)}
        for path in sorted(recorder.changes.known | recorder.changes.by_steps):
            holder, name = recorder.changes.attributes.locate(path)
            if holder is not None and not path.startswith(("loaders", "validation")):
                places[path] = attributes.storage_of(holder, name), name
        for path, layer in model.named_modules():
            buffers = torch_internals.tensor_stores(layer)[1]
            places |= {f"{path}.{name}".lstrip("."): (buffers, name) for name in buffers}
        numbers, groups, too_large, room = [], defaultdict(list), {}, _MOST_BYTES
        for count, (path, (store, name)) in enumerate(places.items()):
            if type(value := store.get(name)) in (bool, int, float) and count < _MOST_PLACES:
                numbers.append((store, name))
            elif is_dense(value) and value.numel() <= _LARGEST and count < _MOST_PLACES and room >= value.nbytes:
                room -= value.nbytes
                groups[value.dtype, value.device, value.shape].append((store, name))
            elif isinstance(value, Tensor) and not path.startswith(("model.", "callbacks.")):
                too_large[path] = (store, name), self._versions.setdefault(path, _version((store, name)))
        counters = (self._progress, trainer.fit_loop.epoch_progress)
        owners: list[object] = [*counters, *(tracker for one in counters for tracker in (one.total, one.current))]
        owners += [config.scheduler for config in trainer.lr_scheduler_configs]
        owners += [callback for callback in trainer.callbacks if inherits(callback, "EarlyStopping")]  # type: ignore[attr-defined]
        rates = islice((group for optimizer in trainer.optimizers for group in optimizer.param_groups), 32)
        weights: list[Tensor] = list(filter(is_plain, model.parameters()))
        return Kept(
            [*map(vars, owners), *rates, *recorder.progress_dicts()],
            numbers,
            list(groups.values()),
            dict(islice(recorder.generators.items(), _MOST_GENERATORS)),
            [*weights[:: len(weights) // _WITNESSES + 1], *weights[-1:]],
            too_large,
        )


def _version(place: Place) -> object:
    value = place[0].get(place[1])
    return id(value), isinstance(value, Tensor) and torch_internals.version_of(value)


def _fill(store: dict[Any, Any], values: dict[Any, Any]) -> None:
    """Gives a dict these contents. It is never empty meanwhile, since other threads read Lightning's counters."""
    for key in store.keys() - values.keys():
        del store[key]
    store.update(values)
