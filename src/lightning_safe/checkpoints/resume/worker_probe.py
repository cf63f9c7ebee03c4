"""Sees whether loading a batch changes anything in a loader's worker.

If it does not, a batch is the same whichever batches the worker has loaded before, and those can be skipped by index.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import get_worker_info

from lightning_safe.checkpoints.resume import loaders
from lightning_safe.checkpoints.resume.attributes import Attributes
from lightning_safe.core import rng, scoped

_DREW, _COUNTED, _OVER = range(3)


class WorkerProbe:
    """Watches the workers that start inside `installed`. It is used only in the first epoch of a resumed run."""

    def __init__(self) -> None:
        self._flags = torch.zeros(3, dtype=torch.bool, device="cpu")

    @contextmanager
    def installed(self, training: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for loader in filter(loaders.has_workers, training):
                self._flags.share_memory_()
                inside = _InWorker(loader.worker_init_fn, loader.collate_fn, self._flags)
                stack.enter_context(scoped.attribute(loader, "worker_init_fn", inside.start))
                stack.enter_context(scoped.attribute(loader, "collate_fn", inside.collate))
            yield

    @property
    def drew(self) -> bool:
        """Whether a worker has drawn a random number."""
        return bool(self._flags[_DREW])

    @property
    def changed(self) -> bool:
        """Whether a worker has drawn a random number, or changed a number that its dataset keeps."""
        return self.drew or bool(self._flags[_COUNTED])

    def stop(self) -> None:
        self._flags[_OVER] = True


class _InWorker:
    """Stands before a loader's two functions that its workers call."""

    def __init__(self, start: Any, collate: Any, flags: Any) -> None:
        self._start, self._collate, self._flags = start, collate, flags
        self._attributes: Attributes | None = None

    def start(self, worker: int) -> None:
        if self._start is not None:
            self._start(worker)
        self._attributes = Attributes()
        self._attributes.search({"dataset": get_worker_info().dataset, "collate": self._collate})  # type: ignore[union-attr]
        self._first = self._states(self._attributes)

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._attributes is not None and not (self._flags[_DREW] or self._flags[_OVER]):
            for flag, (first, now) in enumerate(zip(self._first, self._states(self._attributes), strict=True)):
                if first != now:
                    self._flags[flag] = True
        return batch

    def _states(self, attributes: Attributes) -> tuple[object, object]:
        values = [value for _, holder in attributes.holders() for value in vars(holder).values()]
        found = [*rng.global_generators().values(), *attributes.generators.values()]
        found += filter(rng.is_generator, values)  # One may be made at the first sample.
        return list(map(rng.digest, found)), [repr(value) for value in values if type(value) in (int, float)]
