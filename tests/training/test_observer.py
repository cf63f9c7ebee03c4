"""Watching a step changes nothing in it, and the end of a short run is not always proof."""

import functools
import warnings
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.backends import mha
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from lightning_safe.training.loss_mistakes import Notes
from lightning_safe.training.observer import Observer
from lightning_safe.training.untrained_layers import Cuts
from tests.support.models import Net, beside_stock, loader, one_cpu, only_finding, rows

pytestmark = pytest.mark.compat


class Counts(Observer):
    calls = 0

    def see(self, name, inputs, results):
        self.calls += 1


def observed(function, model=None):
    (observer := Counts(model or Net())).start()
    try:
        return function(), observer.calls
    finally:
        observer.stop()


def test_a_keyword_that_torch_does_not_hand_to_a_mode_arrives():
    def loss():
        return functional.l1_loss(torch.arange(3.0), torch.zeros(3), weight=torch.tensor([1.0, 0, 0])).item()

    value, calls = observed(loss)
    assert value == loss() == 0 and calls


def test_nothing_is_observed_where_torch_would_notice():
    def add():
        return torch.ones(1) + 1

    assert observed(add)[1] and not observed(add, Net(nn.MultiheadAttention(4, 1).eval()))[1]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not observed(add)[1]
    torch.compile(add, backend="eager")
    assert not observed(add)[1]


@pytest.mark.parametrize("call", [nn.Module.__call__, lambda layer, *args, **named: layer.forward(*args, **named)])
@pytest.mark.parametrize("training", [False, True])
def test_attention_from_outside_the_model_keeps_its_kernels(call, training):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    encoder, x, before = nn.TransformerEncoder(layer, 1).train(training), torch.randn(1, 4, 4), dict(vars(mha))
    (observer := Counts(Net())).start()

    @torch.no_grad()
    def step():
        return call(encoder, x, src_key_padding_mask=torch.arange(4)[None] > 2)

    try:
        value, calls = step(), observer.calls
        assert (x + 1).numel() and (observer.calls > calls) == training
    finally:
        observer.stop()
    assert torch.equal(value, step()) and vars(mha) == before


@pytest.mark.parametrize("convert", [torch.jit.script, functools.partial(torch.compile, backend="eager")])
def test_attention_can_be_converted_in_the_observed_step(convert):
    layer, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4)
    value, calls = observed(lambda: convert(layer)(x + 0, x, x)[0])
    assert calls and torch.equal(value, layer(x + 0, x, x)[0])


def test_no_hook_is_left_when_a_layer_first_runs_in_the_backward_pass():
    layer = nn.Linear(4, 3)
    (observer := Counts(layer)).start({id(layer)})
    checkpoint(layer, torch.ones(1, 4, requires_grad=True), use_reentrant=True).sum().backward()
    observer.stop()
    assert not nn.modules.module._global_forward_pre_hooks


def test_no_method_of_a_dict_on_the_model_is_called():
    class Strict(dict):
        __len__ = values = get = None

    (model := Net()).table = Strict(a=[torch.ones(1)])
    (trainer := one_cpu()).fit(model, loader())
    assert trainer.global_step == 16


class Staged(Net):
    def __init__(self, probes):
        super().__init__(nn.Linear(8, 3))
        self.trunk, self.probes = nn.Linear(4, 8), probes

    def forward(self, x):
        cut = {True: torch.detach, False: torch.clone}[self.current_epoch in self.probes]
        return self.net(cut(self.trunk(x)))


def stops():
    return LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))


def test_a_stage_that_a_shortened_run_does_not_reach():
    assert "no-gradient" in only_finding(Staged(range(3)))
    beside_stock(lambda: Staged(range(3)), max_epochs=9, callbacks=stops)
    beside_stock(lambda: Staged(range(3)), limit_train_batches=5)


def test_a_stage_that_came_before_the_resume():
    (first := one_cpu()).fit(model := Staged(range(2, 4)), loader())
    first.save_checkpoint("stage.ckpt")
    (second := one_cpu(max_epochs=4)).fit(Staged(model.probes), loader(), ckpt_path="stage.ckpt")
    assert second.global_step == 32


def test_a_cut_by_assignment():
    class Model(Staged):
        def forward(self, x):
            features = torch.zeros(len(x), 8)
            features[:] = self.trunk(x).detach()
            return self.net(features)

    assert "no-gradient" in only_finding(Model(()))


def test_a_cosine_of_many_epochs_in_a_try_out():
    class Model(Net):
        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [lr_scheduler.CosineAnnealingLR(optimizer, 2000)]

    (trainer := one_cpu(max_epochs=5)).fit(Model(), loader(*rows(1000)))
    assert trainer.global_step == 1250


@pytest.mark.parametrize("in_the_step", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "argument"), [(functional, "softmax", 0), (torch.Tensor, "add", 1), (torch.Tensor, "norm", 2)]
)
def test_a_wrapper_in_the_place_of_torchs_function_runs_once(owner, name, argument, in_the_step):
    real, x = getattr(owner, name), torch.arange(3.0)
    wrapper = functools.wraps(real)(lambda x, argument: real(x / 2, argument))

    def step():
        with mock.patch.object(owner, name, wrapper):
            return getattr(owner, name)(x, argument).tolist()

    with nullcontext() if in_the_step else mock.patch.object(owner, name, wrapper):
        value, calls = observed(step)
    assert value == step() and bool(calls) == in_the_step


@pytest.mark.parametrize("make", [Notes, lambda layer: Cuts(layer, {id(layer.weight): "weight"})])
def test_a_tensor_of_the_observed_step_can_be_swapped_and_is_freed(make):
    (observer := make(layer := nn.Linear(4, 1))).start()
    try:
        column = layer(torch.ones(3, 4)).detach()[:, 0].unsqueeze(1).clone()
        torch.utils.swap_tensors(column, other := torch.zeros(3, 1))
        storage = weakref.ref(other.untyped_storage())
        del other
        assert not column.any() and storage() is None
    finally:
        observer.stop()
