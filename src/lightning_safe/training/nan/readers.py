"""Reads each step's loss and a few of its gradients, without making the host wait for its device."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe.core.tensors import is_plain
from lightning_safe.cuda import recent_batches

Label = TypeVar("Label")
STEPS_PER_COPY = 50
# Allocating pinned memory can wait for the GPU, so it is done for many values at once.
SLOTS = 256
PROBES, LARGEST = 6, 2**14
# Up to so many values, Python adds them sooner than torch starts a kernel.
_SUMMED_IN_PYTHON = 128


class Reader(ABC, Generic[Label]):
    """Reads values from a device later. Each list that it returns has those now known, oldest first."""

    @abstractmethod
    def add(self, value: Tensor, label: Label) -> None: ...

    @abstractmethod
    def arrived(self) -> list[tuple[float, Label]]: ...

    @abstractmethod
    def rest(self) -> list[tuple[float, Label]]:
        """Waits for all the values that are left, and returns them."""


class CUDAReader(Reader[Label]):
    """Queues a copy of each value to pinned memory, and reads it once the GPU has got that far."""

    def __init__(self) -> None:
        self._free: dict[torch.dtype, list[tuple[Tensor, torch.cuda.Event]]] = defaultdict(list)
        self._in_flight: deque[tuple[Tensor, torch.cuda.Event, Label]] = deque()

    def add(self, value: Tensor, label: Label) -> None:
        if not (free := self._free[value.dtype]):
            recent_batches.keep_for_ever(slots := torch.empty(SLOTS, dtype=value.dtype, device="cpu", pin_memory=True))
            free += [(slot, torch.cuda.Event()) for slot in slots]
        slot, copied = free.pop()
        # In the stream's order, so before a CUDA graph writes the next loss to the same memory.
        slot.copy_(value.reshape(()), non_blocking=True)
        copied.record(torch.cuda.current_stream(value.device))
        self._in_flight.append((slot, copied, label))

    def arrived(self) -> list[tuple[float, Label]]:
        known = []
        while self._in_flight and self._in_flight[0][1].query():
            slot, copied, label = self._in_flight.popleft()
            known.append((slot.item(), label))
            self._free[slot.dtype].append((slot, copied))
        return known

    def rest(self) -> list[tuple[float, Label]]:
        for _, copied, _ in self._in_flight:
            copied.synchronize()
        return self.arrived()


class LateReader(Reader[Label]):
    """Reads a group of values once the next group is full, since XLA computes nothing before a step's end."""

    def __init__(self) -> None:
        self._held: list[tuple[Tensor, Label]] = []

    def add(self, value: Tensor, label: Label) -> None:
        self._held.append((value, label))

    def arrived(self) -> list[tuple[float, Label]]:
        return self._read(STEPS_PER_COPY) if len(self._held) >= 2 * STEPS_PER_COPY else []

    def rest(self) -> list[tuple[float, Label]]:
        return self._read(len(self._held))

    def _read(self, count: int) -> list[tuple[float, Label]]:
        due, self._held = self._held[:count], self._held[count:]
        return [(value.item(), label) for value, label in due]


class GradientProbes:
    """Reads the gradients of a few small parameters on the CPU: the first, the last and some between.

    A bad gradient spreads to every layer before its own, so these show nearly all.
    """

    _weights: list[Tensor] | None = None

    def are_finite(self, model: Module) -> bool:
        if self._weights is None:
            small = [w for w in Module.parameters(model) if is_plain(w.grad) and w.is_cpu and w.numel() <= LARGEST]
            places = {round(probe * (len(small) - 1) / (PROBES - 1)) for probe in range(PROBES)}
            self._weights = [small[place] for place in places] if small else []
        total = 0.0
        for weight in self._weights:
            if (gradient := weight.grad) is None:
                continue
            if gradient.numel() > _SUMMED_IN_PYTHON or not 0 < (axes := gradient.ndim) < 3 or gradient.is_sparse:
                total += (gradient.float() if gradient.element_size() == 2 else gradient).sum().item()
            else:
                total += sum(gradient.tolist() if axes == 1 else map(sum, gradient.tolist()))
        return math.isfinite(total)
