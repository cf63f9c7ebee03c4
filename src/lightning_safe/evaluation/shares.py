"""Chooses the samples that one rank evaluates, so that the ranks together see each of them once."""

import copy
import enum
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler

from lightning_safe.evaluation import internals
from lightning_safe.host.loop_internals import unwrapped_sampler


class Division(enum.Enum):
    """How the samples are divided between the ranks."""

    STOCK = "Every n-th sample, and some again so that all ranks have equally many."
    TRIMMED = "Every n-th sample, and none again."
    DEALT = "The batches of one device, to each rank in turn."


def sampler_of(loader: object) -> DistributedSampler[Any] | None:
    """Returns the sampler that divides a loader between the ranks."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
    sampler = sampler.sampler if isinstance(sampler, Share) else sampler
    return sampler if isinstance(loader, DataLoader) and isinstance(sampler, DistributedSampler) else None


def undivided(sampler: Any, dataset: Any, count: int) -> Any:
    """Returns a copy of a DistributedSampler that gives the samples of all ranks, padded to ``count``."""
    vars(whole := copy.copy(sampler)).update(
        dataset=dataset, num_replicas=1, rank=0, num_samples=count, total_size=count
    )
    return whole


class Share:
    """Stands in for a loader's DistributedSampler during one evaluation.

    Every rank makes the same number of steps, and only its last batch can differ in size from stock's. A rank that has
    no samples left for that step gets stock's batch, which then does not count.

    Attributes:
        size: Of a full batch; 0 if a batch sampler of the user's decides.
        last, stock_last: How many samples of the last batch count, and how many it has.
        random: What ``capture`` gave before the first batch was loaded, and later before the last.
    """

    def __init__(self, loader: DataLoader[Any], division: Division, capture: Callable[[], Any]) -> None:
        self.loader, self.batches, self._capture = loader, loader.batch_sampler, capture
        self.sampler = cast(Any, sampler_of(loader))
        self.can_change = type(self.batches) is BatchSampler and self.sampler is loader.sampler
        self.size: int = getattr(self.batches, "batch_size", 1) if self.can_change or self.batches is None else 0
        self.drops_last = self.can_change and getattr(self.batches, "drop_last", False)
        is_fixed = not self.can_change or (self.drops_last and division is Division.TRIMMED)
        self.division = Division.STOCK if is_fixed else division
        # The only call of the user's `__len__`, which may draw random numbers. It replaces the sampler's own.
        self._length = len(self.sampler.dataset)
        self.samples: int = min(self._length, self.sampler.total_size)
        self.stock_steps = (math.floor if self.drops_last else math.ceil)(len(self.sampler) / (self.size or 1))
        self.steps, self.random = self.stock_steps, None
        if self.drops_last and self.division is Division.DEALT:
            self.steps = math.ceil(self.samples // self.size / self.sampler.num_replicas)
        self._stock_indices: list[Any] = []
        self.last = self.stock_last

    @property
    def repeated(self) -> int:
        """The number of samples that stock's batches give again."""
        ranks = self.sampler.num_replicas
        given = self.stock_steps * self.size * ranks if self.drops_last else math.inf
        return int(max(min(given, self.sampler.total_size) - self.samples, 0))

    @property
    def stock_last(self) -> tuple[int, int]:
        start = (self.steps - 1) * self.size
        size = min(self.size, len(self.sampler) - start) if self.steps == self.stock_steps else 0
        return len(range(self.sampler.rank, self.samples, self.sampler.num_replicas)[start : start + size]), size

    @property
    def differs_at_end(self) -> bool:
        """Whether some rank's last batch has another size than on stock, or does not count. All ranks agree on it."""
        period = self.sampler.num_replicas * (self.size if self.division is Division.DEALT else 1)
        return self.division is not Division.STOCK and self.size > 1 and self.samples % period > 0

    def stand_in(self, is_on: bool) -> None:
        if self.can_change:
            vars(self.batches)["sampler"] = self if is_on else self.sampler

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.sampler,), 0)

    def __len__(self) -> int:
        return self.steps * self.size if self.drops_last else len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        rank, ranks, size = self.sampler.rank, self.sampler.num_replicas, self.size
        order = list(DistributedSampler.__iter__(undivided(self.sampler, range(self._length), self.sampler.total_size)))
        if type(self.sampler) is not DistributedSampler:  # Its dataset is the list that the user's sampler gives.
            self.sampler.dataset.reset()
            source, own = self.sampler.dataset, unwrapped_sampler(self.sampler)
            if type(own) is SubsetRandomSampler and self.division is not Division.STOCK:
                source = own.indices  # Each rank may shuffle them in its own way.
            order = [source[position] for position in order]
        own, start, end = order[rank::ranks], (self.steps - 1) * size, self.samples
        self._stock_indices, self.last = own[start : start + self.stock_last[1]], self.stock_last
        if self.division is Division.DEALT:
            starts = range(rank * size, end - end % size * self.drops_last, ranks * size)
            own = [index for first in starts for index in order[first : min(first + size, end)]]
        elif self.division is Division.TRIMMED:
            own = order[rank:end:ranks]
        last = own[start : start + size] or self._stock_indices or order[:size]
        if self.division is not Division.STOCK:
            self.last = len(own[start:]), len(last)
        self.random = self._capture()
        yield from own[:start]
        self.random = self._capture() if start else self.random
        yield from last

    def load_stock_last(self) -> list[Any]:
        """Returns the last batch that this rank has on stock, if it has one. A dataset may work only in a worker."""
        loader = internals.one_shot_copy(self.loader)
        batches = [self._stock_indices] if self._stock_indices else []
        vars(loader).update(batch_sampler=batches, num_workers=min(loader.num_workers, 1), generator=torch.Generator())
        return list(loader)
