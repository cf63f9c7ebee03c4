"""Kinds of validation and of metric."""

import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.generated.journal import count
from tests.generated.kinds.table import Table
from tests.generated.script import BATCH_SIZE, Model, Rows

VALIDATIONS, METRICS = Table(draws=(0, 1, 1)), Table(draws=(0, 1, 1, 2))


@VALIDATIONS.kind(exact=True)
def validation(script):
    class Validates(Model):
        def validation_step(self, batch, batch_idx):
            count()
            x, y, *_ = batch
            self.log("val_loss", nn.functional.mse_loss(self(x), y), batch_size=len(x), sync_dist=True)

    script.mixins.append(Validates)
    script.validation = DataLoader(Rows(8, first=32), BATCH_SIZE)


@METRICS.kind(exact=True, weight=2)
class LoggedSums(Model):
    def loss(self, x, y, prediction):
        loss = super().loss(x, y, prediction)
        self.log("epoch_loss", loss, on_step=False, on_epoch=True, batch_size=len(x), sync_dist=True)
        return loss


@METRICS.kind(exact=True, weight=2)
class MetricOfTensors(Model):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()

    def loss(self, x, y, prediction):
        self.error.update(prediction.detach(), y)
        self.log("error", self.error, on_step=False, on_epoch=True, batch_size=len(x))
        return super().loss(x, y, prediction)


@METRICS.kind(exact=False)
class MetricOfLists(Model):
    """Its state is the epoch's predictions and targets, which may not be saved."""

    def __init__(self):
        super().__init__()
        self.similarity = torchmetrics.CosineSimilarity("mean")

    def loss(self, x, y, prediction):
        self.similarity.update(prediction.detach(), y)
        self.log("similarity", self.similarity, on_step=False, on_epoch=True, batch_size=len(x))
        return super().loss(x, y, prediction)


@METRICS.kind(exact=False, needs="validation")
class ValidationMetricOfLists(Model):
    """Keeps the validation's targets until the next validation begins."""

    def __init__(self):
        super().__init__()
        self.val_similarity = torchmetrics.CosineSimilarity("mean")

    def on_validation_epoch_start(self):
        count()
        self.val_similarity.reset()

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        count()
        self.val_similarity.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        count()
        self.log("val_similarity", self.val_similarity.compute(), sync_dist=True)
