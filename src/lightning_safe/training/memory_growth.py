import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lightning_safe.core.builtin import TrainingCheck, is_power_of_two, next_power_of_two
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.errors import holders
from lightning_safe.errors.failure import Failure
from lightning_safe.errors.holders import Holder, Size
from lightning_safe.findings import Finding, in_units

FOLLOWED, LARGE = 2**20, 2**28
FIRST_SEARCH, BATCHES_PER_LOOK, BATCHES_PER_SEARCH = 8, 32, 4096
# Fewer are a snapshot of each epoch, which is kept on purpose.
ITEMS_PER_EPOCH = 4
_NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator|Unable to allocate|Cannot allocate memory")
_FIX = (
    "keep only numbers in it, such as loss.item(), or empty it sooner: at each epoch's end, or every few batches. "
    "If only the graphs are large, keep output.detach()."
)


@dataclass
class _Growth:
    """A holder since it last shrank or stood still for an epoch."""

    holder: Holder
    first: Size
    first_batch: int
    last: Size
    at_epoch_start: Size | None = None
    epochs: int = 0


class MemoryGrowth(TrainingCheck):
    """Warns of an attribute whose tensors or graphs pile up."""

    name = "memory-growth"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._followed: dict[str, _Growth] = {}
        self._searched_at = 0

    @property
    def _batches(self) -> int:
        return self.run.progress.batches

    def on_epoch_start(self) -> None:
        if (epochs := self.run.progress.epochs) > 1 and (epochs <= 4 or self._batches >= self._searched_at + 256):
            self._search()
        self._look(is_new_epoch=True)
        if self._followed and math.isinf(self.run.length().epochs):  # Such a run may have no end to wait for.
            self._warn_of_graphs()

    def on_batch_end(self) -> None:
        count = self._batches
        next_look = count - count % BATCHES_PER_LOOK + BATCHES_PER_LOOK
        self.sleep(until=min(next_look, max(FIRST_SEARCH, next_power_of_two(count))))
        if (count >= FIRST_SEARCH and is_power_of_two(count)) or count % BATCHES_PER_SEARCH == 0:
            self._search()
        elif count % BATCHES_PER_LOOK:
            return
        self._look(is_new_epoch=False)

    def on_success(self) -> None:
        self._look(is_new_epoch=True, is_over=True)
        self._warn_of_graphs()

    def _warn_of_graphs(self) -> None:
        """Warns of graphs that have piled up. A buffer without them may be meant to grow, and has done no harm."""
        for growth in self._followed.values():
            if growth.last.has_graphs and growth.epochs >= 2 and _is_large(growth):
                self._warn(growth, f"confirmed: it has grown through the last {growth.epochs} epochs of the run.")

    def explain(self, failure: Failure) -> Iterator[Finding]:
        is_host = isinstance(failure.error, MemoryError) or _NO_HOST_MEMORY.search(str(failure.error))
        if is_host and (held := holders.largest(self.run.owners(), torch.device("cpu"), LARGE)):
            evidence = "likely: no other attribute holds as much."
            yield Finding("memory-growth", f"the host ran out of memory, and {held}.", failure.where, evidence, _FIX)

    def close(self) -> None:
        self._followed = {}

    def _search(self) -> None:
        self._searched_at = self._batches
        for holder in holders.find(self.run.owners()):
            if holder.path not in self._followed and (size := holders.measure(holder.value)).bytes >= FOLLOWED:
                self._followed[holder.path] = _Growth(holder, size, self._batches, size)

    def _look(self, is_new_epoch: bool, is_over: bool = False) -> None:
        for path, growth in list(self._followed.items()):
            size, before = holders.measure(growth.holder.value), growth.last
            growth.last = size
            if _amount(size) < _amount(before) or (size == growth.first and self._batches > growth.first_batch):
                del self._followed[path]
                continue
            if is_new_epoch:
                start, growth.at_epoch_start = growth.at_epoch_start or size, size
                has_grown = size.items >= start.items + ITEMS_PER_EPOCH if size.items > 1 else size.bytes > start.bytes
                growth.epochs = growth.epochs + 1 if has_grown else 0
            if not is_over and _is_large(growth) and _amount(size) > _amount(before):
                self._judge(growth)

    def _judge(self, growth: _Growth) -> None:
        """Warns if the memory will run out. A buffer may stop at any size, so it must hold more than is left."""
        size, length, at = growth.last, self.run.length(), self.run.position()
        if size.bytes <= (free := holders.free_memory(size.device)):
            return
        batches = length.batches_per_epoch - at.batch
        if growth.epochs and at.epoch + 1 < length.epochs:  # The end of an epoch does not empty it.
            batches += (length.epochs - at.epoch - 1) * length.batches_per_epoch
        most_items = getattr(growth.holder.value, "maxlen", None) or math.inf
        if min(self._rate(growth) * batches, size.bytes * (most_items / size.items - 1)) > free:
            end = "the run" if growth.epochs else "this epoch"
            self._warn(growth, f"likely: at this rate it uses up the {in_units(free)} that are free before {end} ends.")

    def _rate(self, growth: _Growth) -> float:
        return (growth.last.bytes - growth.first.bytes) / max(self._batches - growth.first_batch, 1)

    def _warn(self, growth: _Growth, evidence: str) -> None:
        rate, batches = self._rate(growth), self._batches - growth.first_batch
        speed = in_units(rate) if rate >= 2**20 else f"{rate / 2**10:.0f} KiB"
        path, size = growth.holder.path, growth.last
        message = f"{path} has grown in memory for {batches} batches, by {speed} a batch. It holds {size}."
        self.run.report.warn(
            Finding(
                "memory-growth", message, f"rank {self.run.rank}, epoch {self.run.position().epoch}", evidence, _FIX
            )
        )


def _is_large(growth: _Growth) -> bool:
    return growth.last.bytes >= max(LARGE, growth.first.bytes + LARGE // 4)


def _amount(size: Size) -> tuple[int, int]:
    """Returns what to compare two sizes by. A container's bytes are only an estimate, and may fall as it grows."""
    return size.items, size.bytes * (size.items == 1)
