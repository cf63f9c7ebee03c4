"""Two ranks with equal work.

Kind: healthy
Ranks: 2
"""

from common import Classifier, fit, loader
from torch import nn

stem = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 128, 3, padding=1), nn.ReLU()]
net = nn.Sequential(*stem, nn.Conv2d(128, 128, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(128 * 64, 10))
fit(Classifier(net), loader(160), strategy="ddp", devices=2)
