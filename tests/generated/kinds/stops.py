"""Kinds of stop: how the first run ends, and which checkpoint the second one resumes from.

Traits:
    killed: The first run goes on to its end, and leaves a copy of its folder as a kill would have left it.
    signal: The first run ends with SIGTERMException.
    ends-early: Lightning ends an epoch before its last batch, and calls the hooks for an epoch's end.
    any-batch: The checkpoint may be saved between two batches of one optimizer step.
"""

import os
import shutil
import signal
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint, Timer

from tests.generated import journal
from tests.generated.kinds.table import Table

STOPS = Table()
SAVED = Path("saved")
AS_KILLED = Path("..", "as-killed")


def has_reached(interruption, ahead=0):
    """Whether the steps so far, and `ahead` more, are all those before the interruption."""
    return interruption is not None and len(journal.steps) + ahead >= interruption.batch


class Kill(pl.Callback):
    """Copies the folder at the first batch from the interruption on that has a checkpoint behind it.

    A SIGKILL would leave the same files, and this way one run serves as the uninterrupted one too.
    """

    def __init__(self, interruption):
        self.interruption = interruption

    def on_train_batch_start(self, trainer, *_):
        if trainer.is_global_zero and has_reached(self.interruption) and not AS_KILLED.exists() and any_saved():
            shutil.copytree(".", AS_KILLED)

    def on_train_end(self, trainer, model):
        self.on_train_batch_start(trainer)


class Preemption(pl.Callback):
    def __init__(self, interruption):
        self.interruption = interruption

    def on_train_batch_start(self, *_):
        if has_reached(self.interruption, ahead=1) and not has_reached(self.interruption):
            os.kill(os.getpid(), signal.SIGTERM)


class FakeClock(Timer):
    def __init__(self, interruption):
        super().__init__({"hours": 1})
        self.interruption = interruption

    def time_elapsed(self, stage="train"):
        return 7200.0 if has_reached(self.interruption) else 0.0


def any_saved():
    """Returns the folder's checkpoint, or None. The callbacks here keep one at a time."""
    return next(map(str, SAVED.glob("*.ckpt")), None)


def saves(script, **when):
    script.callbacks.append(ModelCheckpoint(SAVED, **when))
    script.ckpt_path = any_saved() if script.resuming else None


def killed(script, **when):
    script.callbacks.append(Kill(script.interruption))
    saves(script, **when)


@STOPS.kind(exact=True, traits="killed")
def killed_saving_every_step(script):
    killed(script, every_n_train_steps=1)


@STOPS.kind(exact=True, weight=1.5, traits="killed")
def killed_saving_every_second_step(script):
    killed(script, every_n_train_steps=2)


@STOPS.kind(exact=True, weight=1.5, traits="killed")
def killed_saving_every_third_step(script):
    killed(script, every_n_train_steps=3)


@STOPS.kind(exact=True, weight=2, traits="killed", excludes="endless")
def killed_saving_at_epoch_ends(script):
    killed(script, save_on_train_epoch_end=True)


@STOPS.kind(exact=True, weight=2, traits="killed any-batch", needs="validation")
def killed_saving_after_validation(script):
    killed(script, save_on_train_epoch_end=False)


@STOPS.kind(exact=True, weight=1.5, traits="ends-early", excludes="plans-ahead")
def max_steps_then_longer(script):
    saves(script, save_on_train_epoch_end=True)
    if script.interruption:
        script.flags.update(max_steps=max(1, script.interruption.global_step))


@STOPS.kind(exact=True, weight=1.5, traits="ends-early any-batch", inexact_with="val-check-interval")
def timer(script):
    """Lightning validates once more when the time is up, which with an interval can change what a schedule reads."""
    script.callbacks.append(FakeClock(script.interruption))
    saves(script, save_on_train_epoch_end=True)


@STOPS.kind(exact=True, weight=1.5, traits="signal")
def sigterm(script, save_last=True):
    script.callbacks += [Preemption(script.interruption), ModelCheckpoint(SAVED, save_last=save_last)]
    script.ckpt_path = "last"


@STOPS.kind(exact=True, traits="signal")
def sigterm_without_save_last(script):
    sigterm(script, save_last=None)


@STOPS.kind(exact=True, excludes="plans-ahead averages endless")
def saved_after_fit(script):
    if script.interruption:
        script.flags.update(max_epochs=max(1, script.interruption.epoch))
        script.after_fit = lambda trainer: trainer.save_checkpoint(SAVED / "after-fit.ckpt")
    script.ckpt_path = any_saved() if script.resuming else None
