"""Which steps are found to keep or write something."""

import json

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn

from lightning_safe.evaluation import effects
from tests.support.models import Net

KEPT = []


def remember(value):
    KEPT.append(value)
    return value


def record(store, value):
    store.append(value)


def doubled(values):
    result = []
    for value in values:
        result.append(2 * value)
    return result


class Meter:
    def update(self, value):
        self.total = value


class Model(Net):
    def __init__(self):
        super().__init__(nn.Linear(4, 3))
        self.outputs, self.by_name, self.meter, self.steps = [], {}, Meter(), 0
        self.val_acc = torchmetrics.MeanMetric()
        self.groups = nn.ModuleDict({"val": torchmetrics.MeanMetric()})

    def keeps_in_a_list(self, x):
        self.outputs.append(x)

    def keeps_in_a_dict(self, x):
        self.by_name[len(x)] = x

    def keeps_by_update(self, x):
        self.by_name.update({1: x})

    def keeps_a_sum(self, x):
        self.steps += len(x)

    def keeps_through_another_name(self, x):
        store = self.by_name.get("val")
        store[0] = x

    def keeps_by_getattr(self, x):
        outputs = getattr(self, f"{x}_outputs")
        outputs.append(x)

    def keeps_in_a_comprehension(self, x):
        return [self.outputs.append(row) for row in x]

    def keeps_in_a_global(self, x):
        self.log("value", remember(x))

    def keeps_in_an_argument(self, x):
        record(self.outputs, x)

    def keeps_in_a_helper(self, x):
        self.meter.update(x)

    def keeps_in_a_file(self, x):
        torch.save(x, "file")

    def keeps_in_an_open_file(self, x):
        with open("file", "a") as file:
            json.dump(x, file)

    def keeps_in_a_method(self, x):
        return self.keeps_in_a_list(x)

    def only_logs(self, x):
        self.log("loss", self.loss(x))
        self.logger.experiment.add_image("first", x)

    def only_updates(self, x):
        self.val_acc(x)
        self.groups["val"].update(x)

    def only_updates_by_name(self, x, stage="val"):
        getattr(self, f"{stage}_acc")(x)
        metric = getattr(self, f"{stage}_acc")
        metric.update(x)

    def only_changes_its_own_values(self, x):
        scores, named = self.net(x), {}
        scores[x > 0] = 0
        scores.clamp_(min=0)
        named["all"] = doubled(x)
        self.log_dict(named)

    def only_counts_steps(self, x):
        self.steps += 1


@pytest.mark.parametrize("name", [name for name in vars(Model) if name.startswith(("keeps", "only"))])
def test_a_step_is_read(name):
    model = Model()
    if name.endswith("by_name"):  # Its `update` could be the helper's.
        del model.meter
    effect = effects.read([getattr(model, name)], [model]).effect
    assert "test_effects.py" in effect if name.startswith("keeps") else not effect


def test_a_callback_and_a_step_without_source():
    class Saves(pl.Callback):
        def on_test_batch_end(self, trainer, module, outputs, *_):
            self.last = outputs

    exec("def step(x): return x", variables := {"__name__": "__main__"})
    assert effects.read([(callback := Saves()).on_test_batch_end], [Model(), callback]).effect
    assert effects.read([variables["step"]], [Model()]).effect
