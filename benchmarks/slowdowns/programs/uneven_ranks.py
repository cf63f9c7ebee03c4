"""One rank reads its items from a slow disk, and the other waits for it.

Kind: one slow rank
Phase: rank
Ranks: 2
"""

import time

import torch
from common import Classifier, fit
from torch.utils.data import DataLoader, Dataset


class Shards(Dataset):
    def __len__(self):
        return 3200

    def __getitem__(self, index):
        if torch.distributed.get_rank() == 1:
            time.sleep(0.002)  # planted
        return torch.randn(64), index % 10


fit(Classifier(), DataLoader(Shards(), batch_size=16), strategy="ddp", devices=2, max_epochs=2)
