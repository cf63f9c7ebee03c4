"""The checks of learning under a host that has no Trainer: a loop written by hand."""

import math

import pytest
import torch
from torch import nn

from lightning_safe.check import Position
from lightning_safe.core.facts import BaseFacts, LearningFacts, Length
from lightning_safe.core.options import Options
from lightning_safe.core.reporting import Reporter
from lightning_safe.plugins.builtin import enabled
from lightning_safe.session import Session
from tests.support.models import findings_warned, loader

EPOCHS, BATCHES = 3, 8


class LoopFacts(BaseFacts, LearningFacts):
    stage, layout, rank, world_size, device = "fit", "single", 0, 1, torch.device("cpu")
    scaler, is_smoke_test, clears_gradients_itself = None, False, True

    def __init__(self, loop):
        self.model, self.optimizers = loop.model, lambda: [loop.optimizer]
        self.schedules = lambda: [(scheduler, False) for scheduler in loop.schedulers]
        self.length, self.is_cut_short = lambda: Length(EPOCHS, BATCHES, BATCHES, EPOCHS * BATCHES), lambda: False

    def position(self):
        return Position("training", *divmod(self.progress.batches, BATCHES), self.progress.batches, 0)


class Loop(Session):
    """A healthy loop, which each subclass changes in one place."""

    def __init__(self):
        super().__init__(enabled(Options()), Reporter())
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 3))
        self.optimizer, self.schedulers = torch.optim.SGD(self.trained(), lr=0.1), []

    def new_facts(self):
        return LoopFacts(self)

    def trained(self):
        return self.model.parameters()

    def training_step(self, x, y):
        return nn.functional.cross_entropy(self.model(x), y)

    def clear(self):
        self.optimizer.zero_grad()

    def after_epoch(self):
        for scheduler in self.schedulers:
            scheduler.step()

    def run(self):
        checks = self.checks
        self.connect(has_store=False, after_barrier=True)
        self.prepare("before_setup")
        self.start()
        self.built = {cls.name for cls in checks._checks}
        for _ in range(EPOCHS):
            checks.begin_epoch()
            for batch in loader():
                checks.emit("before_training_step", (batch,))
                loss = self.training_step(*batch)
                checks.emit("before_backward", loss)
                loss.backward()
                checks.begin_update(self.optimizer)
                self.optimizer.step()
                self.clear()
                checks.end_batch()
            checks.emit("on_epoch_end")
            self.after_epoch()
        checks.emit("on_success")
        self.close(failed=False)


class LeavesOutALayer(Loop):
    def trained(self):
        return self.model[2].parameters()


class Detaches(Loop):
    def training_step(self, x, y):
        return nn.functional.cross_entropy(self.model[2](self.model[0](x).detach()), y)


class NeverClears(Loop):
    def clear(self):
        pass


class HasNoRate(Loop):
    def __init__(self):
        super().__init__()
        self.optimizer.param_groups[0]["lr"] = 0.0


class StaysInEvalMode(Loop):
    def after_epoch(self):
        self.model.eval()


class SoftmaxTwice(Loop):
    def training_step(self, x, y):
        return nn.functional.cross_entropy(self.model(x).softmax(1), y)


class SchedulesByEpoch(Loop):
    def __init__(self):
        super().__init__()
        self.schedulers = [torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=EPOCHS * BATCHES)]


class BecomesNaN(Loop):
    def training_step(self, x, y):
        return super().training_step(x, y) * (math.nan if self.checks.progress.batches == 5 else 1)


@pytest.mark.parametrize(
    ("loop", "finding"),
    [
        (LeavesOutALayer, "not-in-optimizer"),
        (Detaches, "no-gradient"),
        (NeverClears, "gradients-not-cleared"),
        (HasNoRate, "no-weight-changed"),
        (StaysInEvalMode, "left-in-eval-mode"),
        (SoftmaxTwice, "activation-before-loss"),
        (SchedulesByEpoch, "schedule-per-epoch"),
        (BecomesNaN, "non-finite-loss"),
    ],
)
def test_each_mistake_is_found(loop, finding):
    with findings_warned() as said:
        loop().run()
    assert [one.id for one in said] == [finding]


def test_a_healthy_loop_hears_nothing_and_checks_whose_facts_it_lacks_do_not_apply():
    (loop := Loop()).run()
    assert loop.built == {
        *("loss", "loss-mistakes", "untrained-layers", "weight-changes", "stale-gradients", "schedules", "eval-mode"),
        *("memory-growth", "model-structure", "sample-indices"),
    }
