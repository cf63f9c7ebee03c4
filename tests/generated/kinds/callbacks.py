"""Kinds of callback: Lightning's, and the script's own."""

import pytorch_lightning as pl
from pytorch_lightning import callbacks

from tests.generated.journal import count
from tests.generated.kinds.table import Table

CALLBACKS = Table(draws=(0, 0, 1, 1, 2))


def stops_early(**options):
    """Checks after validation. At an epoch's end, it would fail where `max_steps` comes before the first one."""
    return callbacks.EarlyStopping("val_loss", check_on_train_epoch_end=False, **options)


@CALLBACKS.kind(exact=True, needs="validation", excludes="early-stop validates-rarely")
def patient_early_stopping(script):
    script.callbacks.append(stops_early(patience=100))


@CALLBACKS.kind(exact=False, needs="validation", excludes="validates-rarely")
def early_stop(script):
    """Ends the run at its second validation."""
    script.callbacks.append(stops_early(patience=1, min_delta=100))


@CALLBACKS.kind(exact=True, excludes="manual accumulation endless one-cycle", inexact_with="any-batch")
def accumulation_schedule(script):
    script.callbacks.append(callbacks.GradientAccumulationScheduler({0: 1, 1: 2, 2: 3}))


@CALLBACKS.kind(exact=False, excludes="schedule endless two-ranks epoch-start-freezes stochastic-weight-averaging")
def backbone_finetuning(script):
    script.callbacks.append(callbacks.BackboneFinetuning(1))


@CALLBACKS.kind(
    exact=False,
    traits="plans-ahead averages",
    excludes="averages manual endless batch-norm plateau step-schedule one-cycle",
)
def stochastic_weight_averaging(script):
    script.callbacks.append(callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=2))


@CALLBACKS.kind(exact=False, traits="averages", excludes="averages batch-norm")
def weight_averaging(script):
    script.callbacks.append(callbacks.WeightAveraging())


class Damping(pl.Callback):
    """Shrinks the gradients by a count that it saves and loads."""

    seen = 0

    def on_before_optimizer_step(self, trainer, model, optimizer):
        count()
        model.head.weight.grad /= 1 + self.seen / 20

    def state_dict(self):
        count()
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@CALLBACKS.kind(exact=True)
class CallbackCountsBatches(Damping):
    def on_train_batch_end(self, *_):
        count()
        self.seen += 1


@CALLBACKS.kind(exact=True)
class CallbackCountsEpochs(Damping):
    def on_train_epoch_start(self, *_):
        count()
        self.seen += 1
