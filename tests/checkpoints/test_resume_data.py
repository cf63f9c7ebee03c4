"""Batches are skipped only if the data begins as the interrupted epoch did, and the comparison loses none."""

import itertools
import random
import signal

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Sampler, Subset, default_collate

from tests.support.models import findings_warned, rank, weights
from tests.support.resumable import (
    EVERY_EPOCH,
    Counting,
    Learner,
    Noisy,
    assert_continues,
    fit,
    resumed,
    resumes_exactly,
    samples,
    saver,
    shuffled,
    stateful,
)

pytestmark = [pytest.mark.compat, pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")]
ONE_EPOCH = dict(max_epochs=1, validation=None)


class Plain(Noisy):
    def __getitem__(self, index):
        return self.x[index], self.y[index], index


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers, self.data = numbers, Plain(64)

    def __iter__(self):
        return map(self.data.__getitem__, self.numbers())


def numbers(make, batch_size=4):
    return lambda: DataLoader(Numbers(make), batch_size)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (numbers(lambda: range(32)), numbers(lambda: range(32, 64))),
        (numbers(lambda: range(32)), numbers(lambda: range(32), batch_size=8)),
        (lambda: DataLoader(Plain(32), 4), lambda: DataLoader(Plain(32), 2)),
        (lambda: DataLoader(Plain(32), 4), lambda: DataLoader(Subset(Plain(32), [*range(12, 32), *range(12)]), 4)),
        (lambda: DataLoader(Plain(32), 4), lambda: DataLoader(Plain(32), 4, sampler=range(31, -1, -1))),
    ],
    ids=["new data", "a stream's batch size", "a dataset's batch size", "the unseen rows first", "another sampler"],
)
def test_data_that_begins_otherwise_is_read_as_on_stock(before, after):
    fit(True, before, callbacks=saver(), **ONE_EPOCH)
    with findings_warned() as said:
        rest = fit(True, after, path="saved/step=3.ckpt", **ONE_EPOCH)
    assert "no batch is skipped" in str(*said)
    on_stock = [step[2] for step in fit(False, after, path="saved/step=3.ckpt", **ONE_EPOCH).steps]
    # Lightning 2.4 takes the saved step for unfinished, and so makes one too many.
    assert [step[2] for step in rest.steps] in (on_stock, on_stock[:-1] if pl.__version__ < "2.5" else None)


def test_a_stream_that_finds_its_own_place_is_exact_and_silent():
    whole = fit(True, numbers(lambda: range(32)), callbacks=saver(), **ONE_EPOCH)
    assert_continues(fit(True, numbers(lambda: range(12, 32)), path="saved/step=3.ckpt", **ONE_EPOCH), whole)


class Estimating(Learner):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize("model", [Learner, Estimating])
def test_a_queue_loses_only_what_lightning_had_fetched_ahead(model):
    queue = iter(range(64))
    first = fit(True, numbers(lambda: queue), model, callbacks=saver(), max_steps=3, **ONE_EPOCH)
    with findings_warned():
        rest = fit(True, numbers(lambda: queue), model, "saved/step=3.ckpt", max_steps=99, **ONE_EPOCH)
    assert samples(first) + samples(rest) == [*range(12), *range(16, 64)]


def test_a_stream_that_goes_another_way_later_starts_again():
    fit(True, numbers(lambda: range(32)), callbacks=saver(), **ONE_EPOCH)
    order = [*range(8), *range(31, 7, -1)]
    with findings_warned() as said:
        rest = fit(True, numbers(lambda: order), path="saved/step=4.ckpt", **ONE_EPOCH)
    assert "did not give the same batches" in str(*said) and samples(rest) == order


def test_a_sampler_that_draws_in_turn_with_the_model_is_named():
    class Lazy(Sampler):
        def __len__(self):
            return 16

        def __iter__(self):
            left = list(range(16))
            while left:
                yield left.pop(torch.randint(len(left), ()))

    assert "same order" in resumed(7, data=lambda: DataLoader(Plain(), 4, sampler=Lazy()))[0]


def test_a_shuffled_dataset_with_unseeded_noise_keeps_its_order():
    class Unseeded(Plain):
        def __getitem__(self, index):
            return self.x[index] + random.SystemRandom().random(), self.y[index], index

    def data():
        return DataLoader(Unseeded(64), 4, shuffle=True)

    whole = fit(True, data, callbacks=saver(), **ONE_EPOCH)
    with findings_warned() as said:
        assert samples(fit(True, data, path="saved/step=3.ckpt", **ONE_EPOCH)) == samples(whole)[12:]
    assert "holds other values" in str(*said)


def test_a_checkpoint_of_stocks_resumes_as_on_stock():
    fit(False, lambda: DataLoader(Plain(), 4), callbacks=saver())
    ours, stock = (fit(safe, lambda: DataLoader(Plain(), 4), path="saved/step=6.ckpt") for safe in (True, False))
    assert (ours.steps, weights(ours)) == (stock.steps, weights(stock))


def test_an_unrelated_load_hook_changes_nothing():
    class Loads(Learner):
        def on_load_checkpoint(self, checkpoint):
            pass

        def on_train_epoch_start(self):
            self.net[1].p = self.current_epoch / 4

    resumes_exactly([2, 6], model=Loads, data=numbers(lambda: random.sample(range(16), 16)))


MODULE_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(("workers", "most"), [(0, 3), (2, 10)])
def test_skipping_by_index_loads_few_batches(workers, most):
    class Counted(Plain):
        def __getitem__(self, index):
            reads[index] += 1
            return super().__getitem__(index)

    def data():
        return DataLoader(Counted(160), 4, shuffle=True, num_workers=workers)

    reads = torch.zeros(160).share_memory_()
    whole = fit(True, data, callbacks=saver(dict(every_n_train_steps=38)), **ONE_EPOCH)
    reads.zero_()
    assert_continues(fit(True, data, path="saved/step=38.ckpt", **ONE_EPOCH), whole)
    assert reads.sum() <= 4 * most


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), lambda: MODULE_GENERATOR.random()], ids=["torch", "a module's"]
)
def test_workers_that_draw_only_for_some_samples_stay_exact(draw):
    class Sometimes(Plain):
        def __getitem__(self, index):
            return self.x[index] + (draw() if index in (40, 41, 72) else 0), self.y[index], index

    resumes_exactly([14], data=lambda: DataLoader(Sometimes(80), 4, num_workers=1), **ONE_EPOCH)


@pytest.mark.parametrize("step", [6, 8])
@pytest.mark.parametrize("source", [Plain, Noisy])
def test_persistent_workers_are_named_only_if_they_draw(source, step):
    text, is_exact = resumed(
        step, data=lambda: DataLoader(source(), 4, shuffle=True, num_workers=1, persistent_workers=True)
    )
    assert (is_exact, "workers start anew" in text, bool(text)) == (source is Plain, source is Noisy, source is Noisy)


def test_skipping_answers_a_signal_at_once():
    def signalling():
        for number in itertools.count():
            read.append(number)
            if number == 12:
                signal.raise_signal(signal.SIGTERM)
            yield number

    read = []
    fit(True, numbers(lambda: range(64)), callbacks=saver(), **ONE_EPOCH)
    with findings_warned(), pytest.raises(SIGTERMException) as raised:
        fit(True, numbers(signalling), path="saved/step=14.ckpt", **ONE_EPOCH)
    assert raised.value.code == 143 and len(read) <= 16


class KeepsLoadedState:
    """As Hugging Face's streams do, it begins every later iterator at the place that was loaded."""

    start = done = 0

    def __len__(self):
        return 4

    def __iter__(self):
        for done in range(self.start + 1, 5):
            self.done = done
            yield default_collate([Plain()[index] for index in range(4 * self.done - 4, 4 * self.done)])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


@pytest.mark.parametrize("limits", [{}, dict(max_steps=12)])
def test_a_loaded_state_counts_for_one_epoch(limits):
    resumes_exactly([2, 4, 6], data=KeepsLoadedState, **limits)
    resumes_exactly([4], EVERY_EPOCH, data=KeepsLoadedState, **limits)


def test_a_state_that_runs_across_epochs_is_loaded_between_them():
    resumes_exactly([2, 4], EVERY_EPOCH, data=lambda: stateful(Counting), limit_train_batches=2, max_epochs=4)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("role", ["sampler", "batch_sampler"])
def test_a_stateful_loader_whose_sampler_shuffles_when_it_is_started(role, workers):
    class Eager(Sampler):
        def __len__(self):
            return 16 if role == "sampler" else 4

        def __iter__(self):
            order = random.sample(range(16), 16)
            return iter(order if role == "sampler" else [order[start : start + 4] for start in range(0, 16, 4)])

    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    batch_size = 4 if role == "sampler" else 1
    resumes_exactly([2, 6], data=lambda: kind(Plain(), batch_size, num_workers=workers, **{role: Eager()}))


def test_the_batch_ahead_of_a_stateful_stream_is_named():
    assert "fetched a batch ahead" in resumed(6, data=lambda: stateful(Counting))[0]


def test_the_generators_of_many_datasets():
    class Own(Plain):
        def __init__(self, seed):
            super().__init__(2)
            self.generator = np.random.default_rng(seed)

        def __getitem__(self, index):
            return self.x[index] + self.generator.random(), self.y[index], index

    resumes_exactly([50], EVERY_EPOCH, data=lambda: DataLoader(ConcatDataset(map(Own, range(100))), 4), max_epochs=2)


def test_a_generator_of_another_kind_is_named():
    def data(generator):
        (dataset := Plain()).generator = generator
        return DataLoader(dataset, 4)

    then = dict(data=lambda: data(np.random.default_rng()))
    assert "another kind" in resumed(4, data=lambda: data(np.random.RandomState(0)), then=then)[0]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("when", [EVERY_EPOCH, dict(every_n_train_steps=1)])
def test_reloaded_loaders_are_made_once_as_they_were(every, when):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            made.append(self.trainer.current_epoch)
            return DataLoader(Subset(Plain(64), random.sample(range(64), 16 + 4 * made[-1])), 4)

    made = []
    resumes_exactly([4], when, data=Data, validation=None, reload_dataloaders_every_n_epochs=every)
    assert made[2 * len(range(0, 3, every)) :] == (
        [1, 2] if (every, when) == (1, EVERY_EPOCH) else [*range(0, 3, every)]
    )


def test_a_sampler_that_counts_its_own_epochs_is_named():
    class Counts(Sampler):
        epochs = 0

        def __len__(self):
            return 16

        def __iter__(self):
            self.epochs += 1
            return iter(random.Random(self.epochs).sample(range(16), 16))

    assert "sampler.epochs" in resumed(4, EVERY_EPOCH, data=lambda: DataLoader(Plain(), 4, sampler=Counts()))[0]


def test_a_step_that_fetches_for_itself():
    class Fetches(Learner):
        def training_step(self, dataloader_iter):
            self.log("loss_epoch", 1.0, batch_size=4)
            x, y, indices = next(dataloader_iter)[0]
            self.steps.append(indices.tolist())
            return self.loss((x, y))

    resumes_exactly([2, 6], model=Fetches, data=lambda: shuffled(16))


def test_text_tells_batches_apart_whose_tensors_are_equal():
    class Documents(IterableDataset):
        def __init__(self, name):
            self.name = name

        def __iter__(self):
            return ((*Plain()[index % 4][:2], 0, f"{self.name} {index}") for index in range(32))

    class Model(Learner):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[:3], batch_idx)

    old, new = (lambda name=name: DataLoader(Documents(name), 4) for name in ("old", "new"))
    assert "no batch is skipped" in resumed(3, data=old, model=Model, then=dict(data=new), **ONE_EPOCH)[0]


@pytest.mark.parametrize("when", [EVERY_EPOCH, dict(every_n_train_steps=1)])
def test_a_loader_that_goes_on_across_epochs_loses_no_batch_at_their_end(when):
    class Endless(KeepsLoadedState):
        def __iter__(self):
            for _ in range(4):
                self.done += 1
                yield default_collate([Plain(64)[index] for index in range(4 * self.done - 4, 4 * self.done)])

    resumes_exactly([4], when, data=Endless, max_steps=12)


def test_if_one_ranks_stream_has_changed_none_skips(cpu):
    def program(first):
        data = numbers(lambda: range(32 * rank() + first * rank(), 32 * rank() + 16 + first * rank()))
        flags = dict(devices=2, strategy="ddp", callbacks=saver(), **ONE_EPOCH)
        return samples(fit(True, data, path="saved/step=2.ckpt" if first else None, **flags))

    cpu.run_ranks(lambda: program(0))[0].healthy()
    outcomes = cpu.run_ranks(lambda: program(12))
    assert "another rank's stream" in outcomes[0].warned_with("resume-inexact")
    assert [outcome.value for outcome in outcomes] == [[*range(16)], [*range(44, 60)]]


def test_a_validation_loader_is_made_anew_when_it_is_due():
    class Model(Learner):
        def val_dataloader(self):
            return DataLoader(Subset(Plain(), torch.randperm(16)[:8].tolist()), 4)

    resumes_exactly([4], EVERY_EPOCH, model=Model, validation=None, reload_dataloaders_every_n_epochs=1)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_stream_with_a_length_is_named_if_it_draws_in_turn_with_the_model(is_shared):
    def order():
        left = list(range(32))
        while left:
            yield left.pop(torch.randint(len(left), ()) if is_shared else random.randrange(len(left)))

    text, is_exact = resumed(4, data=numbers(order), limit_train_batches=6)
    assert ("in turn" in text, is_exact) == (is_shared, not is_shared)
