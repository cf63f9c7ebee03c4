"""Says which samples of a dataset make up a batch, and names them."""

import bisect
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import ConcatDataset, Subset, default_collate

from lightning_safe.core.frames import Line, definition
from lightning_safe.findings import listed


@dataclass(frozen=True)
class Samples:
    """The samples of one batch.

    Attributes:
        keys: What the loader's dataset was indexed with, in the sampler's order.
        collate: What made a batch of them.
        one_by_one: The dataset was indexed with each key in turn, and ``collate`` got a list of the results.
        rearranged: A hook of the user's has had the batch since, and may have changed the order of its rows.
    """

    dataset: Any
    keys: tuple[Any, ...]
    collate: Any
    one_by_one: bool = True
    rearranged: bool = False

    @classmethod
    def of(cls, dataset: object, drawn: Any, collate: object, one_by_one: bool = True) -> "Samples":
        """Makes the samples of a batch from ``drawn``, which is what the sampler has yielded."""
        drawn = _plain(drawn)
        keys = tuple(map(_plain, drawn)) if isinstance(drawn, list | range) else (drawn,)
        return cls(dataset, keys, collate, one_by_one)

    @property
    def reader(self) -> Line | None:
        """The first line of the user's ``__getitem__``."""
        dataset = self.sources(self.keys[0])[-1][0] if self.keys else self.dataset
        return definition(getattr(type(dataset), "__getitem__", None))

    def read(self, key: Any) -> Any:
        """Reads one sample again, which runs the user's code."""
        return self.dataset[key]

    def sources(self, key: Any) -> list[tuple[Any, Any]]:
        """Returns each dataset that a key passes through, outermost first, with the key that it has there."""
        return list(_sources(self.dataset, key))

    @property
    def indices(self) -> list[int] | None:
        """The keys, if all of them are integers."""
        return list(self.keys) if all(isinstance(key, numbers.Integral) for key in self.keys) else None

    @property
    def are_in_order(self) -> bool:
        """Whether row i of the batch is sample i. A collate function of the user's may sort or join them."""
        return self.collate is default_collate and not self.rearranged

    def of_rows(self, rows: Sequence[int], row_count: int) -> str:
        """Names the samples behind some rows of a field."""
        if self.are_in_order and row_count == len(self.keys):
            return self.name([self.keys[row] for row in rows])
        return self.one_of()

    def one_of(self) -> str:
        """Names the batch's only sample, or else says that it is one of several."""
        return self.name(self.keys) if len(self.keys) == 1 else f"one of the {self.name(self.keys, most=32)}"

    def name(self, keys: Sequence[Any], most: int = 8) -> str:
        """Gives "sample 27 of Clips", with the index in the inner dataset too if that has been split or joined."""
        words = _name(self.dataset, keys, most)
        sources = [self.sources(key)[-1] for key in keys]
        if not sources or any(dataset is not sources[0][0] or dataset is self.dataset for dataset, _ in sources):
            return words
        return f"{words} ({_name(sources[0][0], [key for _, key in sources], most)})"


def _name(dataset: object, keys: Sequence[Any], most: int) -> str:
    return f"sample{'s' * (len(keys) != 1)} {listed([repr(key) for key in keys], most)} of {name_of(dataset)}"


def name_of(dataset: object) -> str:
    """Returns what a finding calls this dataset."""
    return "the list" if type(dataset) is list else type(dataset).__name__


def _sources(dataset: Any, key: Any) -> Iterator[tuple[Any, Any]]:
    yield dataset, key
    if type(key) is int and type(dataset) is Subset and 0 <= key < len(dataset):
        yield from _sources(dataset.dataset, _plain(dataset.indices[key]))
    elif type(key) is int and type(dataset) is ConcatDataset and 0 <= key < len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, key)
        yield from _sources(dataset.datasets[part], key - [0, *dataset.cumulative_sizes][part])


def _plain(index: Any) -> Any:
    """Converts an index to Python's own types. Samplers also yield tensors, arrays and numpy's integers."""
    return index.tolist() if hasattr(index, "tolist") else index
