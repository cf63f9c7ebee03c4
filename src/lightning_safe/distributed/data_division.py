"""Checks how the data is divided: between training and validation, and between the ranks."""

import json
import math
from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from lightning_safe.batches.checksum import checksum_of
from lightning_safe.batches.shapes import is_array, is_dense_on_cpu
from lightning_safe.core import tensors, torch_internals
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, DataFacts, RankFacts
from lightning_safe.core.samples import name_of
from lightning_safe.distributed.flight_recorder import operations_started, sizes_sent
from lightning_safe.distributed.store import digest
from lightning_safe.findings import Finding

_MOST_TRAINED, _MOST_HELD_OUT = 2**20, 2**12
_FEWEST_HELD_OUT = 8
_KNOWN_SAMPLERS = (data.SequentialSampler, data.RandomSampler, DistributedSampler, SubsetRandomSampler)
_LARGEST_SUMMED = 2**24
# Two dataset objects may hold other samples, whose indices then meet by chance.
_BEYOND_CHANCE = 5
# Ranks may well begin alike, as with a few batches for calibration.
_BATCHES_COMPARED = 8


class DataSplit(BuiltinCheck):
    """Warns if the ranks have split the same data into training and validation in different ways."""

    name = "data-split"
    needs = (DataFacts,)
    fit_only = True
    _compared = False

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None

    def on_epoch_start(self) -> None:
        """Compares the splits once, without asking a dataset for an item or for its length."""
        if self._compared or not (loaders := self.run.validation_loaders()):
            return
        self._compared = True
        held_out = [getattr(loader, "dataset", None) for loader in loaders]
        for number, loader in enumerate(self.run.loaders()):
            # With any other sampler, the user is dividing the data between ranks on purpose.
            sampler = getattr(loader, "sampler", None)
            if not isinstance(sampler, DistributedSampler) or sampler.num_replicas != self.run.world_size:
                continue
            compare = self._compare_indices if isinstance(loader.dataset, Subset) else self._compare_sums
            if evidence := compare(f"split/{number}", loader.dataset, held_out):
                self.run.report.warn(
                    Finding(
                        "split-differs",
                        "the ranks have split the same data in different ways, so what one holds out another trains "
                        "on.",
                        evidence=evidence,
                        fix="seed the split: random_split(..., generator=torch.Generator().manual_seed(0)), or "
                        "random_state=0; or call seed_everything first.",
                    )
                )

    def _compare_indices(self, topic: str, train: Any, held_out: list[Any]) -> str:
        """Looks for another rank's held-out rows in this training set. Sets that merely differ may be subsamples."""
        for number, part in enumerate(held_out):
            if not isinstance(part, Subset) or not (own := _keys(part, _MOST_HELD_OUT)):
                continue
            if not set(own).isdisjoint(trained := _keys(train, _MOST_TRAINED)):
                continue  # They are no split of one dataset.
            posted = self.run.peers.first(
                f"{topic}/{number}/{_sum_of_bits(train.dataset)}", json.dumps([self.run.rank, own])
            )
            rank, theirs = json.loads(posted)
            shared = len(set(theirs).intersection(trained))
            if shared >= (1 if part.dataset is train.dataset else _BEYOND_CHANCE):
                return f"rank {self.run.rank} trains on {shared} of {len(theirs)} samples that rank {rank} holds out."
        return ""

    def _compare_sums(self, topic: str, train: Any, held_out: list[Any]) -> str:
        parts = [_sum_of_bits(dataset) for dataset in (train, *held_out)]
        if None in parts:
            return ""
        whole, own = digest(str(sum(filter(None, parts)))), str(parts[0])
        is_same = self.run.peers.first(f"{topic}/{whole}", own) == own
        return "" if is_same else "their training sets differ, and with the validation sets they make the same data."


class DataOverlap(BuiltinCheck):
    """Warns if training and validation have some of their samples of one dataset in common."""

    name = "data-overlap"
    needs = (DataFacts,)
    fit_only = True
    _compared = False

    def on_epoch_start(self) -> None:
        if self._compared or not (loaders := self.run.validation_loaders()):
            return
        self._compared = True
        for source, keys in filter(None, (_rows(loader, _MOST_HELD_OUT) for loader in loaders)):
            parts = [
                rows[1] for loader in self.run.loaders() if keys and (rows := _rows(loader, _MOST_TRAINED, source))
            ]
            if not keys or len(parts) != 1 or len(parts[0] or ()) == _MOST_TRAINED:
                continue  # A second training loader may be a pool of samples whose labels are not used.
            held_out, trained = set(keys), set(keys if parts[0] is None else parts[0])
            # A program may score its training set on purpose: all of it, its start, a few samples, or beside another.
            is_split = len(loaders) == 1 and len(keys) >= _FEWEST_HELD_OUT and keys != list(range(len(keys)))
            is_meant = (trained <= held_out and None not in parts) or (held_out <= trained and not is_split)
            if (shared := held_out & trained) and not is_meant:
                self.run.report.warn(
                    Finding(
                        "split-overlaps",
                        f"training and validation overlap: of {len(held_out)} validation samples, {len(shared)} are "
                        "also trained on.",
                        evidence=f"confirmed: both have the sample {next(iter(shared))!r} of one {name_of(source)}.",
                        fix="take both from one split, such as one call of random_split.",
                    )
                )


def _rows(loader: Any, most: int, of: object = None) -> tuple[object, list[Any] | None] | None:
    """Returns the dataset behind a loader, and the first indices that it takes: ``None`` if it takes all."""
    batches = getattr(loader, "batch_sampler", None)
    sampler, dataset = getattr(batches, "sampler", None), getattr(loader, "dataset", None)
    if type(batches) is not data.BatchSampler or type(sampler) not in _KNOWN_SAMPLERS:
        return None
    keys = _keys(sampler, most) if type(sampler) is SubsetRandomSampler else None
    while type(dataset) is Subset:
        outer = _keys(dataset, most if keys is None else _MOST_TRAINED)
        keys = outer if keys is None else [outer[key] for key in keys if type(key) is int and key < len(outer)]
        dataset = dataset.dataset
    return (dataset, keys) if of is None or dataset is of else None


def _keys(subset: Any, most: int) -> list[Any]:
    """Returns a subset's first indices, if they are plain numbers or strings in a plain container."""
    indices: Any = subset.indices
    if type(indices) in (list, tuple, range):
        keys = list(indices[:most])
        if set(map(type, keys)) <= {int, str}:
            return keys
        keys = [key.tolist() if hasattr(key, "tolist") else key for key in keys]
    else:
        keys = indices[:most].tolist() if is_array(indices) or is_dense_on_cpu(indices) else []
    return keys if set(map(type, keys)) <= {int, str} else []


def _sum_of_bits(dataset: object) -> int | None:
    """Returns a checksum that is the same however the rows are ordered or divided."""
    if not isinstance(dataset, TensorDataset) or not is_dense_on_cpu(rows := dataset.tensors[0]):
        return None
    whole_numbers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}.get(rows.element_size())
    if whole_numbers is None or not 0 < rows.numel() <= _LARGEST_SUMMED:
        return None
    return int(rows.detach().flatten().contiguous().view(whole_numbers).sum(dtype=torch.int64))


class StreamShards(BuiltinCheck):
    """Warns if a stream, or a loader without a distributed sampler, has every rank train on the same batches."""

    name = "stream-shards"
    needs = (DataFacts, RankFacts, *torch_internals.COLLECTIVE_NAMES)
    fit_only = True

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._checksums: list[int] | None = []
        self._losses: list[Tensor] = []
        self._has_samples = False
        self._operations = 0

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None and run.splits_data

    def on_epoch_start(self) -> None:
        if self._checksums is not None and all(map(_is_divided, self.run.loaders())):
            self._checksums = None

    def on_batch(self, batch: object) -> None:
        if self._checksums is None:
            return self.sleep()
        if self.run.position().loop != "training":
            return
        if len(self._checksums) == _BATCHES_COMPARED:
            return self.on_epoch_end()
        if (checksum := checksum_of(batch)) is None:
            self._checksums, self._losses = None, []
            return
        if not self._checksums:
            self._operations = operations_started()
        self._checksums.append(checksum.value)
        self._has_samples |= checksum.has_samples

    def before_backward(self, loss: Tensor) -> None:
        """Keeps the loss, which differs if a rank takes its own share of the batch in a hook or in the step."""
        if self._checksums and tensors.is_plain(loss) and loss.numel() == 1 and not tensors.is_capturing(loss.device):
            self._losses.append(loss.detach().clone())

    def on_epoch_end(self) -> None:
        """Reports this rank's batches and losses. Only the last rank to do so can find that all agree."""
        checksums, kept, self._checksums, self._losses = self._checksums, self._losses, None, []
        # One batch again and again is a placeholder, as where the step makes its own data.
        if not (checksums and kept and self._has_samples) or len(set(checksums)) < min(2, len(checksums)):
            return
        losses = tensors.numbers(kept)
        if self.run.peers.count(f"stream/{digest(str([checksums, losses]))}") < self.run.world_size:
            return
        # Ranks that gather each other's shares, as for a contrastive loss, also come to one loss.
        if not any(loss and math.isfinite(loss) for loss in losses) or sizes_sent(self._operations):
            return
        evidence = f"the first {len(checksums)} training batch(es), and their losses, were identical on every rank."
        if any(map(_is_stream, self.run.loaders())):
            finding = Finding(
                "unsharded-stream",
                "every rank has trained on the same data: Lightning cannot divide an iterable dataset between them.",
                evidence=evidence,
                fix="in __iter__, yield only this rank's share, of the same size on every rank: "
                "itertools.islice(items, rank, count - count % world_size, world_size).",
            )
        else:
            finding = Finding(
                "same-data-on-ranks",
                "every rank has trained on the same data, as the loader has no sampler that divides it between them.",
                evidence=evidence,
                fix="leave use_distributed_sampler on, or give the loader a DistributedSampler.",
            )
        self.run.report.warn(finding)


def _is_divided(loader: object) -> bool:
    return isinstance(getattr(loader, "sampler", None), DistributedSampler)


def _is_stream(loader: object) -> bool:
    """Tells whether Lightning cannot divide a loader. It divides only a DataLoader with an indexed dataset."""
    source = loader.dataset if isinstance(loader, DataLoader) else loader
    return isinstance(source, IterableDataset) or not isinstance(loader, Sized)
