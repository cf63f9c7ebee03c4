"""Warnings of believable wrong numbers. Each program runs on Lightning's default flags."""

import numpy as np
import torch
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.optim import SGD, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info, random_split

from lightning_safe import SafeTrainer, predict
from tests.advice.learning import USUAL, by_hand, freeze, model_with, same, scheduled
from tests.advice.table import row
from tests.evaluation.models import Plain, numbered
from tests.support.models import Net, ddp, loader, rows, with_value


def trainer(**flags):
    return SafeTrainer(**{"max_epochs": 4, "accelerator": "cpu", "devices": 1, **flags})


def learnable():
    x, _ = rows()
    return loader(x, x[:, :3].argmax(1), batch_size=8)


def accuracy():
    return torchmetrics.Accuracy("multiclass", num_classes=3)


class Keeps(Plain):
    def on_validation_start(self):
        self.losses = []

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.losses.append(self.loss(batch))


class AveragesItsShare(Keeps):
    def on_validation_epoch_end(self):
        self.log("mean", torch.stack(self.losses).mean())


class AveragesAll(Keeps):
    def on_validation_epoch_end(self):
        self.log("mean", self.all_gather(torch.stack(self.losses)).mean())


@row("samples-repeated", {"only self.log": dict(model=Plain), "that the ranks divide": dict(count=12)}, on="ranks")
def outputs_are_kept(model=Keeps, count=11):
    ddp().validate(model(), numbered(count))


@row("metric-of-one-rank", {"in the step": dict(model=Keeps), "self.all_gather": dict(model=AveragesAll)}, on="ranks")
def mean_by_hand(model=AveragesItsShare):
    ddp().validate(model(), numbered(12))


class Crops(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(8, 4))


class ShareOfCrops(IterableDataset):
    def __iter__(self):
        return iter(torch.rand(8, 4)[torch.distributed.get_rank() :: 2])


@row(
    "predictions-may-repeat",
    {"a dataset with an index": dict(data=lambda: rows()[0]), "get_rank()": dict(data=ShareOfCrops)},
    on="ranks",
)
def noisy_stream(data=Crops):
    predict(ddp(), Net(), DataLoader(data(), 4))


def with_metric(metric=None, **members):
    (model := model_with(**members)).metric = metric or accuracy()
    return model


def updates(self, batch):
    self.metric.update(self(batch[0]), batch[1])


def updates_and_trains(self, batch):
    updates(self, batch)
    return self.loss(batch)


@row("metric-not-reset", {"reset()": dict(resets=True), "log the object itself": dict(value=same)})
def computed_and_not_reset(resets=False, value=lambda metric: metric.compute()):
    def on_validation_epoch_end(self):
        self.log("accuracy", value(self.metric))
        if resets:
            self.metric.reset()

    model = with_metric(validation_step=updates, on_validation_epoch_end=on_validation_epoch_end)
    trainer().fit(model, learnable(), learnable())


@row("metric-not-reset", {})
def not_reset_in_training():
    def on_train_epoch_end(self):
        self.log("accuracy", self.metric.compute())

    trainer().fit(with_metric(training_step=updates_and_trains, on_train_epoch_end=on_train_epoch_end), learnable())


@row("metric-shared", {"clone()": dict(second=torchmetrics.Metric.clone)})
def one_metric_for_both(second=same):
    def validation_step(self, batch):
        self.other.update(self(batch[0]), batch[1])
        self.log("accuracy", self.other)

    model = with_metric(training_step=updates_and_trains, validation_step=validation_step)
    model.other = second(model.metric)
    trainer().fit(model, learnable(), learnable())


def sorted_by_class():
    y = torch.arange(48) // 16
    return loader(functional.one_hot(y, 4).float(), y, batch_size=8)


@row("metric-averaged", {"log the metric object itself": dict(logs_object=True)})
def f1_of_each_batch(logs_object=False, metric=None, data=sorted_by_class):
    def validation_step(self, batch):
        value = self.metric(with_value(batch[1].clone(), 0, (batch[1][0] + 1) % 3), batch[1])
        self.log("f1", self.metric if logs_object else value)

    metric = metric or torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    trainer(max_epochs=1).fit(with_metric(metric, validation_step=validation_step), loader(), data())


class Validated(Net):
    def __init__(self, rate=0.1, names=("val_loss", "val_acc")):
        super().__init__()
        self.rate, self.names = rate, names

    def validation_step(self, batch, batch_idx):
        values = self.loss(batch), (self(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log_dict(dict(zip(self.names, values, strict=True)))

    def configure_optimizers(self):
        return SGD(self.parameters(), self.rate)


def two_splits(data):
    first, second = (random_split(data, [24, 8], torch.Generator().manual_seed(seed)) for seed in (0, 1))
    return first[0], Subset(second[1], range(8))


@row("split-overlaps", {"one call of random_split": dict(split=lambda data: random_split(data, [24, 8]))})
def split_twice(split=two_splits):
    trainer().fit(Validated(), *(DataLoader(part, 8) for part in split(TensorDataset(*rows()))))


@row("monitor-direction", {'mode="max"': dict(mode="max")})
def lowest_accuracy(mode="min"):
    trainer(callbacks=ModelCheckpoint(monitor="val_acc", mode=mode)).fit(Validated(), learnable(), learnable())


@row("monitor-direction", {'mode="min"': dict(mode="min")})
def highest_loss(mode="max"):
    trainer(callbacks=EarlyStopping("val_loss", mode=mode)).fit(Validated(), learnable(), learnable())


@row("monitor-not-finite", {"a NaN in the validation data": dict(value=0.0)})
def nan_in_validation(value=float("nan")):
    data = loader(with_value(rows()[0], 9, value))
    trainer(callbacks=ModelCheckpoint(monitor="val_loss")).fit(Validated(), learnable(), data)


@row("trainer-used-up", {"a new Trainer": dict(again=lambda _: trainer()), "max_epochs": dict(more=1)})
def second_fit(again=same, more=0):
    (first := trainer(max_epochs=1)).fit(model := Net(), loader())
    first.fit_loop.max_epochs += more
    again(first).fit(model, loader())


def stopper():
    return [EarlyStopping("val_loss", patience=1)]


@row("callback-reused", {"new callbacks": dict(again=lambda _: stopper())})
def sweep(again=same):
    trainer(callbacks=(callbacks := stopper())).fit(Validated(0.5), learnable(), learnable())
    trainer(callbacks=again(callbacks)).fit(Validated(0.05), learnable(), learnable())


@row("checkpoint-never-due", {"lower the interval": dict(steps=4)})
def saves_by_batches(steps=30):
    trainer(accumulate_grad_batches=8, callbacks=ModelCheckpoint(every_n_train_steps=steps)).fit(Net(), loader())


@row("wrong-loss-input", {"log_softmax": dict(activation=functional.log_softmax)})
def probabilities_into_nll(activation=functional.softmax):
    def loss(self, batch):
        return functional.nll_loss(activation(self(batch[0]), dim=1), batch[1])

    trainer().fit(model_with(loss=loss), loader())


def steps_it(self):
    self.lr_schedulers().step()


@row("schedule-not-stepped", {"self.lr_schedulers().step()": dict(on_train_epoch_end=steps_it)})
def manual_schedule(make=lambda optimizer: lr_scheduler.StepLR(optimizer, 20), **hooks):
    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    members = dict(training_step=training_step, configure_optimizers=scheduled(lambda _, one: make(one), "epoch"))
    trainer().fit(model_with(automatic_optimization=False, **members, **hooks), loader())


@row("schedule-collapsed", {'"interval": "epoch"': dict(interval="epoch"), "more slowly": dict(factor=0.9)})
def epochs_taken_for_steps(interval="step", factor=0.1):
    schedule = scheduled(lambda _, optimizer: lr_scheduler.StepLR(optimizer, 1, factor), interval)
    trainer().fit(model_with(configure_optimizers=schedule), loader())


@row("loss-diverged", {"lower the learning rate": dict(rate=0.1)})
def clipped_explosion(rate=20):
    def loss(self, batch):
        return functional.mse_loss(self(batch[0]), batch[0][:, :3])

    model = model_with(loss=loss, configure_optimizers=lambda self: SGD(self.parameters(), rate))
    trainer(gradient_clip_val=1000).fit(model, loader())


@row("no-gradient", {"use_reentrant=False": dict(is_reentrant=False), ".requires_grad_(False)": dict(treat=freeze)})
def adapter_in_a_checkpoint(is_reentrant=True, treat=same, first=freeze):
    def forward(self, x):
        return self.net[2](checkpoint(self.net[1], self.net[0](x), use_reentrant=is_reentrant))

    layers = nn.ModuleList([first(nn.Linear(4, 8)), treat(nn.Linear(8, 8)), nn.Linear(8, 3)])
    trainer().fit(model_with(layers, forward=forward), loader())


@row("no-weight-changed", {"call optimizer.step()": dict(until=100)})
def steps_stop(until=2):
    def training_step(self, batch):
        by_hand(*USUAL[: 3 if self.current_epoch < until else 2])["training_step"](self, batch)

    trainer(max_epochs=8).fit(model_with(automatic_optimization=False, training_step=training_step), loader())


class Noisy(Dataset):
    def __init__(self, noise):
        self.rows, self.rng, self.noise = TensorDataset(*rows()), np.random.default_rng(0), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x + self.noise(self, index), y


def seed_worker(_):
    get_worker_info().dataset.rng = np.random.default_rng(torch.initial_seed())


@row(
    "same-draws-in-workers",
    {"torch's global generator": dict(noise=lambda *_: torch.randn(())), "worker_init_fn": dict(prepare=seed_worker)},
)
def generator_of_the_dataset(noise=lambda data, _: float(data.rng.normal()), prepare=None):
    trainer(max_epochs=1).fit(Net(), DataLoader(Noisy(noise), 8, num_workers=2, worker_init_fn=prepare))
