"""Tells whether two batches hold the same data."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lightning_safe.batches.shapes import (
    SCALARS,
    Kind,
    attributes,
    contents,
    is_array,
    is_dense_on_cpu,
    places,
    shape_of,
)

_MOST_PARTS = 20_000
_MOST_BYTES = 2**28


class Checksum(NamedTuple):
    value: int
    has_samples: bool


def checksum_of(batch: object) -> Checksum | None:
    """Returns a checksum of the whole batch, or ``None`` if a part cannot be read: two batches may differ there."""
    pending: list[Any] = [batch]
    checksum, size, has_samples = 0, 0, False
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
                has_samples |= bool((rows != (rows[0] if len(rows) > 1 else rows.view(-1)[0])).any())
        elif kind is Kind.BUILTIN and len(pending) + len(items := contents(value)) <= _MOST_PARTS:
            pending += [*(key for key, _ in places(value)), *items] if issubclass(type(value), Mapping) else items
        elif kind in (Kind.COLLECTION, Kind.DATACLASS, Kind.OBJECT) and (state := attributes(value)):
            pending.append(list(state.values()))
        else:
            return None
    return Checksum(checksum, has_samples)
