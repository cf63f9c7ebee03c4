"""Predicts on any number of ranks, and returns what one device would."""

import copy
import io
import math
import pickle
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import cloudpickle
import torch.distributed as dist
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_safe.batches.checksum import checksum_of
from lightning_safe.core import scoped
from lightning_safe.core.patches import Patches
from lightning_safe.core.private import missing
from lightning_safe.core.usercode import inherits
from lightning_safe.distributed.store import digest
from lightning_safe.evaluation import effects, internals
from lightning_safe.evaluation.evidence import COMMUNICATES
from lightning_safe.evaluation.shares import sampler_of, undivided
from lightning_safe.findings import ArgumentError, Finding, LightningSafeError
from lightning_safe.host.internals import has_process_launcher, no_distributed_sampler, reporter_for
from lightning_safe.host.namespaces import home_of
from lightning_safe.host.run import SHARDING

_DOUBT = Finding(
    "predictions-may-repeat",
    "the ranks have read different batches from a loader that predict() cannot divide, so it returns all of them. If "
    "every rank reads the same samples and adds its own noise, each row comes once for each rank.",
    fix="use a dataset with an index, or take this rank's share in __iter__, by torch.distributed.get_rank(). If the "
    'data is divided already, pass ignore="predictions-may-repeat".',
)


def predict(
    trainer: Trainer, model: LightningModule | None = None, dataloaders: Any = None, **arguments: Any
) -> list[Any] | None:
    """Returns what ``trainer.predict`` gives on one device: one output for each batch, in order.

    The result is on rank 0, or in the parent of forked or spawned ranks. The other ranks get ``None``.

    Args:
        arguments: Those of ``trainer.predict``, such as ``datamodule`` and ``ckpt_path``.
    """
    has_workers = has_process_launcher(trainer)
    if trainer.strategy.launcher is None and trainer.world_size == 1:
        return trainer.predict(model, dataloaders, **arguments)
    if inherits(trainer.strategy, "XLAStrategy"):
        fix = "use one device, or trainer.predict with a BasePredictionWriter."
        raise ArgumentError(Finding("invalid-argument", "predict() cannot collect from several XLA devices.", fix=fix))
    if gone := missing(internals.PREDICTION_NAMES, home_of(trainer)):
        fix = "upgrade lightning-safe, or predict on one device."
        raise LightningSafeError(Finding("check-unavailable", "predict() cannot run.", evidence=gone, fix=fix))
    with tempfile.TemporaryDirectory() as folder, no_distributed_sampler(trainer) as divides:
        collector = _Collector(Path(folder, "outputs") if has_workers else None, divides)
        trainer.callbacks.append(collector)  # type: ignore[attr-defined]
        try:
            trainer.predict(model, dataloaders, **{**arguments, "return_predictions": False})
        finally:
            collector.patches.remove()
            trainer.callbacks[:] = [one for one in trainer.callbacks if one is not collector]  # type: ignore[attr-defined]
        outputs = collector.result()
    return None if not outputs else outputs[0] if len(outputs) == 1 else outputs


class _Collector(Callback):
    """Deals one device's batches to the ranks in turn, and brings their outputs to rank 0.

    It is a callback so that it reaches spawned ranks.

    Args:
        file: Takes the outputs on to the parent. Lightning's own way hangs on a large result.
        divides: The Trainer was asked to divide the loaders. If not, the user's may be divided already.
    """

    def __init__(self, file: Path | None, divides: bool) -> None:
        self.patches, self._file, self._divides = Patches(), file, divides
        self._outputs: list[list[Any]] = []
        self._counts: dict[int, int] = {}  # How many batches each dealt loader has in all.
        self._marks: dict[int, int] = {}  # For each other loader, a checksum of this rank's batches.
        self._can_deal: list[bool] = []

    def result(self) -> list[list[Any]]:
        if self._file is not None and self._file.exists():
            with self._file.open("rb") as file:
                self._outputs = [[] for _ in range(pickle.load(file))]
                while file.peek(1):
                    self._outputs[pickle.load(file)].append(pickle.load(file))
        return self._outputs

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, loop = trainer, trainer.predict_loop
        sampling = trainer.distributed_sampler_kwargs or {}  # Under tensor parallelism, several ranks have one share.
        self._share, self._shares = sampling.get("rank", 0), sampling.get("num_replicas", 1)
        internals.keep_predictions(loop)
        self.patches.around(trainer.strategy, "process_dataloader", self._undivided)
        self.patches.after(loop, "setup_data", self._deal)
        self.patches.around(loop, internals.STEP_ARGUMENTS, self._with_index_of_one_device)
        self.patches.before(trainer.strategy, "batch_to_device", self._mark, with_arguments=True)
        self.patches.around(loop, "run", self._collect)

    def _undivided(self, proceed: Callable[[Any], Any], loader: Any) -> Any:
        """Has a DistributedSampler of the user's give all samples, and notes whether the loader can be dealt."""
        can_deal = self._divides and isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if (sampler := sampler_of(loader)) is not None:
            owner, name = internals.index_source(loader)
            whole = undivided(sampler, sampler.dataset, len(sampler.dataset))  # type: ignore[arg-type]
            self.patches.enter(scoped.attribute(owner if name == "sampler" else getattr(owner, name), "sampler", whole))
        self._can_deal.append(can_deal or sampler is not None)
        return proceed(loader)

    def _deal(self) -> None:
        loop, strategy = self._trainer.predict_loop, self._trainer.strategy
        for number, loader in compress(enumerate(internals.prediction_loaders(loop)), self._can_deal):
            owner, name = internals.index_source(loader)
            count, source = loop.max_batches[number], getattr(owner, name)
            own = list(map(copy.copy, islice(source, None if math.isinf(count) else int(count))))
            # A sampler of the user's may have divided the samples already.
            sampler = sampler_of(loader)
            is_usual = (name == "sampler" or type(source) is BatchSampler) and (
                sampler is None or internals.is_usual(sampler)
            )
            indices = own if name == "sampler" else chain(*own)
            if is_usual or len(set(_from_all_ranks(digest(str(sorted(map(repr, indices))))))) == 1:
                batches = strategy.broadcast(own)  # Rank 0's order holds, since a sampler may shuffle.
                own, self._counts[number] = batches[self._share :: self._shares], len(batches)
                if inherits(strategy, *SHARDING):  # Each step needs every rank.
                    own += (batches * self._shares)[: math.ceil(len(batches) / self._shares) - len(own)]
            self.patches.enter(scoped.attribute(owner, name, own))
            # Lightning skips the hooks of a rank that it knows to have no batch. The others may need it there.
            loop.max_batches[number] = len(own) or (math.inf if count and self._hooks_communicate() else 0)

    def _hooks_communicate(self) -> bool:
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]  # type: ignore[attr-defined]
        hooks = (getattr(owner, name) for owner in owners for name in dir(Callback) if name.startswith("on_predict"))
        names = effects.read(hooks, owners).names
        return "barrier" in names or any(map(COMMUNICATES.search, names))

    def _with_index_of_one_device(self, proceed: Callable[..., Any], keywords: dict[str, Any], *args: Any) -> Any:
        if keywords.get("dataloader_idx", 0) in self._counts:
            (keywords := keywords.copy())["batch_idx"] = keywords["batch_idx"] * self._shares + self._share
        return proceed(keywords, *args)

    def _mark(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> None:
        if dataloader_idx not in self._counts:
            own = str(checksum.value).encode() if (checksum := checksum_of(batch)) else _dumps(batch)
            self._marks[dataloader_idx] = zlib.crc32(own, self._marks.get(dataloader_idx, 0))

    def _collect(self, run: Callable[[], object]) -> None:
        run()
        loop, rank = self._trainer.predict_loop, dist.get_rank()
        for number in (number for number, count in self._counts.items() if count):
            loop.max_batches[number] = loop.max_batches[number] or math.inf  # The loader is not an empty one.
        own, loaders = internals.take_predictions(loop), internals.prediction_loaders(loop)
        self._marks = {number: mark for number, mark in self._marks.items() if not _asks_for_rank(loaders[number])}
        marks = [self._marks.get(number, self._share) for number in range(len(own))]
        notes = _from_all_ranks(list(zip(marks, map(len, own), strict=True)))
        for number in self._marks if rank == 0 else ():
            read = {pair for note in notes for pair in note[number : number + 1]}
            if len(read) > len({batches for _, batches in read}) == 1:  # Equally many, and perhaps the same with noise.
                reporter_for(self._trainer).warn(_DOUBT)
        count = max(map(len, notes))
        arriving = ((number, output) for number in range(count) for output in self._in_order(number, own, notes))
        if rank == 0 and self._file is not None:
            with self._file.open("wb") as file:
                pickle.dump(count, file)
                file.writelines(part for number, output in arriving for part in (pickle.dumps(number), _dumps(output)))
        else:
            self._outputs = [[] for _ in range(count * (rank == 0))]
            for number, output in arriving:
                self._outputs[number].append(output)

    def _in_order(self, number: int, own: list[list[Any]], notes: list[Any]) -> Iterator[Any]:
        """Yields a loader's outputs on rank 0. They travel one by one, and the sender lets go of each."""
        sources: dict[int, tuple[int, int]] = {}  # Of ranks that have had the same data, the first.
        for rank, note in enumerate(notes):
            for mark, count in note[number : number + 1]:
                sources.setdefault(mark, (rank, count))
        turns = sorted((index, rank) for rank, count in sources.values() for index in range(count))
        for index, source in turns[: self._counts.get(number)]:
            parcel = [None]
            if source == dist.get_rank():
                output, own[number][index] = own[number][index], None
                if source == 0:
                    yield output
                else:
                    dist.send_object_list([_dumps(output)], 0)
            elif dist.get_rank() == 0:
                dist.recv_object_list(parcel, source)
                yield pickle.loads(parcel.pop())  # type: ignore[arg-type]


def _asks_for_rank(loader: object) -> bool:
    """Tells whether a stream or a sampler takes its share by itself."""
    parts = [getattr(loader, name, None) for name in ("dataset", "sampler")]
    names = effects.read([getattr(part, "__iter__", None) for part in parts], parts).names
    return not names.isdisjoint(["rank", "global_rank", "get_rank"])


def _from_all_ranks(value: object) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class _Pickler(cloudpickle.Pickler):
    """Sends a class of the script as the receiver's own class of that name, where cloudpickle would send a copy."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value:
            return NotImplemented
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and value.__base__ is not None:
            return _own_class, (value.__base__, value.__qualname__, cloudpickle.dumps(value))
        return reduced


def _own_class(base: type, name: str, copied: bytes) -> Any:
    classes: list[type] = type.__subclasses__(base)
    found = [cls for cls in classes if cls.__qualname__ == name]
    return found[-1] if found else pickle.loads(copied)


def _dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
