"""A check of your own: it stops a run whose images have not been scaled."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_safe import Check, Finding, LightningSafeError, SafeTrainer


class RawPixels(Check):
    name = "raw-pixels"

    def on_batch(self, batch):
        at = self.run.position()
        if at.batch == 0 and (largest := batch[0].max().item()) > 10:
            message = f"the images reach {largest:.0f}, so they have not been scaled."
            self.run.report.warn(Finding(self.name, message, where=str(at), fix="divide them by 255."))


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 10)

    def training_step(self, batch):
        pixels, labels = batch
        return nn.functional.cross_entropy(self.net(pixels), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(pixels):
    trainer = SafeTrainer(checks=[RawPixels], stop_on="raw-pixels", max_epochs=1, devices=1, logger=False)
    trainer.fit(Classifier(), DataLoader(TensorDataset(pixels, torch.randint(10, (len(pixels),))), batch_size=16))
    print(f"trained for {trainer.global_step} steps")


if __name__ == "__main__":
    images = torch.randint(256, (64, 64)).float()
    try:
        train(images)
    except LightningSafeError as error:
        print(error)
    train(images / 255)
