"""A transformer on a quick stream, with clipped gradients and a light callback.

Kind: healthy
"""

import torch
from common import Classifier, fit
from pytorch_lightning.callbacks import LearningRateMonitor
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Tokens(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randint(1000, (64,)), torch.randint(10, ())


encoder = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
net = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(64 * 128, 10))
data = DataLoader(Tokens(), batch_size=16)
fit(Classifier(net), data, max_steps=120, gradient_clip_val=1.0, callbacks=[LearningRateMonitor()])
