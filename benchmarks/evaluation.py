"""The time of `trainer.test` on two gloo ranks, with every check on against stock. Rounds of each take turns."""

import logging
import os
import statistics
import time
import warnings

import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_safe import SafeTrainer

ROUNDS, BATCH = 25, 32
# The width and the number of layers, and the batches for each rank.
SIZES = [(1024, 16, 100), (1024, 16, 10), (16, 1, 1000), (16, 200, 100)]


class Model(pl.LightningModule):
    def __init__(self, width, depth):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, width), *(nn.Linear(width, width) for _ in range(depth)))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def test_step(self, batch, batch_idx):
        scores = self.net(batch[0])[:, :10]
        self.accuracy.update(scores, batch[1])
        self.log("accuracy", self.accuracy)
        self.log("loss", nn.functional.cross_entropy(scores, batch[1]), sync_dist=True)


def seconds(build, model, data, **options):
    flags = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    trainer = build(**flags, **options)
    started = time.perf_counter()
    trainer.test(model, data, verbose=False)
    return time.perf_counter() - started


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    for width, depth, batches in SIZES:
        model, count = Model(width, depth), 2 * BATCH * batches - 7
        data = DataLoader(TensorDataset(torch.randn(count, 16), torch.randint(10, (count,))), BATCH)
        ways = [(SafeTrainer, {}), (SafeTrainer, {"disable": "exact-metrics"}), (pl.Trainer, {})]
        rounds = [[seconds(build, model, data, **options) for build, options in ways] for _ in range(ROUNDS + 1)][1:]
        stock = statistics.median(times[2] for times in rounds)
        added = [statistics.median(times[way] - times[2] for times in rounds) / stock for way in (0, 1)]
        if not int(os.environ.get("LOCAL_RANK", 0)):
            print(
                f"{depth} layers of {width}, {batches} batches: stock {stock:.3f} s, {added[0]:+.1%} with us,", end=" "
            )
            print(f"{added[1]:+.1%} without exact-metrics")


if __name__ == "__main__":
    main()
