"""Models that log in many ways, and a comparison of several ranks with one stock device."""

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

from tests.support.models import QUIET, Net, ddp, findings_warned, loader, rows

METRICS = {
    "accuracy": lambda: torchmetrics.Accuracy("multiclass", num_classes=3, average="macro"),
    "auroc": lambda: torchmetrics.AUROC("multiclass", num_classes=3),
    "squares": torchmetrics.MeanSquaredError,
    "variance": torchmetrics.ExplainedVariance,
    "spearman": torchmetrics.SpearmanCorrCoef,
    "retrieval": torchmetrics.retrieval.RetrievalMAP,
    "largest": torchmetrics.MaxMetric,
    "collection": lambda: torchmetrics.MetricCollection(
        {
            name: getattr(torchmetrics, name)("multiclass", num_classes=3, average="macro")
            for name in ("F1Score", "Recall")
        }
    ),
}


def numbered(count, **options):
    return loader(*rows(count), **options)


class Scored(Net):
    """Logs values that depend on the samples alone, and values that depend on how they are batched."""

    def __init__(self, net=None, metrics=(), **options):
        super().__init__(net)
        self.options, self.metrics = options, nn.ModuleDict({name: METRICS[name]() for name in metrics})

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y = batch
        losses = functional.cross_entropy(scores := self(x), y, reduction="none")
        self.log_dict({"loss": losses.mean(), "root": losses.square().mean().sqrt()}, **self.options)
        self.log_dict({"samples": float(len(y)), "batches": 1.0}, reduce_fx="sum", **self.options)
        self.log("worst batch", losses.mean(), reduce_fx="max", **self.options)
        self.log("best sample", losses.min(), reduce_fx="min", **self.options)
        given = {
            "squares": (scores[:, 0], x[:, 1]),
            "variance": (scores[:, :2], x[:, :2]),
            "spearman": (scores[:, 0], x[:, 1]),
            "retrieval": (scores[:, 0].sigmoid(), x[:, 1] > 0, y),
            "largest": (losses,),
        }
        for name, metric in self.metrics.items():
            metric.update(*given.get(name, (scores, y)))
            self.log_dict(metric if name == "collection" else {name: metric})

    test_step = validation_step


class Plain(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch))
        self.log("samples", float(len(batch[1])), reduce_fx="sum")

    test_step = validation_step


def on_one_device(model, data, **flags):
    return pl.Trainer(**QUIET | flags, accelerator="cpu", devices=1).validate(model, data, verbose=False)


def on_ranks(model, data, ranks=2, **flags):
    """The results, and the ids of the findings that this rank has shown."""
    with findings_warned() as said:
        results = ddp(devices=ranks, **flags).validate(model, data, verbose=False)
    return results, [finding.id for finding in said]


def close_to(results):
    return [pytest.approx(values, rel=1e-6, abs=1e-6, nan_ok=True) for values in results]


def stock_ddp(**flags):
    return pl.Trainer(**QUIET | flags, accelerator="cpu", devices=2, strategy="ddp")


def from_every_rank(tensor):
    torch.distributed.all_gather(parts := [torch.empty_like(tensor) for _ in range(2)], tensor)
    return torch.cat(parts)
