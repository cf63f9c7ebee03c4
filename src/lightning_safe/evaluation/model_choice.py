"""Finds settings and reused objects with which a fit keeps the wrong model, or none."""

import functools
import math
import re
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_safe.core import tensors
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.frames import is_framework
from lightning_safe.core.usercode import inherits
from lightning_safe.evaluation import internals
from lightning_safe.findings import Finding, listed
from lightning_safe.host.internals import LOGGED_NAMES, TUNER_NAMES, is_tuning
from lightning_safe.host.run import TrainerCheck, TrainerRun
from lightning_safe.training.patience import is_conclusive

# Before the end of a fit: so many readings that are better than the first, or that are not finite.
_TREND, _NOT_FINITE_IN_A_ROW = 4, 20
_WORDS_OF = {
    "max": "acc accuracy top f1 auc auroc auprc mcc iou miou dice jaccard map precision recall r2 bleu rouge psnr ssim",
    "min": "loss error err mse mae rmse l1 l2 nll fpr wer cer perplexity ppl",
}
_TURNS_IT_ROUND = {"neg", "negative", "minus", "inv", "inverse", "gap", "drop", "diff", "gain", "std", "adv", "worst"}
# The model of each callback's last fit.
_models = WeakIdKeyDictionary()


class ModelChoice(TrainerCheck):
    """Warns of a monitor with the wrong mode or no number, a used Trainer or callback, and a save that never comes."""

    name = "model-choice"
    needs = (TrainerRun, *internals.CHOICE_NAMES, *LOGGED_NAMES, *TUNER_NAMES)
    fit_only = True

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return not run.is_smoke_test and run.device.type != "xla"

    def start(self) -> None:
        trainer = self.run.trainer
        savers: list[Any] = [one for one in trainer.checkpoint_callbacks if inherits(one, "ModelCheckpoint")]
        callbacks: list[Any] = [*savers, *trainer.early_stopping_callbacks]
        plateaus = [(config.scheduler, config.monitor) for config in trainer.lr_scheduler_configs]
        self._watchers: defaultdict[str, list[Any]] = defaultdict(list)
        for watcher, monitor in [*((one, vars(one).get("monitor")) for one in callbacks), *plateaus]:
            if isinstance(monitor, str) and vars(watcher).get("mode") in ("min", "max"):
                self._watchers[monitor].append(watcher)
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        self._is_resumed, self._stale = trainer.ckpt_path is not None, []
        for callback in callbacks:
            is_of_another = callback in _models and _models[callback]() is not self.run.model
            if is_of_another and not self._is_resumed and math.isfinite(best := _best_of(callback)):
                self._stale.append((callback, best))
            _models[callback] = weakref.ref(self.run.model)
        is_stock = all(is_framework(type(one).__module__) for one in trainer.checkpoint_callbacks)
        intervals = (internals.save_intervals(saver) for saver in savers if saver.save_top_k and is_stock)
        self._rare = [every for every in intervals if max(every) > 1]
        self._has_saved = False
        if self._rare:
            self.patches.after(trainer, "save_checkpoint", lambda: setattr(self, "_has_saved", True))
        if self._watchers:
            self.patches.after(trainer.fit_loop, "on_advance_end", self._look)
            self.patches.after(trainer.fit_loop.epoch_loop.val_loop, "on_run_end", self._look)

    def on_success(self) -> None:
        trainer, warn = self.run.trainer, self.run.report.warn
        epoch, step = trainer.current_epoch, trainer.global_step
        if not self.run.progress.epochs:
            if not self._is_resumed and (0 < trainer.max_steps <= step or 0 < (trainer.max_epochs or 0) <= epoch):
                warn(_used_trainer(epoch, step))
            return
        for name in self._histories:
            self._judge(name, is_over=True)
        if stale := [(type(one).__name__, best) for one, best in self._stale if _best_of(one) == best]:
            warn(_reused(stale))
        if self._rare and not self._has_saved and is_conclusive(self.run, self.run.progress.batches):
            steps, epochs = self._rare[0]
            if steps > step or epochs > max(epoch, 1):
                warn(_never_saved(steps, epochs, step, epoch))

    def _look(self) -> None:
        """Reads each monitored value that is new. Its callback has already waited for it."""
        latest = internals.callback_values(self.run.trainer)
        for name in self._watchers if self.run.progress.batches else ():
            if (
                isinstance(value := latest.get(name), Tensor)
                and value.numel() == 1
                and self._histories[name].add(value)
            ):
                self._judge(name, is_over=False)

    def _judge(self, name: str, is_over: bool) -> None:
        history, watchers = self._histories[name], self._watchers[name]
        # A value may be NaN until there is something to measure, and between two costly measurements.
        fewest = (1 if self.run.trainer.should_stop else 2) if is_over else _NOT_FINITE_IN_A_ROW
        if history.not_finite >= fewest and history.not_finite > 2 * history.longest_gap:
            # Weights that are not finite have a finding of their own.
            if (is_over or history.not_finite == fewest) and all(tensors.are_finite(self.run.model.parameters())):
                self.run.report.warn(_not_finite(name, _names_of(watchers)))
            return
        wanted, (first, *later) = _mode_for(name), history.values or [0.0]
        # A second callback of the same kind may keep the worst model on purpose.
        right = {type(watcher) for watcher in watchers if watcher.mode == wanted}
        wrong = [watcher for watcher in watchers if wanted and type(watcher) not in right]
        if wrong and min(history.values, default=0) >= 0 and len(later) >= (1 if is_over else _TREND):
            gains = [value - first if wanted == "max" else first - value for value in later]
            if (min(gains[-1], sum(gains)) if is_over else min(gains)) > 0 and not is_tuning():
                self.run.report.warn(_wrong_mode(name, _names_of(wrong), wrong[0].mode, wanted, history.values))


@dataclass
class _History:
    """The readings of one monitored value.

    Attributes:
        values: Of the finite ones, the first and the latest few.
        not_finite: How many of the latest in a row were not finite.
        longest_gap: The same for the longest such row that a finite reading has ended.
    """

    values: list[float] = field(default_factory=list)
    not_finite: int = 0
    longest_gap: int = 0
    _tensor: Tensor | None = None

    def add(self, tensor: Tensor) -> bool:
        """Returns whether it is a new reading."""
        if tensor is self._tensor:
            return False
        self._tensor, [value] = tensor, tensors.numbers([tensors.local(tensor)])
        if math.isfinite(value):
            del self.values[1 : 1 - _TREND]
            self.values.append(value)
            self.longest_gap, self.not_finite = max(self.longest_gap, self.not_finite), 0
        else:
            self.not_finite += 1
        return True


@functools.lru_cache(maxsize=64)
def _mode_for(name: str) -> str:
    """Returns the mode that a name such as "val_acc" or "BinaryAUROC" asks for, if it is clear."""
    patterns = r"[A-Za-z]+\d*", r"[A-Za-z]+", r"[A-Z]+(?![a-z])\d*|[A-Z][a-z]+"
    words = {word.lower() for pattern in patterns for word in re.findall(pattern, name)}
    modes = [mode for mode, known in _WORDS_OF.items() if not words.isdisjoint(known.split())]
    return modes[0] if len(modes) == 1 and words.isdisjoint(_TURNS_IT_ROUND) else ""


def _names_of(watchers: list[Any]) -> str:
    return listed(sorted({type(watcher).__name__ for watcher in watchers}))


def _best_of(callback: Any) -> float:
    best = vars(callback).get("best_model_score", vars(callback).get("best_score"))
    return tensors.numbers([best])[0] if isinstance(best, Tensor) else math.inf


def _wrong_mode(name: str, owners: str, mode: str, wanted: str, values: list[float]) -> Finding:
    return Finding(
        "monitor-direction",
        f'{name!r} is monitored with mode="{mode}" by {owners}, so a better model counts as worse.',
        evidence=f"likely, from its name. It has gone from {values[0]:.4g} to {values[-1]:.4g} during training.",
        fix=f'pass mode="{wanted}".',
    )


def _not_finite(name: str, owners: str) -> Finding:
    return Finding(
        "monitor-not-finite",
        f"the monitored value {name!r} is NaN or infinite, so {owners} cannot tell a better model from a worse one.",
        evidence="confirmed, and the weights are finite.",
        fix="look for a NaN in the validation data, or a batch with nothing to average: one spoils the epoch's mean.",
    )


def _used_trainer(epochs: int, steps: int) -> Finding:
    return Finding(
        "trainer-used-up",
        f"this fit has trained nothing: the Trainer had already reached its limit, with {epochs} epoch(s) and {steps} "
        "step(s) in an earlier fit.",
        fix="make a new Trainer for each model. To train the same one further, raise trainer.fit_loop.max_epochs.",
    )


def _reused(stale: list[tuple[str, float]]) -> Finding:
    return Finding(
        "callback-reused",
        f"{listed([name for name, _ in stale])} still had the best score of another model's fit, {stale[0][1]:.4g}. "
        "This model was judged against it, and the best score and file are still the other model's.",
        fix="make new callbacks for each Trainer.",
    )


def _never_saved(steps: int, epochs: int, global_step: int, current_epoch: int) -> Finding:
    setting = f"every_n_train_steps={steps}" if steps else f"every_n_epochs={epochs}"
    return Finding(
        "checkpoint-never-due",
        f"ModelCheckpoint has saved nothing: it has {setting}, and the run has ended after {global_step} optimizer "
        f"step(s) and {current_epoch} epoch(s).",
        fix="lower the interval; a batch that only accumulates gradients is no step. If you save the model in another "
        'way, pass ignore="checkpoint-never-due".',
    )
