"""Says why a loader has no batches."""

import math
import os
from collections.abc import Iterator, Sized
from time import monotonic
from typing import Any

from torch.utils.data import ConcatDataset, DistributedSampler, IterableDataset, RandomSampler, Subset

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, DataFacts, LearningFacts
from lightning_safe.core.samples import name_of
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_LOOPS = {"fit": "training", "validate": "validation", "test": "test", "predict": "prediction"}
# For a run with no limit on its epochs, which an empty stream never lets end.
PATIENCE_SECONDS = 60.0
_LOOK_AT_THE_FILES = "check where the dataset looks for its files, and what it filters out."
_PATH_WORDS = ("path", "dir", "root", "folder")


class EmptyLoader(BuiltinCheck):
    """Warns, with the reason, of a run that gets no batch, and of a validation whose only batch is dropped."""

    name = "empty-loader"
    needs = (DataFacts, LearningFacts)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._first_epoch_ended: float | None = None
        self._dry: list[Any] = []

    def on_epoch_end(self) -> None:
        run = self.run
        if self._first_epoch_ended is None:
            self._first_epoch_ended = monotonic()
            # An empty validation set may be meant, unlike a dropped one.
            for loader in filter(drops_its_only_batch, run.empty_validation_loaders()):
                run.report.warn(empty_loader(loader, "validation"))
        elif not self._dry:
            return
        # A stream, such as a replay buffer, may fill only after some epochs.
        self._dry = run.loaders_without_batches()
        has_waited = monotonic() - self._first_epoch_ended >= PATIENCE_SECONDS
        if self._dry and has_waited and math.isinf(run.length().epochs):
            self._say_dry()

    def on_success(self) -> None:
        """Warns of each loader that gave no batch. Lightning starts no epoch for one whose length is 0."""
        if self._dry:
            return self._say_dry()
        for loader in self.run.loaders_without_batches():
            self.run.report.warn(empty_loader(loader, _LOOPS[self.run.stage]))

    def _say_dry(self) -> None:
        """Warns if no rank has had a batch. A stream that is empty on some only is for `even-epochs` to report."""
        loader, self._dry = self._dry[0], []
        if self.run.peers.count("no batches") == self.run.world_size:
            self.run.report.warn(empty_loader(loader, "training"))


def is_empty(loader: Any) -> bool:
    try:
        return len(loader) == 0
    except (TypeError, NotImplementedError):  # A stream has no length.
        return False


def drops_its_only_batch(loader: Any) -> bool:
    """Tells whether ``drop_last`` is why a loader has length 0."""
    return bool(getattr(loader, "drop_last", False)) and not is_empty(loader.dataset)


def empty_loader(loader: Any, loop: str) -> Finding:
    """Says why a loader has length 0, or has yielded nothing."""
    dataset, sampler = getattr(loader, "dataset", loader), getattr(loader, "sampler", None)
    start = f"the {loop} loader has no batches"
    if is_empty(dataset):
        return _empty_dataset(dataset, start)
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not isinstance(sampler, Sized):
        dropping = f", or fewer than the {loader.batch_size} samples that drop_last=True asks for"
        reason = f"{name_of(dataset)} yielded nothing{dropping if getattr(loader, 'drop_last', False) else ''}"
        fix = f"{_LOOK_AT_THE_FILES} An iterator or a generator can be read only once."
        return Finding("empty-loader", f"{start}: {reason}.", details=tuple(_clues(dataset)), fix=fix)
    count = f"{name_of(dataset)} has {len(dataset)} samples"
    if getattr(loader, "drop_last", False) and len(sampler):
        share = "each rank gets" if isinstance(sampler, DistributedSampler) else "the sampler draws"
        count += f", of which {share} {len(sampler)}" if len(sampler) != len(dataset) else ""
        reason = f"{count}, and drop_last=True drops a batch of fewer than batch_size={loader.batch_size}"
        return Finding("empty-loader", f"{start}: {reason}.", fix="lower batch_size, or pass drop_last=False.")
    chooser = type(sampler if not len(sampler) else getattr(loader, "batch_sampler", loader)).__name__
    reason = f"{count}, but {chooser} yields none"
    return Finding("empty-loader", f"{start}: {reason}.", fix="check the sampler's indices, batch size and drop_last.")


def nothing_to_shuffle(failure: Failure) -> Finding | None:
    """Explains the error that ``shuffle=True`` raises for an empty dataset."""
    owners = (line.frame.f_locals.get("self") for line in failure.lines[:1] if "empty-loader" in failure.suspects)
    if isinstance(sampler := next(owners, None), RandomSampler) and is_empty(sampler.data_source):
        return _empty_dataset(sampler.data_source, "the loader has nothing to shuffle")
    return None


def _empty_dataset(dataset: Any, start: str) -> Finding:
    while isinstance(dataset, Subset | ConcatDataset):
        inner = dataset.dataset if isinstance(dataset, Subset) else dataset.datasets[0]
        if not is_empty(inner):
            reason = f"its Subset takes none of the {len(inner)} samples of {name_of(inner)}"  # type: ignore[arg-type]
            fix = "check the sizes of the split: a small fraction rounds down to 0."
            return Finding("empty-loader", f"{start}: {reason}.", evidence="confirmed by its length.", fix=fix)
        dataset = inner
    return Finding(
        "empty-loader",
        f"{start}: {name_of(dataset)} has length 0.",
        evidence="confirmed by its length.",
        fix=_LOOK_AT_THE_FILES,
        details=tuple(_clues(dataset)),
    )


def _clues(dataset: object) -> Iterator[str]:
    """Yields the dataset's empty lists, and says whether each of its paths exists."""
    attributes = getattr(dataset, "__dict__", {})
    if empty := [f"self.{name}" for name, value in attributes.items() if type(value) is list and not value]:
        yield f"empty in the dataset: {listed(empty, 4)}"
    for name, value in attributes.items():
        is_path = isinstance(value, os.PathLike) or (type(value) is str and any(word in name for word in _PATH_WORDS))
        if is_path and not any(sign in str(value) for sign in ("://", "*")):
            state = "exists" if os.path.exists(value) else "does not exist"
            yield f"self.{name} is {os.path.abspath(value)}, which {state}"
