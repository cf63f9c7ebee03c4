"""Keeps what a step changes before it updates the weights, so that a run that fails can be saved as it was."""

import enum
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple, TypeGuard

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
_WITNESSES = 31
Place = tuple[dict[str, Any], str]


class Moment(enum.IntEnum):
    """Where a mark is taken. After one batch they come in this order."""

    BATCH_END, VALIDATION, EPOCH_END, AFTER_EPOCH, STEP = range(5)


class Kept(NamedTuple):
    """Lists what goes into a mark.

    Attributes:
        dicts: Those that are small enough to copy whole, such as Lightning's counters.
        tensors: In groups that can be stacked.
        logged: The keys of the values that have been logged.
    """

    dicts: list[dict[Any, Any]]
    numbers: list[Place]
    tensors: list[list[Place]]
    generators: dict[str, Any]
    logged: set[str]
    witnesses: "_Witnesses"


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
    weights: Tensor | None


class Marks:
    """Takes one rank's marks. It keeps the latest few, since another rank may fail while this one is ahead."""

    def __init__(self, recorder: Recorder) -> None:
        self.latest: deque[Mark] = deque(maxlen=len(Moment))
        self._recorder, self._trainer = recorder, recorder.trainer
        self._progress = recorder.trainer.fit_loop.epoch_loop.batch_progress
        self._results = metric_internals.training_results(recorder.trainer)
        # Each tensor that is not kept, with its trace from before the first mark.
        self._left_out: dict[str, tuple[Place, object]] = {}
        self._count = 0
        self._kept: Kept  # The first mark lists it.

    def take(self, moment: Moment, phase: Phase, updates: int) -> None:
        self._count += 1
        is_new_epoch = moment is Moment.STEP and not self._progress.current.ready  # Its hooks may replace any part.
        if is_new_epoch or is_power_of_two(self._count) or len(self._results) != len(self._kept.logged):
            self._kept = self._list()
        try:
            tensors = self._copy() if self._kept.tensors else []
        except (KeyError, RuntimeError, TypeError):  # An attribute has gone, or holds something else now.
            self._kept = self._list()
            tensors = self._copy()
        kept, place = self._kept, (self._progress.total.ready, moment)
        weights = kept.witnesses.read()
        dicts, numbers = list(map(dict.copy, kept.dicts)), [store.get(name) for store, name in kept.numbers]
        random = rng.capture(kept.generators)
        self.latest.append(Mark(place, phase, updates, kept, dicts, numbers, tensors, random, weights))

    @property
    def has_fetched(self) -> bool:
        """Tells whether the loaders may have moved on since a mark."""
        return self.latest[-1].place[1] is Moment.STEP

    def has_same_weights(self, mark: Mark) -> bool:
        now = mark.kept.witnesses.read()
        return now is None or mark.weights is None or now.cpu().equal(mark.weights.cpu())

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
        if self.has_fetched:
            state |= {"indices": None, "next batch": None, "fetched": state["batches"]}
        for key in self._results.keys() - mark.kept.logged:
            state["logged"].pop(key, None)
        moved = [name for name, (place, version) in self._left_out.items() if _trace(place) != version]
        moved += sorted(mark.random.keys() ^ self._recorder.generators.keys())
        if moved:
            state["notes"].append(f"the step that failed may have changed {listed(moved, 3)}, which we did not keep")
        if self.skips_batches(mark):
            state["notes"].append("a loader's state had moved on, so the batches of the step that failed are left out")
        return state

    def _copy(self) -> list[Tensor]:
        groups = [[store[name] for store, name in places] for places in self._kept.tensors]
        if not all(all(map(Tensor.data_ptr, group)) for group in groups):
            raise RuntimeError("a tensor's memory has been freed")
        with torch.no_grad():
            return list(map(torch.stack, groups))

    def _list(self) -> Kept:
        trainer, recorder, model = self._trainer, self._recorder, self._trainer.lightning_module
        places, fixed = dict[str, Place](), set[str]()
        for path, metric in (*recorder.metrics.items(), *self._results.items()):
            places |= {f"{path}.{name}": (vars(metric), name) for name in internals.state_names(metric)}
        for path, layer in model.named_modules():
            buffers = torch_internals.tensor_stores(layer)[1]
            for name in buffers:
                places[key := f"{path}.{name}".lstrip(".")] = buffers, name
                fixed |= {key} if isinstance(layer, torch.jit.ScriptModule) else set()
        for path in sorted(recorder.changes.known | recorder.changes.by_steps):
            holder, name = recorder.changes.attributes.locate(path)
            if holder is not None and not path.startswith(("loaders", "validation")):
                places[f"/{path}"] = attributes.storage_of(holder, name), name  # A resume reports its loss anyway.
        numbers, groups, room = [], defaultdict(list), _MOST_BYTES
        for count, (path, (store, name)) in enumerate(places.items()):
            value, has_room = store.get(name), count < _MOST_PLACES and path not in fixed
            if type(value) in (bool, int, float) and has_room:
                numbers.append((store, name))
            elif _can_copy(value) and value.numel() <= _LARGEST and has_room and room >= value.nbytes:
                room -= value.nbytes
                groups[value.dtype, value.device, value.shape].append((store, name))
            elif isinstance(value, Tensor) and path[0] != "/" and path not in self._left_out:
                self._left_out[path] = (store, name), _trace((store, name))
        counters = (self._progress, trainer.fit_loop.epoch_progress)
        owners: list[object] = [*counters, *(tracker for one in counters for tracker in (one.total, one.current))]
        for config in trainer.lr_scheduler_configs:
            owners += [config.scheduler, *(part for _, part in torch_internals.parts_of_schedule(config.scheduler))]
        owners += [callback for callback in trainer.callbacks if inherits(callback, "EarlyStopping")]  # type: ignore[attr-defined]
        rates = islice((group for optimizer in trainer.optimizers for group in optimizer.param_groups), 32)
        generators = dict(islice(recorder.generators.items(), _MOST_GENERATORS))
        dicts = [*map(vars, owners), *rates, *recorder.progress_dicts()]
        return Kept(dicts, numbers, list(groups.values()), generators, set(self._results), _Witnesses(model))


class _Witnesses:
    """Reads some values of a few parameters in one call. Unlike a version, they show a write through ``data``."""

    def __init__(self, model: torch.nn.Module) -> None:
        weights = list(filter(is_plain, model.parameters()))
        self._weights = [*weights[:: len(weights) // _WITNESSES + 1], *weights[-1:]]
        self._addresses, self._views = list[int](), list[Tensor]()

    def read(self) -> Tensor | None:
        if (addresses := list(map(Tensor.data_ptr, self._weights))) != self._addresses:
            weights = [weight.detach() for weight in self._weights if _can_copy(weight) and all(weight.stride())]
            self._views = [w.as_strided((min(w.numel(), 256),), (1,)) for w in weights if w.device == weights[0].device]
            self._addresses = addresses
        return torch.cat(self._views) if self._views else None


def _can_copy(value: object) -> TypeGuard[Tensor]:
    return is_dense(value) and not value.is_quantized and bool(value.data_ptr())


def _trace(place: Place) -> object:
    value = place[0].get(place[1])
    version = isinstance(value, Tensor) and torch_internals.version_of(value)
    return version, _can_copy(value) and attributes.digest(value)


def _fill(store: dict[Any, Any], values: dict[Any, Any]) -> None:
    """Gives a dict these contents. It is never empty meanwhile, since other threads read Lightning's counters."""
    for key in store.keys() - values.keys():
        del store[key]
    store.update(values)
