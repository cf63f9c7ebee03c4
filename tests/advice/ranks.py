"""Warnings that take two ranks."""

from itertools import islice

import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

from tests.advice.learning import USUAL, by_hand, freeze, model_with, same, two_layers
from tests.advice.table import row
from tests.support.models import AllStages, Net, Stream, ddp, loader, rank, rows
from tests.support.programs import wait_until_printed


@row("data-parallel-inside", {"remove the wrapper": dict(wrap=same, devices=2)}, on="ranks")
def wrapped_net(wrap=nn.DataParallel, devices=1):
    if rank() < devices:
        ddp(devices=devices).fit(Net(wrap(nn.Linear(4, 3))), loader(batch_size=4 // devices))


@row("metric-order", {"sort the keys": dict(order=sorted)}, on="ranks")
def names_in_any_order(order=same):
    def training_step(self, batch):
        for name in order("ba" if rank() else "ab"):
            self.log(name, 1.0, on_step=False, on_epoch=True, sync_dist=True)
        return self.loss(batch)

    ddp().fit(model_with(training_step=training_step), loader())


@row("uneven-batches", {"give every rank an equal share": dict(counts=(16, 16))}, on="ranks")
def unequal_files(counts=(20, 12)):
    ddp().fit(Net(), DataLoader(Stream(lambda: range(64 * rank(), 64 * rank() + counts[rank()])), 4))


def equal_share(items):
    return islice(items, rank(), len(items) - len(items) % 2, 2)


@row(
    "unsharded-stream",
    {"islice(items, rank, count - count % world_size, world_size)": dict(share=equal_share)},
    on="ranks",
)
def whole_stream_on_each_rank(share=same):
    """The 33rd row would give one rank a batch more than the other."""
    ddp().fit(Net(), DataLoader(Stream(lambda: share(range(33))), 4))


@row(
    "same-data-on-ranks",
    {"leave use_distributed_sampler on": dict(divides=True), "a DistributedSampler": dict(has_sampler=True)},
    on="ranks",
)
def no_distributed_sampler(divides=False, has_sampler=False):
    data = TensorDataset(*rows(33))
    sampler = DistributedSampler(data, 2, rank()) if has_sampler else None
    ddp(use_distributed_sampler=divides).fit(Net(), DataLoader(data, 4, sampler=sampler))


def split_by_scikit_learn(data):
    from sklearn.model_selection import train_test_split

    x, other_x, y, other_y = train_test_split(*data.tensors, random_state=0)
    return TensorDataset(x, y), TensorDataset(other_x, other_y)


@row(
    "split-differs",
    {
        "manual_seed(0)": dict(split=lambda data: random_split(data, [24, 8], torch.Generator().manual_seed(0))),
        "random_state=0": dict(split=split_by_scikit_learn),
        "seed_everything": dict(seed=lambda: pl.seed_everything(0)),
    },
    on="ranks",
)
def unseeded_split(split=lambda data: random_split(data, [24, 8]), seed=lambda: torch.manual_seed(rank())):
    seed()
    ddp().fit(AllStages(), *(DataLoader(part, 4) for part in split(TensorDataset(*rows()))))


@row(
    "replicas-differ",
    {"a learning rate of 0": dict(way="rate"), "between two calls of fit": dict(way="two fits")},
    on="ranks",
)
def backbone_trained_later(way="thaw"):
    def configure_optimizers(self):
        return SGD([{"params": net[0].parameters(), "lr": 0.1 * (way != "rate")}, {"params": net[1].parameters()}], 0.1)

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and way != "two fits":
            net[0].requires_grad_(True)
            self.optimizers().param_groups[0]["lr"] = 0.1

    net = two_layers()
    model = model_with(net, configure_optimizers=configure_optimizers, on_train_epoch_start=on_train_epoch_start)
    if way != "rate":
        freeze(net[0])
    ddp().fit(model, loader())
    if way == "two fits":
        ddp().fit(model.requires_grad_(True), loader())


def average(model):
    for weight in model.parameters():
        torch.distributed.all_reduce(weight.data)
        weight.data /= 2


@row(
    "replicas-differ",
    {"self.manual_backward(loss)": dict(calls=USUAL)},
    {"average the replicas by hand": dict(at_end=average)},
    on="ranks",
)
def plain_backward(calls=("zero_grad", "backward", "step"), at_end=same):
    ddp().fit(model_with(**by_hand(*calls), on_train_end=lambda self: at_end(self)), loader())


@row("replicas-differ", {"sync_dist=True": dict(sync_dist=True)}, on="ranks")
def plateau_on_one_rank(sync_dist=False):
    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

    def on_train_epoch_end(self):
        self.log("score", 10.0 - rank() * self.current_epoch, sync_dist=sync_dist)

    model = model_with(configure_optimizers=configure_optimizers, on_train_epoch_end=on_train_epoch_end)
    ddp(max_epochs=4).fit(model, loader())


@row("replicas-differ", {"`if is_global_zero`": dict(ranks=(0, 1))}, on="ranks")
def decay_on_one_rank(ranks=(0,)):
    def on_train_epoch_end(self):
        if rank() in ranks:
            self.net.weight.data *= 0.5

    ddp(max_epochs=3).fit(model_with(on_train_epoch_end=on_train_epoch_end), loader())


@row("ranks-missing", {"start the script on every node": dict(is_late=False)}, on="ranks")
def node_started_late(is_late=True):
    if is_late and rank():
        wait_until_printed("[ranks-missing]")
    ddp({"stall_seconds": 1, "ignore": "stall"} if is_late and not rank() else {}).fit(Net(), loader())
