"""Where a NaN began, and that the replay which finds it leaves no trace."""

import random
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

from tests.support.models import (
    Net,
    beside_stock,
    ddp,
    findings_warned,
    loader,
    notes,
    one_cpu,
    only_finding,
    place_of,
    rank,
    rows,
    with_value,
)
from tests.support.versions import reads_saved_tensors

pytestmark = pytest.mark.compat


class Adds(Net):
    """From batch 5 on, adds a term to a sound loss."""

    def __init__(self, term, net=None):
        super().__init__(net)
        self.term = term

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.term(self(batch[0])).sum() if batch_idx >= 5 else 0)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * 2


@pytest.mark.parametrize(
    ("term", "words"),
    [
        (lambda x: (x * 0).log() * 0, "log was given 0"),
        pytest.param(lambda x: (x - 9).log(), "log was given a negative number", marks=reads_saved_tensors),
        (lambda x: (x * 0).log_(), "log was given 0"),
        (lambda x: (x * 0) / (x * 0).sum(), "0/0"),
        (lambda x: 1 / (x * 0), "divided by 0"),
        (lambda x: (x - 9).sqrt(), "sqrt was given a negative number"),
        (lambda x: (x + 200).exp(), "exp overflowed float32"),
        (lambda x: (x.half() + 20).exp(), "bf16-mixed"),
        (lambda x: x[:1].var(0), "var was taken over one value"),
        (lambda x: x[:0].mean() + x / x[:0].numel(), "mean was given an empty tensor"),
        (lambda x: (x + 9).acos(), "acos was given a value outside"),
        (lambda x: (x + torch.full((3,), -torch.inf)).softmax(1), "softmax got a row that is fully masked"),
        (lambda x: x * (x * 0 + torch.tensor([0, 0, -torch.inf])).mul(0), "arithmetic on an infinite mask"),
        (lambda x: x.exp() * x.masked_fill(x < 99, -torch.inf), "an infinity that masked_fill sets"),
        (lambda x: Doubled.apply(2, (x * 0).sqrt()), "the gradient of sqrt is infinite at 0"),
        (lambda x: (x * 0 + 1).acos(), "the gradient of acos is infinite"),
        (lambda x: torch.where(x > 99, (x - 9).sqrt(), x), "does not reach the loss, but it spoils the gradient"),
        (lambda x: (x - 9).log().nan_to_num().detach() + (x * 0).rsqrt(), "rsqrt was given 0"),
    ],
)
def test_the_operation_its_line_and_the_reason(term, words):
    finding = only_finding(Adds(term), max_epochs=1)
    assert words in finding and f"test_nan_origin.py:{term.__code__.co_firstlineno} " in finding
    assert "at step 5" in finding and "batch 5" in finding and "confirmed" in finding
    assert ("weights are not finite" in finding) != words.startswith(
        "log was given a n"
    )  # That gradient, 1 / x, is finite.


def test_a_layer_of_torch_is_named():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 1)

        def forward(self, x):
            return self.net(self.attention(x, x, x, key_padding_mask=torch.ones(4, dtype=torch.bool))[0])  # attends

    finding = only_finding(Model())
    assert "every key is masked" in finding and place_of("attends") in finding and "layer attention" in finding


@pytest.mark.parametrize("options", [{}, dict(shuffle=True, num_workers=1)])
def test_the_field_row_and_sample_in_the_data(options):
    finding = only_finding(Net(), loader(with_value(rows()[0], (22, 1), torch.inf), **options), max_epochs=1)
    assert "batch[0] holds inf in row" in finding and "sample 22 of TensorDataset" in finding


def test_data_that_passes_batch_norm():
    model = Net(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    assert "batch[0] holds nan in row 1" in only_finding(model, loader(with_value(rows()[0], 9, torch.nan)))


def test_a_step_that_replaces_and_pops_the_fields_of_its_batch():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            batch["x"] = batch["x"].abs().log()
            return self.loss((batch["x"], batch.pop("y"))) * (self.net.bias - 9).sqrt().sum()  # after the log

    data = loader(collate_fn=lambda samples: dict(zip("xy", default_collate(samples), strict=True)))
    assert place_of("after the log") in only_finding(Model(), data)


def test_a_function_with_a_bad_backward_is_named():
    class Bad(Doubled):
        @staticmethod
        def backward(ctx, gradient):
            return None, gradient / 0

    assert "the gradient of Bad is not finite" in only_finding(Adds(lambda x: Bad.apply(2, x).tanh()))


def test_masked_labels_are_not_blamed_for_another_cause():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            x, target = batch
            errors = (self(x)[:, 0] * 0).log() - target  # the cause
            return errors[~target.isnan()].mean()

    assert place_of("the cause") in only_finding(Model(), loader(y=with_value(rows()[1].float(), 0, torch.nan)))


def test_a_batch_that_the_step_has_changed_is_only_likely():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            batch[0].div_(0)
            return self.loss(batch)

    assert "likely: that field has been changed in place" in only_finding(Model())


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), random.random, lambda: np.random.rand()])
def test_the_replay_draws_the_steps_own_random_numbers(draw):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / float(draw() > 0.05)  # now and then

    pl.seed_everything(0, verbose=False)
    assert place_of("now and then") in only_finding(Model(), max_epochs=10)


@pytest.mark.parametrize("draw", [random.random, lambda: np.random.randn()])
@pytest.mark.parametrize(("first", "bad"), [(0, 211), (100, 120), (139, 139), (128, 131)])
def test_the_replay_has_the_numbers_of_a_generator_that_is_used_late_in_a_run(draw, first, bad):
    """An epoch has 128 steps. Only the number that the run itself drew repeats the fault."""

    class Model(Net):
        drawn = None

        def training_step(self, batch, batch_idx):
            number = draw() if self.global_step >= first else None
            if self.global_step == bad and self.drawn is None:
                self.drawn = number
            return self.loss(batch) / float(number is None or number != self.drawn)  # on that number

    assert place_of("on that number") in only_finding(Model(), loader(*rows(512)), max_epochs=2)


@pytest.mark.parametrize(
    ("draw", "evidence"), [(random.random, "likely"), (lambda: np.random.randn(), "confirmed"), (float, "confirmed")]
)
def test_a_replay_that_may_have_drawn_other_numbers_confirms_nothing(draw, evidence):
    """NumPy's state is known in every step, so that replay is exact."""

    class Model(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 98:
                draw()
            return self.loss(batch) / float(batch_idx != 100)  # after a rare draw

    said = only_finding(Model(), loader(*rows(512)), max_epochs=1)
    assert place_of("after a rare draw") in said and f"evidence: {evidence}" in said


def test_the_batch_of_an_accumulated_step():
    model = Adds(lambda x: (x * 0).sqrt())
    assert "batch 5" in only_finding(model, accumulate_grad_batches=4, gradient_clip_val=1.0, max_epochs=1)


@pytest.mark.parametrize("is_bare", [False, True])
def test_under_manual_optimisation(is_bare):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            loss = self.loss(batch) / (batch_idx != 3)  # by hand
            loss.backward() if is_bare else self.manual_backward(loss)
            self.optimizers().step()

    assert place_of("by hand") in only_finding(Model())


def test_divergence_gives_the_growth_and_the_learning_rate():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=500.0)

    finding = only_finding(Model(), max_epochs=4)
    assert "the loss grew from" in finding and "a learning rate of 500" in finding


def test_adams_eps_in_float16():
    class Model(Net):
        def forward(self, x):
            return self.net(x * 1e-3)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    assert "Adam's eps=1e-08 is 0 in float16" in only_finding(Model(), precision="16-true")


def test_a_gradient_that_no_probe_sees_is_known_a_step_late():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.ones(2**15))

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (self.table * (batch_idx < 5)).sqrt().mean()  # seen late

    finding = only_finding(Model(), max_epochs=1)
    assert "likely: this was known only a step late" in finding and place_of("seen late") in finding


def test_a_step_that_cannot_be_repeated_is_not_confirmed():
    class Model(Net):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += 1
            return self.loss(batch) / (self.calls != 3)

    finding = only_finding(Model())
    assert "at step 2" in finding and "confirmed" not in finding and "detect_anomaly" in finding


def test_the_replay_leaves_no_trace(capfd):
    entries = []

    class Model(Net):
        def __init__(self):
            super().__init__(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)))
            self.count = torchmetrics.SumMetric()

        def training_step(self, batch, batch_idx):
            self.count.update(1), entries.append(batch_idx), print("in the step")
            self.log("rows", 4.0, on_step=False, on_epoch=True, reduce_fx="sum")
            self.logger.log_metrics({"direct": 1.0})
            with open("steps", "a") as file:
                file.write(".")
            return self.loss(batch) / (batch_idx != 3)  # traceless

        def on_train_end(self):
            assert self.count.compute() == self.net[0].num_batches_tracked == 16

    with findings_warned() as said:
        beside_stock(Model, enable_checkpointing=False)
    assert place_of("traceless") in said[0].where
    assert len(entries) == len(Path("steps").read_text()) == capfd.readouterr().out.count("in the step") == 32


def test_a_gradient_is_traced_to_its_rank_past_a_collective(cpu):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            total = self.all_gather(torch.ones(1)).sum()
            torch.distributed.all_reduce(total)
            self.log("loss", loss := self.loss(batch), sync_dist=True)
            return loss + (self.net.bias.square() * ((rank(), batch_idx) != (1, 2))).sqrt().sum() / total  # on rank 1

    finding = cpu.run_ranks(lambda: ddp().fit(Model(), loader()))[0].warned_with("non-finite-loss")
    assert place_of("on rank 1") in finding and "rank 1, training, epoch 0, batch 2" in finding


def check_finite(x):
    assert x.isfinite().all(), "found nan"
    return x


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.distributions.Normal(x, 1).log_prob(x),
        lambda x: functional.binary_cross_entropy(x, torch.ones_like(x)),
        check_finite,
    ],
)
def test_an_error_that_a_nan_caused_gets_its_origin(use):
    with pytest.raises((ValueError, RuntimeError, AssertionError)) as raised:
        one_cpu().fit(Adds(lambda x: use((x - 9).sqrt())), loader())  # before the error
    assert "sqrt was given a negative number" in notes(raised.value)
    assert place_of("before the error") in notes(raised.value) and "still finite" in notes(raised.value)


def test_an_invalid_value_that_is_finite_is_no_nan():
    with pytest.raises(ValueError, match="invalid values") as raised:
        one_cpu().fit(Adds(lambda x: torch.distributions.Normal(x, -1).mean), loader())
    assert "non-finite-loss" not in notes(raised.value)


def test_a_step_on_the_gpu_is_replayed_on_the_cpu(standin):
    def program():
        from lightning_safe.replay import step
        from lightning_safe.training.nan import trace

        def run(model, args, on_loss):
            torch.cuda.synchronize()
            on_loss((model(args[0]) * torch.zeros(3, device="cuda")).sqrt().sum())  # on the GPU

        recorded = step.RecordedStep.of([torch.ones(2, 4).cuda()])
        return step.analyse_step(recorded, nn.Linear(4, 3).cuda(), torch.device("cuda"), run, trace.origin_of_loss)

    origin = standin.run(program).healthy()
    assert "gradient of sqrt" in origin.text and place_of("on the GPU") in origin.place
