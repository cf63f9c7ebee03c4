"""A stream looks for duplicates in a list that grows.

Kind: slow stream
Phase: input
"""

import torch
from common import Classifier, fit
from torch.utils.data import DataLoader, IterableDataset


class Events(IterableDataset):
    def __iter__(self):
        seen = []
        for number in range(22_000):
            key = f"event-{number:08}"
            if key in seen:  # planted
                continue
            seen.append(key)
            yield torch.randn(64), number % 10


fit(Classifier(), DataLoader(Events(), batch_size=128))
