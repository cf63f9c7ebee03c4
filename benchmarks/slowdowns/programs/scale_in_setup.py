"""`setup` computes the same medians again for each row.

Kind: slow `setup()`
Phase: setup
"""

import numpy as np
import pytorch_lightning as pl
import torch
from common import Classifier, fit
from torch.utils.data import DataLoader, TensorDataset


class Measurements(pl.LightningDataModule):
    def setup(self, stage):
        raw = np.random.rand(1600, 64).astype(np.float32)
        rows = [row - np.median(raw, axis=0) for row in raw]  # planted
        self.data = TensorDataset(torch.tensor(np.stack(rows)), torch.randint(10, (len(rows),)))

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=16, shuffle=True)


fit(Classifier(), Measurements(), max_epochs=4)
