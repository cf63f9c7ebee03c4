"""Reads the private parts of torch's loader iterators, which alone know the indices of a batch."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import connection
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, dataloader

from lightning_safe.core import scoped
from lightning_safe.core.frames import Line, unwound
from lightning_safe.core.private import Private
from lightning_safe.core.samples import Samples

NAMES = (
    Private(
        "torch.utils.data.dataloader",
        "_BaseDataLoaderIter _next_index _dataset _collate_fn _auto_collation _num_workers _prefetch_factor _in_order "
        "_send_idx _rcvd_idx _task_info _workers _next_data _get_data _try_get_data _process_data _num_yielded",
    ),
    Private("torch.utils.data._utils.fetch", "_MapDatasetFetcher"),
)
FETCHER_NAMES = NAMES[1:]
# Beside those that the workers hold: the batch in progress, and the one that Lightning may have fetched ahead.
_KEPT = 2
_drawn: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()


@scoped.shared
@contextmanager
def recording_indices() -> Iterator[None]:
    """Records the indices that each loader's iterator draws during the block.

    It wraps the class, since an iterator hands its workers their first batches before its constructor returns.
    """
    try:
        with scoped.wrapped(dataloader._BaseDataLoaderIter, "_next_index", _record):
            yield
    finally:
        _drawn.clear()


def _record(draw: Any, iterator: Any) -> Any:
    index = draw(iterator)
    if (drawn := _drawn.get(iterator)) is None:
        prefetched = getattr(iterator, "_prefetch_factor", 0) * getattr(iterator, "_num_workers", 0)
        drawn = _drawn[iterator] = deque(maxlen=prefetched + _KEPT)
    drawn.append(index.copy() if type(index) is list else index)  # A sampler may fill the same list again.
    return index


def fetch_by_index() -> tuple[type, str]:
    """Returns the class and the name of the method that loads a batch from a map-style dataset."""
    return dataloader._utils.fetch._MapDatasetFetcher, "fetch"


def is_iterator(value: object) -> bool:
    return isinstance(value, dataloader._BaseDataLoaderIter)


def awaited_iterator(lines: Iterable[Line]) -> Any:
    """Returns the innermost iterator that these calls want a batch from, if any."""
    owners = (line.frame.f_locals.get("self") for line in lines if line.function == "_next_data")
    return next(filter(is_iterator, owners), None)


def is_over_stream(iterator: Any) -> bool:
    return isinstance(iterator._dataset, IterableDataset)


def batches_given(iterator: Any) -> tuple[int, int]:
    """Returns the id of an iterator's dataset, and how many batches it has given in this epoch."""
    return id(iterator._dataset), iterator._num_yielded


def settings_of(iterator: Any) -> SimpleNamespace:
    """Returns what an iterator knows of its loader, under the loader's names."""
    names = ("dataset", "collate_fn", "num_workers", "persistent_workers", "pin_memory")
    return SimpleNamespace(**{name: getattr(iterator, f"_{name}", None) for name in names})


def latest_samples(iterator: Any, back: int = 0) -> Samples | None:
    """Returns the samples of the batch that an iterator last gave or failed on, or of ``back`` batches earlier."""
    return Samples.of(*draw) if (draw := latest_draw(iterator, back)) else None


def latest_draw(iterator: Any, back: int = 0) -> tuple[Any, ...] | None:
    """Returns what `Samples.of` needs for those, which is quicker."""
    if not is_iterator(iterator) or is_over_stream(iterator):
        return None
    if not getattr(iterator, "_in_order", True):
        return None
    back += iterator._send_idx - iterator._rcvd_idx if iterator._num_workers else 0
    drawn = _drawn.get(iterator, ())
    if not 0 <= back < len(drawn):
        return None
    return iterator._dataset, drawn[-1 - back], iterator._collate_fn, iterator._auto_collation


class Fetch(NamedTuple):
    """Describes the loading of one batch.

    Attributes:
        items: What the dataset returned, if it was read to the end in this process.
    """

    samples: Samples
    items: Any = None


def failed_fetch(lines: Iterable[Line]) -> Fetch | None:
    """Returns the batch of a map-style dataset that these calls were loading, themselves or through a worker."""
    for line in lines:
        variables = line.frame.f_locals if line.in_framework else {}
        owner = variables.get("self")
        if line.function == "fetch" and isinstance(owner, dataloader._utils.fetch._MapDatasetFetcher):
            drawn = variables["possibly_batched_index"]
            return Fetch(
                Samples.of(owner.dataset, drawn, owner.collate_fn, owner.auto_collation), variables.get("data")
            )
        if line.function == "_process_data" and (samples := latest_samples(owner)):
            return Fetch(samples)
    return None


def awaited_samples(lines: Iterable[Line]) -> Samples | None:
    """Returns the samples of the batch that these calls were waiting for a worker to deliver."""
    owners = (line.frame.f_locals.get("self") for line in lines if line.in_framework and line.function == "_get_data")
    return latest_samples(next(owners, None), -1)


class DeadWorker(NamedTuple):
    """Describes a loader's worker process that has ended.

    Attributes:
        code: Its exit code, or minus the number of the signal.
        unfinished: The samples that it was given and has not delivered, if they are known.
    """

    number: int
    code: int
    dataset: Any
    unfinished: Samples | None


def dead_worker(pids: Iterable[int]) -> DeadWorker | None:
    """Finds the ended worker with one of these pids, in all iterators.

    torch reports a death from a signal handler, so the traceback need not lead to the iterator.
    """
    wanted = set(pids)
    for iterator in list(_drawn):
        for number, process in enumerate(getattr(iterator, "_workers", ())):
            if process.pid in wanted and process.exitcode is not None:
                return DeadWorker(number, process.exitcode, iterator._dataset, _unfinished(iterator, number))
    return None


def dying_workers(error: BaseException) -> list[int]:
    """Returns the pids of the workers that were being received from when this error came, and that end within a second.

    A worker that dies while it hands a batch over closes its socket before torch can see that it has ended.
    """
    if not isinstance(error, ConnectionError | EOFError):
        return []
    for _ in range(2):  # torch's SIGCHLD handler raises once, and may do so in here.
        with suppress(RuntimeError):
            owners = (line.frame.f_locals.get("self") for line in unwound(error) if line.function == "_try_get_data")
            workers = getattr(next(filter(is_iterator, owners), None), "_workers", [])
            ended = connection.wait([worker.sentinel for worker in workers], 1) if workers else []
            dying = [worker for worker in workers if worker.sentinel in ended]
            for worker in dying:
                worker.join(1)
            return [worker.pid for worker in dying]
    return []


def _unfinished(iterator: Any, worker: int) -> Samples | None:
    """Returns the samples that a worker has not delivered. A task's entry gains a second item when it has."""
    tasks = [task for task, entry in sorted(iterator._task_info.items()) if len(entry) == 1 and entry[0] == worker]
    batches = [latest_samples(iterator, iterator._rcvd_idx - 1 - task) for task in tasks]
    keys = [key for samples in batches if samples for key in samples.keys]
    return Samples.of(iterator._dataset, keys, iterator._collate_fn, iterator._auto_collation) if keys else None
