import zlib
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_safe.batches.shapes import SCALARS, Kind, attributes, is_array, is_dense_on_cpu, shape_of
from lightning_safe.checks.base import BuiltinCheck, BuiltinRun
from lightning_safe.findings import Finding

_BATCHES_COMPARED = 3
_MOST_PARTS = 20_000
_MOST_BYTES = 2**28


class StreamShards(BuiltinCheck):
    """Warns if an iterable dataset gives every rank the same batches."""

    name = "stream-shards"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._checksums: list[int] | None = []
        self._has_samples = False

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.stage == "fit" and run.group is not None and run.splits_data

    def on_epoch_start(self) -> None:
        if self._checksums is not None and not any(map(_is_stream, self.run.loaders())):
            self._checksums = None

    def on_batch(self, batch: object) -> None:
        if self._checksums is None or self.run.position().loop != "training":
            return
        if (checksum := self._checksum(batch)) is None:
            self._checksums = None
            return
        self._checksums.append(checksum)
        if len(self._checksums) == _BATCHES_COMPARED:
            self.on_epoch_end()

    def on_epoch_end(self) -> None:
        """Only the last rank to report can find that all agree."""
        checksums, self._checksums = self._checksums, None
        # One batch again and again is a placeholder, as where the step makes its own data.
        if not (checksums and self._has_samples) or len(set(checksums)) < min(2, len(checksums)):
            return
        if self.run.peers.count(f"stream/{checksums}") == self.run.world_size:
            self.run.report.warn(
                Finding(
                    "unsharded-stream",
                    "every rank trains on the same data: Lightning cannot divide an iterable dataset between them.",
                    evidence=f"the first {len(checksums)} training batch(es) were identical on every rank.",
                    fix="in __iter__, yield only this rank's share: itertools.islice(items, rank, None, world_size).",
                )
            )

    def _checksum(self, batch: object) -> int | None:
        """Of all that the batch holds; ``None`` if a part cannot be read, since the ranks may differ in that part."""
        pending: list[Any] = [batch]
        checksum = size = 0
        for value in pending:
            kind = shape_of(value).kind
            if type(value) in SCALARS:
                checksum = zlib.crc32(repr(value).encode(), checksum)
            elif is_array(value) and not value.dtype.hasobject and (size := size + value.nbytes) <= _MOST_BYTES:
                checksum = zlib.crc32(value.tobytes(), checksum)
            elif is_dense_on_cpu(value) and (size := size + value.nbytes) <= _MOST_BYTES:
                rows = value.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
                checksum = zlib.crc32(rows.view(-1).view(torch.uint8).numpy().data, checksum)
                # Step counters and constant fields are alike everywhere, as in reinforcement learning.
                if rows.numel() and (rows.dim() > 1 or (rows.dim() and rows.is_floating_point())):
                    self._has_samples |= bool((rows != (rows[0] if len(rows) > 1 else rows.view(-1)[0])).any())
            elif kind is Kind.BUILTIN and len(pending) + len(value) <= _MOST_PARTS:
                pending += [*value.keys(), *value.values()] if isinstance(value, Mapping) else value
            elif kind in (Kind.COLLECTION, Kind.DATACLASS, Kind.OBJECT) and (state := attributes(value)):
                pending.append(list(state.values()))
            else:
                return None
        return checksum


def _is_stream(loader: object) -> bool:
    """Lightning gives each rank its own share only of a DataLoader with an indexed dataset."""
    source = loader.dataset if isinstance(loader, DataLoader) else loader
    return isinstance(source, IterableDataset) or not isinstance(loader, Sized)
