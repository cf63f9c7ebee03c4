"""Defines `SafeDDPStrategy`."""

from collections.abc import Sequence
from typing import Any

from pytorch_lightning.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_safe.check import Check
from lightning_safe.core.options import Names
from lightning_safe.distributed import watchdog
from lightning_safe.findings import ArgumentError, Finding, did_you_mean, listed
from lightning_safe.host import internals
from lightning_safe.migration.activation_checkpointing import uses_activation_checkpointing
from lightning_safe.plugins.base import SafeStrategy
from lightning_safe.plugins.builtin import checked_options

_START_METHODS = ("popen", "spawn", "fork", "forkserver")


class SafeDDPStrategy(SafeStrategy, DDPStrategy):
    """A ``DDPStrategy`` that never hangs in silence, and names the rank and the cause when it fails.

    It takes every argument of ``DDPStrategy`` and of ``DistributedDataParallel``, and also:

    Args:
        stall_seconds: How long a rank may make no progress before we report where each rank is. The job is never ended
            for it. The default is ``LIGHTNING_SAFE_STALL_SECONDS``, or 120.
        ignore: Ids of findings to silence.
        stop_on: Ids of warnings that are to stop the run.
        disable: Names of checks and repairs to turn off.
        checks: Your own subclasses of `Check`.
        resume: Each `fit` goes on from the newest valid checkpoint of the same job.
    """

    stall_seconds: float | None = None
    # find_unused_parameters comes from our translation of an old call, and not from the user.
    has_old_default = False

    def __init__(
        self,
        *args: Any,
        stall_seconds: float | None = None,
        ignore: Names = (),
        stop_on: Names = (),
        disable: Names = (),
        checks: Sequence[type[Check]] = (),
        resume: bool = False,
        **kwargs: Any,
    ) -> None:
        # A subclass that wraps the model itself may have options of its own.
        given = [] if internals.builds_ddp_itself(type(self)) else list(kwargs.keys())
        self._accept(
            checked_options(ignore, stop_on, disable, checks, resume),
            given,
            SafeDDPStrategy.__init__,
            DDPStrategy.__init__,
            DistributedDataParallel.__init__,
        )
        if stall_seconds is not None:
            self.stall_seconds = watchdog.stall_seconds(stall_seconds)
        super().__init__(*args, **kwargs)
        if (method := getattr(self, "_start_method", "popen")) not in _START_METHODS:
            fix = did_you_mean(str(method), _START_METHODS) or f"choose from {listed(_START_METHODS)}."
            raise ArgumentError(Finding("unknown-argument", f"start_method={method!r} is unknown.", fix=fix))

    @property
    def finds_unused_parameters(self) -> bool:
        return bool(self._ddp_kwargs.get("find_unused_parameters") or self._ddp_kwargs.get("static_graph"))

    def fit_old_default_to_model(self) -> None:
        """Turns off DDP's search for unused parameters under activation checkpointing, where it can fail."""
        if self.has_old_default and self.model is not None:
            self._ddp_kwargs["find_unused_parameters"] = not uses_activation_checkpointing(self.model.modules())

    @override
    def on_exception(self, exception: BaseException) -> None:
        # Lightning would overwrite the error about unused parameters, whose names we have just added to it.
        if not any("[unused-parameters]" in note for note in getattr(exception, "__notes__", ())):
            super().on_exception(exception)
