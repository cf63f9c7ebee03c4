"""Kinds of sampler, for the loaders that take any.

Traits:
    own-sampler: Lightning cannot simply swap it for a DistributedSampler.
"""

import random

import pytorch_lightning as pl
import torch
from torch.utils.data import RandomSampler, Sampler, WeightedRandomSampler

from tests.generated.journal import count
from tests.generated.kinds.table import Table
from tests.generated.script import BATCH_SIZE

SAMPLERS = Table()


def sampled_by(script, make):
    script.order = lambda rows: dict(batch_size=BATCH_SIZE, sampler=make(rows))


class Sized(Sampler):
    def __init__(self, rows):
        self.length = rows.length

    def __len__(self):
        count()
        return self.length


@SAMPLERS.kind(exact=True, weight=2, needs="any-sampler")
def sequential(script):
    script.order = lambda rows: dict(batch_size=BATCH_SIZE, shuffle=False)


@SAMPLERS.kind(exact=True, weight=4, needs="any-sampler", traits="random-order")
def shuffled(script):
    script.order = lambda rows: dict(batch_size=BATCH_SIZE, shuffle=True)


@SAMPLERS.kind(exact=True, needs="any-sampler", traits="random-order own-sampler")
def shuffled_by_own_generator(script):
    sampled_by(script, lambda rows: RandomSampler(rows, generator=torch.Generator().manual_seed(1)))


@SAMPLERS.kind(exact=True, needs="any-sampler", traits="random-order own-sampler")
def weighted(script):
    sampled_by(script, lambda rows: WeightedRandomSampler(range(1, rows.length + 1), rows.length))


@SAMPLERS.kind(exact=True, needs="any-sampler", traits="random-order own-sampler")
def batch_sampler_using_random(script):
    class Buckets(Sized):
        def __len__(self):
            return super().__len__() // BATCH_SIZE

        def __iter__(self):
            count()
            order = random.sample(range(self.length), self.length)
            return (order[end - BATCH_SIZE : end] for end in range(BATCH_SIZE, self.length + 1, BATCH_SIZE))

    script.order = lambda rows: dict(batch_sampler=Buckets(rows))


@SAMPLERS.kind(exact=True, needs="any-sampler", traits="own-sampler")
def sampler_with_set_epoch(script):
    class ByEpoch(Sized):
        epoch = 0

        def set_epoch(self, epoch):
            count()
            self.epoch = epoch

        def __iter__(self):
            count()
            return iter(random.Random(self.epoch).sample(range(self.length), self.length))

    sampled_by(script, ByEpoch)


@SAMPLERS.kind(exact=False, weight=1.5, needs="map-style", traits="own-sampler own-place")
def sampler_resumed_by_a_callback(script):
    class Place(pl.Callback):
        done = first = 0

        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            count()
            self.done = 0 if batch_idx + 1 == trainer.num_training_batches else BATCH_SIZE * (batch_idx + 1)

        def state_dict(self):
            count()
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = self.first = state["done"]

    class Resumable(Sized):
        def __iter__(self):
            count()
            first, place.first = place.first, 0
            yield from range(first, self.length)

    script.callbacks.append(place := Place())
    sampled_by(script, Resumable)
