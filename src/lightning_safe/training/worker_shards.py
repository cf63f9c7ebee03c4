from torch.utils.data import DataLoader, IterableDataset

from lightning_safe.batches.checksum import checksum_of
from lightning_safe.core.builtin import TrainingCheck
from lightning_safe.core.facts import BuiltinRun, DataFacts
from lightning_safe.findings import Finding

# Workers may well begin alike, as with a few batches for calibration.
_BATCHES_COMPARED = 8


class WorkerShards(TrainingCheck):
    """Warns if an iterable dataset gives each of a loader's workers the same batches."""

    name = "worker-shards"
    needs = (DataFacts,)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._workers: int | None = None
        self._batches = self._pairs = 0
        self._checksums: list[int] = []  # The first worker's.

    def on_epoch_start(self) -> None:
        loader, *others = self.run.loaders() or [None]
        is_stream = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset) and not others
        self._workers = loader.num_workers if loader is not None and is_stream and self._workers is None else 0
        self.wake() if self._workers > 1 else self.sleep()

    def on_batch(self, batch: object) -> None:
        """Compares the batches of the first two workers, which take turns, until a pair differs."""
        if not self._workers or self.run.position().loop != "training":
            return
        turn, self._batches = self._batches % self._workers, self._batches + 1
        if turn > 1:
            return
        checksum = checksum_of(batch)
        if checksum is None or not checksum.has_samples or (turn and checksum.value != self._checksums[-1]):
            self._workers = 0
        elif not turn:
            self._checksums.append(checksum.value)
        else:
            self._pairs += 1
            if self._pairs == _BATCHES_COMPARED:
                self.on_epoch_end()

    def on_epoch_end(self) -> None:
        workers, self._workers = self._workers, 0
        self.sleep()
        # One batch again and again is a placeholder, or is there to be overfitted.
        if workers and len(set(self._checksums[: self._pairs])) > 1:
            self.run.report.warn(
                Finding(
                    "same-data-in-workers",
                    f"the loader's {workers} workers read the same data, so the model gets duplicate batches.",
                    evidence=f"confirmed: two workers gave the same first {self._pairs} batches.",
                    fix="in __iter__, yield only this worker's share, by torch.utils.data.get_worker_info(); or "
                    "pass num_workers=1.",
                )
            )
