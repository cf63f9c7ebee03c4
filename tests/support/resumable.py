"""A model and data in which everything is random, so that any slip in a resume shows in the weights."""

import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_safe import SafeTrainer
from tests.support.models import Net, findings_warned, rank, rows, weights

EVERY_STEP, EVERY_EPOCH = dict(every_n_train_steps=1), dict(every_n_epochs=1)


class Noisy(Dataset):
    def __init__(self, count=16):
        self.x, self.y = rows(count)
        self.loaded = 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.loaded += 1
        return self.x[index] + (torch.rand(4) + random.random() + np.random.rand()) / 10, self.y[index], index


class NoisyStream(IterableDataset):
    def __iter__(self):
        data = Noisy()
        for index in torch.randperm(len(data)).tolist():
            yield data[index]


def shuffled(count=16, **options):
    return DataLoader(Noisy(count), **{"batch_size": 4, "shuffle": True, **options})


def stream(**options):
    return DataLoader(NoisyStream(), 4, **options)


def stateful(source, *args):
    options = {"shuffle": True} if source is Noisy else {}
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(source(*args), 4, **options)


class Counting(IterableDataset):
    def __init__(self):
        self.data, self.next = Noisy(), 0

    def __iter__(self):
        while self.next < len(self.data):
            self.next += 1
            yield self.data[(self.next + 5 * rank()) % len(self.data)]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Learner(Net):
    """Keeps the samples and the learning rate of each step, and the metrics of each epoch."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.BatchNorm1d(8), nn.Linear(8, 3)))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.steps, self.epochs = [], []

    def training_step(self, batch, batch_idx):
        x, y, indices = batch["main"] if isinstance(batch, dict) else batch
        x = x + (batch["other"][0].mean() if isinstance(batch, dict) else 0)
        self.steps.append((self.current_epoch, batch_idx, indices.tolist(), self.optimizers().param_groups[0]["lr"]))
        self.accuracy(scores := self(x), y)
        self.log("loss", loss := nn.functional.cross_entropy(scores, y), on_epoch=True, sync_dist=True, batch_size=4)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch[:2]), sync_dist=True, batch_size=4)

    def on_train_epoch_end(self):
        self.epochs.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.5)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}, {"scheduler": decay, "interval": "step"}]


def fit(safe, data=shuffled, model=Learner, path=None, validation=shuffled, seed=0, **flags):
    """On Lightning's default flags, from one seed. Returns the model."""
    if seed is not None:
        pl.seed_everything(seed, workers=True, verbose=False)
    trainer = (SafeTrainer if safe else pl.Trainer)(**{"max_epochs": 3, "accelerator": "cpu", "devices": 1, **flags})
    trainer.fit(learner := model(), data(), validation and validation(8), ckpt_path=path)
    return learner


def assert_continues(rest, whole):
    assert rest.steps == whole.steps[len(whole.steps) - len(rest.steps) :]
    assert rest.epochs == whole.epochs[len(whole.epochs) - len(rest.epochs) :]
    assert weights(rest) == weights(whole)


def saver(when=EVERY_STEP):
    return ModelCheckpoint("saved", "{step}", save_top_k=-1, **when)


def resumes_exactly(steps, when=EVERY_STEP, callbacks=list, **options):
    whole = fit(False, callbacks=[*callbacks(), ModelCheckpoint(save_top_k=0)], **options)
    assert_continues(fit(True, callbacks=[*callbacks(), saver(when)], **options), whole)
    for step in steps:
        path = f"saved/step={step}.ckpt"
        torch.load(path, weights_only=True)
        rest = fit(True, path=path, callbacks=[*callbacks(), ModelCheckpoint(save_top_k=0)], **options)
        assert 0 < len(rest.steps) < len(whole.steps)
        assert_continues(rest, whole)


def resumed(step, when=EVERY_STEP, callbacks=list, then=None, **options):
    """Saves a run and resumes it with the changes in ``then``. Returns what it said, and whether it was exact."""
    whole = fit(True, callbacks=[*callbacks(), saver(when)], **options)
    options = {"callbacks": [*callbacks(), ModelCheckpoint(save_top_k=0)], **options, **(then or {})}
    with findings_warned() as said:
        rest = fit(True, path=f"saved/step={step}.ckpt", **options)
    assert {finding.id for finding in said} <= {"resume-inexact"}
    return "\n".join(map(str, said)), weights(rest) == weights(whole)


def samples(model):
    return [index for step in model.steps for index in step[2]]
