"""Kinds of Trainer flags, and of optimising by hand.

Traits:
    manual: The model steps its optimizer by itself.
    validates-rarely: The first epoch has no validation.
"""

from tests.generated.kinds.table import Table
from tests.generated.script import Model

FLAGS = Table(draws=(0, 1, 1, 2))


@FLAGS.kind(exact=True, weight=3, excludes="manual stream-placed-by-global-step", inexact_with="any-batch")
def accumulation(script):
    script.flags.update(accumulate_grad_batches=2)


@FLAGS.kind(exact=True, weight=3, needs="validation", excludes="endless")
def val_check_interval(script):
    script.flags.update(val_check_interval=3)


@FLAGS.kind(exact=True, needs="validation", traits="validates-rarely", excludes="endless")
def validation_every_second_epoch(script):
    script.flags.update(check_val_every_n_epoch=2)


@FLAGS.kind(exact=True, weight=2, excludes="endless")
def limits(script):
    script.flags.update(limit_train_batches=4, limit_val_batches=1)


@FLAGS.kind(exact=False)
def double_precision(script):
    script.flags.update(precision="64-true")


@FLAGS.kind(exact=True, weight=2.5, needs="map-style", excludes="own-sampler")
def two_ranks(script):
    script.flags.update(devices=2, strategy="ddp")


@FLAGS.kind(exact=True, weight=2, traits="manual", excludes="manual")
class ManualOptimization(Model):
    batches_per_step = 1

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        if (batch_idx + 1) % self.batches_per_step == 0 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss.detach()


@FLAGS.kind(exact=True, traits="manual", excludes="manual stream-placed-by-global-step", inexact_with="any-batch")
class AccumulationByHand(ManualOptimization):
    batches_per_step = 2
