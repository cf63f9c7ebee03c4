"""The move from ``nn.DataParallel`` to ``SafeDDPStrategy``. Pass ``--before`` to see the finding for the old way.

| With nn.DataParallel                  | With DDP                                               |
| the module wraps its net              | no wrapper; the Trainer gets `devices` and a strategy  |
| the dataset may sit on the first GPU  | it stays on the CPU, and Lightning moves each batch    |
| batch_size is for all GPUs together   | batch_size is for each, so divide it by their number   |
| one process sees every metric         | log with sync_dist=True                                |
"""

import sys

import pytorch_lightning as pl
import torch
from digits_ddp import Classifier, digits

from lightning_safe import SafeDDPStrategy, SafeTrainer

GLOBAL_BATCH = 64
SETTINGS = {"max_epochs": 3, "logger": False, "enable_checkpointing": False}


def before():
    model = Classifier()
    model.net = torch.nn.DataParallel(model.net)
    SafeTrainer(devices=1, **SETTINGS).fit(model, digits(GLOBAL_BATCH)[0])


def after():
    gpus = torch.cuda.device_count()
    devices = gpus or 2
    trainer = pl.Trainer(accelerator="gpu" if gpus else "cpu", devices=devices, strategy=SafeDDPStrategy(), **SETTINGS)
    trainer.fit(Classifier(), digits(GLOBAL_BATCH // devices)[0])


if __name__ == "__main__":
    before() if "--before" in sys.argv else after()
