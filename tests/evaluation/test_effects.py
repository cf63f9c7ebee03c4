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

    def keeps_in_one_of_two(self, x):
        outputs = self.outputs if len(x) else self.by_name
        outputs.append(x)

    def keeps_in_what_a_method_gives(self, x):
        outputs = self.get_outputs()
        outputs.append(x)

    def keeps_a_count_of_samples(self, x):
        for row in x:
            self.by_name[row] += 1

    def keeps_in_the_model_of_a_callback(self, module):
        module.total += 1.5 * self.steps

    def only_logs(self, x):
        self.log("loss", self.loss(x))
        self.logger.experiment.add_image("first", x)

    def only_updates(self, x):
        self.val_acc.to(x.device)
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

    def only_counts_each_step(self, x):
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


def test_a_layer_may_have_a_cache_but_not_a_sum():
    class Caches(nn.Module):
        def forward(self, x):
            self.last = x

    class Adds(nn.Module):
        def update(self, x):
            self.total += x

    assert [bool(effects.read([], [Net(layer)]).effect) for layer in (Caches(), Adds())] == [False, True]


def test_whether_the_batch_chooses_the_metric():
    def by_key(self, batch):
        metric = self.groups[batch[1]]
        metric.update(batch[0])

    def by_name(self, batch):
        getattr(self, f"accuracy_{batch[1]}")(batch[0])

    def by_stage(self, batch, stage):
        for metric in self.groups[stage]:
            metric.update(batch[0])
        for name, value in batch.items():
            self.log(name, value)

    assert [effects.read([step], []).chooses_by_data for step in (by_key, by_name, by_stage)] == [True, True, False]
