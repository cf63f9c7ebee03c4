from contextlib import ExitStack

from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.distributed import nccl_errors


class NCCLErrors(BuiltinCheck):
    """Lets a CUDA error reach you under NCCL, where torch would abort the process. Enforces the group's timeout."""

    name = "nccl-errors"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._making_group = ExitStack()

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type == "cuda" and run.makes_group and nccl_errors.can_take_over()

    def before_rendezvous(self) -> None:
        self._making_group.enter_context(nccl_errors.taking_over(self.run.rank, self.run.children))

    def after_rendezvous(self) -> None:
        self.close()

    def close(self) -> None:
        self._making_group.close()
