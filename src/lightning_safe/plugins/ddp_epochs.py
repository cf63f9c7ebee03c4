"""Ends a training epoch on every rank at the same batch."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from lightning_fabric.utilities.data import sized_len

from lightning_safe import torch_internals
from lightning_safe.distributed import agreement
from lightning_safe.findings import Finding, name_ranks
from lightning_safe.plugins import internals
from lightning_safe.reporting import Reporter


class EvenEpochs:
    """Loaders with a length are compared once. Those without are compared at each batch."""

    def __init__(self, trainer: Any, reporter: Reporter) -> None:
        self.trainer = trainer
        self.reporter = reporter
        self._fetcher: Any = None
        self._cut: tuple[int, list[int | float], list[str]] | None = None
        self._warned = False

    def setup_data(self, proceed: Callable[[], None]) -> None:
        """Here rather than at the epoch's start, so that ``estimated_stepping_batches`` is the same on every rank."""
        proceed()
        fetcher = internals.training_fetcher(self.trainer)
        if fetcher is None or fetcher is self._fetcher:
            return
        self._fetcher, self._cut = fetcher, None
        if all(sized_len(loader) is not None for loader in fetcher.combined_loader.flattened):
            self._cut_to_shortest()
        elif "dataloader_iter" not in inspect.signature(self.trainer.lightning_module.training_step).parameters:
            self._follow_stream()

    def run_epoch(self, proceed: Callable[[Any], None], fetcher: Any) -> None:
        if self._cut is not None:
            (length, limits, counts), self._cut = self._cut, None
            if torch_internals.is_joining(self.trainer.model):
                self._set_length(length, limits)
            else:
                self.warn(counts, self.trainer.fit_loop.max_batches)
        proceed(fetcher)

    def all_have_a_batch(self, has_one: bool, fetched: int) -> bool:
        if torch_internals.is_joining(self.trainer.model):
            return has_one
        everyone, anyone = agreement.extremes(int(has_one), self.trainer.strategy.root_device)
        if everyone != anyone and not self._warned:
            counts = agreement.by_value(agreement.gather(has_one))
            self.warn([f"{name_ranks(ranks)}: {'more than ' * more}{fetched}" for more, ranks in counts], fetched)
        return bool(everyone)

    def warn(self, counts: list[str], shortest: int) -> None:
        if not self._warned:
            self._warned = True
            message = f"the ranks have unequal numbers of training batches, so the epoch ends after {shortest} on all."
            fix = "the batches beyond that are skipped. To train on them too, give every rank an equal share."
            self.reporter.warn(Finding("uneven-batches", message, fix=fix, details=tuple(counts[:12])))

    def _cut_to_shortest(self) -> None:
        length = self.trainer.fit_loop.max_batches
        shortest, longest = agreement.extremes(length, self.trainer.strategy.root_device)
        if shortest != longest:
            counts = [f"{name_ranks(ranks)}: {count}" for count, ranks in agreement.by_value(agreement.gather(length))]
            limits = list(self._fetcher.combined_loader.limits)
            self._cut = length, limits, counts
            self._set_length(shortest, [min(limit, shortest) for limit in limits])

    def _set_length(self, length: int, limits: list[int | float]) -> None:
        trainer, fetcher = self.trainer, self._fetcher
        fetcher.combined_loader.limits[:] = limits  # In place, as its running iterator holds the same list.
        trainer.fit_loop.max_batches = fetcher.length = length
        fetcher.done = length == 0
        if isinstance(trainer.val_check_interval, float) and getattr(trainer, "val_check_batch", None) is not None:
            trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))

    def _follow_stream(self) -> None:
        fetcher = self._fetcher
        stream = _AgreedStream(fetcher.combined_loader, self, fetched=len(fetcher.batches))
        fetcher.setup(stream)
        fetcher.iterator = stream
        # Lightning has already looked one batch ahead, unless limit_train_batches gave the stream a length.
        if fetcher.length is None and not self.all_have_a_batch(bool(fetcher.batches), 0):
            fetcher.batches.clear()
            fetcher.done = True


class _AgreedStream:
    """A CombinedLoader that runs out when any rank's does. Lightning's look-ahead then marks the last batch."""

    def __init__(self, loader: Any, epochs: EvenEpochs, fetched: int) -> None:
        self._loader = loader
        self._epochs = epochs
        self._fetched = fetched

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        iter(self._loader)
        self._fetched = 0
        return self

    def __next__(self) -> Any:
        # A CombinedLoader yields tuples, so None can only mean its end.
        item = next(self._loader, None)
        if not self._epochs.all_have_a_batch(item is not None, self._fetched):
            raise StopIteration
        self._fetched += 1
        return item
