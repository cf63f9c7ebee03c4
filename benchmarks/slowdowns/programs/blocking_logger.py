"""At the default logging interval, a logger makes one blocking request for each metric.

Kind: slow logger
Phase: loop
"""

import time

from common import Classifier, fit, loader
from pytorch_lightning.loggers import Logger


class Dashboard(Logger):
    name, version = "dashboard", 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for _ in metrics:
            time.sleep(0.25)  # planted


fit(Classifier(), loader(400), logger=Dashboard())
