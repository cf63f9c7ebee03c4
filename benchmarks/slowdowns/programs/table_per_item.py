"""A worker parses the whole table again for each row.

Kind: slow `__getitem__`, worker
Phase: input
"""

import numpy as np
import torch
from common import Classifier, fit
from torch.utils.data import DataLoader, Dataset


def read_row(path, index):
    table = np.loadtxt(path, delimiter=",", dtype=np.float32)  # planted
    return table[index]


class Rows(Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        row = read_row("table.csv", index)
        return torch.tensor(row), index % 10


np.savetxt("table.csv", np.random.rand(1000, 64), delimiter=",", fmt="%.5f")
fit(Classifier(), DataLoader(Rows(), batch_size=16, num_workers=2, persistent_workers=True), max_epochs=2)
