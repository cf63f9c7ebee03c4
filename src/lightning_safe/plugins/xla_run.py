"""A run on an XLA device."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_safe import scoped, torch_internals
from lightning_safe.findings import Finding
from lightning_safe.plugins import internals
from lightning_safe.plugins.run import Run
from lightning_safe.plugins.transfer import is_stock
from lightning_safe.xla import runtime
from lightning_safe.xla.recompiles import RecompileWatch, compilations


def worker_variables(trainer: Any) -> dict[str, str | None]:
    """What a process needs while it trains on XLA, and must not keep afterwards."""
    bfloat16 = {"XLA_USE_BF16": "1"} if trainer is not None and trainer.precision == "bf16-true" else {}
    return {"CUDA_VISIBLE_DEVICES": "", **bfloat16, **runtime.offline_variables_here()}


class XLARun(Run):
    def begin(self) -> None:
        super().begin()
        self._recompiles = RecompileWatch()
        trainer, strategy = self.trainer, self.strategy
        if trainer.precision == "16-true":
            message = 'XLAPrecision("16-true") silently trains in float32.'
            self.reporter.stop(Finding("xla-precision", message, fix='use "bf16-true" or "32-true".'))
        if is_stock(strategy.accelerator.get_device_stats):
            self.shadow(strategy.accelerator, "get_device_stats", runtime.memory_statistics)
        if strategy.on_one_device:
            self._be_the_worker()
        elif strategy.host is not None:
            self.cleanup.enter_context(internals.wrapping_of_xla_closure(trainer.precision_plugin, self._average))

    def batch_to_device(self, move: Callable[..., Any], batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        if self.reporter.leader and (finding := self._recompiles.observe(batch, compilations())):
            self.reporter.warn(finding)
        return super().batch_to_device(move, batch, device, dataloader_idx)

    def _be_the_worker(self) -> None:
        # Counted while they are still visible, so that this process can use its GPUs afterwards.
        torch_internals.count_gpus_through_the_runtime()
        variables = worker_variables(self.trainer)
        if torch.cuda.is_initialized():
            del variables["CUDA_VISIBLE_DEVICES"]
        self.cleanup.enter_context(scoped.variables_kept("XLA_USE_BF16", "PT_XLA_DEBUG"))
        self.cleanup.enter_context(scoped.variables(variables))
        with self.reporter.optional("Keeping the loader's own sampler"):
            self.cleanup.enter_context(internals.no_distributed_sampler(self.trainer))
        self.reporter.stop(*runtime.wrong_precision(self.strategy.root_device))

    def _average(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        self.strategy.host.average(self.trainer.global_rank, [w.grad for w in weights if w.grad is not None])
        return loss
