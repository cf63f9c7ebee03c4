"""Finds settings and reused objects with which a fit keeps the wrong model, or none."""

import math
import re
import weakref
from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_safe.core import tensors
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.usercode import inherits
from lightning_safe.evaluation import internals
from lightning_safe.findings import Finding, listed
from lightning_safe.host.internals import LOGGED_NAMES, TUNER_NAMES, is_tuning
from lightning_safe.host.run import TrainerCheck, TrainerRun
from lightning_safe.training.patience import is_conclusive

_READINGS_OF_A_TREND, _NANS_IN_A_ROW = 3, 5
_WORDS_OF = {
    "max": {"acc", "accuracy", "f1", "auc", "auroc", "iou", "miou", "map", "precision", "recall", "bleu", "psnr"},
    "min": {"loss", "error", "err", "mse", "mae", "rmse", "wer", "cer", "perplexity", "ppl"},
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
        self._values: defaultdict[str, list[float]] = defaultdict(list)  # The first, and the latest few.
        self._read: dict[str, int] = {}  # The count of batches at the latest reading.
        self._is_resumed, self._stale = trainer.ckpt_path is not None, []
        for callback in callbacks:
            is_of_another = callback in _models and _models[callback]() is not self.run.model
            if is_of_another and not self._is_resumed and math.isfinite(best := _best_of(callback)):
                self._stale.append((callback, best))
            _models[callback] = weakref.ref(self.run.model)
        self._rare = [
            every for saver in savers if saver.save_top_k and max(every := internals.save_intervals(saver)) > 1
        ]
        self._has_saved = False
        if self._rare:
            self.patches.after(trainer, "save_checkpoint", lambda: setattr(self, "_has_saved", True))
        if self._watchers:
            self.patches.after(trainer.fit_loop, "on_advance_end", self._look)
            self.patches.after(trainer.fit_loop.epoch_loop.val_loop, "on_run_end", self._look)

    def on_success(self) -> None:
        trainer, warn = self.run.trainer, self.run.report.warn
        if not self.run.progress.epochs:
            is_over = (
                0 < trainer.max_steps <= trainer.global_step or 0 < (trainer.max_epochs or 0) <= trainer.current_epoch
            )
            return (
                warn(_used_trainer(trainer.current_epoch, trainer.global_step))
                if is_over and not self._is_resumed
                else None
            )
        for name in list(self._values):
            self._judge(name, is_over=True)
        if stale := [(type(one).__name__, best) for one, best in self._stale if _best_of(one) == best]:
            warn(_reused(stale))
        if self._rare and not self._has_saved and is_conclusive(self.run, self.run.progress.batches):
            steps, epochs = self._rare[0]
            if steps > trainer.global_step or epochs > max(trainer.current_epoch, 1):
                warn(_never_saved(steps, epochs, trainer.global_step, trainer.current_epoch))
        return None

    def _look(self) -> None:
        """Reads each monitored value that is new. Its callback has already waited for it."""
        latest, step = internals.callback_values(self.run.trainer), self.run.progress.batches
        for name in self._watchers if step else ():
            value = latest.get(name)
            if isinstance(value, Tensor) and value.numel() == 1 and self._read.get(name) != step:
                self._read[name], values = step, self._values[name]
                del values[1 : 1 - _NANS_IN_A_ROW]
                values += tensors.numbers([tensors.local(value)])
                self._judge(name, is_over=False)

    def _judge(self, name: str, is_over: bool) -> None:
        values, watchers = self._values[name], self._watchers[name]
        owners = listed(sorted({type(watcher).__name__ for watcher in watchers}))
        last_two, last = values[-2:], values[-_NANS_IN_A_ROW:]
        has_stopped = is_over and math.isnan(values[-1]) and self.run.trainer.should_stop
        if has_stopped or all(map(math.isnan, last_two if is_over else last if len(last) == _NANS_IN_A_ROW else [0])):
            # Weights that are not finite have a finding of their own.
            if not is_tuning() and all(tensors.are_finite(self.run.model.parameters())):
                self.run.report.warn(_not_a_number(name, owners))
            return
        words = set(re.findall(r"[a-z]+(?:(?<=f)1)?", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()))
        wanted = [mode for mode, known in _WORDS_OF.items() if words & known and not words & _TURNS_IT_ROUND]
        wrong = [watcher for watcher in watchers if len(wanted) == 1 and watcher.mode != wanted[0]]
        # A second callback of the same kind may keep the worst model on purpose.
        wrong = [one for one in wrong if not any(type(w) is type(one) and w.mode != one.mode for w in watchers)]
        if wrong and min(values) >= 0 and (is_over or len(values) >= _READINGS_OF_A_TREND):
            has_improved = values[-1] > values[0] if wanted == ["max"] else values[-1] < values[0]
            if has_improved and not is_tuning():
                owners = listed(sorted({type(watcher).__name__ for watcher in wrong}))
                self.run.report.warn(_wrong_mode(name, owners, wrong[0].mode, wanted[0], values))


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


def _not_a_number(name: str, owners: str) -> Finding:
    return Finding(
        "monitor-not-finite",
        f"the monitored value {name!r} is NaN, so {owners} cannot tell a better model from a worse one.",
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
        fix="lower the interval; a batch that only accumulates gradients is no step. To keep this model, call "
        "trainer.save_checkpoint(path) after fit.",
    )
