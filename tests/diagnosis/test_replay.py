import random
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_safe import Finding
from lightning_safe.diagnosis.replay import sandbox
from lightning_safe.diagnosis.replay.search import Step, replay
from tests.support.models import Net, rows, weights, with_value

BAD = (rows(4)[0], with_value(rows(4)[1], 2, 7))


def steps(run, *batches):
    return [Step(batch, f"batch {number}", run) for number, batch in enumerate(batches)]


def loss(cpu_model, batch):
    return cpu_model.loss(batch)


@pytest.fixture(params=["fork", "thread"])
def isolated(request, monkeypatch):
    if request.param == "thread":
        monkeypatch.setattr(sandbox, "can_fork", lambda: False)


@pytest.mark.usefixtures("isolated")
def test_finds_the_batch_at_fault_among_the_last_few():
    finding = replay(Net(), steps(loss, rows(4), BAD, rows(4)))
    assert finding.id == "label-out-of-range" and finding.where.endswith("batch 1")


@pytest.mark.usefixtures("isolated")
def test_healthy_batches_are_inconclusive():
    assert "inconclusive" in replay(Net(), steps(loss, rows(4)))


@pytest.mark.usefixtures("isolated")
def test_leaves_the_model_the_batch_and_the_rng_alone():
    def run(cpu_model, batch):
        cpu_model.outputs.append(cpu_model(batch[0].add_(torch.randn(4, 4))))
        cpu_model.net[0].weight.zero_()
        cpu_model.loss(batch)

    model = Net(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    model.outputs = []
    before = weights(model), torch.get_rng_state().tolist(), BAD[0].tolist()
    assert isinstance(replay(model, steps(run, BAD)), Finding)
    assert (weights(model), torch.get_rng_state().tolist(), BAD[0].tolist()) == before and model.outputs == []


def test_nothing_is_printed_written_or_removed(capfd):
    def run(cpu_model, batch):
        print("again", flush=True)
        Path("log").write_text("again")
        torch.save(1, "saved")
        random.random()
        cpu_model.loss(batch)

    Path("log").write_text("once")
    state = random.getstate()
    assert isinstance(replay(Net(), steps(run, BAD)), Finding)
    assert "os.remove" in replay(Net(), steps(lambda *_: Path("log").unlink(), BAD))
    assert capfd.readouterr() == ("", "") and random.getstate() == state
    assert [path.read_text() for path in Path().iterdir()] == ["once"]


def test_the_time_bound():
    assert "did not finish" in replay(Net(), steps(lambda *_: time.sleep(600), BAD), seconds=0.2)


def test_the_memory_bound():
    assert "allocate" in replay(Net(), steps(lambda *_: torch.ones(2**28), BAD), memory=2**28)


def test_a_model_too_large_for_the_memory_bound_is_still_replayed():
    finding = replay(Net(nn.Sequential(nn.Linear(4, 2**20), nn.Linear(2**20, 3))), steps(loss, BAD), memory=2**26)
    assert finding.id == "label-out-of-range"


def test_a_step_that_reads_its_activations_is_replayed_with_real_weights():
    def run(cpu_model, batch):
        if cpu_model(batch[0]).sum().item() < 1e9:
            cpu_model(batch[0]).gather(1, batch[1][:, None])

    finding = replay(Net(), steps(run, BAD))
    assert finding.id == "index-out-of-range" and "index 7" in finding.message


def test_collectives_are_not_repeated(cpu):
    def program():
        torch.distributed.init_process_group("gloo", Path("store").absolute().as_uri(), rank=0, world_size=1)
        sandbox.can_fork = lambda: False  # In a fork, a collective could not reach the group anyway.
        outcome = replay(Net(), steps(lambda *_: torch.distributed.barrier(), BAD))
        return outcome, torch.distributed.group.WORLD._get_sequence_number_for_group()

    outcome, started = cpu.run(program).healthy()
    assert "a collective" in outcome and started == 0
