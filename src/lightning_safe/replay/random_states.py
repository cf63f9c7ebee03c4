"""Keeps the host's random state from before each step, for a replay of that step."""

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

STEPS_PER_COMPARISON = 16
# A generator counts as in use for so many steps after it was seen to change, and at the start of a run.
STEPS_IN_USE = 4 * STEPS_PER_COMPARISON


class RandomState(NamedTuple):
    of_torch: Tensor
    of_python: Any
    of_numpy: Any
    # The copies that were made before an earlier step, each with the function that made it.
    older: tuple[tuple[Any, Callable[[], Any]], ...]

    def is_exact(self) -> bool:
        """An older copy is that step's state too, if its generator has not moved since."""
        return all(pickle.dumps(state) == pickle.dumps(copy()) for state, copy in self.older)

    def restore(self) -> None:
        torch.set_rng_state(self.of_torch)
        random.setstate(self.of_python)
        if self.of_numpy is not None:
            sys.modules["numpy.random"].set_state(self.of_numpy)


class RandomStates:
    """Python's and NumPy's states take longer to copy than a step's checks to run, and most runs never change them."""

    def __init__(self) -> None:
        self._python, self._numpy = _LastCopy(random.getstate), _LastCopy(_numpy_state)

    def before_step(self) -> RandomState:
        python, numpy = self._python, self._numpy
        older = python.update() + numpy.update()
        return RandomState(torch.default_generator.get_state(), python.state, numpy.state, older)

    def on_epoch_start(self) -> None:
        """An augmentation that begins late mostly begins with an epoch."""
        self._python.expect_use()
        self._numpy.expect_use()


class _LastCopy:
    """Of one generator's state: made anew for each step only while the generator is in use."""

    def __init__(self, copy: Callable[[], Any]) -> None:
        self._copy, self.state, self._compared = copy, None, b""
        self._steps = self._in_use_until = 0

    def update(self) -> tuple[tuple[Any, Callable[[], Any]], ...]:
        """Gives its entry for ``RandomState.older``, if it keeps the copy that it has."""
        step, self._steps = self._steps, self._steps + 1
        if step % STEPS_PER_COMPARISON == 0:
            self.state = self._copy()
            if (compared := pickle.dumps(self.state)) != self._compared:  # NumPy's holds an array, so == will not do.
                self._compared, self._in_use_until = compared, step + STEPS_IN_USE
        elif step < self._in_use_until:
            self.state = self._copy()
        else:
            return ((self.state, self._copy),)
        return ()

    def expect_use(self) -> None:
        self._in_use_until = max(self._in_use_until, self._steps + STEPS_PER_COMPARISON + 1)


def _numpy_state() -> Any:
    numpy = sys.modules.get("numpy.random")
    return numpy and numpy.get_state(legacy=False)
