"""Kinds of hook in the model. Most change the loss, so a hook that runs twice, or not at all, shows in the weights."""

import copy
from pathlib import Path

import cloudpickle
import torch

from tests.generated.journal import count
from tests.generated.kinds.table import Table
from tests.generated.script import Model

HOOKS = Table(draws=(0, 1, 1, 1, 2, 2, 3))


@HOOKS.kind(exact=True, excludes="two-ranks")
class EpochStartFreezes(Model):
    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        self.backbone.requires_grad_(self.current_epoch != 1)


@HOOKS.kind(exact=True, excludes="no-dataset")
class EpochStartSetsDatasetEpoch(Model):
    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        self.trainer.train_dataloader.dataset.epoch = self.current_epoch


@HOOKS.kind(exact=True)
class EpochStartAnnealsBuffer(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(1.0))

    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        self.temperature = self.temperature * 0.8

    def loss(self, x, y, prediction):
        return super().loss(x, y, prediction) * self.temperature


@HOOKS.kind(exact=True)
class EpochStartSetsAttribute(Model):
    penalty = 0.0

    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        self.penalty = 0.1 * (1 + self.current_epoch)

    def loss(self, x, y, prediction):
        return super().loss(x, y, prediction) + self.penalty * prediction.square().mean()


@HOOKS.kind(exact=False)
class EpochStartAnnealsAttribute(Model):
    """The value depends on all earlier epochs, and the script does not save it."""

    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        self.scale *= 0.8

    def loss(self, x, y, prediction):
        return super().loss(x, y, prediction) * self.scale


@HOOKS.kind(exact=True)
class EpochStartCopiesTeacher(Model):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def loss(self, x, y, prediction):
        return super().loss(x, y, prediction) + (prediction - self.teacher(x.repeat(1, 2))).square().mean() / 10


@HOOKS.kind(exact=False, excludes="two-ranks")
class EpochStartWritesFile(Model):
    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        Path(f"epoch{self.current_epoch}.log").write_text("batch\n")

    def on_train_batch_start(self, batch, batch_idx):
        count()
        with open(f"epoch{self.current_epoch}.log", "a") as file:
            print(batch_idx, file=file)


@HOOKS.kind(exact=True)
class EpochStartMakesList(Model):
    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        self.outputs = []

    def loss(self, x, y, prediction):
        self.outputs.append((prediction.detach(), y))
        return super().loss(x, y, prediction)


@HOOKS.kind(exact=True, weight=0.5, excludes="made-by-the-model")
class EpochStartPicklesModel(Model):
    def on_train_epoch_start(self):
        count()
        super().on_train_epoch_start()
        cloudpickle.dumps(self)


@HOOKS.kind(exact=False, excludes="two-ranks")
class EpochEndUsesAccumulators(Model):
    """Gives NaN if the hook runs with no step before it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(2))
        self.total, self.seen = torch.zeros(2), 0

    def loss(self, x, y, prediction):
        self.total, self.seen = self.total + y.sum(0), self.seen + len(y)
        return super().loss(x, y, prediction + self.offset)

    def on_train_epoch_end(self):
        count()
        super().on_train_epoch_end()
        self.offset += (self.total / self.seen - self.offset) / 2
        self.total, self.seen = torch.zeros(2), 0


@HOOKS.kind(exact=True)
class BatchEndDecaysWeights(Model):
    """Lightning calls this hook after ModelCheckpoint has saved the step."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        count()
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.head.weight.data *= 0.99


@HOOKS.kind(exact=False, weight=0.5, excludes="two-ranks")
class BatchEndUsesOutputs(Model):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        count()
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.head.bias.data -= outputs["loss"] / 100


@HOOKS.kind(exact=True, weight=1.5)
class UnrelatedLoadHook(Model):
    def on_save_checkpoint(self, checkpoint):
        count()
        checkpoint["author"] = "someone"

    def on_load_checkpoint(self, checkpoint):
        self.author = checkpoint["author"]


@HOOKS.kind(exact=False)
class CarriedTensor(Model):
    """Carries a tensor from step to step in a plain attribute, as truncated backpropagation does."""

    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(2)

    def loss(self, x, y, prediction):
        prediction = prediction + self.hidden / 4
        self.hidden = prediction.detach().mean(0)
        return super().loss(x, y, prediction)
