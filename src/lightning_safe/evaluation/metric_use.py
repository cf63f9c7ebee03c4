"""Finds torchmetrics objects that are used in a way that gives believable wrong numbers."""

import functools
import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

from torch import Tensor
from torchmetrics import MeanMetric

from lightning_safe.checkpoints.resume.metric_internals import model_metrics
from lightning_safe.core import tensors
from lightning_safe.core.builtin import is_power_of_two
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.frames import is_framework
from lightning_safe.core.patches import Patches
from lightning_safe.evaluation import internals
from lightning_safe.findings import Finding
from lightning_safe.host.internals import TUNER_NAMES, evaluation_loop, is_tuning
from lightning_safe.host.run import TrainerCheck, TrainerRun

# How a metric is reset shows in the first epochs.
_EPOCHS_WATCHED, _STEPS_COMPARED = 3, 256
_SMALLEST_ERROR = 0.02
# These are meant to run on: totals, records and windows.
_RUNNING = ("torchmetrics.aggregation", "torchmetrics.wrappers.running", "torchmetrics.wrappers.minmax")
# Scores of a whole set. Others, such as PSNR, are averaged over images by convention.
_OF_A_SET = ("torchmetrics.classification.", "torchmetrics.regression.r2")


class MetricUse(TrainerCheck):
    """Warns of a torchmetrics object that is never reset, that two loops share, or whose batch values are averaged."""

    name = "metric-use"
    needs = (TrainerRun, *internals.RESULT_NAMES, *TUNER_NAMES)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.stage != "predict" and run.device.type != "xla"

    def start(self) -> None:
        self._loop, self._evaluations = evaluation_loop(self.run.trainer), 0
        self._metrics = {
            name: metric
            for name, metric in model_metrics(self.run.trainer).items()
            if isinstance(metric, MeanMetric) or not type(metric).__module__.startswith(_RUNNING)
        }
        # For each loop until its first step has ended: each metric's count of updates, and whether it has a result.
        self._starts: dict[bool, dict[str, tuple[int, bool]]] = {}
        self._trained, self._running, self._shared = set[str](), set[str](), set[str]()
        self._states: dict[str, tuple[int, dict[str, Any]]] = {}
        self._averaged: dict[str, Finding] = {}
        self._computed = set[str]()  # By a hook at the evaluation's end.
        self._follows_evaluation = False
        self._logged: defaultdict[str, list[tuple[Tensor, dict[str, Any]]]] = defaultdict(list)
        self._in_loop = Patches(lambda error: self.run.checks.contain(self, error))
        self.sleep()
        if self._metrics:
            self.patches.enter(self._in_loop)
            self.patches.after(self._loop, "on_run_start", self._begin_evaluation)

    def on_epoch_start(self) -> None:
        if self._metrics and self.run.progress.epochs <= _EPOCHS_WATCHED and not is_tuning():
            self._begin(is_training=True)
            self.wake()

    def on_batch_end(self) -> None:
        self._end_first_step(is_training=True)
        self.sleep()

    def on_epoch_end(self) -> None:
        if self.run.progress.epochs < _EPOCHS_WATCHED:  # A value that each step computes may be meant to run on.
            self._running |= {name for name, metric in self._metrics.items() if internals.has_result(metric)}

    def _begin(self, is_training: bool) -> None:
        self._starts[is_training] = {
            name: (m.update_count, internals.has_result(m)) for name, m in self._metrics.items()
        }

    def _begin_evaluation(self) -> None:
        self._in_loop.remove()
        self._evaluations += 1
        if not (self._evaluations <= _EPOCHS_WATCHED or is_power_of_two(self._evaluations)) or is_tuning():
            return
        self._begin(is_training=False)
        of_sets = ((name, m) for name, m in self._metrics.items() if type(m).__module__.startswith(_OF_A_SET))
        self._states = {name: (metric.update_count, internals.state_of(metric)) for name, metric in of_sets}
        self._logged.clear()
        self._in_loop.after(self._loop, internals.STEP, lambda: self._end_first_step(is_training=False))
        self._in_loop.before(internals.results_of(self._loop), "update_metrics", self._note_log, with_arguments=True)
        self._in_loop.before(self._loop, internals.LOADER_END, self._end_first_loader)
        self._in_loop.before(self._loop, "on_run_end", self._watch_hooks)
        self._in_loop.before(self._loop, internals.END, self._end_evaluation)

    def _end_first_step(self, is_training: bool) -> None:
        """Looks at the metrics that the step has added to. One that it has reset first has not grown."""
        is_later = self.run.progress.epochs > 1 if is_training else self._follows_evaluation
        for name, (count, had_result) in self._starts.pop(is_training, {}).items():
            if (metric := self._metrics[name]).update_count <= count:
                continue
            may_run_on = is_training and (name in self._running or not is_framework(type(metric).__module__))
            if count and had_result and is_later and not may_run_on:
                self.run.report.warn(_not_reset(name, count))
            elif is_training:
                self._trained.add(name)
            elif count and name in self._trained:
                self._shared.add(name)

    def _note_log(self, key: str, value: object, *_: Any) -> None:
        if isinstance(value, Tensor) and len(seen := self._logged[key]) < _STEPS_COMPARED:
            seen.append((value, {name: internals.latest_result(metric) for name, metric in self._metrics.items()}))

    def _keys_from(self, name: str) -> list[str]:
        """Returns the keys under which the steps have logged what this metric returned for their batch."""
        same = (key for key, seen in self._logged.items() if all(_is_same(value, of[name]) for value, of in seen))
        # Other scores too are 0 or 1 for a batch that is all wrong or all right.
        return [key for key in same if not {0, 1} >= set(tensors.numbers([value for value, _ in self._logged[key]]))]

    def _end_first_loader(self) -> None:
        states, self._states, items = self._states, {}, internals.items_of(self._loop)
        is_logged_whole = {id(item.value) for item in items.values()}
        for name, (updates, before) in states.items():
            metric = self._metrics[name]
            for key in items.keys() & self._keys_from(name) if id(metric) not in is_logged_whole else ():
                item, steps = items[key], items[key].update_count
                # Otherwise the metric has been reset in between, or has also scored something else.
                if metric.update_count - updates != steps or steps < 2 or not item.meta.is_mean_reduction:
                    continue
                with suppress(RuntimeError, ValueError):  # Not every state can be cut to one epoch, or computed.
                    whole = internals.result_since(metric, before)
                    total, count, true = tensors.numbers([item.value, item.cumulated_batch_size, whole])
                    if count > steps and abs(total / count - true) > _SMALLEST_ERROR:
                        self._averaged[name] = _averaged(item.meta.name, name, total / count, true)

    def _watch_hooks(self) -> None:
        for name in self._shared | self._averaged.keys():
            self._in_loop.before(self._metrics[name], "compute", functools.partial(self._computed.add, name))

    def _end_evaluation(self) -> None:
        computed = self._computed | {name for name in self._shared if internals.has_result(self._metrics[name])}
        findings = [_shared(name) for name in sorted(self._shared & computed)]
        self._follows_evaluation = not self.run.trainer.sanity_checking
        if self._follows_evaluation:
            findings += [finding for name, finding in self._averaged.items() if name not in computed]
        self._shared, self._averaged, self._computed = set(), {}, set()
        self.run.report.warn(*findings)


def _is_same(logged: Tensor, result: object) -> bool:
    if not (tensors.is_plain(logged) and isinstance(result, Tensor) and result.numel() == 1):
        return False
    return math.isclose(*tensors.numbers([logged, result]), abs_tol=1e-7)


def _not_reset(name: str, updates: int) -> Finding:
    return Finding(
        "metric-not-reset",
        f"the metric {name} is computed after each epoch and not reset, so its value is that of all epochs so far.",
        evidence=f"confirmed: this epoch has added to {updates} earlier update(s).",
        fix="call its reset() after compute(). Or log the object itself, which Lightning then resets.",
    )


def _shared(name: str) -> Finding:
    return Finding(
        "metric-shared",
        f"training and validation both update the metric {name}, so its validation value includes training batches.",
        evidence="confirmed: it was not reset between them.",
        fix="give each loop its own metric object, as with clone().",
    )


def _averaged(logged: str, name: str, mean: float, true: float) -> Finding:
    return Finding(
        "metric-averaged",
        f"{logged!r} is the mean of what the metric {name} gave for each batch, which is not its value for the set.",
        evidence=f"confirmed: the mean is {mean:.3f}, and the value for the same samples together is {true:.3f}.",
        fix=f"update the metric in the step, and log the metric object itself: self.log({logged!r}, self.{name}).",
    )
