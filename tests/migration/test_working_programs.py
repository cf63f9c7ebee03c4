"""What is done for 1.x's code must not break a program that works without it."""

import contextlib
import copy
import inspect
import pickle

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_safe import SafeTrainer
from lightning_safe.migration import command_line
from lightning_safe.migration.activation_checkpointing import uses_activation_checkpointing
from tests.support.models import QUIET, Net, loader, one_cpu

pytestmark = pytest.mark.compat


class Reentrant(Net):
    def forward(self, x):
        return checkpoint(self.net, x.requires_grad_(), use_reentrant=True)


class NotReentrant(Net):
    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=False)


def recompute(function, x):
    return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=True)


class ThroughAFunction(nn.Linear):
    def forward(self, x):
        return recompute(super().forward, x)


class Switched(ThroughAFunction):
    def __init__(self, is_on):
        super().__init__(4, 3)
        self.gradient_checkpointing = is_on


class OnlyOffersIt(Net):
    def gradient_checkpointing_enable(self):
        self.recompute = checkpoint

    def on_load_checkpoint(self, checkpoint):
        self.checkpoint = checkpoint


def test_activation_checkpointing_is_told_from_the_offer_of_it():
    models = [Reentrant(), Net(ThroughAFunction(4, 3)), Net(Switched(True)), Net(Switched(False)), OnlyOffersIt()]
    assert [uses_activation_checkpointing(model.modules()) for model in models] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("model", "strategy", "finds"),
    [(Reentrant, "ddp", False), (Net, "ddp", True), (NotReentrant, "ddp_find_unused_parameters_true", True)],
)
def test_only_our_own_search_for_unused_parameters_is_withdrawn(cpu, model, strategy, finds):
    def program():
        trainer = SafeTrainer(**QUIET, gpus=0, strategy=strategy, ignore="legacy-argument")
        trainer.fit(model(), loader())
        assert trainer.global_step == 16 and trainer.strategy.finds_unused_parameters is finds
        print("trained")

    assert "trained" in (outcome := cpu.run(program)).output, outcome


def test_logger_none_keeps_the_default_logger():
    trainer = one_cpu(gpus=0, logger=None, callbacks=pl.callbacks.LearningRateMonitor(), ignore="legacy-argument")
    trainer.fit(Net(), loader())
    assert trainer.global_step == 16


def test_a_fallback_for_lightning_2_is_taken():
    class Trainer: ...

    def helper():
        return Trainer.add_argparse_args

    command_line.add_to(Trainer)
    found = []
    try:
        found.append(Trainer.add_argparse_args)
    except AttributeError:
        found.append(None)
    try:
        found.append(Trainer.add_argparse_args)
    except Exception:
        found.append(None)
    with contextlib.suppress(AttributeError):
        found.append(helper())
    assert found == [None, None]
    with contextlib.suppress(Exception):  # As round a whole program.
        found.append(helper())
    assert callable(found[2])


@pytest.mark.parametrize("name", ["fit", "test", "save_checkpoint"])
def test_the_trainers_methods_are_methods(name):
    trainer, stock = pl.Trainer(accelerator="safe_cpu"), getattr(pl.Trainer(), name)
    for each in trainer, copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer)):
        method = getattr(each, name)
        assert inspect.ismethod(method) and method.__self__ is each and type(method) is type(vars(trainer)[name])
        assert inspect.signature(method) == inspect.signature(stock) and method.__doc__ == stock.__doc__
        assert inspect.getfullargspec(method) == inspect.getfullargspec(stock)


def test_a_retry_resumes_again():
    class Flaky(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                raise OSError

    class Retried(Net):
        def on_train_start(self):
            self.first_step = self.global_step

    (first := one_cpu(max_epochs=1)).fit(Net(), loader())
    first.save_checkpoint("one.ckpt")
    with pytest.raises(OSError):
        (trainer := one_cpu(resume_from_checkpoint="one.ckpt", ignore="legacy-argument")).fit(Flaky(), loader())
    trainer.fit(model := Retried(), loader())
    assert model.first_step == 8
