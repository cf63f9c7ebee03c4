"""A loop written by hand, and the kinds of it. Its data comes from the kinds that a Trainer's programs use."""

import copy
import itertools

import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

from tests.generated.journal import count
from tests.generated.kinds.table import Table
from tests.generated.script import EPOCHS

OPTIMIZERS, STEPS, LOOP_SCHEDULES, HABITS = Table(), Table(draws=(0, 1, 1)), Table(draws=(0, 1)), Table(draws=(1, 2, 4))
DRIVERS = Table(draws=(0, 0, 1))
MOST_BATCHES = 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        count()
        return self.head(self.backbone(x))


class Loop:
    """A kind subclasses it and calls `super()`."""

    steps = 0

    def __init__(self, loader):
        self.loader, self.model = loader, Net()
        self.optimizer = self.new_optimizer(self.model.parameters())

    def batches(self):
        return itertools.islice(self.loader, MOST_BATCHES)

    def loss(self, x, y):
        return nn.functional.mse_loss(self.model(x), y)

    def backward(self, loss):
        loss.backward()

    def step(self, x, y):
        self.optimizer.zero_grad()
        self.backward(self.loss(x, y))
        self.update()

    def update(self):
        self.optimizer.step()

    def after_epoch(self, epoch):
        pass

    def run(self):
        for epoch in range(EPOCHS + 1):
            for x, y, *_ in self.batches():
                self.step(x, y)
                self.steps += 1
            self.after_epoch(epoch)
        return [weight.tolist() for weight in self.model.parameters()]


@OPTIMIZERS.kind(exact=True)
class Momentum(Loop):
    def new_optimizer(self, weights):
        return torch.optim.SGD(weights, lr=0.05, momentum=0.5)


@OPTIMIZERS.kind(exact=True)
class FusedAdam(Loop):
    def new_optimizer(self, weights):
        return torch.optim.AdamW(weights, lr=0.02, fused=True)


@OPTIMIZERS.kind(exact=True)
class OwnOptimizer(Loop):
    class Signs(torch.optim.Optimizer):
        def step(self, closure=None):
            count()
            closure and closure()
            for group in self.param_groups:
                for weight in (weight for weight in group["params"] if weight.grad is not None):
                    weight.data -= group["lr"] * weight.grad.sign()

    def new_optimizer(self, weights):
        return self.Signs(weights, {"lr": 0.01})


@STEPS.kind(exact=True)
class Accumulates(Loop):
    def step(self, x, y):
        self.backward(self.loss(x, y))
        if self.steps % 2:
            self.update()
            self.optimizer.zero_grad(set_to_none=False)


@STEPS.kind(exact=True, traits="own-update")
class Closure(Loop):
    def step(self, x, y):
        self.optimizer.step(lambda: self.optimizer.zero_grad() or self.backward(self.loss(x, y)))


@STEPS.kind(exact=True, traits="own-update")
class Scaler(Loop):
    """Its first steps overflow, and are skipped."""

    def __init__(self, loader):
        super().__init__(loader)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)

    def step(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = self.loss(x, y)
        self.backward(self.scaler.scale(loss))
        self.scaler.step(self.optimizer)
        self.scaler.update()


@STEPS.kind(exact=True)
class AdversarialInputs(Loop):
    def step(self, x, y):
        self.backward(self.loss(x := x.clone().requires_grad_(), y))
        super().step(x.detach() + 0.01 * x.grad.sign(), y)


@STEPS.kind(exact=True)
class Critic(Loop):
    def __init__(self, loader):
        super().__init__(loader)
        self.critic = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        self.critics_optimizer = self.new_optimizer(self.critic.parameters())

    def loss(self, x, y):
        return super().loss(x, y) + 0.1 * self.critic(self.model(x)).mean()

    def step(self, x, y):
        self.critic.zero_grad()
        (self.critic(y).square().mean() + (self.critic(self.model(x).detach()) - 1).square().mean()).backward()
        self.critics_optimizer.step()
        super().step(x, y)


@LOOP_SCHEDULES.kind(exact=True, excludes="own-update")
class WarmsUpFromZero(Loop):
    def __init__(self, loader):
        super().__init__(loader)
        self.schedule = lr_scheduler.LambdaLR(self.optimizer, lambda step: min(step / 6, 1))

    def update(self):
        super().update()
        self.schedule.step()


@LOOP_SCHEDULES.kind(exact=True)
class CosineByEpoch(Loop):
    def __init__(self, loader):
        super().__init__(loader)
        self.schedule = lr_scheduler.CosineAnnealingLR(self.optimizer, EPOCHS + 1)

    def after_epoch(self, epoch):
        super().after_epoch(epoch)
        self.schedule.step()


@HABITS.kind(exact=True, weight=3)
class Validates(Loop):
    def after_epoch(self, epoch):
        super().after_epoch(epoch)
        self.model.eval()
        with torch.inference_mode(epoch % 2 == 0):
            print(sum(self.loss(x, y).item() for x, y, *_ in self.batches()))
        self.model.train()


@HABITS.kind(exact=True)
class Averages(Loop):
    def __init__(self, loader):
        super().__init__(loader)
        self.average = swa_utils.AveragedModel(self.model)

    def after_epoch(self, epoch):
        super().after_epoch(epoch)
        self.average.update_parameters(self.model)
        self.average(torch.ones(1, 4))


@HABITS.kind(exact=True)
class Teacher(Loop):
    """Nobody has frozen it, so it gets gradients."""

    def __init__(self, loader):
        super().__init__(loader)
        self.teacher = copy.deepcopy(self.model).eval()

    def loss(self, x, y):
        return super().loss(x, y + 0.1 * self.teacher(x))


@HABITS.kind(exact=True)
class UnfreezesLater(Loop):
    def __init__(self, loader):
        super().__init__(loader)
        self.model.backbone.requires_grad_(False)

    def after_epoch(self, epoch):
        super().after_epoch(epoch)
        self.model.backbone.requires_grad_(epoch > 0)


@HABITS.kind(exact=True)
class Clips(Loop):
    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        super().update()


@HABITS.kind(exact=True)
class Recomputes(Loop):
    def loss(self, x, y):
        return checkpoint(super().loss, x, y, use_reentrant=False)


@HABITS.kind(exact=True)
class ReadsAhead(Loop):
    def batches(self):
        return (batch for batch, _ in itertools.pairwise([*super().batches(), None]))


@HABITS.kind(exact=True)
class SkipsANaN(Loop):
    def step(self, x, y):
        if self.steps == 3:
            assert self.loss(x * torch.nan, y).isnan()
        super().step(x, y)


@DRIVERS.kind(exact=True, excludes="scaler")
class OnFabric(Loop):
    def run(self):
        from lightning_fabric import Fabric

        fabric = Fabric(accelerator="cpu")
        self.model, self.optimizer = fabric.setup(self.model, self.optimizer)
        self.backward = fabric.backward
        return super().run()
