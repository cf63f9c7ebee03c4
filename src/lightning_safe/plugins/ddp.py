"""SafeDDPStrategy."""

import inspect
from collections.abc import Iterable
from typing import Any

from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_safe.distributed import watchdog
from lightning_safe.findings import ArgumentError, Finding, did_you_mean, listed
from lightning_safe.plugins import internals
from lightning_safe.plugins.ddp_metrics import MetricAgreement, metric_being_logged
from lightning_safe.plugins.ddp_run import DDPRun
from lightning_safe.plugins.launchers import SafeProcessLauncher, SafeScriptLauncher
from lightning_safe.plugins.namespaces import class_for, home_of
from lightning_safe.plugins.transfer import SafeStrategy

_START_METHODS = ("popen", "spawn", "fork", "forkserver")


class SafeDDPStrategy(SafeStrategy, DDPStrategy):
    """A ``DDPStrategy`` that never hangs in silence, and names the rank and the cause when it fails.

    It takes every argument of ``DDPStrategy`` and of ``DistributedDataParallel``, and also:

    Args:
        stall_seconds: How long a rank may make no progress before we report where each rank is. The job is never ended
            for it. The default is ``LIGHTNING_SAFE_STALL_SECONDS``, or 120.
        ignore: Ids of findings to silence.
    """

    run_class = DDPRun
    stall_seconds: float | None = None
    metric_agreement: MetricAgreement | None = None

    def __init__(
        self, *args: Any, stall_seconds: float | None = None, ignore: str | Iterable[str] = (), **kwargs: Any
    ) -> None:
        # A subclass that wraps the model itself may have options of its own.
        given = [] if internals.builds_ddp_itself(type(self), DDPStrategy) else list(kwargs.keys())
        self._accept(ignore, given, SafeDDPStrategy.__init__, DDPStrategy.__init__, DistributedDataParallel.__init__)
        if stall_seconds is not None:
            self.stall_seconds = watchdog.stall_seconds(stall_seconds)
        super().__init__(*args, **kwargs)
        if self._start_method not in _START_METHODS:
            fix = did_you_mean(str(self._start_method), _START_METHODS) or f"choose from {listed(_START_METHODS)}."
            raise ArgumentError(
                Finding("unknown-argument", f"start_method={self._start_method!r} is unknown.", fix=fix)
            )

    @property
    def finds_unused_parameters(self) -> bool:
        return bool(self._ddp_kwargs.get("find_unused_parameters") or self._ddp_kwargs.get("static_graph"))

    @property
    def expects_equal_models(self) -> bool:
        return bool(self._ddp_kwargs.get("init_sync", True) and self._ddp_kwargs.get("process_group") is None)

    @override
    def _configure_launcher(self) -> None:
        if self._start_method == "popen":
            launcher = class_for(SafeScriptLauncher, home_of(self))
            self._launcher = launcher(self.cluster_environment, self.num_processes, self.num_nodes)
        else:
            self._launcher = class_for(SafeProcessLauncher, home_of(self))(self, start_method=self._start_method)

    @override
    def reduce(self, tensor: Tensor, group: Any | None = None, reduce_op: Any = "mean") -> Tensor:
        if self.metric_agreement is not None and (name := metric_being_logged(inspect.currentframe())):
            return self.metric_agreement.reduce(name, tensor, group, reduce_op)
        return super().reduce(tensor, group, reduce_op)

    @override
    def on_exception(self, exception: BaseException) -> None:
        # Lightning would overwrite the error about unused parameters, whose names we have just added to it.
        if not any("[unused-parameters]" in note for note in getattr(exception, "__notes__", ())):
            super().on_exception(exception)
