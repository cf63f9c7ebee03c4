"""A sampler draws its weighted indices one by one.

Kind: slow sampler
Phase: input
"""

import numpy as np
from common import Classifier, fit, samples
from torch.utils.data import DataLoader, Sampler


class Balanced(Sampler):
    def __init__(self, weights):
        self.weights = weights / weights.sum()

    def __len__(self):
        return 9600

    def __iter__(self):
        for _ in range(len(self)):
            index = np.random.choice(len(self.weights), p=self.weights)  # planted
            yield int(index)


fit(Classifier(), DataLoader(samples(60_000), batch_size=64, sampler=Balanced(np.random.rand(60_000))))
