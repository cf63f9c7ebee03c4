"""Items come from a remote store, whose latency cannot be cut but can be overlapped.

Kind: too few workers
Phase: input
Setting: num_workers
"""

import time

import torch
from common import Classifier, fit
from torch.utils.data import DataLoader, Dataset


class Bucket(Dataset):
    def __len__(self):
        return 1200

    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.randn(64), index % 10


fit(Classifier(), DataLoader(Bucket(), batch_size=8, num_workers=1))
