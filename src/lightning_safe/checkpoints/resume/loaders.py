"""Reads facts about the training loaders and their batches, without running any of the user's code."""

import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_safe.batches.shapes import SCALARS, Kind, attributes, contents, is_array, shape_of
from lightning_safe.checkpoints.resume.attributes import checksum_of_sample, digest, sample_of
from lightning_safe.core.loader_internals import latest_samples
from lightning_safe.host import loop_internals

_MOST_PARTS = 128


def batch_size(loader: object) -> int | None:
    sizes = (attributes(owner).get("batch_size") for owner in (loader, attributes(loader).get("batch_sampler")))
    return next((size for size in sizes if type(size) is int), None)


def is_stateful(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def is_map_style(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def has_workers(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.num_workers > 0


def has_persistent_workers(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.num_workers > 0 and loader.persistent_workers


def can_skip_by_index(loader: Any) -> bool:
    return is_map_style(loader) and type(loader).__iter__ is DataLoader.__iter__


def fetched_ahead(fetcher: Any) -> list[Any]:
    """Returns the batches that Lightning has fetched early, as it does for a loader with no length."""
    return [item[0] for item in getattr(fetcher, "batches", ())]


def latest_indices(fetcher: Any) -> list[tuple[Any, ...]] | None:
    """Returns the indices of each loader's latest batch, if all are map-style and indexed by numbers or text."""
    batches = [latest_samples(iterator) for iterator in loop_internals.iterators_of(fetcher)]
    keys = [batch.keys for batch in batches if batch and {int, str}.issuperset(map(type, batch.keys))]
    return keys if keys and len(keys) == len(batches) else None


def checksum(value: object) -> int | None:
    return None if value is None else zlib.crc32(repr(value).encode(errors="replace"))


class Fingerprint:
    """Tells whether two runs had the same batches. Taking one does not wait for a GPU; reading its value does."""

    def __init__(self, batches: list[Any]) -> None:
        pending, self._parts = list(batches), list[Any]()
        for value in islice(pending, _MOST_PARTS):
            kind = shape_of(value).kind
            if kind is Kind.TENSOR:
                self._parts.append(sample_of(value))
            elif is_array(value) or type(value) in SCALARS:
                self._parts.append(digest(value))
            elif kind is Kind.BUILTIN and not isinstance(value, set | frozenset):
                pending += islice(contents(value), _MOST_PARTS // 4)
            elif kind is not Kind.OPAQUE:
                pending += islice(attributes(value).values(), _MOST_PARTS // 4)

    def value(self) -> int | None:
        """Returns the checksum of the batches, or ``None`` if nothing in them can be read."""
        parts = [checksum_of_sample(part) if isinstance(part, Tensor) else part for part in self._parts]
        return checksum(list(filter(None, parts)) or None)


class NextFetch:
    """Routes a fetcher's next request to the loaders, and only that one, through ``fetch(iterator)``."""

    def __init__(self, fetcher: Any, fetch: Callable[[Iterator[Any]], Any]) -> None:
        self._fetcher, self._fetch, self._inner = fetcher, fetch, fetcher.iterator
        fetcher.iterator = self

    def __next__(self) -> Any:
        self._fetcher.iterator = self._inner
        return self._fetch(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return next, (iter([self._inner]),)
