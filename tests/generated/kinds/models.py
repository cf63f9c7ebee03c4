"""Kinds of model and of schedule.

Traits:
    schedule: The optimizer has a learning rate schedule.
    plans-ahead: It reads how long the run will be, so a shorter run is not the start of a longer one.
"""

import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.generated.journal import count
from tests.generated.kinds.table import Table
from tests.generated.script import Model

MODELS, SCHEDULES = Table(draws=(0, 1, 2, 2, 3)), Table(draws=(0, 1, 1))


@MODELS.kind(exact=True, weight=4)
class Dropout(Model):
    def __init__(self):
        super().__init__()
        self.backbone.append(nn.Dropout(0.2))


@MODELS.kind(exact=True)
class BatchNorm(Model):
    def __init__(self):
        super().__init__()
        self.backbone.append(nn.BatchNorm1d(8))


@MODELS.kind(exact=True)
class Adam(Model):
    def configure_optimizers(self):
        count()
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.02)
        return [optimizer], self.schedules(optimizer)


@MODELS.kind(exact=True, weight=2)
class OwnStateDict(Model):
    def state_dict(self, *args, **kwargs):
        count()
        return super().state_dict(*args, **kwargs)


@SCHEDULES.kind(exact=True, traits="schedule", excludes="manual")
class StepSchedule(Model):
    def schedules(self, optimizer):
        return [{"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}]


@SCHEDULES.kind(exact=True, traits="schedule", excludes="manual endless")
class EpochSchedule(Model):
    def schedules(self, optimizer):
        return [lr_scheduler.StepLR(optimizer, 1, 0.7)]


@SCHEDULES.kind(exact=True, traits="schedule", needs="validation", excludes="manual endless validates-rarely")
class Plateau(Model):
    def schedules(self, optimizer):
        schedule = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return [{"scheduler": schedule, "monitor": "val_loss"}]


@SCHEDULES.kind(exact=True, traits="schedule plans-ahead", excludes="manual unsized reloads")
class OneCycle(Model):
    def schedules(self, optimizer):
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [{"scheduler": schedule, "interval": "step"}]


@SCHEDULES.kind(exact=True, weight=4, traits="schedule", needs="manual", excludes="endless", inexact_with="ends-early")
class EpochEndStepsTheSchedule(Model):
    def schedules(self, optimizer):
        return [lr_scheduler.StepLR(optimizer, 1, 0.7)]

    def on_train_epoch_end(self):
        count()
        super().on_train_epoch_end()
        self.lr_schedulers().step()
