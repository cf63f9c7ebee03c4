"""The script's word wins over the checkpoint's, and where Lightning lets the checkpoint win, the resume says so."""

import random

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, LearningRateFinder
from torch.utils.data import DataLoader, random_split

from tests.support.models import findings_warned, rank, weights
from tests.support.resumable import (
    EVERY_EPOCH,
    Learner,
    Noisy,
    assert_continues,
    fit,
    resumed,
    resumes_exactly,
    samples,
    saver,
    shuffled,
)

pytestmark = [pytest.mark.compat, pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")]


@pytest.mark.parametrize("step", [4, 6])
def test_runs_forked_with_other_seeds_differ(step):
    members = [weights(fit(True, callbacks=saver()))]
    for seed in (1, 2):
        with findings_warned() as said:
            members.append(weights(fit(True, path=f"saved/step={step}.ckpt", seed=seed)))
        assert "another seed" in str(*said)
    assert len(set(map(str, members))) == 3


@pytest.mark.parametrize(
    "make", [torch.Generator().manual_seed, np.random.default_rng, np.random.RandomState, random.Random]
)
def test_a_new_seed_of_the_scripts_own_generator_is_kept(make):
    def data(seed):
        (dataset := Noisy()).generator = make(seed)
        return DataLoader(dataset, 4)

    text, _ = resumed(4, data=lambda: data(11), then=dict(data=lambda: data(12)))
    assert "another seed for loaders.0.dataset.generator" in text


def test_a_script_that_seeds_each_epoch_has_not_changed_its_seed():
    class Model(Learner):
        def on_train_epoch_start(self):
            torch.manual_seed(100 + self.current_epoch)

    resumes_exactly([4, 6], model=Model)


@pytest.mark.parametrize(
    ("hook", "seed"), [("on_fit_start", np.random.seed), ("on_train_epoch_start", torch.manual_seed)]
)
def test_a_new_seed_that_a_hook_sets_is_kept(hook, seed):
    def seeding(number):
        return [LambdaCallback(**{hook: lambda *_: seed(number)})]

    text, is_exact = resumed(6, callbacks=lambda: seeding(1), then=dict(callbacks=seeding(2)))
    assert "another seed" in text and not is_exact


def test_a_draw_that_only_the_first_start_makes_is_no_new_seed():
    def data(previews):
        (dataset := Noisy()).generator = random.Random(3)
        for _ in range(previews):
            dataset[0], dataset.generator.random()
        return DataLoader(dataset, 4)

    assert resumed(6, data=lambda: data(1), then=dict(data=lambda: data(0))) == ("", True)


def test_a_script_with_no_seed_keeps_its_order(cpu):
    whole = cpu.run(lambda: samples(fit(True, seed=None, callbacks=saver()))).healthy()
    assert cpu.run(lambda: samples(fit(True, seed=None, path="saved/step=6.ckpt"))).healthy() == whole[24:]


def test_a_resume_in_the_same_process_needs_no_new_seeding():
    whole = fit(True, callbacks=saver())
    assert_continues(fit(True, seed=None, path="saved/step=6.ckpt"), whole)


def test_added_ranks_do_not_share_a_random_state(cpu):
    class Model(Learner):
        def setup(self, stage):
            torch.manual_seed(rank())

        def on_train_end(self):
            self.drawn = torch.rand(()).item()

    fit(True, model=Model, callbacks=saver(EVERY_EPOCH))
    outcomes = cpu.run_ranks(lambda: fit(True, model=Model, path="saved/step=4.ckpt", devices=2, strategy="ddp").drawn)
    assert "saved by 1 rank" in outcomes[0].warned_with("resume-inexact") and outcomes[0].value != outcomes[1].value


def with_rate(rate, set_again=False):
    class Model(Learner):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        def on_train_start(self):
            if set_again:
                self.trainer.optimizers[0].param_groups[0]["lr"] = rate

    return Model


@pytest.mark.parametrize(
    ("then", "warns"), [(with_rate(0.001), True), (with_rate(0.1), False), (with_rate(0.001, True), False)]
)
def test_a_new_learning_rate_that_the_checkpoint_overrules(then, warns):
    text, _ = resumed(4, model=with_rate(0.1), then=dict(model=then))
    assert ("learning rate 0.001, but the checkpoint's 0.05" in text, bool(text)) == (warns, warns)


@pytest.mark.parametrize("seed", [1, 2])
def test_another_split(seed):
    def data(seed):
        return lambda: DataLoader(random_split(Noisy(24), [16, 8], torch.Generator().manual_seed(seed))[0], 4)

    assert ("split" in resumed(4, EVERY_EPOCH, data=data(1), then=dict(data=data(seed)))[0]) == (seed == 2)


def test_another_batch_size_between_epochs():
    assert (
        "batch size was 4, and is now 2" in resumed(4, EVERY_EPOCH, then=dict(data=lambda: shuffled(batch_size=2)))[0]
    )


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_layer_that_the_file_lacks(is_trained):
    class Model(Learner):
        def __init__(self):
            super().__init__()
            self.strict_loading = False
            self.net[0].requires_grad_(is_trained)

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["net.0.weight"]

    text, is_exact = resumed(4, model=Model)
    assert ("does not hold net.0.weight" in text, bool(text), is_exact) == (is_trained, is_trained, not is_trained)


def test_double_precision_is_not_rounded_on_the_way_back():
    resumes_exactly([6], precision="64-true")


def test_the_tuners_restores_are_no_resume():
    class Finder(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, model)

    class Model(with_rate(0.1)):
        lr = 0.1

        def train_dataloader(self):
            return shuffled(num_workers=1)

    def run(safe):
        return weights(fit(safe, lambda: None, Model, validation=None, callbacks=Finder(num_training_steps=15)))

    assert run(True) == run(False)
