"""Finds a dataset's own random generator, of which each forked worker gets a copy."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_safe.batches.search import generators_in
from lightning_safe.core import loader_internals, rng, scoped, torch_internals
from lightning_safe.core.builtin import TrainingCheck
from lightning_safe.core.facts import BuiltinRun, DataFacts
from lightning_safe.core.patches import Patches
from lightning_safe.findings import Finding

_STATES_COMPARED = 3
_EPOCHS_WATCHED, _FIRST_LOOK = 2, 64


class WorkerGenerators(TrainingCheck):
    """Warns if a loader's workers draw the same numbers from copies of the dataset's own generator."""

    name = "worker-generators"
    needs = (DataFacts, *torch_internals.WORKER_NAMES, *loader_internals.FETCHER_NAMES)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return hasattr(os, "memfd_create")  # Linux, where workers are forked.

    def on_connected(self) -> None:
        """Starts before the set-up, which may start the workers. Each adds what it has seen to a file in memory."""
        self._file, self._is_on = os.memfd_create("lightning-safe"), True
        self.patches.on_removal(os.close, self._file)
        self.patches.enter(scoped.wrapped(*torch_internals.worker_signal_setup(), self._in_worker))

    def on_batch_end(self) -> None:
        if self.run.progress.batches == _FIRST_LOOK:
            self._judge()
        self.sleep(until=_FIRST_LOOK) if self.run.progress.batches < _FIRST_LOOK else self.sleep()

    def on_epoch_end(self) -> None:
        self._judge()
        if self.run.progress.epochs == _EPOCHS_WATCHED:
            self.patches.remove()
            self._is_on = False

    def _in_worker(self, set_up: Callable[[], None]) -> None:
        set_up()
        patches, seen = Patches(), list[dict[str, int]]()

        def watch(fetch: Callable[..., Any], fetcher: Any, *args: Any) -> Any:
            before = [] if seen else [_states(fetcher.dataset)]
            batch = fetch(fetcher, *args)
            seen.extend([*before, _states(fetcher.dataset)])
            if len(seen) == _STATES_COMPARED or not seen[0]:
                patches.remove()
                # One that is seeded for each sample, or used only once, is in the same state after each batch.
                for path in (path for path in seen[0] if len({states.get(path) for states in seen}) == len(seen)):
                    note = f"{id(fetcher.dataset)} {hash(tuple(states.get(path, 0) for states in seen))} {path[:200]}\n"
                    with suppress(OSError, UnicodeError):
                        os.write(self._file, note.encode())
            return batch

        patches.enter(scoped.wrapped(*loader_internals.fetch_by_index(), watch))

    def _judge(self) -> None:
        """Warns if two workers have gone through the same states."""
        if not self._is_on:
            return
        datasets = {str(id(getattr(loader, "dataset", None))) for loader in self.run.loaders()}
        for note, count in Counter(os.pread(self._file, 2**16, 0).decode(errors="replace").split("\n")[:-1]).items():
            dataset, _, path = note.split(" ", 2)
            if count > 1 and dataset in datasets:
                self.run.report.warn(
                    Finding(
                        "same-draws-in-workers",
                        f"each loader worker has a copy of the generator {path}, so they all draw the same numbers, "
                        "and new workers draw them again in each epoch.",
                        evidence=f"confirmed: {count} workers went through the same states in their first two batches.",
                        fix="draw from torch's global generator, which each worker seeds anew; or make your own in "
                        "worker_init_fn, from torch.initial_seed().",
                    )
                )


def _states(dataset: object) -> dict[str, int]:
    with suppress(Exception):  # An error here would end the worker.
        return {path: rng.digest(generator) for path, generator in generators_in(dataset).items()}
    return {}
