"""A logger with an ordinary round trip is called at each step.

Kind: logging too often
Phase: loop
Setting: log_every_n_steps
"""

import time

from common import Classifier, fit, loader
from pytorch_lightning.loggers import Logger


class Tracker(Logger):
    name, version = "tracker", 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        time.sleep(0.01)


fit(Classifier(), loader(380), logger=Tracker(), log_every_n_steps=1)
