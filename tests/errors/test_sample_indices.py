"""The indices of the batch in progress, compared with a dataset whose samples are their own indices."""

import gc
import multiprocessing

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, RandomSampler, Subset, dataloader, default_collate

from lightning_safe import Check
from lightning_safe.core.samples import Samples
from tests.support.models import QUIET, Net, Stream, ddp, one_cpu

pytestmark = pytest.mark.compat
DATA = torch.arange(22)


class Any(Net):
    def training_step(self, batch, batch_idx):
        return self.net.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    predict_step = validation_step


def watching():
    """Gives a check, and the list in which it pairs each batch with the indices that the run gives for it."""
    pairs = []

    class Watches(Check):
        name = "watches"

        def on_batch(self, batch):
            samples = self.run.samples()
            pairs.append((batch.tolist() if torch.is_tensor(batch) else batch, samples and samples.indices))

    return Watches, pairs


class Refills:
    """A batch sampler with no length, which yields one list again and again."""

    def __iter__(self):
        batch = []
        for start in range(0, 20, 4):
            batch[:] = range(start, start + 4)
            yield batch


def stateful(**options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(DATA, 4, shuffle=True, **options)


LOADERS = {
    "shuffled": lambda: DataLoader(DATA, 4, shuffle=True),
    "workers": lambda: DataLoader(DATA, 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(DATA, 4, shuffle=True, num_workers=1, persistent_workers=True, prefetch_factor=3),
    "no length": lambda: DataLoader(DATA, batch_sampler=Refills()),
    "whole batches": lambda: DataLoader(DATA, None, sampler=BatchSampler(RandomSampler(DATA), 4, False)),
    "tensors of indices": lambda: DataLoader(DATA, batch_sampler=torch.randperm(22).split(4)),
    "stateful": stateful,
    "stateful workers": lambda: stateful(num_workers=1),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_every_batch_has_its_indices(make):
    check, pairs = watching()
    one_cpu(checks=[check], limit_train_batches=5, val_check_interval=3).fit(Any(), make(), DataLoader(DATA, 8))
    assert len(pairs) == 16 and all(batch == indices for batch, indices in pairs)


def test_several_loaders_in_turn():
    check, pairs = watching()
    one_cpu(checks=[check]).predict(Any(), [LOADERS["shuffled"](), DataLoader(DATA, 11)])
    assert len(pairs) == 8 and all(batch == indices for batch, indices in pairs)


def test_each_rank_has_its_own(cpu):
    def program():
        check, pairs = watching()
        ddp({"checks": [check], "find_unused_parameters": True}).fit(Any(), LOADERS["shuffled"]())
        return pairs

    first, second = (outcome.healthy() for outcome in cpu.run_ranks(program))
    assert len(first) == 6 and first != second and all(batch == indices for batch, indices in first + second)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Stream(lambda: range(8)), 4),
        lambda: {"a": DataLoader(DATA, 4), "b": DataLoader(DATA, 4)},
        lambda: DataLoader({"a": 1, "b": 2}, 2, sampler=["a", "b"]),
        lambda: DataLoader(DATA, 4, num_workers=1, in_order=False),
        lambda: iter(DATA.split(4)),
    ],
)
def test_unknown_indices_are_none(make):
    check, pairs = watching()
    one_cpu(checks=[check], max_epochs=1).fit(Any(), make())
    assert pairs and all(indices is None for _, indices in pairs)


def test_the_order_and_the_state_are_stocks_and_nothing_is_left():
    def run(trainer):
        torch.manual_seed(0)
        trainer.fit(Any(), data := stateful())
        return repr(data.state_dict()), torch.get_rng_state().tolist()

    plain = dataloader._BaseDataLoaderIter._next_index
    assert run(one_cpu(max_steps=9)) == run(pl.Trainer(**QUIET, accelerator="cpu", max_steps=9))
    assert dataloader._BaseDataLoaderIter._next_index is plain


def test_the_workers_of_a_dropped_iterator_end_at_once():
    class Peeks(Any):
        def on_train_start(self):
            before = set(multiprocessing.active_children())
            gc.disable()
            try:
                next(iter(DataLoader(DATA, 4, num_workers=1)))
                self.left = set(multiprocessing.active_children()) - before
            finally:
                gc.enable()

    one_cpu(max_steps=1).fit(model := Peeks(), DataLoader(DATA, 4))
    assert model.left == set()


def test_a_sample_is_also_named_in_the_dataset_that_was_split():
    samples = Samples.of(Subset(ConcatDataset([range(5), list(range(9))]), [0, 12]), [1, 0], default_collate)
    assert samples.of_rows([0], 2) == "sample 1 of Subset (sample 7 of the list)"
    assert Samples.of(DATA, [3, 4], sorted).of_rows([0], 2) == "one of the samples 3 and 4 of Tensor"
