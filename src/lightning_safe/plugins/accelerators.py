"""The safe accelerators."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning.accelerators import CUDAAccelerator, XLAAccelerator
from typing_extensions import override

from lightning_safe.check import Check
from lightning_safe.core.options import Names
from lightning_safe.findings import ArgumentError, LightningSafeError
from lightning_safe.migration import parse_devices
from lightning_safe.plugins.base import SafePlugin
from lightning_safe.plugins.builtin import checked_options
from lightning_safe.xla import runtime


class SafeCUDAAccelerator(SafePlugin, CUDAAccelerator):
    """A ``CUDAAccelerator`` that tries cuBLAS and cuDNN before the first step, and explains a failure later.

    Args:
        warmup: Whether to try them. ``LIGHTNING_SAFE_WARMUP=0`` also turns that off.
        ignore: Ids of findings to silence.
        stop_on: Ids of warnings that are to stop the run.
        disable: Names of checks and repairs to turn off.
        checks: Your own subclasses of `Check`.
        resume: Each `fit` goes on from the newest valid checkpoint of the same job.
    """

    warmup = True

    def __init__(
        self,
        *,
        warmup: bool = True,
        ignore: Names = (),
        stop_on: Names = (),
        disable: Names = (),
        checks: Sequence[type[Check]] = (),
        resume: bool = False,
        **kwargs: Any,
    ) -> None:
        self._accept(checked_options(ignore, stop_on, disable, checks, resume), kwargs, SafeCUDAAccelerator.__init__)
        super().__init__()
        self.warmup = warmup


class SafeXLAAccelerator(SafePlugin, XLAAccelerator):
    """An ``XLAAccelerator`` that also runs on PJRT's CPU runtime, and says what is wrong with an installation.

    Args:
        ignore: Ids of findings to silence.
        stop_on: Ids of warnings that are to stop the run.
        disable: Names of checks and repairs to turn off.
        checks: Your own subclasses of `Check`.
        resume: Each `fit` goes on from the newest valid checkpoint of the same job.
    """

    def __init__(
        self,
        *,
        ignore: Names = (),
        stop_on: Names = (),
        disable: Names = (),
        checks: Sequence[type[Check]] = (),
        resume: bool = False,
        **kwargs: Any,
    ) -> None:
        self._accept(checked_options(ignore, stop_on, disable, checks, resume), kwargs, SafeXLAAccelerator.__init__)
        require_xla()
        super().__init__()

    @staticmethod
    @override
    def auto_device_count() -> int:  # type: ignore[override]
        if runtime.on_cpu():
            return runtime.cpu_devices()
        # Lightning's own count asks the cloud metadata service, which is only worth doing with a chip present.
        return XLAAccelerator.auto_device_count() if runtime.has_tpu() else 0

    @staticmethod
    @override
    def is_available() -> bool:  # type: ignore[override]
        return SafeXLAAccelerator.auto_device_count() > 0

    @staticmethod
    @override
    def parse_devices(devices: int | str | list[int]) -> int | list[int]:
        available = SafeXLAAccelerator.auto_device_count()
        parsed = parse_devices(devices)
        if parsed in (1, available, -1):
            return 1 if parsed == 1 else available
        if isinstance(parsed, list) and len(parsed) == 1 and parsed[0] < available:
            return parsed
        raise ArgumentError(runtime.device_count_problem(devices, available))

    @staticmethod
    @override
    def get_parallel_devices(devices: int | list[int]) -> list[torch.device]:
        return [torch.device("xla", index) for index in (range(devices) if isinstance(devices, int) else devices)]

    @override
    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return runtime.memory_statistics(device)


def require_xla() -> None:
    if problems := list(runtime.installation_problems(runtime.installation())):
        raise LightningSafeError(*problems)
