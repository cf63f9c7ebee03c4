"""Keeps the host's random state from before each step, for a replay of that step."""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_safe.core import rng

STEPS_PER_COMPARISON = 16
# Python's generator counts as in use for so many steps after it was seen to change, and at the start of a run.
STEPS_IN_USE = 4 * STEPS_PER_COMPARISON


class RandomState(NamedTuple):
    """The state of the three global generators. ``is_older`` means that Python's was copied before an earlier step."""

    of_torch: Tensor
    of_python: Any
    of_numpy: Any
    is_older: bool

    def is_exact(self) -> bool:
        """Tells whether it is that step's state. An older copy is, if its generator has not moved since."""
        return not self.is_older or self.of_python == random.getstate()

    def restore(self) -> None:
        rng.restore({"torch": self.of_torch, "python": self.of_python, "numpy": self.of_numpy}, rng.global_generators())


class RandomStates:
    """Copies the states. Python's is slow to copy and most runs never change it, so it is copied while it is in use."""

    def __init__(self) -> None:
        self._python: tuple[Any, ...] = ()
        self._compared = self._python
        self._steps = self._in_use_until = 0

    def before_step(self) -> RandomState:
        step, self._steps = self._steps, self._steps + 1
        is_compared = step % STEPS_PER_COMPARISON == 0
        if is_fresh := is_compared or step < self._in_use_until:
            self._python = random.getstate()
        if is_compared and self._python != self._compared:
            self._compared, self._in_use_until = self._python, step + STEPS_IN_USE
        return RandomState(torch.default_generator.get_state(), self._python, rng.numpy_state(), not is_fresh)

    def on_epoch_start(self) -> None:
        """Copies in the next steps, since an augmentation that begins late mostly begins with an epoch."""
        self._in_use_until = max(self._in_use_until, self._steps + STEPS_PER_COMPARISON + 1)
