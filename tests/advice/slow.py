"""The warning of a slow run. A minute is shortened to a second."""

import time

import pytorch_lightning as pl

from lightning_safe.timing import record_run
from tests.advice.table import row
from tests.support.models import Net, loader, one_cpu


@row("slow-run", {"less often": {"every": 100}, "make that line faster": {"seconds": 0}}, on="cpu")
def a_callback_after_each_batch(every=1, seconds=0.3):
    class Uploads(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            time.sleep(seconds * (trainer.global_step % every == 0))

    class Model(Net):
        def training_step(self, batch, batch_idx):
            time.sleep(0.07)
            return self.loss(batch)

    record_run.LONG_RUN = 1
    one_cpu(callbacks=Uploads()).fit(Model(), loader())
