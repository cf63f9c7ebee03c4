"""A compiled module counts its calls in a Python int, so each call compiles it again.

Kind: recompilation
Phase: step
"""

import torch
from common import Classifier, fit, loader
from torch import nn


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(8))
        self.head = nn.Linear(64, 10)
        self.calls = 0

    def forward(self, x):
        self.calls += 1  # planted
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


fit(Classifier(torch.compile(Tower(), backend="aot_eager")), loader(100))
