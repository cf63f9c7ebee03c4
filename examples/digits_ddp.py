"""Trains a classifier on scikit-learn's digits, on every GPU or else on two CPU ranks."""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_safe import SafeDDPStrategy


def digits(batch_size=32):
    """Training and test loaders of 8 x 8 images, flattened."""
    pixels, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
    train, test = random_split(dataset, [1436, 361], generator=torch.Generator().manual_seed(0))
    return DataLoader(train, batch_size=batch_size, shuffle=True, drop_last=True), DataLoader(test, batch_size=45)


class Classifier(pl.LightningModule):
    def __init__(self, learning_rate: float = 0.01):
        super().__init__()
        self.learning_rate = learning_rate
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        pixels, labels = batch
        return nn.functional.cross_entropy(self.net(pixels), labels)

    def test_step(self, batch):
        pixels, labels = batch
        self.log("accuracy", (self.net(pixels).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


def main():
    pl.seed_everything(0)
    train, test = digits()
    on_gpus = torch.cuda.is_available()
    trainer = pl.Trainer(
        strategy=SafeDDPStrategy(),
        accelerator="gpu" if on_gpus else "cpu",
        devices=-1 if on_gpus else 2,
        max_epochs=20,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model := Classifier(), train)
    [scores] = trainer.test(model, test, verbose=False)
    samples = len(test.dataset)
    trainer.print(f"test accuracy: {scores['accuracy']:.1%}, or {scores['accuracy'] * samples:.2f} of {samples} digits")


if __name__ == "__main__":
    main()
