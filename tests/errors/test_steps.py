"""Mistakes that raise in a step on the CPU."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate

from lightning_safe.errors import causes
from tests.errors.notes import note_on
from tests.support.models import AllStages, Net, findings_warned, loader, notes, one_cpu, rows, with_value

pytestmark = pytest.mark.compat


def embedded():
    return nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3))


def as_arrays(samples):
    return [tensor.numpy() for tensor in default_collate(samples)]


class Binary(Net):
    def loss(self, batch):
        return functional.binary_cross_entropy(self.squash(self(batch[0])[:, 0]), batch[1].float())


class Squashed(Binary):
    squash = staticmethod(torch.sigmoid)


class Unsquashed(Binary):
    squash = staticmethod(lambda scores: scores + 5)


class Sized(Net):
    def forward(self, x):
        return self.net(x.view(x.size(0), -1))


MISTAKES = {
    "label": (
        Net,
        lambda: loader(y=with_value(rows()[1], 21, 7)),
        "label-out-of-range",
        ["batch[1] holds the label 7", "3 classes", "batch 5"],
    ),
    "negative label": (Net, lambda: loader(y=with_value(rows()[1], 0, -1)), "label-out-of-range", ["ignore_index=-1"]),
    "labels from 1": (Net, lambda: loader(y=rows()[1] + 1), "label-out-of-range", ["subtract 1"]),
    "token": (
        lambda: Net(embedded()),
        lambda: loader(with_value(torch.arange(32) % 10, 9, 12)),
        "token-out-of-range",
        ["batch[0] holds the token 12", "net.0 has 10 rows"],
    ),
    "score": (
        Unsquashed,
        lambda: loader(y=rows()[1] % 2),
        "probability-out-of-range",
        ["its input", "BCEWithLogitsLoss"],
    ),
    "target": (Squashed, loader, "probability-out-of-range", ["its target (batch[1]) holds 2"]),
    "width": (
        lambda: Net(nn.Sequential(nn.Linear(4, 8), nn.Linear(6, 3))),
        loader,
        "linear-shape",
        ["net.1 takes 6 features, but was given 8"],
    ),
    "float64": (Net, lambda: loader(rows()[0].double()), "float64-batch", ["batch[0]:", "confirmed"]),
    "numpy": (Net, lambda: loader(collate_fn=as_arrays), "numpy-batch", ["]: batch[0]: a numpy"]),
    "numpy size": (Sized, lambda: loader(collate_fn=as_arrays), "numpy-batch", ["batch[0]"]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_mistake_is_named(name):
    model, data, finding_id, words = MISTAKES[name]
    note = note_on(model(), data())
    assert note.startswith(f"lightning-safe[{finding_id}]") and note.count("lightning-safe[") == 1
    for word in [*words, ".py:", "rank 0, training, epoch 0"]:
        assert word in note


@pytest.mark.parametrize(
    ("model", "data", "flags"),
    [
        (Net, lambda: loader(y=with_value(rows()[1], 21, -100)), {}),
        (lambda: Net(embedded()), lambda: loader(torch.arange(32) % 10), {}),
        (Squashed, lambda: loader(y=rows()[1] % 2), {}),
        (Net, lambda: loader(rows()[0].double()), {"precision": "64-true"}),
    ],
)
def test_near_misses_train(model, data, flags):
    (trainer := one_cpu(**flags)).fit(model(), data())
    assert trainer.global_step == 16


@pytest.mark.parametrize(("stage", "words"), [("validate", "validation"), ("test", "test"), ("predict", "prediction")])
def test_the_stage_and_the_loader_are_named(stage, words):
    class Model(AllStages):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            self(batch[0])

        validation_step = test_step = predict_step

    tokens = torch.arange(32) % 10
    note = note_on(Model(embedded()), [loader(tokens), loader(with_value(tokens.clone(), 9, 12))], stage)
    assert f"{words}, epoch 0, batch 2 of loader 1" in note


@pytest.mark.parametrize(
    "error",
    [ValueError("corrupt sample"), TypeError("'int' object is not callable"), IndexError("index out of range in self")],
)
def test_an_unknown_error_gets_its_place_and_no_guess(error):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            raise type(error)(*error.args)

    # Fields that would be suspects, had the error anything to do with them.
    data = DataLoader(
        [(torch.ones(1).double(), torch.ones(1).numpy(), torch.tensor(99))], collate_fn=lambda rows: rows[0]
    )
    note = note_on(Model(), data)
    assert note.startswith("lightning-safe[step-failed]") and "in training_step" in note
    assert "\n" not in note


def test_a_diagnosis_that_itself_raises_leaves_the_error_and_its_place(monkeypatch):
    monkeypatch.setattr(causes, "find_cause", lambda *_: 1 / 0)
    with pytest.raises(IndexError, match="Target 7") as raised:
        one_cpu().fit(Net(), loader(y=with_value(rows()[1], 0, 7)))
    assert "in loss; rank 0, training, epoch 0, batch 0" in notes(raised.value) and raised.value.__context__ is None


def holding(**attributes):
    model = Net()
    for name, value in attributes.items():
        setattr(model, name, value(model))
    return model


@pytest.mark.parametrize(
    ("value", "finding_id", "words"),
    [
        (lambda _: [nn.Linear(1, 1)], "unregistered-module", "self.extra[0]"),
        (lambda _: {"a": ([nn.Linear(1, 1)],)}, "unregistered-module", "self.extra['a'][0][0]"),
        (lambda _: [nn.Parameter(torch.ones(1))], "unregistered-module", "self.extra[0]"),
        (lambda _: holding(deep=lambda _: [nn.Linear(1, 1)]), "unregistered-module", "self.extra.deep[0]"),
        (lambda _: nn.DataParallel(nn.Linear(1, 1)), "data-parallel-inside", "self.extra"),
    ],
)
def test_layers_that_would_not_train_are_named_before_fit(value, finding_id, words):
    with findings_warned() as said:
        one_cpu(max_steps=1).fit(holding(extra=value), loader())
    assert [finding.id for finding in said] == [finding_id] and words in said[0].message


@pytest.mark.parametrize(
    "value",
    [
        lambda _: [nn.Linear(1, 1).requires_grad_(False)],
        lambda _: [nn.Linear(1, 1).eval()],
        lambda model: [model.net, model, model.net.weight],
        lambda model: [nn.Sequential(model.net, nn.ReLU())],
        lambda _: nn.LSTM(2, 2),
        lambda _: {"train": torchmetrics.MeanMetric().requires_grad_(False)},
        lambda _: torchmetrics.MetricCollection([torchmetrics.MeanMetric()]),
    ],
)
def test_hidden_on_purpose_is_healthy(value):
    with findings_warned() as said:
        one_cpu(max_steps=1).fit(holding(extra=value), loader())
    assert said == []


def test_a_layer_saved_as_a_hyperparameter_is_healthy():
    class Model(Net):
        def __init__(self, net):
            super().__init__(net)
            self.save_hyperparameters()

    with findings_warned() as said:
        one_cpu(max_steps=1).fit(Model(nn.Linear(4, 3)), loader())
    assert said == []
