"""The base classes of the checks and repairs that need Lightning's Trainer itself."""

from typing import ClassVar

from lightning_safe.core.builtin import BuiltinCheck, Needs
from lightning_safe.host.run import TrainerRun


class TrainerCheck(BuiltinCheck):
    """May use ``run.trainer``, and so applies under no other host."""

    needs: ClassVar[Needs] = (TrainerRun,)
    run: TrainerRun


class Repair(TrainerCheck):
    """Changes a run where stock Lightning would fail or be wrong. It is chosen, called and dropped as a check is."""
