"""A convolutional network with a persistent worker, validated and saved once an epoch.

Kind: healthy
"""

from common import Validated, fit, loader
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

stem = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 96, 3, padding=1), nn.ReLU()]
net = nn.Sequential(*stem, nn.Conv2d(96, 96, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(96 * 64, 10))
train = loader(60, shuffle=True, num_workers=1, persistent_workers=True)
callbacks = [ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss")]
fit(Validated(net), train, loader(6), max_epochs=3, callbacks=callbacks)
