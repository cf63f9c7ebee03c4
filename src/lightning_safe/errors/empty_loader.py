import math
import time
from typing import Any

from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.errors.empty_data import drops_its_only_batch, empty_loader

_LOOPS = {"fit": "training", "validate": "validation", "test": "test", "predict": "prediction"}
# For a run with no limit on its epochs, which an empty stream never lets end.
PATIENCE_SECONDS = 60.0


class EmptyLoader(BuiltinCheck):
    """Warns, with the reason, of a run that gets no batch, and of a validation whose only batch is dropped."""

    name = "empty-loader"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._first_epoch_ended: float | None = None
        self._dry: list[Any] = []

    def on_epoch_end(self) -> None:
        run = self.run
        if self._first_epoch_ended is None:
            self._first_epoch_ended = time.monotonic()
            # An empty validation set may be meant, unlike a dropped one.
            for loader in filter(drops_its_only_batch, run.empty_validation_loaders()):
                run.report.warn(empty_loader(loader, "validation"))
        elif not self._dry:
            return
        # A stream, such as a replay buffer, may fill only after some epochs.
        self._dry = run.loaders_without_batches()
        has_waited = time.monotonic() - self._first_epoch_ended >= PATIENCE_SECONDS
        if self._dry and has_waited and math.isinf(run.length().epochs):
            self._say_dry()

    def on_success(self) -> None:
        """Lightning starts no epoch for a loader whose length is 0."""
        if self._dry:
            return self._say_dry()
        for loader in self.run.loaders_without_batches():
            self.run.report.warn(empty_loader(loader, _LOOPS[self.run.stage]))

    def _say_dry(self) -> None:
        """A stream that is empty on some ranks only is for `even-epochs` to report."""
        loader, self._dry = self._dry[0], []
        if self.run.peers.count("no batches") == self.run.world_size:
            self.run.report.warn(empty_loader(loader, "training"))
