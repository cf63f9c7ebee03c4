from collections.abc import Sequence, Sized
from itertools import islice

import torch
from torch.utils.data import DistributedSampler, Subset, TensorDataset

from lightning_safe.batches.shapes import is_dense_on_cpu
from lightning_safe.checks.base import BuiltinCheck, BuiltinRun
from lightning_safe.distributed.store import digest
from lightning_safe.findings import Finding

_MOST_INDICES = 2**16
_LARGEST_SUMMED = 2**24


class DataSplit(BuiltinCheck):
    """Warns if the ranks have split the same data into training and validation in different ways."""

    name = "data-split"
    _compared = False

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.stage == "fit" and run.group is not None

    def on_epoch_start(self) -> None:
        if self._compared:
            return
        self._compared = True
        held_out = [getattr(loader, "dataset", None) for loader in self.run.validation_loaders()]
        for number, loader in enumerate(self.run.loaders()):
            # With any other sampler, the user is dividing the data between ranks on purpose.
            sampler = getattr(loader, "sampler", None)
            if not isinstance(sampler, DistributedSampler) or sampler.num_replicas != self.run.world_size:
                continue
            whole, part = _fingerprints(loader.dataset, held_out)
            if whole and self.run.peers.first(f"split/{number}/{whole}", part) != part:
                self.run.report.warn(_SPLIT_DIFFERS)


_SPLIT_DIFFERS = Finding(
    "split-differs",
    "the ranks have split the same data in different ways, so what one holds out another trains on.",
    evidence="their training sets are different parts of the same data.",
    fix="seed the split: random_split(..., generator=torch.Generator().manual_seed(0)), or random_state=0; or call "
    "seed_everything first.",
)


def _fingerprints(train: object, validation: Sequence[object]) -> tuple[str, str]:
    """One for the data before the split, and one for the training part. No dataset is asked for an item."""
    if isinstance(train, Subset) and isinstance(train.dataset, Sized):
        # The order does not matter, but sorting millions of indices would delay the first step.
        keys = [key.tolist() if hasattr(key, "tolist") else key for key in islice(train.indices, _MOST_INDICES)]
        if set(map(type, keys)) in ({int}, {str}):  # Other keys may print with their address.
            ordered = keys if len(train) > _MOST_INDICES else sorted(keys)
            return f"{len(train)} of {len(train.dataset)}", digest(str(ordered))
    parts = [_sum_of_bits(dataset) for dataset in (train, *validation)]
    if len(parts) > 1 and None not in parts:
        return digest(str(sum(filter(None, parts)))), str(parts[0])
    return "", ""


def _sum_of_bits(dataset: object) -> int | None:
    """Exact, and the same however the rows are ordered or divided."""
    if not isinstance(dataset, TensorDataset) or not is_dense_on_cpu(rows := dataset.tensors[0]):
        return None
    whole_numbers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}.get(rows.element_size())
    if whole_numbers is None or not 0 < rows.numel() <= _LARGEST_SUMMED:
        return None
    return int(rows.detach().flatten().contiguous().view(whole_numbers).sum(dtype=torch.int64))
