"""Warnings of runs that learn nothing, or less than they should."""

import warnings
from itertools import islice
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, get_worker_info, random_split

from lightning_safe.errors import holders
from lightning_safe.training import memory_growth
from tests.advice.table import row
from tests.support.models import Net, Stream, loader, one_cpu, rows


def model_with(net=None, **members):
    return type("Model", (Net,), members)(net)


def fit(net=None, data=None, flags=None, **members):
    one_cpu(**flags or {}).fit(model_with(net, **members), loader() if data is None else data)


def two_layers(*between):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *between, nn.Linear(4, 3))


def same(value):
    return value


def freeze(layer):
    return layer.requires_grad_(False)


def by_hand(*calls):
    """The members of a model that makes these calls in each step, under manual optimisation."""

    def training_step(self, batch):
        optimizer = self.optimizers()
        actions = {
            "zero_grad": optimizer.zero_grad,
            "manual_backward": lambda: self.manual_backward(self.loss(batch)),
            "backward": lambda: self.loss(batch).backward(),
            "step": optimizer.step,
            "schedule": lambda: self.lr_schedulers().step(),
        }
        for call in calls:
            actions[call]()

    return dict(automatic_optimization=False, training_step=training_step)


USUAL = ("zero_grad", "manual_backward", "step")


def scheduled(make, interval, rate=0.1):
    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(self, optimizer), "interval": interval}}

    return configure_optimizers


@row(
    "not-in-optimizer",
    {"pass them to an optimizer": dict(held=slice(None)), ".requires_grad_(False)": dict(treat=freeze)},
    {"`.eval()` on their layer": dict(treat=nn.Module.eval)},
)
def forgotten_head(held=slice(1), treat=same):
    treat((net := two_layers())[1])
    fit(net, configure_optimizers=lambda self: SGD(net[held].parameters(), 0.1))


@row(
    "not-in-optimizer",
    {"in __init__": dict(hook=None), "setup": dict(hook="setup"), "configure_model": dict(hook="configure_model")},
)
def replaced_head(hook="on_train_start"):
    def replace(self, stage=None):
        self.net[1] = nn.Linear(4, 3)

    fit(two_layers(), **{hook: replace} if hook else {})


@row("no-gradient", {"remove the .detach()": dict(is_cut=False), ".requires_grad_(False)": dict(treat=freeze)})
def detached_backbone(is_cut=True, treat=same):
    def forward(self, x):
        return self.net[1](self.net[0](x).detach())

    treat((net := two_layers())[0])
    fit(net, **{"forward": forward} if is_cut else {})


@row("no-weight-changed", {"return the loss from training_step": dict(result=same)})
def no_loss_returned(result=lambda loss: None):
    fit(training_step=lambda self, batch: result(self.loss(batch)))


@row("no-weight-changed", {"return the loss that the model computed": dict(result=same)})
def rebuilt_loss(result=lambda loss: torch.tensor(loss.item(), requires_grad=True)):
    no_loss_returned(result)


@row("no-weight-changed", {"call self.manual_backward(loss)": dict(calls=USUAL)})
def no_backward(calls=("zero_grad", "step")):
    fit(**by_hand(*calls))


@row("no-weight-changed", {"call optimizer.step() after the backward": dict(calls=USUAL)})
def no_step(calls=("zero_grad", "manual_backward")):
    fit(**by_hand(*calls))


@row("no-weight-changed", {"call zero_grad before backward": dict(calls=USUAL)})
def cleared_too_late(calls=("manual_backward", "zero_grad", "step")):
    fit(**by_hand(*calls))


@row("no-weight-changed", {"give the optimizer the layers that are trained": dict(held=1)}, beside=["not-in-optimizer"])
def only_frozen_layers_held(held=0):
    freeze((net := two_layers())[0])
    fit(net, configure_optimizers=lambda self: SGD(net[held].parameters(), 0.1))


@row("no-weight-changed", {"give it a value above 0": dict(rate=0.1)})
def rate_of_zero(rate=0.0):
    fit(configure_optimizers=lambda self: SGD(self.parameters(), rate))


@row("no-weight-changed", {'"interval": "step"': dict(interval="step")})
def warm_up_from_zero(interval="epoch"):
    def make(self, optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step // 4 / 2))

    fit(configure_optimizers=scheduled(make, interval))


@row("no-weight-changed", {"estimated_stepping_batches": dict(steps=None), "stop earlier": dict(epochs=1)})
def schedule_that_has_ended(steps=8, epochs=5):
    def make(self, optimizer):
        return lr_scheduler.LinearLR(optimizer, 1, 0, steps or self.trainer.estimated_stepping_batches)

    fit(flags={"max_epochs": epochs}, configure_optimizers=scheduled(make, "step"))


@row("no-weight-changed", {"a step function, such as round": dict(last=same)})
def rounded_scores(last=torch.round):
    fit(forward=lambda self, x: last(self.net(x)))


@row(
    "gradients-not-cleared",
    {"before each backward pass": dict(calls=USUAL), "after each step": dict(calls=(*USUAL[1:], "zero_grad"))},
)
def no_zero_grad(calls=USUAL[1:]):
    fit(**by_hand(*calls))


def one_cycle(self, optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)


@row("schedule-per-epoch", {'"interval": "step"': dict(interval="step")})
def cycle_stepped_by_epoch(interval="epoch"):
    fit(configure_optimizers=scheduled(one_cycle, interval))


@row("schedule-per-epoch", {"call scheduler.step() after each step": dict(calls=(*USUAL, "schedule"))})
def cycle_not_stepped_by_hand(calls=USUAL):
    fit(configure_optimizers=scheduled(one_cycle, "epoch"), **by_hand(*calls))


@row("left-in-eval-mode", {"call .train() again at the end of the hook": dict(then=nn.Module.train)})
def sampling_hook(then=same):
    fit(two_layers(nn.Dropout()), on_train_epoch_end=lambda self: then(self.eval()))


@row(
    "broadcast-in-loss",
    {
        "prediction.squeeze(-1)": dict(prediction=lambda values: values.squeeze(-1)),
        "target.unsqueeze(-1)": dict(target=lambda values: values.unsqueeze(-1)),
    },
)
def column_minus_row(prediction=same, target=same):
    fit(nn.Linear(4, 1), loss=lambda self, batch: (prediction(self(batch[0])) - target(batch[1])).pow(2).mean())


@row("activation-before-loss", {"give the loss the raw scores": dict(last=same)})
def softmax_twice(last=lambda scores: scores.softmax(1)):
    def loss(self, batch):
        scores = self(batch[0])
        self.log("confidence", scores.softmax(1).max())
        return functional.cross_entropy(last(scores), batch[1])

    fit(loss=loss)


def workers_share(indices):
    worker = get_worker_info()
    return islice(indices, worker.id, None, worker.num_workers)


@row("same-data-in-workers", {"get_worker_info()": dict(share=workers_share), "num_workers=1": dict(workers=1)})
def whole_stream_in_each_worker(share=same, workers=2):
    fit(data=DataLoader(Stream(lambda: share(range(33))), 4, num_workers=workers), flags={"max_epochs": 1})


LESS_MEMORY = {
    "loss.item()": dict(keep=lambda output: output.mean().item()),
    "at each epoch's end": dict(emptied_every=8),
    "every few batches": dict(emptied_every=3),
}


@row("memory-growth", LESS_MEMORY)
def kept_outputs(keep=torch.Tensor.detach, emptied_every=None, free=4 * 2**20):
    """The threshold is scaled down from 256 MiB, and the machine's memory with it."""
    outputs = []

    def training_step(self, batch):
        self.outputs = outputs
        outputs.append(keep(self(batch[0]).mean() * torch.ones(2**18)))
        if len(outputs) == emptied_every:
            outputs.clear()
        return self.loss(batch)

    with (
        mock.patch.object(memory_growth, "LARGE", 12 * 2**20),
        mock.patch.object(holders, "free_memory", lambda _: free),
    ):
        fit(flags={"max_epochs": 5}, training_step=training_step)


@row("memory-growth", {**LESS_MEMORY, "output.detach()": dict(keep=lambda output: output.sum().detach())})
def kept_graphs(keep=torch.sum, emptied_every=None):
    kept_outputs(keep, emptied_every, free=2**40)


@row(
    "unregistered-module",
    {
        "nn.ModuleList": dict(hold=nn.ModuleList),
        "nn.ModuleDict": dict(hold=lambda layers: nn.ModuleDict({"0": layers[0]})),
        ".requires_grad_(False)": dict(hold=lambda layers: [freeze(layers[0])]),
    },
)
def layer_in_a_list(hold=list):
    def forward(self, x):
        return self.net(self.blocks["0" if isinstance(self.blocks, nn.ModuleDict) else 0](x))

    (model := model_with(forward=forward)).blocks = hold([nn.Linear(4, 4)])
    one_cpu().fit(model, loader())


@row("unregistered-module", {"nn.ParameterList": dict(hold=nn.ParameterList)})
def parameter_in_a_list(hold=list):
    (model := model_with(forward=lambda self, x: self.net(x * self.gains[0]))).gains = hold(
        [nn.Parameter(torch.ones(4))]
    )
    one_cpu().fit(model, loader())


@row("empty-loader", {"lower batch_size": dict(batch_size=8), "drop_last=False": dict(drop_last=False)})
def only_batch_dropped(batch_size=64, drop_last=True):
    fit(data=loader(batch_size=batch_size, drop_last=drop_last))


@row("empty-loader", {"what it filters out": dict(count=32)})
def empty_dataset(count=0):
    fit(data=loader(*rows(count)))


@row("empty-loader", {"a small fraction rounds down to 0": dict(share=0.25)})
def empty_split(share=0.01):
    with warnings.catch_warnings(action="ignore"):
        part = random_split(loader().dataset, [1 - share, share])[1]
    fit(data=DataLoader(part, 4))


@row("empty-loader", {"the sampler's indices": dict(indices=range(32))})
def empty_sampler(indices=()):
    fit(data=loader(sampler=list(indices)))
