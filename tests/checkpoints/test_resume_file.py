"""What our part of a checkpoint holds, how large it may be, and that every released format still resumes."""

import io
import pickle
import random
from pathlib import Path

import pytest
import torch
import torchmetrics
from hypothesis import given, strategies
from pytorch_lightning.callbacks import LambdaCallback

from lightning_safe.checkpoints.resume import stored
from lightning_safe.distributed.store import Peers
from tests.support.models import findings_warned, rank
from tests.support.programs import ROOT
from tests.support.resumable import (
    EVERY_EPOCH,
    Counting,
    Learner,
    fit,
    resumed,
    resumes_exactly,
    saver,
    stateful,
    stream,
)

pytestmark = [pytest.mark.compat, pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")]
SECRET = torch.tensor([1234.5, 6789.25, -42.125, 7.0625])
TWO_RANKS = dict(devices=2, strategy="ddp")


def our_part(path):
    torch.save(torch.load(path, weights_only=True)[stored.KEY], file := io.BytesIO())
    return file.getvalue()


class Joins(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("values", torch.empty(0), dist_reduce_fx="cat")

    def update(self, values):
        self.values = torch.cat([self.values, values])

    def compute(self):
        return self.values


@pytest.mark.parametrize("metric", [torchmetrics.CatMetric, Joins])
def test_a_metric_that_keeps_samples_is_left_out_and_named(metric):
    class Model(Learner):
        def __init__(self):
            super().__init__()
            self.kept = metric()

        def on_train_batch_start(self, *_):
            self.kept.update(SECRET)

        def on_train_epoch_end(self):
            self.kept.compute(), self.kept.reset()

    text, is_exact = resumed(2, model=Model)
    assert "the metric kept starts empty" in text and is_exact
    assert SECRET.numpy().tobytes() not in Path("saved/step=2.ckpt").read_bytes()


def test_what_a_validation_has_left_in_such_a_metric_costs_nothing():
    class Model(Learner):
        def __init__(self):
            super().__init__()
            self.kept = torchmetrics.CatMetric()

        def on_validation_epoch_start(self):
            self.kept.reset()

        def on_validation_epoch_end(self):
            self.kept.update(SECRET), self.kept.compute()

    resumes_exactly([4], EVERY_EPOCH, model=Model)
    assert SECRET.numpy().tobytes() not in Path("saved/step=4.ckpt").read_bytes()


def test_the_batch_that_was_fetched_ahead_is_not_in_the_file():
    class Records(Counting):
        def __iter__(self):
            return ((SECRET, label, index) for _, label, index in super().__iter__())

    fit(True, lambda: stateful(Records), callbacks=saver(), max_steps=2, ignore=["no-weight-changed"])
    assert SECRET.numpy().tobytes() not in Path("saved/step=2.ckpt").read_bytes()


def test_the_keys_of_a_dict_are_not_in_the_file():
    class Model(Learner):
        def __init__(self):
            super().__init__()
            self.dice = {"patient Jane Doe": random.Random(0)}

        def forward(self, x):
            return self.net(x) * self.dice["patient Jane Doe"].random()

    resumes_exactly([2], model=Model)
    assert b"Jane" not in Path("saved/step=2.ckpt").read_bytes()


def test_the_scripts_hook_has_the_last_word():
    class Model(Learner):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint[stored.KEY]

    fit(True, model=Model, callbacks=saver(), max_epochs=1).trainer.save_checkpoint("saved/after.ckpt")
    assert not any(stored.KEY in torch.load(path) for path in Path("saved").iterdir())


@pytest.mark.parametrize("scrubs", [False, True])
def test_other_ranks_loader_states_go_when_the_script_removes_rank_0s(cpu, scrubs):
    class Buffered(Counting):
        def state_dict(self):
            return super().state_dict() | {"buffer": f"record of rank {rank()}"}

    class Model(Learner):
        def on_save_checkpoint(self, checkpoint):
            if scrubs:
                checkpoint["loops"]["fit_loop"]["state_dict"].clear()

    def program():
        fit(True, lambda: stateful(Buffered), Model, callbacks=saver(), max_steps=2, **TWO_RANKS)

    cpu.run_ranks(program)[0].healthy()
    assert (b"record of rank 1" in Path("saved/step=2.ckpt").read_bytes()) != scrubs


def test_our_part_stays_small_whatever_the_program_keeps():
    class Model(Learner):
        def __init__(self):
            super().__init__()
            self.matrices = torch.nn.ModuleList(
                torchmetrics.ConfusionMatrix("multiclass", num_classes=n) for n in (3, 170, 170, 900)
            )
            self.generators = [torch.Generator() for _ in range(500)]

        def on_train_batch_start(self, batch, batch_idx):
            self.log_dict({f"value {number}": 1.0 for number in range(1000)}, on_epoch=True, batch_size=4)
            for matrix in self.matrices:
                matrix(batch[1], batch[1])

    text, _ = resumed(1, model=Model, data=stream, max_steps=2, reload_dataloaders_every_n_epochs=1)
    assert len(our_part("saved/step=1.ckpt")) < 10**6
    assert all(
        words in text for words in ("more random number generators", "too many values", "matrices.2 and matrices.3")
    )


def test_a_save_before_an_epochs_first_batch_says_so():
    early = LambdaCallback(
        on_train_epoch_start=lambda trainer, _: trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")
    )
    fit(True, callbacks=early)
    with findings_warned() as said:
        fit(True, path="1.ckpt")
    assert "before an epoch's first batch" in str(*said)


def test_a_dump_on_rank_0_alone_does_not_wait_for_the_others(cpu):
    def dump(trainer, _):
        if trainer.is_global_zero:
            Peers.wait, wait = None, Peers.wait
            torch.save(trainer._checkpoint_connector.dump_checkpoint(), "alone.ckpt")
            Peers.wait = wait

    cpu.run_ranks(
        lambda: fit(True, callbacks=LambdaCallback(on_train_epoch_end=dump), max_epochs=1, **TWO_RANKS) and None
    )[0].healthy()
    with findings_warned() as said:
        fit(True, path="alone.ckpt")
    assert "not every rank took part" in str(*said)


VALUES = strategies.recursive(
    strategies.none() | strategies.integers() | strategies.text() | strategies.floats(allow_nan=False),
    lambda inner: (
        strategies.lists(inner) | strategies.tuples(inner) | strategies.dictionaries(strategies.text(), inner)
    ),
    max_leaves=8,
)


@given(
    VALUES,
    strategies.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.complex64]),
    strategies.lists(strategies.integers(0, 3), max_size=3),
)
def test_a_packed_state_comes_back_as_it_was(value, dtype, shape):
    tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    again, same = stored.unpack(stored.pack([value, tensor]))
    assert again == value and same.dtype == dtype and torch.equal(same, tensor)


def test_a_packed_state_runs_no_code():
    with pytest.raises(pickle.UnpicklingError, match="no place"):
        stored.unpack(pickle.dumps(Path("anything")))


class Kept(Learner):
    """Has what format 1 stored in its own way: a generator of a layer's, and a metric's list."""

    def __init__(self):
        super().__init__()
        self.net.dice, self.kept = random.Random(1), torchmetrics.CatMetric()

    def training_step(self, batch, batch_idx):
        self.kept.update(draw := self.net.dice.random())
        return super().training_step((batch[0], batch[1], batch[2] + draw), batch_idx)

    def on_train_epoch_end(self):
        self.steps.append((self.current_epoch, "sum", self.kept.compute().tolist()))
        self.kept.reset()


FIXTURES = {
    "resume-format-1.ckpt": {},
    "resume-format-1-stream.ckpt": dict(data=stream, model=Kept),
    "resume-format-1-stateful.ckpt": dict(data=lambda: stateful(Counting)),
    "resume-format-2.ckpt": {},
}


@pytest.mark.parametrize("name", FIXTURES)
def test_a_checkpoint_of_each_format_resumes(name):
    path = ROOT / "tests/fixtures" / name
    assert torch.load(path, weights_only=True)[stored.KEY]["format"] == int(name[len("resume-format-")])
    rest, whole = fit(True, path=path, **FIXTURES[name]), fit(False, **FIXTURES[name])
    assert rest.steps[0][:2] == (1, 2)
    # Its weights are another processor's to the last bit, so only the data is compared.
    assert [step[:3] for step in rest.steps] == [step[:3] for step in whole.steps[-len(rest.steps) :]]
