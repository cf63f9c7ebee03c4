"""A wide network on tensors in memory, with Lightning's defaults.

Kind: healthy
"""

from common import Classifier, fit, loader, mlp

fit(Classifier(mlp(1024)), loader(110, 256, shuffle=True), max_epochs=2)
