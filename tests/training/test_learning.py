"""Runs that learn nothing useful, each beside the healthy programs that come nearest to it."""

import copy
import functools
import gc
import os
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.callbacks import BackboneFinetuning, LambdaCallback, StochasticWeightAveraging
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from lightning_safe.training import patience
from tests.support.models import Net, beside_stock, findings_warned, loader, one_cpu, only_finding, place_of, rows
from tests.support.versions import reads_saved_tensors

pytestmark = pytest.mark.compat


def model(base=Net, **methods):
    """A class like the base, with these methods."""
    return type("Model", (base,), methods)


def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr=lr)


class TwoParts(Net):
    def __init__(self):
        super().__init__(nn.Linear(8, 3))
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))

    def forward(self, x):
        return self.net(self.backbone(x))


class HeadOnly(TwoParts):
    def configure_optimizers(self):
        return sgd(self.net.parameters())


class Manual(TwoParts):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


def by_hand(*calls):
    """A model whose step makes these calls."""

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        actions = {
            "backward": lambda: self.manual_backward(self.loss(batch)),
            "bare": lambda: self.loss(batch).backward(),
            "step": optimizer.step,
            "clear": optimizer.zero_grad,
            "zero": lambda: self.zero_grad(set_to_none=False),
            "data": lambda: [weight.grad.data.zero_() for weight in self.parameters()],
            "decay": lambda: [weight.grad.mul_(0.5) for weight in self.parameters()],
        }
        for call in calls:
            actions[call]()

    return model(Manual, training_step=training_step)


def scheduled(make, interval="epoch"):
    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        return [optimizer], [{"scheduler": make(optimizer), "interval": interval}]

    return model(configure_optimizers=configure_optimizers)


def warm_up(step, num_warmup_steps):
    return min(1, step / num_warmup_steps)


def with_loss(loss, outputs=1):
    def training_step(self, batch, batch_idx):
        return loss(self(batch[0]), batch[1].float())

    return lambda: model(training_step=training_step)(nn.Linear(4, outputs))


class Detached(TwoParts):
    def forward(self, x):
        return self.net(self.backbone(x).detach())  # the cut


class GAN(Manual):
    def training_step(self, batch, batch_idx):
        for optimizer, part in zip(self.optimizers(), (lambda x: x.detach(), lambda x: x), strict=True):
            optimizer.zero_grad(set_to_none=False)
            self.manual_backward(self.net(part(self.backbone(batch[0]))).tanh().mean())
            optimizer.step()

    def configure_optimizers(self):
        return [sgd(self.net.parameters()), sgd(self.backbone.parameters())]


class Teacher(TwoParts):
    """It is neither frozen nor in eval mode, and follows the student."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.backbone)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + functional.mse_loss(self.backbone(batch[0]), self.teacher(batch[0]).detach())

    def on_train_epoch_end(self):
        for slow, fast in zip(self.teacher.parameters(), self.backbone.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


class Experts(Net):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 2), nn.ModuleList(nn.Linear(4, 3) for _ in range(3))

    def forward(self, x):
        self.net(x)  # As BERT computes its pooler, whether or not it is used.
        return self.experts[self.gate(x).mean(0).argmax()](x)


class WholeState(torch.optim.SGD):
    def __getstate__(self):
        return vars(self)


class LoRA(Net):
    def __init__(self):
        super().__init__()
        self.net.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.zeros(2, 3))

    def forward(self, x):
        return self.net(x) + x @ self.down @ self.up


class FixedTarget(Teacher):
    def on_train_epoch_end(self):
        pass


class TargetActor(FixedTarget):
    """As in DDPG, its output goes through a trained layer, but only to make a target."""

    def training_step(self, batch, batch_idx):
        target = self.net(self.teacher(batch[0]).detach()).detach()
        return functional.mse_loss(self(batch[0]), target)


class CriticSteps(Manual):
    def training_step(self, batch, batch_idx):
        for _ in range(5):
            self.optimizers().zero_grad(), self.manual_backward(self.loss(batch)), self.optimizers().step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        return [optimizer := sgd(self.parameters())], [lr_scheduler.CosineAnnealingLR(optimizer, 16)]


class CopiesGradients(Manual):
    def training_step(self, batch, batch_idx):
        for weight, new in zip(
            self.parameters(), torch.autograd.grad(self.loss(batch), self.parameters()), strict=True
        ):
            weight.grad = new if weight.grad is None else weight.grad.copy_(new)
        self.optimizers().step()


class OwnOptimizer(HeadOnly):
    def on_fit_start(self):
        self.later = sgd(self.backbone.parameters())


class Centroids(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def training_step(self, batch, batch_idx):
        self.total += batch[0].sum(0)


def returns_early(self, x):
    if self.current_epoch >= 2:
        return self.net(self.backbone(x))
    return self.net(self.backbone(x).detach())


def pops_its_target(self, batch, batch_idx):
    y = batch.pop()
    return (0.5 * (self(batch[0])[:, :1] - y) ** 2).mean()


def under_no_grad(self, x):
    with torch.no_grad():
        features = self.backbone(x)
    return self.net(features)


def detached_at_first(self, x):
    features = self.backbone(x)
    return self.net(features.detach() if self.current_epoch < 1 else features)


def update_backbone(self, *_):
    for weight in self.backbone.parameters():
        weight.data -= 0.1 * weight.grad
        weight.grad = None


def sets_its_own_mode(self, batch, batch_idx):
    loss = self.train().loss(batch)
    self.eval()
    return loss


def probes_first(self, x):
    return [Detached.forward, TwoParts.forward][self.current_epoch](self, x)


def joins_late(self):
    if self.current_epoch:
        self.optimizers().add_param_group({"params": self.backbone.parameters()})


def warms_up_for(steps):
    def on_train_batch_end(self, *_):
        if self.global_step > steps:
            self.lr_schedulers().step()
        else:
            self.optimizers().param_groups[0]["lr"] = 0.1 * self.global_step / steps

    return model(scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 16)), on_train_batch_end=on_train_batch_end)


class FusedTeacher(FixedTarget):
    """Its layer has other kernels, and fills padding otherwise, under a function mode."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.hidden = [nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)]

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        target = self.hidden[0](batch[0][None], src_key_padding_mask=torch.arange(4)[None] > 2)
        return loss + (self(batch[0]) * target[0, :, :3]).mean()


def done(function):
    """A hook must return nothing."""
    return lambda *args: function(*args) and None


FAULTS = {
    "a layer is left out": (HeadOnly, "not-in-optimizer", "backbone.0.weight"),
    "a layer is replaced": (
        model(TwoParts, on_train_epoch_end=lambda self: self.current_epoch or setattr(self, "net", nn.Linear(8, 3))),
        "not-in-optimizer",
        "2 parameter(s) that the model does not have",
    ),
    "a branch is detached": (Detached, "no-gradient", place_of("the cut")),
    "a branch is copied": (
        model(TwoParts, forward=lambda self, x: self.net(self.backbone(x).relu().data * 2)),
        "no-gradient",
        "no gradient in 16 batches",
    ),
    "a detached sequence, then a change in place": (
        model(TwoParts, forward=lambda self, x: self.net(self.backbone(x).detach().view(2, 2, 8)).relu_().view(4, 3)),
        "no-gradient",
        "backbone.0.weight",
    ),
    "only frozen layers are held": (
        model(HeadOnly, on_fit_start=done(lambda self: (self.net.requires_grad_(False), self.eval()))),
        "no-weight-changed",
        "only frozen or replaced ones",
    ),
    "no step": (by_hand("clear", "backward"), "no-weight-changed", "no optimizer has made a step"),
    "cleared before the step": (by_hand("backward", "clear", "step"), "no-weight-changed", "zero_grad before backward"),
    "no loss": (model(training_step=lambda self, batch, batch_idx: None), "no-weight-changed", "no backward pass"),
    "a rate of 0": (model(configure_optimizers=lambda self: sgd(self.parameters(), 0)), "no-weight-changed", "is 0"),
    "gradients of 0": (
        with_loss(lambda out, y: out.round().square().mean() + 1),
        "no-weight-changed",
        "every gradient",
    ),
    "a loss made anew": (
        with_loss(lambda out, y: torch.tensor(out.square().mean().item(), requires_grad=True)),
        "no-weight-changed",
        "a new tensor",
    ),
    "half the square, of a popped target": (model(training_step=pops_its_target), "broadcast-in-loss", "(4, 1)"),
    "never cleared": (by_hand("backward", "step"), "gradients-not-cleared", "zero_grad"),
    "never cleared, bare": (by_hand("bare", "step"), "gradients-not-cleared", "zero_grad"),
    "one cycle": (scheduled(lambda o: lr_scheduler.OneCycleLR(o, 0.1, 16)), "schedule-per-epoch", "total_steps=16"),
    "cosine": (scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 16)), "schedule-per-epoch", "T_max=16"),
    "warm-up, then cosine": (
        scheduled(
            lambda o: lr_scheduler.SequentialLR(
                o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 11)], [5]
            )
        ),
        "schedule-per-epoch",
        "SequentialLR has T_max=11",
    ),
    "eval": (model(TwoParts, on_train_epoch_end=done(Net.eval)), "left-in-eval-mode", "backbone.1 (BatchNorm1d)"),
    "eval in a GAN": (
        model(GAN, on_train_epoch_end=done(lambda self: self.backbone.eval())),
        "left-in-eval-mode",
        "backbone has been trained in eval mode for 2 steps",
    ),
    "column minus row": (with_loss(lambda out, y: (out - y).abs().mean()), "broadcast-in-loss", "(4, 1)"),
    "row against column": (
        with_loss(lambda out, y: functional.mse_loss(out[:, 0], y[:, None])),  # in mse_loss
        "broadcast-in-loss",
        place_of("in mse_loss"),
    ),
    "softmax": (
        with_loss(lambda out, y: functional.cross_entropy(out.softmax(-1).view(4, 3), y.long()), 3),  # twice
        "activation-before-loss",
        place_of("twice"),
    ),
    "sigmoid": (
        with_loss(lambda out, y: functional.binary_cross_entropy_with_logits(out.sigmoid().squeeze(1), y / 2)),
        "activation-before-loss",
        "sigmoid",
    ),
}
HEALTHY = {
    "GAN": GAN,
    "probing, then fine-tuning": model(TwoParts, forward=probes_first),
    "a layer joins the optimizer late": model(HeadOnly, on_train_epoch_start=joins_late),
    "a helper's optimizer, for later": model(
        HeadOnly, on_fit_start=lambda self: setattr(self, "helper", SimpleNamespace(all=[sgd(self.parameters())]))
    ),
    "a teacher with fused kernels": FusedTeacher,
    "a long warm-up by hand": warms_up_for(11),
    "a warm-up by hand that outlasts the run": warms_up_for(500),
    "a try-out of 15 epochs": scheduled(lambda o: lr_scheduler.OneCycleLR(o, 0.1, 15)),
    "a try-out of a cycle of epochs": scheduled(lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 5)),
    "a try-out of a warm-up of epochs": scheduled(
        lambda o: lr_scheduler.LambdaLR(o, functools.partial(warm_up, num_warmup_steps=6))
    ),
    "every pair, with a row of targets": with_loss(lambda out, y: (out - y[None]).square().mean()),
    "every pair, with a column of targets": with_loss(lambda out, y: (out[:, 0] - y[:, None]).square().mean()),
    "softmax down the columns": with_loss(lambda out, y: functional.cross_entropy(out.softmax(0), y.long()), 4),
    "softmax, then a transpose": with_loss(lambda out, y: functional.cross_entropy(out.softmax(1).T, y.long()), 4),
    "a fixed target network": FixedTarget,
    "a target that goes through a trained layer": TargetActor,
    "five updates in a batch": CriticSteps,
    "gradients copied in": CopiesGradients,
    "an optimizer of its own, for later": OwnOptimizer,
    "only buffers are fitted": Centroids,
    "backbone detached until a branch returns": model(TwoParts, forward=returns_early),
    "a new zero as the loss": with_loss(lambda out, y: torch.tensor(0.0, requires_grad=True)),
    "an optimizer that is pickled whole": model(
        configure_optimizers=lambda self: WholeState(self.parameters(), 0.1),
        on_train_batch_end=done(lambda self, *_: pickle.dumps(self.trainer.optimizers)),
    ),
    "LoRA": LoRA,
    "teacher": Teacher,
    "experts and a spare head": Experts,
    "backbone in eval mode": model(HeadOnly, on_train_epoch_start=done(lambda self: self.backbone.eval())),
    "backbone under no_grad": model(TwoParts, forward=under_no_grad),
    "backbone detached at first": model(TwoParts, forward=detached_at_first),
    "backbone updated by hand": model(HeadOnly, on_train_epoch_end=update_backbone),
    "LBFGS": model(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)),
    "no optimizer": model(configure_optimizers=lambda self: None, training_step=lambda self, batch, batch_idx: None),
    "no optimizer for a loss": model(configure_optimizers=lambda self: None),
    "a buffer fills first": model(training_step=lambda self, b, i: self.loss(b) if self.current_epoch else None),
    "a placeholder loss": with_loss(lambda out, y: out.sum() * 0),
    "zeroed in place": by_hand("zero", "backward", "step"),
    "zeroed through data": by_hand("bare", "step", "data"),
    "decayed gradients": by_hand("backward", "step", "decay"),
    "warm-up from 0 by epoch": scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda epoch: epoch / 5)),
    "decay to 0 by epoch": scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 1)),
    "one cycle by step": scheduled(lambda o: lr_scheduler.OneCycleLR(o, 0.1, 16), "step"),
    "one cycle of epochs, cut short": scheduled(lambda o: lr_scheduler.OneCycleLR(o, 0.1, 90)),
    "cosine stepped by a hook": model(
        scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 16)),
        on_train_batch_end=lambda self, *_: self.lr_schedulers().step(),
    ),
    "eval and back": model(TwoParts, on_train_epoch_end=done(lambda self: self.eval().train())),
    "statistics frozen late": model(TwoParts, on_train_epoch_end=done(lambda self: self.backbone[1].eval())),
    "the step sets the mode": model(TwoParts, training_step=sets_its_own_mode),
    "pairwise differences": with_loss(lambda out, y: (out - out[:, 0] - (y[:, None] - y)).square().mean()),
    "nearest target": with_loss(lambda out, y: (out - y).abs().min(1).values.mean()),
    "every pair, written so": with_loss(lambda out, y: (out[:, 0].unsqueeze(1) - y).abs().mean()),
    "energy score": with_loss(lambda out, y: (out - y).abs().mean() - (out - out[:, 0]).abs().mean() / 2),
    "as many targets as rows": with_loss(lambda out, y: (out - y.expand(4, 4)).abs().mean()),
    "log_softmax twice": with_loss(lambda out, y: functional.cross_entropy(out.log_softmax(1), y.long()), 3),
    "attention before the loss": with_loss(lambda out, y: functional.cross_entropy(out.softmax(1) * 9, y.long()), 3),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=reads_saved_tensors) if name.startswith("half the") else name for name in FAULTS]
)
def test_a_fault_is_named(name):
    make, finding_id, words = FAULTS[name]
    finding = only_finding(make())
    assert finding.startswith(f"lightning-safe[{finding_id}]") and words in finding


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_is_left_alone(name):
    beside_stock(HEALTHY[name])


def test_lightnings_own_finetuning_callback():
    beside_stock(HeadOnly, max_epochs=3, callbacks=lambda: BackboneFinetuning(2))


def test_stochastic_weight_averaging():
    beside_stock(TwoParts, max_epochs=4, callbacks=lambda: StochasticWeightAveraging(0.05, swa_epoch_start=2))


def test_a_broadcast_under_autocast():
    finding = only_finding(with_loss(functional.mse_loss)(), precision="bf16-mixed")
    assert "broadcast-in-loss" in finding


def test_a_suspicion_does_not_fork_and_leaves_nothing_behind():
    forks = []
    os.register_at_fork(before=lambda: forks.append(True))
    for name in ("experts and a spare head", "a fixed target network", "every pair, written so"):
        one_cpu().fit(HEALTHY[name](), loader())
    assert not forks and not torch.overrides.has_torch_function([torch.ones(1)])
    assert not nn.modules.module._global_forward_pre_hooks


def test_an_error_in_the_observed_step_leaves_nothing_behind():
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if torch.overrides.has_torch_function([loss]):
            raise KeyboardInterrupt
        return loss

    with pytest.raises(SystemExit):
        one_cpu().fit(model(Detached, training_step=training_step)(), loader())
    assert not torch.overrides.has_torch_function([torch.ones(1)]) and not nn.modules.module._global_forward_pre_hooks


def test_a_replaced_layer_is_freed():
    class Model(HeadOnly):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 1:
                self.old = weakref.ref(self.backbone[0].weight)
                self.backbone = nn.Linear(4, 8).requires_grad_(False)
            if batch_idx == 4:
                gc.collect()
                assert self.old() is None

    one_cpu(max_epochs=1, disable="loss").fit(Model(), loader())


def test_a_rate_of_0_for_the_first_epochs():
    beside_stock(scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda epoch: float(epoch > 3))), max_epochs=5)


def test_a_warm_up_of_steps_that_is_stepped_by_the_epoch():
    make = scheduled(lambda o: lr_scheduler.LambdaLR(o, functools.partial(warm_up, num_warmup_steps=120)))
    assert "num_warmup_steps=120, but has been stepped 2 time(s) in 64 steps" in only_finding(
        make(), loader(*rows(128))
    )


def test_a_rate_set_by_hand_is_seen_after_a_step_before_the_first_epoch():
    class Model(scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, T_max=64))):
        def on_train_start(self):
            self.optimizers().step()

        def on_train_batch_start(self, *_):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.001 * (self.global_step + 1)

    beside_stock(Model, lambda: loader(*rows(128)))


def test_a_try_out_that_changes_nothing():
    beside_stock(FAULTS["a rate of 0"][0], fast_dev_run=6)
    beside_stock(FAULTS["cosine"][0], fast_dev_run=16, data=lambda: loader(*rows(64)))


@pytest.mark.parametrize(("epochs", "ids"), [(2, []), (3, ["no-weight-changed"])])
def test_a_schedule_that_has_run_out(epochs, ids):
    with findings_warned() as said:
        make = scheduled(lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 8), "step")
        one_cpu(max_epochs=epochs).fit(make(), loader())
    assert [finding.id for finding in said] == ids


def test_the_end_of_a_long_run_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(patience, "LONGEST_WARM_UP", 1000)
    ended = LambdaCallback(on_train_epoch_end=lambda *_: pytest.fail("the epoch has ended"))
    with pytest.raises(RuntimeError, match="not trained in 1024 batches"):
        one_cpu(stop_on="not-in-optimizer", callbacks=ended, max_epochs=1).fit(HeadOnly(), loader(*rows(4400)))


@pytest.mark.parametrize(
    ("base", "hook"),
    [
        (Net, "on_train_batch_end"),
        (Net, "on_train_epoch_end"),
        (scheduled(lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 16), "step"), "on_train_batch_end"),
        (model(by_hand("clear", "backward"), on_train_batch_end=update_backbone), "on_train_epoch_end"),
    ],
)
def test_weights_that_are_put_back(base, hook):
    def remember(self):
        self.first = copy.deepcopy(self.state_dict())

    def put_back(self, *_):
        self.load_state_dict(self.first)

    beside_stock(model(base, on_fit_start=remember, **{hook: put_back}))


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_end", "on_train_epoch_end"])
def test_a_gradient_that_is_left_over_from_a_hook(hook):
    def saliency(self, *_):
        TwoParts.forward(self, torch.randn(4, 4)).square().sum().backward()

    def clip(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)

    beside_stock(model(HeadOnly, forward=under_no_grad, on_before_optimizer_step=clip, **{hook: saliency}))


def test_a_layer_is_left_out_under_accumulation_or_a_bare_backward():
    assert "not-in-optimizer" in only_finding(HeadOnly(), accumulate_grad_batches=3)
    bare = model(by_hand("clear", "bare", "step"), configure_optimizers=lambda self: sgd(self.net.parameters()))
    assert "not-in-optimizer" in only_finding(bare())


@pytest.mark.parametrize("clear", ["clear", "zero"])
def test_weights_and_gradients_can_be_swapped(clear):
    def swap_twice(self, *_):
        for tensor in self.parameters():
            other = copy.deepcopy(tensor)
            torch.utils.swap_tensors(tensor, other), torch.utils.swap_tensors(tensor, other)
        assert not any(weakref.getweakrefs(weight.grad) for weight in self.parameters())

    beside_stock(model(by_hand(clear, "backward", "step"), on_train_batch_end=swap_twice))
