"""Attributes that grow without bound, and buffers that are bounded. The thresholds are scaled down."""

from collections import deque

import pytest
import pytorch_lightning as pl
import torch

from lightning_safe.errors import holders
from lightning_safe.training import memory_growth
from tests.support.models import Net, beside_stock, loader, notes, one_cpu, one_gpu, only_finding, rows
from tests.support.versions import reads_saved_tensors

pytestmark = pytest.mark.compat
MIB = 2**20


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(memory_growth, "LARGE", 12 * MIB)


class Keeps(Net):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def keep(self, output):
        self.outputs.append(output.detach())

    def training_step(self, batch, batch_idx):
        self.keep(self(batch[0]).mean() * torch.ones(MIB // 4))
        return self.loss(batch)


class KeepsGraphs(Keeps):
    def keep(self, output):
        self.outputs.append({"score": output.sum()})


class Sums(Keeps):
    total = 0

    def keep(self, output):
        self.total = self.total + output.sum()


class ByStage(Keeps):
    def __init__(self):
        super().__init__()
        self.outputs = {"train": [], "test": []}

    def keep(self, output):
        self.outputs["train"].append(output.detach().numpy())


class ByBatch(Keeps):
    def setup(self, stage):
        self.outputs = {}

    def keep(self, output):
        self.outputs[self.global_step] = output.detach()


class Collector(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, *_):
        self.seen.append(torch.ones(MIB // 4))


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (Keeps, dict, "batches, by 1 MiB a batch"),
        pytest.param(KeepsGraphs, dict, "with their graphs", marks=reads_saved_tensors),
        (ByBatch, dict, "self.outputs has grown"),
        pytest.param(Sums, dict, "self.total has grown", marks=reads_saved_tensors),
        (ByStage, dict, "self.outputs['train'] has grown"),
        (Net, lambda: {"callbacks": Collector()}, "Collector.seen has grown"),
    ],
)
def test_the_attribute_and_its_rate(monkeypatch, model, flags, words):
    monkeypatch.setattr(holders, "free_memory", lambda device: 4 * MIB)
    assert words in only_finding(model(), max_epochs=5, **flags())


@reads_saved_tensors
def test_graphs_are_named_at_the_end_though_memory_has_lasted():
    assert "of the run" in only_finding(KeepsGraphs(), max_epochs=4)


class Cleared(Keeps):
    def on_train_epoch_end(self):
        self.outputs.clear()


class Capped(Keeps):
    def keep(self, output):
        self.outputs = [*self.outputs[-99:], output.detach()]


class Ring(Keeps):
    def __init__(self):
        super().__init__()
        self.outputs = deque(maxlen=100)


class FullRing(KeepsGraphs):
    def keep(self, output):
        self.outputs[self.global_step % 24 : self.global_step % 24 + 1] = [output.sum()]


class Views(Keeps):
    whole = torch.ones(4 * MIB)

    def keep(self, output):
        self.outputs.append(self.whole[:4])


class Snapshots(Keeps):
    def keep(self, output):
        pass

    def on_train_epoch_end(self):
        self.outputs.append(torch.ones(2 * MIB))


@pytest.mark.parametrize("model", [Keeps, Cleared, Capped, Ring, FullRing, Views, Snapshots])
def test_what_is_bounded_or_meant(model):
    beside_stock(model, max_epochs=4)


def test_an_epoch_that_will_not_fit_is_told_early(monkeypatch):
    monkeypatch.setattr(holders, "free_memory", lambda device: 20 * MIB)
    one_cpu(max_epochs=1).fit(Keeps(), loader(*rows(160)))
    assert "before this epoch ends" in only_finding(Keeps(), loader(*rows(400)), max_steps=40)


def test_the_free_memory_of_this_machine():
    psutil = pytest.importorskip("psutil")
    assert not psutil.LINUX or 0 < holders.free_memory(torch.device("cpu")) <= psutil.virtual_memory().total


@pytest.mark.parametrize("batches", [1, 16])
def test_running_out_of_host_memory_names_a_large_holder(batches):
    class Model(Keeps):
        def on_train_batch_end(self, *_):
            torch.empty(2**60 * (len(self.outputs) == batches), dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as raised:
        one_cpu().fit(Model(), loader())
    assert ("self.outputs holds about 16 MiB" in notes(raised.value)) == (batches == 16)


def test_running_out_of_gpu_memory_names_the_holder(standin):
    class Model(Keeps):
        def training_step(self, batch, batch_idx):
            self.outputs.append(torch.empty(8 * MIB if batch_idx < 3 else 2**33, device="cuda"))

    finding = standin.run(lambda: one_gpu().fit(Model(), loader())).stopped_with("out-of-memory")
    assert "self.outputs holds about 96 MiB on cuda:0 in 3 items" in finding


def test_a_view_of_a_flat_parameter_that_has_been_updated_is_measured():
    flat = torch.zeros(8, requires_grad=True)
    view, _ = flat.split(4)
    flat.detach().add_(1)
    assert holders.measure(view).bytes == flat.nbytes
