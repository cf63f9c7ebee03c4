"""A bad gradient spreads to every layer before its own, so a few small parameters show nearly all."""

import math

from torch import Tensor
from torch.nn import Module

from lightning_safe.core.tensors import is_plain

PROBES, LARGEST = 6, 2**14


class GradientProbes:
    """The first, the last and some between, of the small parameters that have a gradient on the CPU at first use."""

    _weights: list[Tensor] | None = None

    def are_finite(self, model: Module) -> bool:
        if self._weights is None:
            small = [w for w in model.parameters() if is_plain(w.grad) and w.is_cpu and w.numel() <= LARGEST]
            places = {round(probe * (len(small) - 1) / (PROBES - 1)) for probe in range(PROBES)}
            self._weights = [small[place] for place in places] if small else []
        total = 0.0
        for weight in self._weights:
            if (gradient := weight.grad) is not None:
                total += (gradient.float() if gradient.element_size() == 2 else gradient).sum().item()
        return math.isfinite(total)
