"""Kinds of loader, of dataset, and of ways to hand a loader to Lightning.

Traits:
    any-sampler: A sampler of any kind can be drawn for it.
    no-dataset: `trainer.train_dataloader` has no `dataset`.
    unsized: It has no length, so Lightning fetches one batch ahead.
    endless: Its one epoch is ended by `max_steps`.
    random-order: Which samples come after a new start is a matter of chance.
    own-place: The script finds its place in the data by itself.
"""

import itertools
import random
from collections import UserList
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate, get_worker_info

from tests.generated.journal import count
from tests.generated.kinds.table import Table
from tests.generated.script import BATCH_SIZE, Model, Rows

LOADERS, DATASETS, SOURCES = Table(), Table(draws=(0, 1)), Table()


class Stream(IterableDataset):
    """Reads the rows that `numbers()` gives. Workers take turns."""

    epoch = 0

    def __init__(self, rows, numbers=None):
        self.rows, self.numbers = rows, numbers or (lambda: range(rows.length))

    def __iter__(self):
        count()
        worker = get_worker_info()
        share = (worker.id, None, worker.num_workers) if worker else (None,)
        for number in itertools.islice(self.numbers(), *share):
            self.rows.epoch = self.epoch
            yield self.rows[number]


def stateful_loader(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **kwargs)


def without_end(script):
    script.flags.update(max_epochs=None, max_steps=12, val_check_interval=4)


@LOADERS.kind(exact=True, weight=11, traits="any-sampler")
def map_style(script):
    script.loader = lambda trainer, rows: DataLoader(rows, **script.order(rows))


@LOADERS.kind(exact=True, weight=1.5, traits="any-sampler")
def workers(script):
    script.loader = lambda trainer, rows: DataLoader(rows, **script.order(rows), num_workers=2)


@LOADERS.kind(exact=False, traits="any-sampler")
def persistent_workers(script):
    script.loader = lambda trainer, rows: DataLoader(rows, **script.order(rows), num_workers=1, persistent_workers=True)


@LOADERS.kind(exact=True, weight=1.5, traits="any-sampler no-dataset")
def two_loaders(script):
    """The second is shorter, so Lightning starts it again inside each epoch."""

    class Joins(Model):
        def training_step(self, batch, batch_idx):
            tensors = (torch.cat(pair) for pair in zip(batch["main"][:3], batch["other"][:3], strict=True))
            return super().training_step((*tensors, batch["main"][3]), batch_idx)

    script.mixins.append(Joins)
    script.loader = lambda trainer, rows: {
        "main": DataLoader(rows, **script.order(rows)),
        "other": DataLoader(Rows(8, first=100), 2),
    }


@LOADERS.kind(exact=True, traits="no-dataset")
def list_of_loaders(script):
    class Unpacks(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[batch_idx % 2], batch_idx)

    script.mixins.append(Unpacks)
    script.loader = lambda trainer, rows: [DataLoader(rows, BATCH_SIZE), DataLoader(Rows(first=100), BATCH_SIZE)]


@LOADERS.kind(exact=True, traits="no-dataset")
def list_of_batches(script):
    """A UserList, because Lightning takes a plain list for a list of loaders."""
    script.loader = lambda trainer, rows: UserList(DataLoader(rows, BATCH_SIZE))


@LOADERS.kind(exact=True, weight=1.5)
def stateful(script):
    script.loader = lambda trainer, rows: stateful_loader(rows, BATCH_SIZE)


@LOADERS.kind(exact=True, traits="random-order")
def stateful_shuffled(script):
    script.loader = lambda trainer, rows: stateful_loader(rows, BATCH_SIZE, shuffle=True)


@LOADERS.kind(exact=True)
def own_stateful_loader(script):
    class Loader:
        first = done = 0

        def __init__(self, dataset):
            self.dataset = dataset
            self.batches = list(BatchSampler(range(dataset.length), BATCH_SIZE, drop_last=False))

        def __len__(self):
            count()
            return len(self.batches)

        def __iter__(self):
            count()
            self.done, self.first = self.first, 0
            for numbers in self.batches[self.done :]:
                self.done += 1
                yield default_collate([self.dataset[number] for number in numbers])

        def state_dict(self):
            count()
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = self.first = state["done"]

    script.loader = lambda trainer, rows: Loader(rows)


@LOADERS.kind(exact=False, traits="unsized")
def stateful_stream(script):
    """The loader's state is one batch ahead, and that batch may not be saved."""
    script.loader = lambda trainer, rows: stateful_loader(Stream(rows), BATCH_SIZE)


@LOADERS.kind(exact=True, weight=2, traits="unsized")
def stream(script):
    script.loader = lambda trainer, rows: DataLoader(Stream(rows), BATCH_SIZE)


@LOADERS.kind(exact=True, weight=0.5, traits="unsized")
def stream_with_workers(script):
    script.loader = lambda trainer, rows: DataLoader(Stream(rows), BATCH_SIZE, num_workers=2)


@LOADERS.kind(exact=False, traits="unsized random-order")
def shuffled_stream(script):
    """Draws each row when it is due, from the generator that dropout uses too."""

    def numbers():
        left = list(range(22))
        while left:
            yield left.pop(torch.randint(len(left), ()))

    script.loader = lambda trainer, rows: DataLoader(Stream(rows, numbers), BATCH_SIZE)


@LOADERS.kind(exact=True, traits="unsized endless")
def endless_stream(script):
    without_end(script)
    script.loader = lambda trainer, rows: DataLoader(Stream(rows, itertools.count), BATCH_SIZE)


@LOADERS.kind(exact=False, traits="unsized endless own-place")
def stream_placed_by_global_step(script):
    def loader(trainer, rows):
        first = BATCH_SIZE * trainer.global_step
        return DataLoader(Stream(rows, lambda: itertools.count(first)), BATCH_SIZE)

    without_end(script)
    script.loader = loader


@LOADERS.kind(exact=False, traits="unsized endless own-place")
def queue(script):
    """Gives each row once only, whichever process asks, so a row that is read and dropped is lost."""

    def numbers():
        taken = Path("taken.txt")
        while True:
            number = int(taken.read_text()) if taken.exists() else 0
            taken.write_text(str(number + 1))
            yield number

    without_end(script)
    script.loader = lambda trainer, rows: DataLoader(Stream(rows, numbers), BATCH_SIZE)


@DATASETS.kind(exact=True, weight=2, excludes="list-of-batches", inexact_with="unsized")
def augmented(script):
    class Augmented(Rows):
        def noise(self):
            return (torch.rand(()).item() + random.random() + np.random.rand()) / 10

    script.rows = Augmented


@DATASETS.kind(
    exact=True, excludes="list-of-batches workers persistent-workers stream-with-workers", inexact_with="unsized"
)
def augmented_by_own_generator(script):
    class Augmented(Rows):
        def __init__(self, *args):
            super().__init__(*args)
            self.generator = np.random.default_rng(1)

        def noise(self):
            return self.generator.random() / 10

    script.rows = Augmented


@SOURCES.kind(exact=True, weight=4, excludes="stream-placed-by-global-step")
def given_to_fit(script):
    script.data = lambda trainer: dict(train_dataloaders=script.loader(trainer, script.rows()))


@SOURCES.kind(exact=True, weight=1.5)
def made_by_the_model(script):
    class MakesItsLoader(Model):
        def train_dataloader(self):
            count()
            return script.loader(self.trainer, script.rows())

    script.mixins.append(MakesItsLoader)
    script.data = lambda trainer: {}


@SOURCES.kind(exact=True, weight=1.5)
def data_module(script, length=lambda epoch: 22):
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            count()

        def train_dataloader(self):
            count()
            return script.loader(self.trainer, script.rows(length(self.trainer.current_epoch)))

    class Validated(Data):
        def val_dataloader(self):
            count()
            return script.validation

    script.data = lambda trainer: dict(datamodule=Data() if script.validation is None else Validated())


@SOURCES.kind(exact=True, traits="reloads", needs="any-sampler", excludes="own-place")
def reloaded_each_epoch(script):
    data_module(script, length=lambda epoch: 20 + 4 * epoch)
    script.flags.update(reload_dataloaders_every_n_epochs=1)


@SOURCES.kind(exact=True, traits="reloads", needs="any-sampler", excludes="own-place")
def reloaded_every_second_epoch(script):
    reloaded_each_epoch(script)
    script.flags.update(reload_dataloaders_every_n_epochs=2)
