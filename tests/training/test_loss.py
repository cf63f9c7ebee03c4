import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.tuner import Tuner

from lightning_safe import LightningSafeError
from lightning_safe.core.reporting import Reporter
from lightning_safe.replay import step as replaying
from lightning_safe.training.nan import loss, readers
from tests.support.models import (
    Net,
    beside_stock,
    ddp,
    findings_warned,
    loader,
    one_cpu,
    only_finding,
    place_of,
    weights,
)
from tests.support.versions import reads_saved_tensors

pytestmark = pytest.mark.compat


class BadAt(Net):
    def __init__(self, steps, on_rank=0):
        super().__init__()
        self.steps, self.on_rank = steps, on_rank

    def training_step(self, batch, batch_idx):
        is_bad = self.trainer.fit_loop.total_batch_idx in self.steps and self.global_rank == self.on_rank
        return self.loss(batch) * (torch.nan if is_bad else 1)


class Repaired(BadAt):
    def on_before_optimizer_step(self, optimizer):
        for weight in self.net.parameters():
            weight.grad.nan_to_num_(0)


class AllLabelsIgnored(BadAt):
    def training_step(self, batch, batch_idx):
        is_empty = self.trainer.fit_loop.total_batch_idx in self.steps
        return self.loss((batch[0], batch[1] * 0 - 100) if is_empty else batch)


@pytest.fixture
def no_fork(monkeypatch):
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(True) or fork())
    yield
    assert not forks


def with_a_scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))]}


@pytest.mark.parametrize(
    ("model", "flags", "step"),
    [
        (lambda: BadAt([2]), dict, 2),
        (lambda: AllLabelsIgnored(range(8, 16)), dict, 8),
        (lambda: BadAt([15]), dict, 15),
        (lambda: BadAt([4]), lambda: {"accumulate_grad_batches": 4}, 1),
        (lambda: Repaired(range(3, 99)), lambda: {"max_epochs": 3}, 3),
        (lambda: BadAt(range(3, 99)), lambda: {"max_epochs": 3, **with_a_scaler()}, 3),
    ],
)
def test_the_first_bad_loss_on_one_device(model, flags, step):
    with findings_warned() as said:
        one_cpu(**flags()).fit(model(), loader())
    assert [finding.message.partition(":")[0].rstrip(".") for finding in said] == [
        f"the loss first became nan at step {step}"
    ]


@pytest.mark.parametrize(("model", "flags"), [(Repaired, dict), (BadAt, with_a_scaler), (AllLabelsIgnored, dict)])
def test_a_step_that_is_skipped_repaired_or_harmless_is_healthy(monkeypatch, no_fork, model, flags):
    suspects, judge = set(), loss.Loss._judge
    monkeypatch.setattr(
        loss.Loss, "_judge", lambda check: suspects.add(check._suspect and check._suspect.at.step) or judge(check)
    )
    one_cpu(**flags()).fit(model([2, 9]), loader())
    assert suspects - {None} == {2, 9}


def test_stop_on_comes_before_the_weights_are_spoilt():
    with pytest.raises(LightningSafeError, match="step 0"):
        one_cpu(stop_on="non-finite-loss").fit(model := BadAt([0]), loader())
    assert weights(model) == weights(Net())


def test_the_first_rank_is_named_and_not_those_that_it_spreads_to(cpu):
    outcome = cpu.run_ranks(lambda: ddp().fit(BadAt([2], on_rank=1), loader()))[0]
    assert "nan on rank 1 at step 2" in outcome.warned_with("non-finite-loss")


@pytest.mark.parametrize(
    "bad",
    [
        lambda model: model.net.bias[:0].mean(),
        lambda model: model.net.bias[:0].sum() / 0,
        lambda model: model.net.bias.sum() * torch.nan,
    ],
)
def test_one_term_that_is_empty_or_repaired_is_healthy(bad, no_fork):
    class Model(Repaired):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (bad(self) if batch_idx == 2 else 0)

    beside_stock(lambda: Model([]))


class Careful(torch.optim.SGD):
    def step(self, closure):
        loss = closure()
        if all(weight.grad.isfinite().all() for weight in self.param_groups[0]["params"]):
            super().step()
        return loss


def test_an_optimizer_that_skips_bad_gradients_is_healthy(no_fork):
    class Model(BadAt):
        def configure_optimizers(self):
            return Careful(self.parameters(), lr=0.1)

    beside_stock(lambda: Model([2, 9]))


def test_an_optimizer_of_the_users_that_applies_them_gets_the_line():
    class Careless(torch.optim.SGD):
        def step(self, closure):
            return super().step(closure)

    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / (batch_idx != 3)  # under an optimizer of the user's

        def configure_optimizers(self):
            return Careless(self.parameters(), lr=0.1)

    finding = only_finding(Model())
    assert place_of("under an optimizer of the user's") in finding and "likely" in finding


@reads_saved_tensors
def test_a_bad_loss_whose_gradients_are_finite_by_chance():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return (self(batch[0]).sigmoid() - float(batch_idx == 2)).log().mean()

    finding = only_finding(Model())
    assert "a negative number" in finding and "still finite" in finding


def test_a_parameter_that_is_infinite_on_purpose_is_not_spoilt():
    class Model(Repaired):
        def __init__(self):
            super().__init__([2])
            self.transitions = torch.nn.Parameter(torch.tensor([0, 0, -torch.inf]))

    beside_stock(Model)


def test_the_learning_rate_finder_may_diverge():
    model = BadAt([3])
    Tuner(one_cpu()).lr_find(model, loader(), num_training=8, early_stop_threshold=None, update_attr=False)
    assert weights(model) == weights(Net())


@pytest.mark.parametrize("is_bad", [True, False])
def test_a_scale_that_collapses_and_one_that_settles(is_bad):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + ((self.net.bias * 0).sqrt().sum() if is_bad else 0)  # root of 0

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    with findings_warned() as said:
        one_cpu(max_epochs=8, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]).fit(Model(), loader())
    assert scaler.get_scale() < 2**20 and [finding.id for finding in said] == ["loss-scale-collapsed"] * is_bad
    assert all(place_of("root of 0") in finding.where and "sqrt" in finding.message for finding in said)


def test_nothing_is_read_or_launched_during_a_capture(standin):
    def program():
        torch.cuda.is_current_stream_capturing = lambda: True  # The stand-in cannot capture.
        value = torch.tensor(torch.inf).cuda()
        check = loss.Loss(SimpleNamespace(device=value.device, layout="single", report=Reporter()))
        os.environ["STANDIN_LOG"] = "calls"
        check.before_backward(value)
        return Path("calls").exists()

    assert standin.run(program).healthy() is False


def test_a_late_reader_gives_every_value_once_and_never_the_latest():
    reader = readers.LateReader()
    early = [pair for step in range(120) for pair in reader.add(torch.tensor(float(step)), step) or reader.arrived()]
    assert len(early) == readers.STEPS_PER_COPY and early + reader.rest() == [(step, step) for step in range(120)]


def test_a_compiled_update_compiles_no_check(cpu):
    class Model(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.step = torch.compile(optimizer.step, backend="eager")
            return optimizer

    def program():
        torch._dynamo.utils.set_compilation_metrics_limit(1000)
        one_cpu(max_steps=2).fit(Model(), loader())
        return {frame.co_filename or "" for frame in torch._dynamo.utils.get_compilation_metrics()}

    folders = {folder for file in cpu.run(program).healthy() for folder in Path(file).parts}
    assert "optim" in folders and "lightning_safe" not in folders


def test_a_step_too_large_to_replay_is_not_called_out_of_memory():
    class Model(BadAt):
        def forward(self, x):
            torch.empty(2**33 * (os.getpid() != self.process), dtype=torch.uint8)
            return self.net(x)

    (model := Model([2])).process = os.getpid()
    assert "could not be replayed: it needs more than the 4.0 GiB" in only_finding(model)


@pytest.mark.parametrize(("freed", "reason"), [(True, "sharded"), (False, "too large")])
def test_a_tensor_that_is_freed_or_too_large_is_not_copied_for_a_replay(standin, freed, reason):
    def program():
        replaying.MEMORY, model = 2**20, Net()
        model.bank = torch.empty(2**20, device="cuda")
        if freed:
            model.bank.untyped_storage().resize_(0)
        return replaying.analyse_step(replaying.RecordedStep([None]), model, model.bank.device, run=None, analyse=None)

    assert reason in standin.run(program).healthy()
