"""Data that is the same on every rank where it should differ, or differs where it should be the same.

Ranks compare fingerprints through the store, so none of them waits, and no dataset is asked for an item.
"""

import hashlib
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

from lightning_safe.batches import fields
from lightning_safe.distributed.board import Board, digest
from lightning_safe.findings import Finding

_BATCHES_COMPARED = 3
_SAMPLED = 2**12
_MOST_ELEMENTS = 2**16
_LARGEST_SUMMED = 2**24


def is_stream(loader: object) -> bool:
    """Lightning gives each rank its own share only of a DataLoader with an indexed dataset."""
    source = loader.dataset if isinstance(loader, DataLoader) else loader
    return isinstance(source, IterableDataset) or not isinstance(loader, Sized)


class StreamCheck:
    """Fingerprints the first training batches of a stream."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self.batches = 0
        self._hash = hashlib.blake2b()
        self._varied = False

    def add(self, batch: object) -> bool:
        """Returns whether it has seen enough."""
        for _, item in fields(batch):
            if _is_plain(item):
                sample = item.detach().flatten()[:: 1 + item.numel() // _SAMPLED].tolist()
                self._hash.update(repr(sample).encode())
                # Placeholders and step counters are alike everywhere, as in reinforcement learning.
                self._varied |= len(set(sample)) > 1 and (item.is_floating_point() or item.dim() > 1)
        self.batches += 1
        return self.batches >= _BATCHES_COMPARED

    def findings(self) -> Iterator[Finding]:
        """Only the last rank to report has any."""
        if self._varied and self.board.count(f"stream/{self._hash.hexdigest()}") == self.board.world_size:
            yield Finding(
                "unsharded-stream",
                "every rank trains on the same data: Lightning cannot divide an iterable dataset between them.",
                evidence=f"the first {self.batches} training batch(es) were identical on every rank.",
                fix="in __iter__, yield only this rank's share: itertools.islice(items, rank, None, world_size).",
            )


def _is_plain(item: object) -> bool:
    if type(item) is not Tensor:
        return False
    return item.is_cpu and item.layout == torch.strided and not (item.is_nested or item.is_quantized)


def split_differs(train: Sequence[Any], validation: Sequence[Any], board: Board) -> Iterator[Finding]:
    for number, loader in enumerate(train):
        # With any other sampler, the user is dividing the data between ranks on purpose.
        if not isinstance(getattr(loader, "sampler", None), DistributedSampler):
            continue
        if (prints := _fingerprints(loader.dataset, [getattr(other, "dataset", None) for other in validation])) is None:
            continue
        whole, part = prints
        if board.first_word(f"split/{number}/{whole}", part) != part and board.claim("split-differs"):
            yield Finding(
                "split-differs",
                "the ranks have split the same data in different ways, so what one holds out another trains on.",
                evidence="their training sets are different parts of the same data.",
                fix="seed the split: random_split(..., generator=torch.Generator().manual_seed(0)), or random_state=0; "
                "or call seed_everything first.",
            )


def _fingerprints(train: object, validation: Sequence[object]) -> tuple[str, str] | None:
    """One for the data before the split, and one for the training part."""
    if isinstance(train, Subset) and isinstance(train.dataset, Sized):
        # The order does not matter, but sorting millions of indices would delay the first step.
        indices = train.indices if len(train) > _MOST_ELEMENTS else sorted(map(int, train.indices))
        return f"{len(train)} of {len(train.dataset)}", digest(str([int(i) for i in indices[:_MOST_ELEMENTS]]))
    parts = [_sum_of_bits(dataset) for dataset in (train, *validation)]
    if len(parts) > 1 and None not in parts:
        return digest(str(sum(filter(None, parts)))), str(parts[0])
    return None


def _sum_of_bits(dataset: object) -> int | None:
    """Exact, and the same however the rows are ordered or divided."""
    if not isinstance(dataset, TensorDataset) or not _is_plain(rows := dataset.tensors[0]):
        return None
    whole_numbers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}.get(rows.element_size())
    if whole_numbers is None or not 0 < rows.numel() <= _LARGEST_SUMMED:
        return None
    return int(rows.detach().flatten().contiguous().view(whole_numbers).sum(dtype=torch.int64))
