"""The base class of our own checks and repairs, with the events that they have beyond the public ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, get_args

import torch

from lightning_safe.check import Check
from lightning_safe.core.facts import BuiltinRun, LearningFacts, SyncedMetric
from lightning_safe.core.patches import Patches
from lightning_safe.core.private import Private

StepEvent = Literal[
    "on_batch", "before_training_step", "before_backward", "before_optimizer_step", "before_update", "on_batch_end"
]
Event = Literal[
    "before_run",
    "before_rendezvous",
    "after_rendezvous",
    "on_device",
    "on_connected",
    "before_setup",
    "start",
    "on_epoch_start",
    StepEvent,
    "before_step_metric",
    "before_epoch_metrics",
    "on_epoch_end",
    "on_success",
    "on_failure",
    "explain",
    "after_failure",
]
Needs = tuple[type | Private, ...]


def overridden_events(cls: type, base: type) -> frozenset[Event]:
    """Returns the events of a base class for which a class has methods of its own."""
    events = (name for name in get_args(Event) if hasattr(base, name))
    return frozenset(name for name in events if getattr(cls, name) is not getattr(base, name))


class EndEpoch(StopIteration):
    """Raised by a repair to end the epoch before this batch."""


class BuiltinCheck(Check[BuiltinRun]):
    """A check of ours. It is built, and asked whether it applies, at the first event that it has a method for.

    Attributes:
        needs: The groups of facts that it reads, and the private names that it reads or writes itself. If a name has
            gone, or one behind its facts or events, it is not built.
        fit_only: It is left out of a validation, a test and a prediction.
        events: Those that it has methods for.
    """

    needs: ClassVar[Needs] = ()
    fit_only: ClassVar[bool] = False
    events: ClassVar[frozenset[Event]] = frozenset()

    def __init_subclass__(cls) -> None:
        cls.events = overridden_events(cls, BuiltinCheck)

    @functools.cached_property
    def patches(self) -> Patches:
        """Its own patches, which go when it is closed or dropped. An error of their listeners drops it."""
        return Patches(functools.partial(self.run.checks.contain, self))

    def guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function unless this check has been dropped, and drops it if the function raises."""
        return self.run.checks.call(self, function, *args)

    def sleep(self, until: float = math.inf) -> None:
        """Hears no event of a step before ``on_batch_end`` of the batch with this count. Other events still come."""
        self.run.checks.sleep(self, until)

    def wake(self) -> None:
        self.run.checks.sleep(self, 0)

    def before_run(self) -> None:
        """None of the user's hooks has run yet, and the ranks have not met."""

    def before_rendezvous(self) -> None:
        """The default process group is about to be made."""

    def after_rendezvous(self) -> None:
        """That call has returned."""

    def on_device(self) -> None:
        """This rank's device has been chosen, and no kernel has run on it."""

    def on_connected(self) -> None:
        """The ranks have met, or there is only one."""

    def before_setup(self) -> None:
        """The model is complete, and has not been moved or wrapped."""

    def on_epoch_start(self) -> None:
        """A training epoch has had its first hooks, and is about to fetch a batch."""

    def before_training_step(self, args: Sequence[Any]) -> None:
        """The batch is on the device. An optimizer such as LBFGS runs the step several times for one batch."""

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The user's hooks and the clipping are done with the gradients. A gradient scaler may yet skip the update."""

    def on_batch_end(self) -> None:
        """A training batch has had its hooks."""

    def before_step_metric(self, metric: SyncedMetric) -> None:
        """A value that a step has logged is about to be reduced across ranks."""

    def before_epoch_metrics(self, metrics: Sequence[SyncedMetric]) -> None:
        """The values of an epoch are about to be reduced across ranks."""

    def on_success(self) -> None:
        """The run has come to its end without an error."""

    def on_failure(self) -> None:
        """An error is ending the run. This comes before ``explain``."""

    def after_failure(self, error: Exception) -> None:
        """This error is about to be raised. It has been explained, and the other ranks have been told."""


class TrainingCheck(BuiltinCheck):
    """Judges how a fit learns, so it hears nothing of the Tuner's trials, which diverge and stand still on purpose."""

    needs: ClassVar[Needs] = (LearningFacts,)
    fit_only = True


def is_power_of_two(count: int) -> bool:
    """Tells the counts at which work that grows with the model is done, so that its cost fades."""
    return count.bit_count() == 1


def next_power_of_two(count: int) -> int:
    """Returns the first that is greater than ``count``."""
    return 1 << count.bit_length()
