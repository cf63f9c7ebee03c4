"""The healthy programs nearest to those in tests/advice/numbers.py. A finding is an error in every test."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.tuner import Tuner
from torch.nn import functional
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from tests.advice import numbers
from tests.advice.learning import USUAL, by_hand, model_with, same, scheduled
from tests.advice.numbers import Validated, learnable, trainer, updates, updates_and_trains, with_metric
from tests.support.models import Net, findings_warned, loader, rows


def ids_of(program):
    with findings_warned() as said:
        program()
    return [finding.id for finding in said]


def computes(self):
    self.log("accuracy", self.metric.compute())


def resets(self):
    self.metric.reset()


def resets_at_first_batch(self, batch, batch_idx):
    if not batch_idx:
        resets(self)
    updates(self, batch)


def logs_the_batchs_value(self, batch):
    self.log("accuracy", self.metric(self(batch[0]), batch[1]))
    return self.loss(batch)


def logs_the_value_so_far(self, batch):
    updates(self, batch)
    computes(self)
    return self.loss(batch)


def keeps_the_best(self):
    self.metric(self.trainer.callback_metrics["accuracy"])
    computes(self)


METRIC_USES = {
    "reset at the start": dict(validation_step=updates, on_validation_epoch_end=computes, on_validation_start=resets),
    "reset in the first step": dict(validation_step=resets_at_first_batch, on_validation_epoch_end=computes),
    "shared, for each batch's value": dict(training_step=logs_the_batchs_value, validation_step=logs_the_batchs_value),
    "the same with a reset": dict(
        training_step=logs_the_batchs_value, validation_step=logs_the_batchs_value, on_validation_epoch_end=resets
    ),
    "shared, for a part of the loss": dict(
        training_step=updates_and_trains,
        validation_step=lambda self, batch: self.log("error", 1 - self.metric(self(batch[0]), batch[1])),
        on_validation_epoch_end=resets,
    ),
    "reset after each step": dict(validation_step=lambda self, b: (logs_the_batchs_value(self, b), resets(self))),
    "one object for two heads": dict(
        validation_step=lambda self, b: (self.metric(b[1], b[1]), logs_the_batchs_value(self, b))
    ),
    "reset after the training epoch": dict(
        validation_step=updates, on_validation_epoch_end=computes, on_train_epoch_end=resets
    ),
    "shared, and reset between": dict(
        training_step=updates_and_trains,
        on_validation_epoch_start=resets,
        validation_step=updates,
        on_validation_epoch_end=lambda self: (computes(self), resets(self)),
    ),
    "a running value in training": dict(training_step=logs_the_value_so_far),
    "the best so far": dict(
        metric=torchmetrics.MaxMetric(),
        validation_step=lambda self, batch: self.log("accuracy", self.loss(batch)),
        on_validation_epoch_end=keeps_the_best,
    ),
}


@pytest.mark.parametrize("name", METRIC_USES)
def test_a_metric_that_is_used_rightly(name):
    members = METRIC_USES[name]
    trainer().fit(model := with_metric(**members), learnable(), learnable() if "validation_step" in members else None)
    assert model.trainer.current_epoch == 4


def test_a_mean_of_batches_is_only_named_where_it_is_another_number():
    assert ids_of(lambda: numbers.f1_of_each_batch(metric=numbers.accuracy())) == []
    assert ids_of(lambda: numbers.f1_of_each_batch(data=lambda: loader(*rows(512), batch_size=256))) == []


def test_a_part_of_the_training_set_may_be_scored_but_a_partial_overlap_is_named():
    data = TensorDataset(*rows())

    def fit(*parts):
        return ids_of(lambda: trainer(max_epochs=1).fit(Validated(), *parts))

    assert fit(DataLoader(Subset(data, range(24)), 8), DataLoader(Subset(data, range(8)), 8)) == []
    assert fit(DataLoader(Subset(data, range(24)), 8), DataLoader(Subset(TensorDataset(*rows()), range(20, 32)))) == []
    assert fit(*(DataLoader(Subset(data, range(32)), 8, sampler=keys) for keys in (range(24), range(24, 32)))) == []
    assert fit(DataLoader(data, 8), DataLoader(Subset(data, range(24, 32)), 8)) == ["split-overlaps"]
    samplers = (SubsetRandomSampler(indices) for indices in (range(24), range(20, 32)))
    assert fit(*(DataLoader(data, 8, sampler=sampler) for sampler in samplers)) == ["split-overlaps"]


@pytest.mark.parametrize(
    ("names", "monitors"),
    [
        (("val_loss", "val_acc"), [("val_acc", "max"), ("val_acc", "min")]),
        (("acc_loss", "val_acc"), [("acc_loss", "min")]),
        (("val_acc", "other"), [("val_acc", "min")]),  # It is a loss, whatever it is called.
        (("other", "acc_gap"), [("acc_gap", "min")]),
    ],
)
def test_a_mode_that_may_be_meant(names, monitors):
    savers = [ModelCheckpoint(monitor=name, mode=mode) for name, mode in monitors]
    trainer(callbacks=[*savers]).fit(Validated(names=names), learnable(), learnable())
    assert all(saver.best_model_path for saver in savers)


@pytest.mark.parametrize(
    ("name", "values", "flags"),
    [
        ("score", [math.nan] * 6 + [1.0], {}),
        ("score", [math.nan] * 5 + [1.0] * 5, dict(check_val_every_n_epoch=5)),
        ("score", [math.nan, math.nan, 1.0] * 2 + [math.nan] * 2, {}),
        ("val_1-auc", [0.9, 0.85, 0.91, 0.6, 0.4, 0.2], {}),
    ],
)
def test_a_value_that_is_nan_or_worse_only_for_a_while(name, values, flags):
    model = model_with(validation_step=lambda self, batch: self.log(name, values[self.current_epoch]))
    saver = ModelCheckpoint(monitor=name)
    trainer(max_epochs=len(values), callbacks=saver, **flags).fit(model, learnable(), learnable())
    assert saver.best_model_score.isfinite()


@pytest.mark.parametrize("name", ["val_dice", "val/BinaryAUROC", "MulticlassF1Score", "val_mIoU", "top5", "r2"])
def test_the_usual_names_of_scores_are_known(name):
    model, saver = Validated(names=("val_loss", name)), ModelCheckpoint(monitor=name)
    assert ids_of(lambda: trainer(callbacks=saver).fit(model, learnable(), learnable())) == ["monitor-direction"]


def test_a_schedule_may_be_constant_or_be_stepped_later():
    def _constant(_):
        return 1

    def later(self):
        return self.current_epoch > 100 and self.lr_schedulers().step()

    assert ids_of(lambda: numbers.manual_schedule(lambda one: lr_scheduler.LambdaLR(one, _constant))) == []
    assert ids_of(lambda: numbers.manual_schedule(on_train_epoch_end=later)) == []


def test_a_rate_that_has_fallen_all_the_way_to_0_has_collapsed():
    assert ids_of(lambda: numbers.epochs_taken_for_steps(factor=1e-20)) == ["schedule-collapsed"]


def test_a_finished_run_is_resumed_and_a_trainer_is_tuned_first():
    (first := trainer(max_epochs=1)).fit(Net(), loader())
    trainer(max_epochs=1).fit(Net(), loader(), ckpt_path=first.checkpoint_callback.best_model_path)
    (model := Validated()).lr = 0.1
    Tuner(tuned := trainer(max_epochs=1)).lr_find(model, loader(), num_training=12)
    tuned.fit(model, loader())
    assert tuned.global_step == 8


def test_callbacks_go_on_with_the_same_model_or_a_better_one():
    callbacks = [EarlyStopping("val_loss", patience=1), ModelCheckpoint(monitor="val_loss")]
    trainer(callbacks=callbacks).fit(model := Validated(), learnable(), learnable())
    trainer(callbacks=callbacks).fit(model, learnable(), loader())
    trainer(callbacks=callbacks).fit(Validated(rate=2.0), learnable(), learnable())
    assert callbacks[1].best_model_score < 0.5


@pytest.mark.parametrize(
    "flags", [dict(limit_train_batches=2), dict(fast_dev_run=True), dict(also=[ModelCheckpoint()])]
)
def test_a_try_out_or_a_run_with_another_saver_need_not_reach_the_interval(flags):
    callbacks = [rare := ModelCheckpoint(every_n_train_steps=1000), *flags.get("also", ())]
    trainer(max_epochs=1, callbacks=callbacks, **{k: v for k, v in flags.items() if k != "also"}).fit(Net(), loader())
    assert not rare.best_model_path


def test_a_missing_return_is_named_early_and_a_late_start_is_not():
    epochs = []

    def forgets(self, batch):
        epochs.append(self.current_epoch)
        self.loss(batch)

    with pytest.raises(RuntimeError, match="no backward pass"):
        trainer(max_epochs=30, stop_on="no-weight-changed").fit(model_with(training_step=forgets), loader())
    assert epochs[-1] == 0
    late = model_with(training_step=lambda self, batch: self.loss(batch) if self.current_epoch > 2 else None)
    trainer().fit(late, loader())


@pytest.mark.parametrize(
    "loss",
    [
        lambda scores, y: 1 + functional.nll_loss(scores.softmax(1), y),
        lambda scores, y: functional.nll_loss(scores, y) + scores.logsumexp(1).mean(),
        lambda scores, y: functional.nll_loss(scores.softmax(1).log(), y),
    ],
)
def test_nll_loss_may_pick_out_a_value(loss):
    assert ids_of(lambda: trainer().fit(model_with(loss=lambda self, b: loss(self(b[0]), b[1])), loader())) == []


def test_raw_scores_into_nll_loss_are_named():
    assert ids_of(lambda: numbers.probabilities_into_nll(lambda scores, dim: scores)) == ["wrong-loss-input"]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 32, eta_min=1e-9),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 1e-7, 0.1, step_size_up=2),
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1e-8, total_iters=30),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1e-6 if 2 < step < 20 else 1),
    ],
)
def test_a_rate_that_is_tiny_only_for_a_while(schedule):
    model = model_with(configure_optimizers=scheduled(lambda _, optimizer: schedule(optimizer), "step"))
    assert ids_of(lambda: trainer().fit(model, loader())) == []


def test_a_large_loss_with_small_weights_has_not_diverged():
    def loss(self, batch):
        return Net.loss(self, batch) * (1e6 if self.current_epoch else 1)

    model = model_with(loss=loss, configure_optimizers=lambda self: torch.optim.Adam(self.parameters()))
    assert ids_of(lambda: trainer().fit(model, loader())) == []


def test_a_reentrant_checkpoint_whose_input_needs_a_gradient():
    assert ids_of(lambda: numbers.adapter_in_a_checkpoint(first=same)) == []


def test_weights_may_rest_in_the_last_epochs_or_in_one_layer():
    assert ids_of(lambda: numbers.steps_stop(until=6)) == []

    def training_step(self, batch):
        self.net.weight.requires_grad_(self.current_epoch < 2)
        by_hand(*USUAL)["training_step"](self, batch)

    members = dict(training_step=training_step, configure_optimizers=lambda self: SGD(self.parameters(), 0.1))
    assert (
        ids_of(lambda: trainer(max_epochs=8).fit(model_with(automatic_optimization=False, **members), loader())) == []
    )


def seeded_by_the_sample(data, index):
    data.rng = np.random.default_rng(index)
    return float(data.rng.normal())


def used_once(data, _):
    data.offset = getattr(data, "offset", None) or float(data.rng.normal())
    return data.offset


@pytest.mark.parametrize("noise", [seeded_by_the_sample, used_once, lambda *_: 0.0])
def test_a_generator_that_is_seeded_anew_or_not_used(noise):
    assert ids_of(lambda: numbers.generator_of_the_dataset(noise)) == []


def test_a_validation_interval_that_is_a_time():
    flags = dict(max_epochs=1, val_check_interval="00:00:00:01")
    assert ids_of(lambda: trainer(**flags).fit(Validated(), learnable(), learnable())) == []
