"""Mistakes with the graph, the step's result, shapes and precision, often beside code that only looks like them."""

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

from tests.errors.notes import line_of, note_on
from tests.support.models import AllStages, Net, ddp, loader, notes, one_cpu, rows
from tests.support.nccl import on_nccl
from tests.support.versions import scripted

pytestmark = pytest.mark.compat


def at(marker):
    return f"where: {line_of(marker, __file__)}"


class Detached(Net):
    def features(self, x):
        return self.net(x).detach()  # detached

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self.features(batch[0]), batch[1])
        self.log("loss", loss.item())
        return {"loss": loss, "guess": self(batch[0]).argmax(1)}


class Rebuilt(Net):
    def training_step(self, batch, batch_idx):
        losses = []
        losses.append(self.loss(batch))
        return torch.tensor(losses).mean()  # rebuilt


class Encoder(nn.Linear):
    @torch.no_grad()  # decorated
    def forward(self, x):
        return super().forward(x)


class InBlock(Net):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.norm = self.net.weight.norm()
        with torch.no_grad():  # in a block
            scores = self(batch[0])
        return functional.cross_entropy(scores, batch[1])


def unused_head():
    (model := Net().requires_grad_(False)).head = nn.Linear(1, 1)
    return model


class Shifted(Net):
    seen = 0

    def training_step(self, batch, batch_idx):
        self.seen += 1
        hidden = self(batch[0]) * 2
        hidden += 1
        out = hidden.sigmoid()
        out[:, 0] = 0  # assigned to an index
        return out.mean()


class Adversarial(Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)))
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.loss(batch), self.loss(batch)
        self.manual_backward(first)
        self.optimizers().step()  # stepped between
        self.manual_backward(second)
        self.optimizers().step()


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.counts = {"seen": torch.zeros(3)}

    def training_step(self, batch, batch_idx):
        self.counts["seen"][0] += 1
        scores = self(batch[0]).sigmoid()
        flat = scores.view(-1)
        flat[0] = 0  # through a view
        return scores.sum()


class OwnBackward(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        loss.backward()  # called by hand
        return loss


class Recurrent(Net):
    def __init__(self):
        super().__init__(nn.LSTM(4, 3))
        self.state, self.losses = None, []

    def training_step(self, batch, batch_idx):
        out, self.state = self.net(batch[0], self.state)  # carried over
        self.last = out.mean()
        self.losses.append(self.last)
        return self.last


class SharedGraph(Adversarial):
    def training_step(self, batch, batch_idx):
        scores = self(batch[0])
        self.manual_backward(scores.mean())  # the first of two
        self.manual_backward(scores.std())


class NeverUntoggled(Adversarial):
    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.1) for layer in self.net]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(self.loss(batch))


class Slope(Net):
    def training_step(self, batch, batch_idx):
        return torch.autograd.grad(self(batch[0]).sum(), batch[0], create_graph=True)[0].mean()


def returning(result):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return result(self.loss(batch))  # returned

    return Model


def scoring(loss):
    class Model(Net):
        def loss(self, batch):
            return loss(self(batch[0]), batch[1])

    return Model


def layers(*parts):
    return lambda: Net(nn.Sequential(*parts))


def images(*shape):
    return lambda: loader(torch.ones(32, *shape))


GRAPH, CHANGE, TWICE, RESULT = "loss-without-graph", "in-place-change", "second-backward", "step-return-value"
MISTAKES = {
    "frozen": (lambda: Net().requires_grad_(False), loader, GRAPH, ["every parameter", "net.weight", "confirmed"]),
    "frozen but for an unused layer": (unused_head, loader, GRAPH, ["only head.weight and head.bias"]),
    "toggled": (NeverUntoggled, loader, GRAPH, ["untoggle_optimizer", "!confirmed"]),
    "input without grad": (Slope, loader, "input-without-grad", ["requires_grad_()"]),
    "detached": (Detached, loader, GRAPH, [at("detached"), "!item()`", "!argmax(1)"]),
    "rebuilt": (Rebuilt, loader, GRAPH, [at("rebuilt")]),
    "decorated": (layers(Encoder(4, 3)), loader, GRAPH, [at("decorated")]),
    "scripted": (lambda: Detached(scripted(nn.Linear(4, 3))), loader, GRAPH, [at("detached")]),
    "block": (InBlock, loader, GRAPH, [at("in a block")]),
    "index": (Shifted, loader, CHANGE, [at("assigned to an index"), "(4, 3)", "!+= 1"]),
    "beside a counter": (Counting, loader, CHANGE, [at("through a view"), "!+= 1"]),
    "activation": (
        layers(nn.Linear(4, 3), nn.ReLU(True), nn.Linear(3, 3), nn.Sigmoid(), nn.ReLU(True)),
        loader,
        CHANGE,
        ["inplace=False to net.4", "!net.1"],
    ),
    "optimizer": (Adversarial, loader, CHANGE, [at("stepped between"), "changes weights"]),
    "own backward": (OwnBackward, loader, TWICE, [at("called by hand"), "automatic_optimization"]),
    "state": (Recurrent, loader, TWICE, [at("carried over"), "self.state keeps", "batch 1"]),
    "shared": (SharedGraph, loader, TWICE, [at("the first of two"), "retain_graph"]),
    "dataset": (Net, lambda: loader(nn.Linear(4, 4)(rows()[0])), TWICE, ["batch[0] comes from the dataset"]),
    "float": (returning(lambda _: 0.5), loader, RESULT, [at("returned"), "the float 0.5"]),
    "tuple": (returning(lambda loss: (loss, 1)), loader, RESULT, ["a tuple of 2 values"]),
    "key": (returning(lambda loss: {"train_loss": loss}), loader, RESULT, ["'train_loss', and no 'loss'"]),
    "number in a dict": (returning(lambda _: {"loss": 0.5}), loader, RESULT, ["'loss' is the float 0.5"]),
    "vector": (returning(lambda loss: loss.repeat(4)), loader, RESULT, [at("returned"), "shape (4,)", ".mean()"]),
    "last batch": (layers(nn.BatchNorm1d(4)), lambda: loader(*rows(33)), "batch-of-one", ["net.0", "drop_last=True"]),
    "every batch": (layers(nn.BatchNorm1d(4)), lambda: loader(batch_size=1), "batch-of-one", ["!drop_last"]),
    "channels last": (layers(nn.Conv2d(3, 8, 3)), images(9, 9, 3), "layer-shape", ["net.0", "permute(0, 3, 1, 2)"]),
    "channels": (layers(nn.Conv2d(3, 8, 3)), images(1, 9, 9), "layer-shape", ["(4, 1, 9, 9)", "in_channels=1"]),
    "no channels": (layers(nn.Conv2d(1, 8, 3)), images(9, 9), "layer-shape", ["unsqueeze(1)"]),
    "kernel": (layers(nn.Conv1d(1, 8, 5)), images(1, 3), "layer-shape", ["smaller than the kernel"]),
    "norm": (layers(nn.BatchNorm1d(5)), loader, "layer-shape", ["num_features=4"]),
    "recurrent": (layers(nn.GRU(5, 3)), loader, "layer-shape", ["input_size is 5"]),
    "column": (Net, lambda: loader(y=rows()[1][:, None]), "loss-target", ["(batch[1])", "squeeze(1)"]),
    "float labels": (Net, lambda: loader(y=rows()[1].float()), "loss-target", ["target.long()"]),
    "binary": (
        scoring(lambda scores, y: functional.binary_cross_entropy_with_logits(scores[:, :1], y.float())),
        loader,
        "loss-target",
        ["(4, 1)", "view_as"],
    ),
    "half": (lambda: Net().half(), loader, "half-weights", ["net.weight", "'32-true'"]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_mistake_is_named(name):
    """A word that starts with ! must not be there."""
    model, data, finding_id, words = MISTAKES[name]
    note = note_on(model, data)
    assert note.startswith(f"lightning-safe[{finding_id}]") and note.count("lightning-safe[") == 1
    for word in [*words, ".py:", "rank 0, training, epoch 0, batch"]:
        assert (word.removeprefix("!") in note) != word.startswith("!"), note


def test_the_nearest_healthy_programs_train():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            scores = self(batch[0])
            scores += 1
            return {"loss": functional.cross_entropy(scores, batch[1]), "scores": scores.detach()}

    model = Model(nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.ReLU(True), nn.BatchNorm1d(4)))
    (trainer := one_cpu()).fit(model, loader(*rows(33), drop_last=True))
    assert trainer.global_step == 16


def test_gradients_in_validation():
    class Model(AllStages):
        def validation_step(self, batch, batch_idx):
            self.loss(batch).backward()

    assert "inference_mode=False" in note_on(Model(), loader(), "validate")


def test_half_weights_are_not_blamed_for_an_input_of_integers():
    assert "half-weights" not in note_on(lambda: Net().bfloat16(), loader(torch.ones(32, 4).long()))


def test_half_weights_under_a_gradient_scaler():
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    with pytest.raises(ValueError, match="unscale FP16") as raised:
        one_cpu(plugins=[plugin]).fit(Net().half(), loader())
    assert "[half-weights]: net.weight and net.bias: float16 weights under precision='16-mixed'" in notes(raised.value)


@pytest.mark.parametrize(("model", "finding_id"), [(lambda: Net().requires_grad_(False), GRAPH), (Shifted, CHANGE)])
def test_among_several_ranks_it_is_told_once(cpu, model, finding_id):
    assert cpu.run_ranks(lambda: ddp().fit(model(), loader()))[0].ids == [finding_id]


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda model: model.log("score", torch.tensor(1.0), sync_dist=True), "the value logged as 'score'"),
        (lambda model: model.metrics[0].compute(), "the metric self.metrics[0]"),
        (lambda _: torch.distributed.all_reduce(torch.ones(1)), "a tensor is on the CPU"),
    ],
)
def test_a_cpu_tensor_in_an_nccl_collective(two_gpus, act, words):
    class Model(Net):
        def on_train_epoch_start(self):
            self.metrics = [torchmetrics.MeanMetric()]
            act(self)

    finding = two_gpus.run_ranks(lambda: on_nccl().fit(Model(), loader()))[0].stopped_with("cpu-tensor-in-nccl")
    assert words in finding
