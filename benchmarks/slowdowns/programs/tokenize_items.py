"""Each item's words are looked up in a list, not a dict.

Kind: slow `__getitem__`, main process
Phase: input
"""

import random

import torch
from common import Classifier, fit
from torch.utils.data import DataLoader, Dataset


class Reviews(Dataset):
    def __init__(self):
        self.vocabulary = [f"word{number}" for number in range(4000)]
        self.texts = [" ".join(random.choices(self.vocabulary, k=64)) for _ in range(2400)]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        words = self.texts[index].split()
        ids = [self.vocabulary.index(word) for word in words]  # planted
        return torch.tensor(ids) / len(self.vocabulary), index % 10


fit(Classifier(), DataLoader(Reviews(), batch_size=16, shuffle=True))
