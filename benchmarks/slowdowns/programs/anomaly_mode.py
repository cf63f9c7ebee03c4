"""Anomaly detection was left on after debugging.

Kind: debugging option left on
Phase: step
Setting: detect_anomaly
"""

from common import Classifier, fit, loader
from torch import nn

layers = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.ReLU())]
fit(Classifier(nn.Sequential(*layers, nn.Linear(64, 10))), loader(120), detect_anomaly=True)
