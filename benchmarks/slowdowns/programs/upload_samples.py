"""A callback waits for an upload at the end of each epoch.

Kind: slow callback
Phase: loop
"""

import time

import pytorch_lightning as pl
import torch
from common import Classifier, fit, loader


def upload(payload):
    time.sleep(0.9)  # planted
    return len(payload)


class Previews(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        with torch.no_grad():
            preview = module(torch.randn(8, 64))
        upload(preview.numpy().tobytes())


fit(Classifier(), loader(100), max_epochs=4, callbacks=[Previews()])
