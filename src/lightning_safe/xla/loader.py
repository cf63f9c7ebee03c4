"""Prefetches batches with torch-xla's loader, but keeps their types and raises their errors."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from lightning_safe.batches import cast_tensors

FlatBatch = tuple[int, list[Tensor]]


class DeviceLoader(MpDeviceLoader):
    """Sends only flat lists of tensors through torch-xla's threads, and puts each batch together again afterwards."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self.flat_batches = _FlatBatches(loader)
        super().__init__(self.flat_batches, device)
        # Lightning looks for these, and needs the samplers to reshuffle in each epoch.
        self.dataset = getattr(loader, "dataset", None)
        self.sampler = getattr(loader, "sampler", None)
        self.batch_sampler = getattr(loader, "batch_sampler", None)

    def __iter__(self) -> Iterator[Any]:
        return map(self.flat_batches.unpack, super().__iter__())


class _FlatBatches:
    """Turns each batch into a list of tensors, in torch-xla's thread.

    Each batch stays here under a number while its tensors travel.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._numbers = itertools.count()
        self._waiting: deque[tuple[int, Any, Exception | None]] = deque()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[FlatBatch]:
        try:
            yield from map(self._pack, self._loader)
        except Exception as error:  # Raised in this thread, it would only end the epoch early.
            yield self._pack(None, error)

    def _pack(self, batch: Any, error: Exception | None = None) -> FlatBatch:
        tensors: list[Tensor] = []

        def collect(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            return tensor

        self._waiting.append((number := next(self._numbers), cast_tensors(batch, collect), error))
        return number, tensors

    def unpack(self, flat: FlatBatch) -> Any:
        number, tensors = flat
        while self._waiting[0][0] != number:  # Left over from an epoch that was cut short.
            self._waiting.popleft()
        _, batch, error = self._waiting.popleft()
        if error is not None:
            raise error
        moved = iter(tensors)
        return cast_tensors(batch, lambda _: next(moved))
