"""Defines `SafeXLAStrategy`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_fabric.utilities.types import ReduceOp
from lightning_utilities.core.rank_zero import rank_zero_only
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import XLAStrategy
from torch import Tensor
from typing_extensions import override

from lightning_safe.check import Check
from lightning_safe.core import scoped, torch_internals
from lightning_safe.core.options import Names
from lightning_safe.core.patches import Patches
from lightning_safe.core.reporting import Reporter
from lightning_safe.host import internals
from lightning_safe.host.namespaces import UNIFIED, class_for, home_of, namespace_among
from lightning_safe.plugins.accelerators import require_xla
from lightning_safe.plugins.base import SafeStrategy
from lightning_safe.plugins.builtin import checked_options
from lightning_safe.xla import runtime
from lightning_safe.xla.threads import HostCollectives, set_rank_for_this_thread


class SafeXLAStrategy(SafeStrategy, XLAStrategy):
    """An ``XLAStrategy`` that keeps CUDA out of its workers, and loses neither their results nor their errors.

    On one device it runs in the calling process, as ``SingleDeviceXLAStrategy`` does. It takes every argument of
    ``XLAStrategy``, and also:

    Args:
        ignore: Ids of findings to silence.
        stop_on: Ids of warnings that are to stop the run.
        disable: Names of checks and repairs to turn off.
        checks: Your own subclasses of `Check`.
        resume: Each `fit` goes on from the newest valid checkpoint of the same job.
    """

    # Off where it stands in for SingleDeviceXLAStrategy, since reading ahead changes which random numbers a batch gets.
    prefetch_on_one_device = True
    host: HostCollectives | None = None
    _shares_its_process = False

    def __init__(
        self,
        *args: Any,
        ignore: Names = (),
        stop_on: Names = (),
        disable: Names = (),
        checks: Sequence[type[Check]] = (),
        resume: bool = False,
        **kwargs: Any,
    ) -> None:
        self._accept(
            checked_options(ignore, stop_on, disable, checks, resume),
            list(kwargs.keys()),
            SafeXLAStrategy.__init__,
            XLAStrategy.__init__,
        )
        require_xla()
        # The parent checks the classes of its plugins at once, before a Trainer could tell us the namespace.
        if namespace_among([*args, *kwargs.values()]) == UNIFIED:
            self.__class__ = class_for(type(self), UNIFIED)
        super().__init__(*args, **kwargs)

    @property
    def on_one_device(self) -> bool:
        return self.num_processes == 1 and self.num_nodes == 1

    @property
    @override
    def root_device(self) -> torch.device:
        if not self.on_one_device:
            return super().root_device
        import torch_xla

        device: torch.device = torch_xla.device(self.parallel_devices[0].index)  # type: ignore[index]
        return device

    def enter_worker(self, shares_its_process: bool, host: HostCollectives | None) -> None:
        self._launched, self._shares_its_process, self.host = True, shares_its_process, host

    @override
    def _configure_launcher(self) -> None:
        from lightning_safe.launch.xla import SafeXLALauncher

        self._launcher = None if self.on_one_device else class_for(SafeXLALauncher, home_of(self))(self, "fork")

    @override
    def setup_distributed(self) -> None:
        # Not being launched is what makes the parent class rank 0 of 1, with collectives that do nothing.
        self._launched = not self.on_one_device
        if self._shares_its_process:
            set_rank_for_this_thread(rank_zero_only, self.global_rank)
        else:
            vars(rank_zero_only)["rank"] = self.global_rank

    @override
    def setup(self, trainer: Any) -> None:
        copy_on_host = self.host is not None and self._sync_module_states
        through_xla = self._sync_module_states and self.host is None and not self.on_one_device
        with scoped.attribute(self, "_sync_module_states", through_xla):
            super().setup(trainer)
        if self.host is not None and copy_on_host:
            model = trainer.lightning_module
            self.host.copy_from_first(self.global_rank, [*model.parameters(), *model.buffers()])

    @override
    def process_dataloader(self, dataloader: Any) -> Any:
        from lightning_safe.xla.loader import DeviceLoader, MpDeviceLoader

        if isinstance(dataloader, MpDeviceLoader) or (self.on_one_device and not self.prefetch_on_one_device):
            return dataloader
        return DeviceLoader(dataloader, self.root_device)

    @override
    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self.host is None:
            super().barrier(name, *args, **kwargs)
        else:
            self.host.exchange(self.global_rank, None)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self.host is None:
            return super().broadcast(obj, src)
        return self.host.broadcast(self.global_rank, obj, src)

    @override
    def all_gather(self, tensor: Tensor, group: Any | None = None, sync_grads: bool = False) -> Tensor:
        if self.host is None or not isinstance(tensor, Tensor):  # Lightning refuses anything else.
            return super().all_gather(tensor, group, sync_grads)
        return self.host.all_gather(self.global_rank, tensor, sync_grads)

    @override
    def reduce(self, output: Any, group: Any | None = None, reduce_op: Any = "mean") -> Any:
        if self.on_one_device:
            return output
        name: Any = reduce_op.lower() if isinstance(reduce_op, str) else reduce_op
        is_mean = isinstance(name, str) and name in ("mean", "avg")
        is_sum = name == "sum" if isinstance(name, str) else name == ReduceOp.SUM or not isinstance(name, ReduceOp)
        # Lightning refuses any other reduction, and a program that is tried on the CPU must hear of that there.
        if self.host is None or not (is_mean or is_sum):
            return super().reduce(output, group, reduce_op)
        total = sum(self.host.exchange(self.global_rank, torch.as_tensor(output).detach().cpu()))
        return total / self.world_size if is_mean else total

    @override
    def teardown(self) -> None:
        # Lightning forgets here that it is in a worker, and every worker then takes itself for rank 0.
        with scoped.attribute(self, "_launched", self._launched):
            super().teardown()


def patch_run(trainer: Trainer, patches: Patches, report: Reporter) -> None:
    """Makes the changes that `SafeXLAStrategy` needs while it trains, and must not leave behind."""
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
