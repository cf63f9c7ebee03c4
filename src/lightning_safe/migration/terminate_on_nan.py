"""Provides ``terminate_on_nan=True``. As in 1.x, each step waits for the device, which only a user may ask for."""

from torch import Tensor

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.tensors import are_finite
from lightning_safe.findings import Finding, LightningSafeError


class NonFiniteError(LightningSafeError, ValueError):
    """Stops a run whose loss or weights are not finite. It is a ValueError as in 1.x, which a sweep may rely on."""


class TerminateOnNaN(BuiltinCheck):
    """Stops at the first loss or weight that is not finite."""

    name = "terminate-on-nan"

    def before_backward(self, loss: Tensor) -> None:
        if isinstance(loss, Tensor) and not are_finite([loss])[0]:
            self._stop("the loss")

    def on_batch_end(self) -> None:
        weights = dict(self.run.model.named_parameters())
        for name, is_finite in zip(weights, are_finite(weights.values()), strict=True):
            if not is_finite:
                self._stop(f"the parameter {name}")

    def _stop(self, what: str) -> None:
        raise NonFiniteError(
            Finding(
                "non-finite-loss",
                f"{what} is nan or infinite, and terminate_on_nan=True asks to stop.",
                where=f"rank {self.run.rank}, {self.run.position()}",
                fix="look at that batch; Trainer(detect_anomaly=True) names the operation.",
            )
        )
