"""The model, the data and the timed fit that the programs share."""

import json
import os
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if os.environ.get("STOCK_TRAINER"):
    from pytorch_lightning import Trainer
else:
    from lightning_safe import SafeTrainer as Trainer


def mlp(width=512):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


class Classifier(pl.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class Validated(Classifier):
    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", nn.functional.cross_entropy(self(x), y))


def samples(count):
    return TensorDataset(torch.randn(count, 64), torch.randint(10, (count,)))


def loader(batches, batch_size=64, **options):
    return DataLoader(samples(batches * batch_size), batch_size=batch_size, **options)


def fit(model, *data, **options):
    trainer = Trainer(accelerator="cpu", **{"max_epochs": 1, **options})
    start = time.time()
    trainer.fit(model, *data)
    if trainer.is_global_zero:
        Path("fit.json").write_text(json.dumps({"start": start, "end": time.time()}))
