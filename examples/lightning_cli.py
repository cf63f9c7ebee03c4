"""LightningCLI with a safe strategy: python examples/lightning_cli.py fit --config examples/lightning_cli.yaml"""

import pytorch_lightning as pl
from digits_ddp import Classifier, digits
from pytorch_lightning.cli import LightningCLI

import lightning_safe  # noqa: F401  (a name such as `strategy: safe_ddp` needs it; a class path does not)


class Digits(pl.LightningDataModule):
    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return digits(self.batch_size)[0]


if __name__ == "__main__":
    LightningCLI(Classifier, Digits, save_config_callback=None)
