"""Brings one rank's training loaders to the place at which a run was saved."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from lightning_fabric.utilities.data import sized_len
from torch.utils.data import DataLoader

from lightning_safe.checkpoints.resume import loader_states, loaders
from lightning_safe.checkpoints.resume.recorder import Recorder
from lightning_safe.checkpoints.resume.saved_run import SavedRun
from lightning_safe.checkpoints.resume.skipping import Skipper
from lightning_safe.core.reporting import must_arrive
from lightning_safe.host import internals, loop_internals

_NEW_WORKERS = "a stream's persistent workers start anew, with other random numbers"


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
        if self._states and self._trainer.global_rank and saved.has_same_ranks:
            if (own := saved.loader_states()) is None:
                saved.differences.append("a loader's state is too large or not plain, so every rank got rank 0's")
            self._states = own or self._states

    def start_persistent_workers(self) -> None:
        """Starts them early. That draws a random number, which the interrupted run drew in its first epoch."""
        for loader in filter(loaders.has_persistent_workers, self._loaders):
            if loaders.is_map_style(loader):
                self._has_lost_worker_state = True
                with self._skipper.probe.installed([loader]), loader_states.order_not_drawn(loader):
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
        """Tells whether the epoch has had all its batches. Persistent workers must still repeat their first epoch.

        Persistent workers must still go through their first epoch.
        """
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
        self._forget_states = loader_states.load(self._trainer, self._states, start, self._recorder.changes, moved)
        if failures:
            self._states = []
            self.end_epoch()
        elif ahead:
            fetcher.batches = [(batch, saved["batches"], 0) for batch in ahead]
