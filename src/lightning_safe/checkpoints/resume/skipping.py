"""Skips the batches that an interrupted epoch has trained on, if there is evidence that the data is the same."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import get_worker_info
from tqdm.auto import tqdm

from lightning_safe.checkpoints.resume import format1, loaders
from lightning_safe.checkpoints.resume.attributes import Attributes
from lightning_safe.checkpoints.resume.loaders import Fingerprint, NextFetch
from lightning_safe.checkpoints.resume.recorder import Recorder
from lightning_safe.checkpoints.resume.saved_run import SavedRun
from lightning_safe.core import rng, scoped
from lightning_safe.host import internals, loop_internals

_AS_STOCK = "so no batch is skipped, as on stock Lightning"
_INDICES_AT_ONCE = 4096
_DREW, _COUNTED, _OVER = range(3)


class Skipper:
    """Makes the interrupted epoch's iterator, compares how it begins, and skips the batches already trained on."""

    def __init__(self, recorder: Recorder, saved: SavedRun) -> None:
        self.probe = WorkerProbe()
        self._recorder, self._saved, self._differences = recorder, saved, saved.differences
        self._trainer, self._peers = recorder.trainer, recorder.peers

    @property
    def _fetcher(self) -> Any:
        return internals.training_fetcher(self._trainer)

    @property
    def _loaders(self) -> list[Any]:
        return loop_internals.training_loaders(self._trainer)

    def start_iterator(self, fetch_ahead: bool = True) -> None:
        """Makes the iterator, under the random state with which the interrupted run made it."""
        self._saved.restore_random(self._saved.state.get("iter", {}))
        self._recorder.before_iter()
        as_it_is = fetch_ahead or not hasattr(self._fetcher, "prefetch_batches")
        unread = nullcontext() if as_it_is else scoped.attribute(self._fetcher, "prefetch_batches", 0)
        with self.probe.installed(self._loaders), unread:
            iter(self._fetcher)

    def skip_together(self, count: int, is_wanted: bool) -> bool:
        """Skips ``count`` batches and waits for the other ranks, which must all call it.

        Returns False if this rank has not skipped: its iterator then gives every batch.
        """
        peers = self._peers
        peers.count("catching up")
        with scoped.attribute(peers, "is_catching_up", True):
            has_skipped = is_wanted and (not count or (self._begins_alike() and self._skip_rest(count)))
            if is_wanted and not has_skipped and not self.is_at_next_batch():
                peers.count("began again")
            # A rank that went ahead would take the others for stalled. One without this repair is not waited for.
            peers.count("caught up")
            peers.wait(lambda: self._answer_signal() or peers.counted("catching up") >= peers.world_size)
            peers.wait(
                lambda: self._answer_signal() or peers.counted("caught up") >= peers.counted("catching up"), math.inf
            )
        # A stream that is shorter than another rank's would end the epoch before that one's unseen batches.
        if has_skipped and count and self._fetcher.length is None and peers.counted("began again"):
            return not self._restart("another rank's stream is not where it was")
        return has_skipped

    def is_at_next_batch(self) -> bool:
        """Tells whether a stream is about to give the batch that the interrupted run had fetched ahead."""
        ahead = loaders.fetched_ahead(self._fetcher)
        now = format1.fingerprint(ahead) if self._saved.is_old else Fingerprint(ahead).value()
        return now is not None and now == self._saved["next batch"]

    def _begins_alike(self) -> bool:
        """Fetches the first batch, and puts it back if it is not the one that the interrupted epoch began with."""
        fetcher, taken = self._fetcher, list[Any]()
        before = {name: list(value) if name == "batches" else value for name, value in vars(fetcher).items()}
        NextFetch(fetcher, lambda iterator: taken.append(item := next(iterator)) or item)  # type: ignore[func-returns-value]
        if self._drop(0) and self._is_same(self._recorder.beginning()):
            return True
        vars(fetcher).update(before)
        if taken:
            NextFetch(fetcher, lambda _: taken.pop())
        self._recorder.has_other_beginning()
        if not self.is_at_next_batch():  # A script may have found the place itself.
            self._differences.append(f"the data does not begin as the interrupted epoch did, {_AS_STOCK}")
        return False

    def _is_same(self, now: dict[str, Any]) -> bool:
        if self._saved.is_old:
            return format1.begins_alike(self._saved.state, self._trainer)
        if (before := self._saved["beginning"]) is None:  # It was lost with this rank.
            return True
        has_indices = None not in (before["indices"], now["indices"])
        if has_indices and before["indices"] != now["indices"]:
            return False
        if before["batches"] == now["batches"]:
            return has_indices or now["batches"] is not None
        # A dataset that is read from its start may have put the unseen samples there. One that is shuffled has not.
        is_shuffled = has_indices and not now["from the start"]
        if has_indices and self.probe.drew and any(map(loaders.has_persistent_workers, self._loaders)):
            return True
        if is_shuffled:
            self._differences.append("the epoch has the same order, but its first batch holds other values")
        return is_shuffled

    def _skip_rest(self, count: int) -> bool:
        fetcher, saved = self._fetcher, self._saved
        done, after_first = 1 + self._skip_by_index(count - 1), _global_states()
        is_shown = self._trainer.is_global_zero and self._trainer.progress_bar_callback is not None
        for number in tqdm(
            range(done, count), "Skipping the batches already trained on", delay=1, disable=not is_shown
        ):
            if number == count - 1 and saved["next batch"] is None and self._has_drawn_in_turn(after_first, number):
                self._differences.append("the stream draws in turn with the model, so its order may be another now")
            if not self._drop(number):
                break
        if count != saved["fetched"]:
            return True
        indices = loaders.checksum(loaders.latest_indices(fetcher))
        if None not in (indices, saved["indices"]) and indices != saved["indices"]:
            self._differences.append("the sampler did not give the same order again, so some samples may come twice")
        if saved["next batch"] is None or self.is_at_next_batch():
            return True
        return not self._restart("the stream did not give the same batches again")

    def _has_drawn_in_turn(self, earlier: dict[str, int], number: int) -> bool:
        """Tells whether a stream has moved a generator since ``earlier``, to another state than in the saved run."""
        recorded = self._saved["fetches"].get(number, {}) if not all(map(loaders.is_map_style, self._loaders)) else {}
        moved = {name: state for name, state in _global_states().items() if state != earlier[name]}
        return any(name in recorded and rng.digest_of_state(recorded[name]) != state for name, state in moved.items())

    def _restart(self, why: str) -> bool:
        """Starts the stream again and reports why. Returns False if it cannot start again."""
        can_restart = not any(isinstance(loader, Iterator) for loader in self._loaders)
        self._differences.append(f"{why}, {_AS_STOCK}" if can_restart else why)
        if can_restart:
            iter(self._fetcher)
            self._recorder.has_other_beginning()
        return can_restart

    def _skip_by_index(self, most: int) -> int:
        """Skips as many as it can without loading them, and returns their number."""
        fetcher, training = self._fetcher, self._loaders
        if not hasattr(fetcher, "batches") or not all(map(loaders.can_skip_by_index, training)):
            return 0
        if len(training) > 1 and any(len(loader) <= most for loader in training):
            return 0
        count = min(most, fetcher.length - 1) if fetcher.length is not None else 0
        if with_workers := list(filter(loaders.has_workers, training)):
            # Persistent workers take their state into the later epochs, where it is not watched.
            is_kept = any(map(loaders.has_persistent_workers, with_workers))
            if self._saved["epoch"] == 0 if is_kept else self.probe.changed:
                return 0
            # Those that the workers already have are loaded, and each worker must get the batches that it would have.
            count -= 1 + max(loader.prefetch_factor * loader.num_workers for loader in with_workers)
            count = max(0, count - count % math.lcm(*(loader.num_workers for loader in with_workers)))
            if count and not is_kept:
                NextFetch(fetcher, self._fetch_while_workers_are_unchanged)
        for start in range(0, count, _INDICES_AT_ONCE):
            self._answer_signal()
            loop_internals.skip_by_index(fetcher, min(_INDICES_AT_ONCE, count - start))
        return count

    def _fetch_while_workers_are_unchanged(self, iterator: Any) -> Any:
        """Fetches a batch, and loads the skipped ones after all if a worker has changed its state.

        A later sample may be the first to draw, and its numbers depend on the skipped ones.
        """
        item, recorder = next(iterator), self._recorder
        if not self.probe.changed:
            NextFetch(self._fetcher, self._fetch_while_workers_are_unchanged)
            return item
        now = recorder.capture()
        with loop_internals.second_pass(self._fetcher) as keep:
            self._saved.restore_random(self._saved["iter"])
            iter(iterator)
            self._saved.restore_random(self._saved["fetches"].get(0, {}))
            if Fingerprint([next(iterator)[0]]).value() == recorder.beginning()["batches"]:
                with scoped.attribute(self._peers, "is_catching_up", True):
                    for _ in range(self._fetcher.fetched):
                        self._answer_signal()
                        item = next(iterator)
                keep()
            else:
                self._differences.append("the workers draw random numbers, and those differ for the rest of the epoch")
        recorder.restore(now)
        return item

    def _drop(self, done: int) -> bool:
        """Loads a batch and drops it.

        Returns False at the end. Only loading moves a stream or a worker's generators as it did the first time.
        """
        self._answer_signal()
        self._saved.restore_random(self._saved["fetches"].get(done, {}))
        self._recorder.before_fetch(done)
        batch = next(self._fetcher, None)
        return (next(batch, None) if isinstance(batch, Iterator) else batch) is not None  # For dataloader_iter.

    def _answer_signal(self) -> bool:
        """Exits if a signal has come, and else returns False. Nothing was trained, so there is nothing to save."""
        if self._peers.signal and self._peers.leave is not None:
            self._peers.leave()
        if self._trainer.received_sigterm:
            raise loop_internals.stopped_by_sigterm(self._trainer)
        return False


def _global_states() -> dict[str, int]:
    return {name: rng.digest(generator) for name, generator in rng.global_generators().items()}


class WorkerProbe:
    """Sees whether loading a batch changes anything in the workers that start inside `installed`.

    If it does not, a batch is the same whichever batches the worker has loaded before, and those can be skipped by
    index. It is used only in the first epoch of a resumed run.
    """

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
        """Tells whether a worker has drawn a random number."""
        return bool(self._flags[_DREW])

    @property
    def changed(self) -> bool:
        """Tells whether a worker has drawn a random number, or changed a number that its dataset keeps."""
        return self.drew or bool(self._flags[_COUNTED])

    def stop(self) -> None:
        self._flags[_OVER] = True


class _InWorker:
    """Wraps a loader's ``worker_init_fn`` and ``collate_fn``, and sets a flag when a worker's state changes."""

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
