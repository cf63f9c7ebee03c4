from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_safe.core import tensors
from lightning_safe.core.builtin import BuiltinRun, TrainingCheck
from lightning_safe.findings import Finding
from lightning_safe.training import loss_graph

# A GAN has several losses, and some only in every few steps.
LOSSES = 8


class LossMistakes(TrainingCheck):
    """Warns of a softmax before cross-entropy, and of a column that the loss broadcasts against a row."""

    name = "loss-mistakes"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._left = LOSSES
        # A graph shows neither lines nor the shapes of targets, so the step after a suspect one is observed.
        self._is_suspect = False
        self._observer: loss_graph.Notes | None = None
        self._findings: dict[str, Finding] = {}

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.stage == "fit"

    def before_training_step(self, args: Sequence[Any]) -> None:
        if self._is_suspect and self._observer is None:
            self._observer = loss_graph.Notes(self.run.model)
            self._observer.start()

    def before_backward(self, loss: Tensor) -> None:
        if not self._left and self._observer is None:
            return
        if self._observer is not None and not self.run.clears_gradients_itself:  # Otherwise more losses may come.
            self._observer.stop()
        self._left = max(self._left - 1, 0)
        if type(loss) is not Tensor or tensors.is_capturing(self.run.device):
            return
        for finding in loss_graph.mistakes(loss):
            at = f"rank {self.run.rank}, {self.run.position()}"
            self._findings[finding.id] = replace(finding, where="; ".join(filter(None, [finding.where, at])))
        may_broadcast = self.run.report.wants("broadcast-in-loss") and any(loss_graph.suspect_distances(loss))
        self._is_suspect |= may_broadcast or any(map(self.run.report.wants, self._findings))

    def on_batch_end(self) -> None:
        if self._observer is not None:
            self.close()
            self._left, self._is_suspect = 0, False
            self.on_success()

    def on_success(self) -> None:
        self.run.report.warn(*self._findings.values())

    def on_failure(self) -> None:
        self.close()

    def close(self) -> None:
        if self._observer is not None:
            self._observer.stop()
            self._observer = None
