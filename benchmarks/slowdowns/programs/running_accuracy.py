"""Each step computes an accuracy over all of the predictions so far.

Kind: step that slows as it goes
Phase: step
"""

from common import Classifier, fit, loader
from torch import nn


class Scored(Classifier):
    def on_train_epoch_start(self):
        self.history = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.history.extend(zip(logits.argmax(1), y, strict=True))
        hits = sum(int(guess == label) for guess, label in self.history)  # planted
        self.log("accuracy", hits / len(self.history))
        return nn.functional.cross_entropy(logits, y)


fit(Scored(), loader(180))
