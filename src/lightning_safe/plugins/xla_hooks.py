"""What `SafeXLAStrategy` needs while it trains, and must not leave behind."""

from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import Trainer

from lightning_safe.core import scoped, torch_internals
from lightning_safe.core.patches import Patches
from lightning_safe.core.reporting import Reporter
from lightning_safe.host import internals
from lightning_safe.plugins.xla import SafeXLAStrategy
from lightning_safe.xla import runtime


def attach(trainer: Trainer, patches: Patches, report: Reporter) -> None:
    strategy = trainer.strategy
    if not isinstance(strategy, SafeXLAStrategy):
        return
    if internals.is_stock(trainer.accelerator.get_device_stats):
        patches.around(trainer.accelerator, "get_device_stats", lambda _, device: runtime.memory_statistics(device))
    if strategy.on_one_device:
        # Counted while they are still visible, so that this process can use its GPUs afterwards.
        with report.optional("the count of GPUs"):
            torch_internals.count_gpus_through_the_runtime()
        variables = runtime.worker_variables(trainer.precision)
        if torch.cuda.is_initialized():
            del variables["CUDA_VISIBLE_DEVICES"]
        patches.enter(scoped.variables_kept("XLA_USE_BF16", "PT_XLA_DEBUG"))
        patches.enter(scoped.variables(variables))
        with report.optional("the use of the loader's own sampler"):
            patches.enter(internals.no_distributed_sampler(trainer))
    elif (collectives := strategy.host) is not None:

        def average(_: object, optimizer: torch.optim.Optimizer, closure: Callable[[], Any]) -> Any:
            loss = closure()
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            collectives.average(trainer.global_rank, [weight.grad for weight in weights if weight.grad is not None])
            return loss

        patches.around(trainer.precision_plugin, internals.XLA_CLOSURE, average)
