"""A callback collects garbage after each batch.

Kind: slow callback
Phase: loop
"""

import gc

import pytorch_lightning as pl
from common import Classifier, fit, loader, mlp


class FreeMemory(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        gc.collect()  # planted


fit(Classifier(mlp(1024)), loader(30, 256), callbacks=[FreeMemory()])
