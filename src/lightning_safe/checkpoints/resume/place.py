"""Brings one rank's training loaders to the place at which a run was saved, by their own state or by skipping."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import islice
from typing import Any

from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import Trainer
from torch.utils.data import BatchSampler, DataLoader

from lightning_safe.checkpoints.contents import leaves
from lightning_safe.checkpoints.resume import attributes, loaders
from lightning_safe.checkpoints.resume.attributes import MISSING
from lightning_safe.checkpoints.resume.recorder import Recorder
from lightning_safe.checkpoints.resume.saved_run import SavedRun
from lightning_safe.checkpoints.resume.skipping import Skipper
from lightning_safe.checkpoints.resume.unsaved import Changes, is_empty
from lightning_safe.core import scoped
from lightning_safe.core.reporting import must_arrive
from lightning_safe.host import internals, loop_internals

_NEW_WORKERS = "a stream's persistent workers start anew, with other random numbers"
_MOST_PARTS = 1000


class Place:
    """Moves the loaders to the saved batch: by their own states if they have any, and otherwise by skipping."""

    def __init__(self, recorder: Recorder, saved: SavedRun) -> None:
        self._recorder, self._saved, self._trainer = recorder, saved, recorder.trainer
        self._skipper = Skipper(recorder, saved)
        self._states: list[Any] = []
        self._forget_states: Callable[[], None] = lambda: None
        self._has_lost_worker_state, self._is_probing = False, True

    @property
    def _loaders(self) -> list[Any]:
        return loop_internals.training_loaders(self._trainer)

    def take_states(self) -> None:
        """Takes the loaders' states from Lightning, which has only rank 0's."""
        saved, self._states = self._saved, loop_internals.take_loader_states(self._trainer)
        if self._states and (self._trainer.global_rank or saved.loader_states()) and saved.has_same_ranks:
            if (own := saved.loader_states()) is None:
                saved.differences.append("a loader's state is too large or not plain, so every rank got rank 0's")
            self._states = own or self._states

    def start_persistent_workers(self) -> None:
        """Starts them early. That draws a random number, which the interrupted run drew in its first epoch."""
        for loader in filter(loaders.has_persistent_workers, self._loaders):
            if loaders.is_map_style(loader):
                self._has_lost_worker_state = True
                with self._skipper.probe.installed([loader]), order_not_drawn(loader):
                    iter(loader)
            else:  # They would take batches that nobody trains on.
                self._saved.differences.append(_NEW_WORKERS)

    def start(self) -> None:
        """Makes the interrupted epoch's iterator, if it has batches left."""
        saved = self._saved
        # A finished epoch's state may hold the epoch's number, so it is loaded where stock Lightning loads it.
        if self._states and not saved.stock_goes_on and self._is_finished():
            self._states = []
        if self._states:
            self._load_states()
        if not self._states and not self._needs_no_batch():
            self._skipper.start_iterator()
        if any(isinstance(loader, Iterator) for loader in self._loaders) and (saved["epoch"] or saved.had_last_batch):
            saved.differences.append("an iterator that runs across epochs starts from its beginning")

    def find(self) -> None:
        """Moves that iterator on. If it cannot, only the batch counter goes on, as on stock Lightning."""
        saved, fetcher, batches = self._saved, internals.training_fetcher(self._trainer), self._saved["batches"]
        if saved.has_lost_gradients:  # The accumulation starts again.
            batches -= batches % self._trainer.accumulate_grad_batches
        skips = not (self._needs_no_batch() or self._states)
        if self._skipper.skip_together(saved["fetched"] if batches == saved["batches"] else batches, skips):
            loop_internals.set_count(self._trainer.fit_loop.epoch_loop.batch_progress, batches)
            return
        if self._needs_no_batch():
            fetcher.done = True
        elif self._states:
            self._has_lost_worker_state = True
            if saved["next batch"] is not None and not self._skipper.is_at_next_batch():
                saved.differences.append(
                    "Lightning had fetched a batch ahead, and the loader's state goes on without it"
                )
            if not all(map(loaders.is_stateful, self._loaders)):
                saved.differences.append("only some of the loaders have a state, and the others start the epoch again")
        fetcher.fetched += saved["batches"]

    def note_differences(self) -> None:
        """Reports it once restarted workers have drawn random numbers, which differ from the saved run's."""
        if self._is_probing and self._trainer.current_epoch > self._saved["epoch"] + 1:
            self.close()  # Persistent workers have had a whole epoch.
        if self._is_probing and self._has_lost_worker_state and self._skipper.probe.drew:
            self._has_lost_worker_state = False
            self._saved.differences.append("the loader's workers start anew, so the random numbers in them differ")

    def end_epoch(self) -> None:
        """Makes the loaders forget the loaded states, so that the next epoch starts from its beginning."""
        self._forget_states()
        self._forget_states = lambda: None
        for loader in filter(loaders.has_persistent_workers, self._loaders) if self._states else ():
            if type(loader.dataset).__module__.startswith("datasets."):  # Their copies keep the loaded state too.
                loop_internals.drop_iterator(loader)
                self._saved.differences.append(_NEW_WORKERS)
        self._states = []

    def close(self) -> None:
        self._skipper.probe.stop()
        self._is_probing = False

    def _needs_no_batch(self) -> bool:
        """Tells whether the epoch has had all its batches. Persistent workers must still repeat their first epoch."""
        saved = self._saved
        replays = saved["epoch"] == 0 and not self._states and any(map(loaders.has_persistent_workers, self._loaders))
        return not saved.is_mid_epoch or (saved.had_last_batch and not replays)

    def _is_finished(self) -> bool:
        """Tells whether the loaders had come to their own end, and not just to ``limit_train_batches``."""
        batches = self._saved["batches"]
        ends = (sized_len(loader) or self._trainer.num_training_batches + 1 for loader in self._loaders)
        return self._saved.had_last_batch and (batches < self._trainer.num_training_batches or max(ends) <= batches)

    def _load_states(self) -> None:
        saved, fetcher, failures = self._saved, internals.training_fetcher(self._trainer), []
        ahead, states = saved.batches_ahead(), copy.deepcopy(self._states)

        def start() -> None:
            saved.losses.compare()
            try:
                self._skipper.start_iterator(fetch_ahead=False)
                if fetcher.length is None and hasattr(fetcher, "batches") and not (ahead or self._needs_no_batch()):
                    saved.restore_random(saved["fetches"].get(saved["batches"] - 1, {}))
                    fetcher.batches = list(filter(None, [next(fetcher, None)]))
            except Exception as error:
                # Stock loads the state before the epoch is set, and so never sees some failures of Hugging Face's.
                if must_arrive(error) or not saved["epoch"] or not saved.is_mid_epoch:
                    raise
                failures.append(error)
            # A generator takes up the state only once it runs. One that spans epochs must lose no batch to that.
            is_own = not any(isinstance(loader, DataLoader) for loader in self._loaders)
            if is_own and self._is_finished() and next(fetcher.iterator, None) is not None:
                loop_internals.load_loader_states(self._trainer, states)

        moved = None if saved.is_old else saved["unsaved"]["digests"]
        self._forget_states = load(self._trainer, self._states, start, self._recorder.changes, moved)
        if failures:
            self._states = []
            self.end_epoch()
        elif ahead:
            fetcher.batches = [(batch, saved["batches"], 0) for batch in ahead]


def load(
    trainer: Trainer, states: list[Any], start: Callable[[], None], changes: Changes, moved: Mapping[str, int] | None
) -> Callable[[], None]:
    """Loads the states and starts the iterator. Returns what to call when that iterator's epoch is over.

    Some datasets, such as Hugging Face's, keep a loaded state and begin every later epoch from it. So an attribute
    that has taken a part of the state is emptied again, if it was empty in the interrupted run.

    Args:
        moved: The digest of each attribute that the interrupted run had changed, if that is known.
            If not, only a whole state is taken for a leftover.
    """
    found = changes.attributes
    before = {path: dict(vars(holder)) for path, holder in found.holders() if path.startswith("loaders")}
    parts = {attributes.digest(part) for _, part in islice(leaves(states), _MOST_PARTS) if not is_empty(part)}
    loop_internals.load_loader_states(trainer, states)
    with ExitStack() as stack:
        for loader in filter(loaders.is_map_style, loop_internals.training_loaders(trainer)):
            stack.enter_context(_order_drawn_as_at_first(loader))
        start()
    kept = {
        path: (before[owner].get(name, MISSING), value)
        for owner, holder in found.holders()
        for name, value in vars(holder).items()
        if owner in before
        and (moved is not None or type(value) is dict)
        and not is_empty(value)
        and attributes.digest(value) in parts
        if is_empty(first := before[owner].get(name, inspect.getattr_static(type(holder), name, None)))
        if (moved or {}).get(path := f"{owner}.{name}") in (None, attributes.digest(first))
    }
    changes.exempt |= kept.keys()

    def forget() -> None:
        for path, (empty, loaded) in kept.items():
            holder, name = found.locate(path)
            if found.value(path) is not loaded:
                changes.exempt.discard(path)
            elif empty is MISSING:
                del vars(holder)[name]
            else:
                vars(holder)[name] = empty

    return forget


@contextmanager
def _order_drawn_as_at_first(loader: Any) -> Iterator[None]:
    """Lets the sampler start only as often as for a new iterator.

    A StatefulDataLoader starts its sampler again as it loads a state, and a sampler may shuffle at each start.
    """
    is_inside = isinstance(batcher := loader.batch_sampler, BatchSampler) and type(batcher).__module__.startswith(
        "torch"
    )
    owner, name = (loader.batch_sampler, "sampler") if is_inside else (loader, "batch_sampler")
    if (sampler := getattr(owner, name)) is None or loaders.is_stateful(sampler):
        yield
        return
    with _starting(owner, name, 2 if loader.num_workers else 1):  # As often as a new iterator starts it.
        yield


def order_not_drawn(loader: Any) -> AbstractContextManager[None]:
    """Keeps the sampler from starting while persistent workers start, since it may count its epochs."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return nullcontext() if loaders.is_stateful(loader) else _starting(loader, name, 0)


@contextmanager
def _starting(owner: object, name: str, starts: int) -> Iterator[None]:
    stand_in = _Sampler(getattr(owner, name), starts)
    with scoped.attribute(owner, name, stand_in):
        yield
    stand_in.starts = math.inf


class _Sampler:
    """Starts a sampler only so many times, and after that gives the latest iterator again."""

    def __init__(self, sampler: Any, starts: float) -> None:
        self._sampler, self.starts = sampler, starts
        self._iterator: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        if self.starts:
            self.starts, self._iterator = self.starts - 1, iter(self._sampler)
        return self._iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)
