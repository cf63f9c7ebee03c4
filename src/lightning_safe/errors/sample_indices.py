from contextlib import ExitStack

from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.core.loader_internals import recording_indices


class SampleIndices(BuiltinCheck):
    """Keeps the indices that the loaders have last drawn, so that a finding can name the sample."""

    name = "sample-indices"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._stack = ExitStack()

    def on_connected(self) -> None:
        """Before the set-up, since ``estimated_stepping_batches`` makes the first iterator there."""
        self._stack.enter_context(recording_indices())

    def close(self) -> None:
        self._stack.close()
