"""The safe accelerators."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning.accelerators import CUDAAccelerator, XLAAccelerator
from typing_extensions import override

from lightning_safe.arguments import parse_devices, unknown_arguments
from lightning_safe.findings import ArgumentError, LightningSafeError
from lightning_safe.frames import stack, user_place
from lightning_safe.plugins.namespaces import Portable
from lightning_safe.reporting import Reporter, checked_ids
from lightning_safe.xla import runtime


class SafePlugin(Portable):
    """What our accelerators and strategies share. Giving one to a Trainer turns everything on."""

    # On the class, so that a stock object can become a safe one without being built again.
    ignore: frozenset[str] = frozenset()

    def _accept(self, ignore: str | Iterable[str], given: Iterable[str], *takers: Any) -> None:
        """Refuses any argument that none of the ``takers`` names; the parents would swallow it, or fail much later."""
        self.ignore = checked_ids(ignore)
        parameters = [p for taker in takers for p in inspect.signature(taker).parameters.values()]
        known = [p.name for p in parameters if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        problems = unknown_arguments(type(self).__name__, given, known, user_place(stack()))
        if problems := Reporter(self.ignore).wanted(problems):
            raise ArgumentError(*problems)


class SafeCUDAAccelerator(SafePlugin, CUDAAccelerator):
    """A ``CUDAAccelerator`` that tries cuBLAS and cuDNN before the first step, and explains a failure later.

    Args:
        warmup: Whether to try them. ``LIGHTNING_SAFE_WARMUP=0`` also turns that off.
        ignore: Ids of findings to silence.
    """

    warmup = True

    def __init__(self, *, warmup: bool = True, ignore: str | Iterable[str] = (), **kwargs: Any) -> None:
        self._accept(ignore, kwargs, SafeCUDAAccelerator.__init__)
        super().__init__()
        self.warmup = warmup


class SafeXLAAccelerator(SafePlugin, XLAAccelerator):
    """An ``XLAAccelerator`` that also runs on PJRT's CPU runtime, and says what is wrong with an installation.

    Args:
        ignore: Ids of findings to silence.
    """

    def __init__(self, *, ignore: str | Iterable[str] = (), **kwargs: Any) -> None:
        self._accept(ignore, kwargs, SafeXLAAccelerator.__init__)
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


def wants_warmup(accelerator: object) -> bool:
    switched_off = os.environ.get("LIGHTNING_SAFE_WARMUP", "").strip().lower() in ("0", "false", "no", "off")
    return not switched_off and (not isinstance(accelerator, SafeCUDAAccelerator) or accelerator.warmup)
