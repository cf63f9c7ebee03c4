"""The plain training script that each kind changes in one way."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.generated import journal
from tests.generated.journal import count
from tests.generated.samples import sample

BATCH_SIZE = 4
EPOCHS = 3


class Rows(Dataset):
    """The samples from `first` on. The default length gives five full batches and a short one."""

    epoch = 0

    def __init__(self, length=22, first=0):
        self.length, self.first = length, first

    def __len__(self):
        count()
        return self.length

    def __getitem__(self, index):
        count()
        return sample(self.first + index, self.noise() + self.epoch / 10)

    def noise(self):
        return 0.0


class Model(pl.LightningModule):
    """A small regression. A kind subclasses it and calls `super()`, so that several kinds can share a hook."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        count()
        return self.head(self.backbone(x))

    def loss(self, x, y, prediction):
        """Returns the loss of a training step."""
        return nn.functional.mse_loss(prediction, y)

    def training_step(self, batch, batch_idx):
        count()
        x, y, numbers, _ = batch
        journal.steps.append(journal.Step(self.current_epoch, self.global_step, numbers.tolist()))
        self.log("loss", loss := self.loss(x, y, self(x)), batch_size=len(x))
        return loss

    def configure_optimizers(self):
        count()
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, momentum=0.5)
        return [optimizer], self.schedules(optimizer)

    def schedules(self, optimizer):
        return []


@dataclass(frozen=True)
class Interruption:
    """Where a run is to be stopped: at its batch of this number, counted from 0 through all epochs."""

    batch: int
    epoch: int
    global_step: int


@dataclass
class Script:
    """The parts of one run, which the kinds fill in.

    Attributes:
        interruption: Set for the run that is to be stopped.
        resuming: True for the run that comes after that one.
        rows: The class of the dataset.
        order: Takes a dataset, and gives the arguments of its DataLoader that decide on the batches.
        loader: Takes the Trainer and a dataset, and gives the training data.
        data: Takes the Trainer, and gives the arguments of `fit` that hold the training data.
        mixins: Subclasses of `Model`. The model inherits from all, and the last one is the outermost.
    """

    interruption: Interruption | None = None
    resuming: bool = False
    rows: type = Rows
    order: Callable = lambda rows: dict(batch_size=BATCH_SIZE)
    loader: Callable | None = None
    data: Callable | None = None
    validation: DataLoader | None = None
    mixins: list[type] = field(default_factory=list)
    callbacks: list[pl.Callback] = field(default_factory=list)
    flags: dict = field(default_factory=lambda: dict(max_epochs=EPOCHS))
    ckpt_path: str | None = None
    after_fit: Callable = lambda trainer: None

    def build(self, trainer_class):
        """Returns the Trainer and the model."""
        model = type("Generated", (*reversed(self.mixins), Model), {})()
        return trainer_class(callbacks=self.callbacks, **self.flags), model

    def fit(self, trainer, model):
        arguments = self.data(trainer)
        if "datamodule" not in arguments:
            arguments["val_dataloaders"] = self.validation
        trainer.fit(model, **arguments, ckpt_path=self.ckpt_path)
        self.after_fit(trainer)
