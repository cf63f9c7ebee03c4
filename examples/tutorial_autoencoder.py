"""An autoencoder as tutorials for Lightning 1.x wrote it, with ``gpus=``. It runs, and shows the modern call."""

import pytorch_lightning as pl
import torch
from digits_ddp import digits
from torch import nn

from lightning_safe import SafeTrainer


class AutoEncoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 64))

    def training_step(self, batch, batch_idx):
        pixels, _ = batch
        loss = nn.functional.mse_loss(self.decoder(self.encoder(pixels)), pixels)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = SafeTrainer(gpus=int(torch.cuda.is_available()), max_epochs=5, checkpoint_callback=False, logger=False)
    trainer.fit(AutoEncoder(), digits()[0])
    print(f"reconstruction error: {trainer.callback_metrics['train_loss']:.3f}")
