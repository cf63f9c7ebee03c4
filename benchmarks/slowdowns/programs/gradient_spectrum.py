"""A hook takes a full SVD of a gradient, to log its largest singular value.

Kind: slow hook of the model
Phase: loop
"""

import numpy as np
from common import Classifier, fit, loader


class Watched(Classifier):
    def on_before_optimizer_step(self, optimizer):
        gradient = self.net[2].weight.grad.numpy()
        values = np.linalg.svd(gradient)[1]  # planted
        self.log("spectral_norm", float(values[0]))


fit(Watched(), loader(60, 256))
