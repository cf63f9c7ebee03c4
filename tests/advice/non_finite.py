"""Warnings of NaN and infinity, whose advice depends on where it began."""

import math

import torch
from pytorch_lightning.plugins import MixedPrecision
from torch.nn import functional
from torch.optim import Adam, lr_scheduler

from tests.advice.learning import fit, same, scheduled
from tests.advice.table import row
from tests.support.models import Net, loader, rows, with_value


def fit_with_term(term, **options):
    fit(loss=lambda self, batch: Net.loss(self, batch) + 1e-3 * term(self(batch[0])).mean(), **options)


@row(
    "non-finite-loss",
    {
        "drop such samples": dict(clean=lambda x: x[x.isfinite().all(1)]),
        "torch.nan_to_num": dict(clean=torch.nan_to_num),
    },
)
def nan_in_a_sample(clean=same):
    x = clean(with_value(rows()[0], (9, 1), math.nan))
    fit(data=loader(x, rows(len(x))[1]))


@row(
    "non-finite-loss",
    {
        "log_softmax": dict(log=lambda scores: scores.log_softmax(1)),
        "logsigmoid": dict(log=functional.logsigmoid),
        "x.clamp_min(1e-8).log()": dict(log=lambda scores: scores.softmax(1).clamp_min(1e-8).log()),
    },
)
def log_of_zero(log=lambda scores: scores.softmax(1).log()):
    fit_with_term(lambda scores: log(1000 * scores))


def safe_root(values):
    return values.clamp_min(1e-12).sqrt()


@row("non-finite-loss", {"x.clamp_min(1e-12).sqrt()": dict(root=safe_root)})
def root_of_zero(root=torch.sqrt, **options):
    fit_with_term(lambda scores: root((scores - scores).pow(2)), **options)


@row("non-finite-loss", {".clamp_min(1e-8)": dict(guard=lambda divisor: divisor.clamp_min(1e-8))})
def division_by_zero(guard=same):
    fit_with_term(lambda scores: scores * 0 / guard(torch.zeros(3)))


@row("non-finite-loss", {"x.clamp(-1 + 1e-6, 1 - 1e-6)": dict(guard=lambda x: x.clamp(-1 + 1e-6, 1 - 1e-6))})
def arc_outside_its_domain(guard=same):
    fit_with_term(lambda scores: guard(5 * scores).acos())


@row("non-finite-loss", {"drop_last=True": dict(drop_last=True), "correction=0": dict(correction=0)})
def spread_of_one_sample(drop_last=False, correction=1):
    fit_with_term(lambda scores: scores.std(0, correction=correction), data=loader(*rows(33), drop_last=drop_last))


@row(
    "non-finite-loss",
    {"one position of each row unmasked": dict(masked=2), "torch.finfo(dtype).min": dict(low=torch.finfo().min)},
)
def fully_masked_row(masked=3, low=-math.inf):
    fit_with_term(lambda scores: (scores + torch.zeros(3).masked_fill(torch.arange(3) < masked, low)).softmax(1))


@row(
    "non-finite-loss",
    {"probabilities as the target": dict(target=torch.exp), "log_target=True": dict(log_target=True)},
)
def logarithms_as_target(target=same, log_target=False):
    teacher = target(torch.full((4, 3), 1 / 3).log())
    fit_with_term(lambda x: functional.kl_div(x.log_softmax(1), teacher, reduction="none", log_target=log_target))


@row("non-finite-loss", {"select the valid values before": dict(root=lambda x: x[x > 0].sqrt().sum())})
def masked_after_the_root(root=lambda x: torch.where(x > 0, x.sqrt(), 0)):
    fit_with_term(root)


def squared_error(self, batch):
    return functional.mse_loss(self(batch[0]), batch[0][:, :3])


@row(
    "non-finite-loss",
    {"lower the learning rate": dict(rate=0.1), "gradient_clip_val": dict(clip=1.0), "warm it up": dict(warm_up=10**4)},
)
def divergence(rate=50.0, clip=None, warm_up=1):
    def make(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / warm_up))

    flags = {"max_epochs": 5, "gradient_clip_val": clip}
    fit(flags=flags, loss=squared_error, configure_optimizers=scheduled(make, "step", rate))


def scaled():
    """Lightning has float16 with a scaler only on a GPU, and this is the same on the CPU."""
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}


@row(
    "non-finite-loss",
    {
        '"16-mixed"': dict(flags=scaled),
        '"bf16-true"': dict(flags=lambda: {"precision": "bf16-true"}),
        "eps=1e-4": dict(eps=1e-4),
    },
)
def adam_in_float16(flags=lambda: {"precision": "16-true"}, eps=1e-8):
    data = loader(with_value(rows()[0], (slice(None), 0), 0))
    fit(data=data, flags=flags(), configure_optimizers=lambda self: Adam(self.parameters(), eps=eps))


@row("loss-scale-collapsed", {"x.clamp_min(1e-12).sqrt()": dict(root=safe_root)})
def root_of_zero_under_a_scaler(root=torch.sqrt):
    root_of_zero(root, flags={"max_epochs": 8, **scaled()})


@row(
    "non-finite-loss",
    {
        '"bf16-mixed"': dict(flags=lambda: {"precision": "bf16-mixed"}),
        "compute this part in float32": dict(term=lambda x: x.float().exp().log()),
        "normalise the inputs": dict(term=lambda x: (x - x.mean()).exp().log()),
        "work in log space": dict(term=same),
    },
)
def overflow_in_float16(flags=scaled, term=lambda x: x.exp().log()):
    fit_with_term(lambda scores: term(scores.tanh() + 13), flags={"max_epochs": 8, **flags()})
