import math
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from lightning_safe.core import torch_internals
from lightning_safe.core.builtin import TrainingCheck, is_power_of_two, next_power_of_two
from lightning_safe.core.facts import BuiltinRun, LearningFacts, Length
from lightning_safe.core.frames import definition
from lightning_safe.core.usercode import names_in
from lightning_safe.findings import Finding
from lightning_safe.training.patience import FEWEST_BATCHES, is_conclusive, is_overdue

# Up to these lengths, a schedule and a warm-up may well count epochs.
MOST_EPOCHS, MOST_EPOCHS_OF_WARM_UP = 1000, 100
# Of its highest value, a rate this small trains nothing.
COLLAPSED = 1e-4
_ASKS_FOR_SCHEDULES = {"lr_schedulers", "lr_scheduler_configs"}


class Schedules(TrainingCheck):
    """Warns of a learning-rate schedule that is stepped too seldom or never, or that has collapsed."""

    name = "schedules"
    needs = (LearningFacts, *torch_internals.SCHEDULE_NAMES)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._progress = run.progress
        # By id, the count that each followed scheduler began with.
        self._first_counts: dict[int, float] = {}
        # By id, each scheduler's highest rate, and the step of its optimizer since which it has been far below that.
        self._peaks: dict[int, float] = {}
        self._low: dict[int, int] = {}

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return not run.is_smoke_test

    def on_epoch_start(self) -> None:
        if self._progress.epochs == 1:
            by_epoch = [scheduler for scheduler, is_per_step in self.run.schedules() if not is_per_step]
            self._first_counts = {id(part): part.last_epoch for part in by_epoch if hasattr(part, "last_epoch")}
            self._read_rates()
            self.wake()

    def before_update(self, optimizer: Optimizer) -> None:
        # A low rate is read in every step, since it may be the bottom of a cycle.
        if self._low or is_power_of_two(self._progress.batches):
            self._read_rates()
        if not (self._first_counts or self._low):
            return self.sleep(until=next_power_of_two(self._progress.batches) if self._peaks else math.inf)
        count = self._progress.updates[id(optimizer)]
        if is_power_of_two(count):
            for scheduler in self._followed():
                if _is_overruled(scheduler):
                    del self._first_counts[id(scheduler)]
        if count % 1024 == 0 and is_overdue(self.run, count):
            self._judge()

    def on_success(self) -> None:
        """Judges at the end, since a program may begin to step its scheduler after a warm-up of any length."""
        if is_conclusive(self.run, max(self._progress.updates.values(), default=0)):
            self._judge()
            self._read_rates(is_over=True)

    def _read_rates(self, is_over: bool = False) -> None:
        """Follows each schedule's rate. One that waits for a plateau falls when there is nothing left to learn."""
        for scheduler, _ in self.run.schedules():
            optimizer, key = getattr(scheduler, "optimizer", None), id(scheduler)
            rates = [group.get("lr") for group in getattr(optimizer, "param_groups", ())]
            if not rates or hasattr(scheduler, "patience") or not all(isinstance(rate, int | float) for rate in rates):
                continue
            rate, steps = max(rates), self._progress.updates[id(optimizer)]
            peak = self._peaks[key] = max(self._peaks.get(key, 0), rate)
            if rate >= COLLAPSED * peak or not (rate or key in self._low):  # A fall straight to 0 has its own finding.
                self._low.pop(key, None)
            elif 2 * (since := self._low.setdefault(key, steps)) <= steps and (
                is_over or is_overdue(self.run, steps - since)
            ):
                self.run.report.warn(_collapsed(scheduler, peak, rate, since, steps))

    def _judge(self) -> None:
        for scheduler in self._followed():
            stepped = scheduler.last_epoch - self._first_counts.pop(id(scheduler))
            updates, length = self._progress.updates[id(getattr(scheduler, "optimizer", None))], self.run.length()
            is_stepped_often = stepped > self._progress.epochs or scheduler.last_epoch > self.run.position().epoch + 1
            if is_stepped_often or updates < max(FEWEST_BATCHES, 2 * self._progress.epochs):
                continue
            if math.isinf(length.batches_per_epoch):
                length = length._replace(epochs=min(length.epochs, self._progress.epochs * length.steps / updates))
            if horizon := next(_horizons_in_steps(scheduler, length, self.run.world_size), None):
                self.run.report.warn(self._finding(scheduler, horizon, stepped, updates))
            elif not stepped and self._progress.epochs > 2 and _needs_steps(scheduler) and not self._may_step_later():
                self.run.report.warn(_not_stepped(scheduler, self._progress.epochs))

    def _may_step_later(self) -> bool:
        """Tells whether the host steps the schedules, or the program asks for them, perhaps from some epoch on."""
        members = (one for owner in self.run.owners() for cls in type(owner).__mro__ for one in vars(cls).values())
        names = (names_in(member) for member in members if type(member) is FunctionType and definition(member))
        return not (self.run.clears_gradients_itself and all(map(_ASKS_FOR_SCHEDULES.isdisjoint, names)))

    def _followed(self) -> list[Any]:
        return [scheduler for scheduler, _ in self.run.schedules() if id(scheduler) in self._first_counts]

    def _finding(self, scheduler: object, horizon: str, stepped: float, updates: int) -> Finding:
        return Finding(
            "schedule-per-epoch",
            f"{type(scheduler).__name__} has {horizon}, but has been stepped {stepped:g} time(s) in {updates} steps "
            f"of its optimizer, or {self._progress.epochs} epoch(s).",
            evidence=f"likely: that setting fits the run's {self.run.length().steps:.0f} steps, and not its epochs.",
            fix='return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}} from '
            "configure_optimizers. Under manual optimisation, call scheduler.step() after each step.",
        )


def _needs_steps(scheduler: Any) -> bool:
    """Tells whether it counts its steps as torch's do, and is not transformers' constant schedule."""
    function = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    return type(scheduler).step.__module__.startswith("torch.") and "constant" not in getattr(function, "__name__", "")


def _not_stepped(scheduler: object, epochs: int) -> Finding:
    return Finding(
        "schedule-not-stepped",
        f"the schedule {type(scheduler).__name__} has not been stepped in {epochs} epochs, so the learning rate has "
        "not changed.",
        fix="under manual optimisation, call self.lr_schedulers().step() yourself, after each epoch or step.",
    )


def _collapsed(scheduler: object, peak: float, rate: float, since: int, steps: int) -> Finding:
    return Finding(
        "schedule-collapsed",
        f"the schedule {type(scheduler).__name__} has collapsed: the learning rate has fallen from {peak:.3g} to "
        f"{rate:.3g}, and has been too small to train since step {since} of {steps}.",
        fix='if the schedule counts epochs, give it "interval": "epoch". Otherwise let it fall more slowly.',
    )


def _is_overruled(scheduler: Any) -> bool:
    """Tells whether the program has set another rate, as a warm-up by hand does. A tensor is not read."""
    with suppress(AttributeError):  # Not every scheduler has a rate before its first step.
        if type(scheduler).get_last_lr is lr_scheduler.LRScheduler.get_last_lr:
            rates = zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=False)
            return any(Tensor not in (type(group["lr"]), type(last)) and group["lr"] != last for group, last in rates)
    return False


def _horizons_in_steps(scheduler: Any, length: Length, world_size: int) -> Iterator[str]:
    """Yields the settings that fit the run's steps, and are no likely number of epochs.

    A try-out cuts a long run short, so a small setting counts only if it is the very number of steps.
    """
    if not math.isfinite(length.steps):
        return
    accumulation = length.batches_per_epoch / length.steps_per_epoch if math.isfinite(length.batches_per_epoch) else 1
    totals = [length.steps * factor for factor in (1, accumulation, world_size, accumulation * world_size)]
    for first, part in torch_internals.parts_of_schedule(scheduler):
        keywords = getattr(next(iter(getattr(part, "lr_lambdas", ())), None), "keywords", {})  # As in transformers.
        cycle = part.total_size if isinstance(part, lr_scheduler.CyclicLR) else None
        whole_run = {name: getattr(part, name, None) for name in ("total_steps", "T_max", "total_iters")}
        for name, steps in {"num_training_steps": keywords.get("num_training_steps"), **whole_run}.items():
            if isinstance(steps, int | float) and steps > 2 * length.epochs:
                slack = 2 if "steps" in name else 1.1  # The other names are as often used for epochs.
                is_near = any(total / slack <= first + steps <= slack * total for total in totals)
                if is_near if steps > MOST_EPOCHS else first + steps in totals:
                    yield f"{name}={steps:.0f}"
        for name, steps, most_epochs in (
            ("num_warmup_steps", keywords.get("num_warmup_steps"), MOST_EPOCHS_OF_WARM_UP),
            ("step_size_up + step_size_down", cycle, MOST_EPOCHS),
        ):
            if isinstance(steps, int | float) and max(most_epochs, 2 * length.epochs) < steps <= 2 * max(totals):
                yield f"{name}={steps:.0f}"
