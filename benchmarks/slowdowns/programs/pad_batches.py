"""The collate function fills a tensor one element at a time.

Kind: slow collate
Phase: input
"""

import random

import torch
from common import Classifier, fit
from torch.utils.data import DataLoader


def pad(items):
    padded = torch.zeros(len(items), 64)
    for row, (values, _) in enumerate(items):
        for column, value in enumerate(values):
            padded[row][column] = value  # planted
    return padded, torch.tensor([label for _, label in items])


sequences = [([random.random() for _ in range(random.randint(32, 64))], number % 10) for number in range(6400)]
fit(Classifier(), DataLoader(sequences, batch_size=64, collate_fn=pad), max_epochs=2)
