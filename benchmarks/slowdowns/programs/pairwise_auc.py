"""The validation metric compares each pair of scores in Python.

Kind: slow validation metric
Phase: loop
"""

from common import Classifier, fit, loader


def auc(positives, negatives):
    wins = sum(high > low for high in positives for low in negatives)  # planted
    return wins / (len(positives) * len(negatives))


class Ranked(Classifier):
    def on_validation_epoch_start(self):
        self.positives, self.negatives = [], []

    def validation_step(self, batch, batch_idx):
        x, y = batch
        scores = self(x)[:, 0]
        self.positives += scores[y < 5].tolist()
        self.negatives += scores[y >= 5].tolist()

    def on_validation_epoch_end(self):
        self.log("auc", auc(self.positives, self.negatives))


fit(Ranked(), loader(100), loader(36, 256), max_epochs=3)
