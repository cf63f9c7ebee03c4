"""Lets the save after a signal hold a stateful stream's place from before the batch that Lightning fetches ahead."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints.resume import loaders
from lightning_safe.core.patches import Patches
from lightning_safe.host import internals, loop_internals


class StreamPlace:
    """Keeps the loaders' states from before each fetch, once it has been asked.

    It does nothing before that, since a run that is not stopping must not read the state so often.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._is_watching = self._has_tried = False
        self._before_fetch = Patches()

    def has_its_place(self) -> bool:
        """Tells whether to save now. False if that would pass over a batch, and a save one step later would not."""
        if self._has_tried or not self._is_ahead():
            return True
        if not self._is_watching:
            self._is_watching = True
            self._patches.before(self._trainer.fit_loop.epoch_loop, "advance", self._keep_states)
            self._patches.enter(self._before_fetch)
        return False

    def _is_ahead(self) -> bool:
        is_stateful = any(map(loaders.is_stateful, loop_internals.training_loaders(self._trainer)))
        return is_stateful and bool(loaders.fetched_ahead(internals.training_fetcher(self._trainer)))

    def _keep_states(self) -> None:
        def earlier(current: Callable[[], Any]) -> Any:
            return states if self._is_ahead() else current()

        self._before_fetch.remove()
        self._has_tried, combined = True, internals.training_fetcher(self._trainer).combined_loader
        with suppress(Exception):  # The save then has the later state, and the resume says so.
            states = copy.deepcopy(getattr(combined, loop_internals.LOADER_STATES)())
            self._before_fetch.around(combined, loop_internals.LOADER_STATES, earlier)
