"""A model with a large frozen table is saved at every other step.

Kind: saving too often
Phase: loop
Setting: every_n_train_steps
"""

import torch
from common import Classifier, fit, loader
from pytorch_lightning.callbacks import ModelCheckpoint

model = Classifier()
model.register_buffer("table", torch.randn(100_000, 64))
fit(model, loader(140), callbacks=[ModelCheckpoint(every_n_train_steps=2)])
