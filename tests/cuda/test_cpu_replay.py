import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_safe import Finding
from lightning_safe.cuda.cpu_replay import Step, find_fault
from lightning_safe.replay import sandbox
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
    finding = find_fault(Net(), steps(loss, rows(4), BAD, rows(4)))
    assert finding.id == "label-out-of-range" and finding.where.endswith("batch 1")


@pytest.mark.usefixtures("isolated")
def test_healthy_batches_are_inconclusive():
    assert "inconclusive" in find_fault(Net(), steps(loss, rows(4)))


@pytest.mark.usefixtures("isolated")
def test_leaves_the_model_the_batch_and_the_rng_alone():
    def run(cpu_model, batch):
        cpu_model.outputs.append(cpu_model(batch[0].add_(torch.randn(4, 4))))
        cpu_model.net[0].weight.zero_()
        cpu_model.loss(batch)

    model = Net(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    model.outputs = []
    before = weights(model), torch.get_rng_state().tolist(), BAD[0].tolist()
    assert isinstance(find_fault(model, steps(run, BAD)), Finding)
    assert (weights(model), torch.get_rng_state().tolist(), BAD[0].tolist()) == before and model.outputs == []


def test_the_time_bound():
    assert "did not finish" in find_fault(Net(), steps(lambda *_: time.sleep(600), BAD), seconds=0.2)


def test_the_memory_bound():
    assert "allocate" in find_fault(Net(), steps(lambda *_: torch.ones(2**28), BAD), memory=2**28)


def test_a_model_too_large_for_the_memory_bound_is_still_replayed():
    finding = find_fault(Net(nn.Sequential(nn.Linear(4, 2**20), nn.Linear(2**20, 3))), steps(loss, BAD), memory=2**26)
    assert finding.id == "label-out-of-range"


def test_a_step_that_reads_its_activations_is_replayed_with_real_weights():
    def run(cpu_model, batch):
        if cpu_model(batch[0]).sum().item() < 1e9:
            cpu_model(batch[0]).gather(1, batch[1][:, None])

    finding = find_fault(Net(), steps(run, BAD))
    assert finding.id == "index-out-of-range" and "index 7" in finding.message


def test_collectives_are_not_repeated(cpu):
    def program():
        torch.distributed.init_process_group("gloo", Path("store").absolute().as_uri(), rank=0, world_size=1)
        sandbox.can_fork = lambda: False  # In a fork, a collective could not reach the group anyway.
        outcome = find_fault(Net(), steps(lambda *_: torch.distributed.barrier(), BAD))
        return outcome, torch.distributed.group.WORLD._get_sequence_number_for_group()

    outcome, started = cpu.run(program).healthy()
    assert "a collective" in outcome and started == 0


class Quantised(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        # One byte stands for them all, so that only the replay's own copies can take memory.
        self.register_buffer("packed", torch.ones(1, dtype=torch.int8).expand(rows, columns))

    def forward(self, x):
        return x @ self.packed.float().T


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory as Linux counts it")
@pytest.mark.parametrize(("width", "layers"), [(2**13, 8), (2**10, 512)])
def test_quantised_weights_keep_to_the_memory_bound(cpu, width, layers):
    def program():
        import resource

        model = Net(nn.Sequential(Quantised(width, 4), *(Quantised(width, width) for _ in range(layers))))
        model.net.append(Quantised(3, width))
        find_fault(Net(), steps(loss, BAD))  # For the memory that its imports take.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        outcome = find_fault(model, steps(loss, BAD), seconds=60, memory=2**27)
        return outcome, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)

    finding, grown = cpu.run(program).healthy()
    assert finding.id == "label-out-of-range" and grown < 2**27


@pytest.mark.usefixtures("isolated")
@pytest.mark.parametrize(("first", "words"), [(0, "holds the label 3"), (1, "showed no fault")])
def test_a_small_table_keeps_its_values_beside_weights_that_do_not_fit(first, words):
    model = Net(nn.Sequential(Quantised(2**26, 4), Quantised(3, 2**26)))
    model.register_buffer("first", torch.tensor(first))
    batch = rows(4)[0], torch.tensor([1, 2, 3, 1])
    run = steps(lambda cpu_model, batch: cpu_model.loss((batch[0], batch[1] - cpu_model.first)), batch)
    assert words in str(find_fault(model, run, memory=2**27))


@pytest.mark.parametrize("kept_in", [int, torch.tensor])
def test_a_counter_that_the_replay_itself_advances_is_no_fault(kept_in):
    def run(cpu_model, batch):
        torch.zeros(4).gather(0, torch.as_tensor(cpu_model.slot).reshape(1))
        cpu_model.slot += 1

    model = Net()
    model.slot = kept_in(3)
    assert "inconclusive" in find_fault(model, steps(run, rows(4), rows(4)))
    model.slot = kept_in(4)
    assert find_fault(model, steps(run, rows(4), rows(4))).id == "index-out-of-range"


def test_a_write_that_shapes_alone_cannot_make_is_no_fault():
    def run(cpu_model, batch):
        labels = torch.full((4,), -1)
        labels[:] = cpu_model(batch[0]).argmax(1)
        cpu_model.loss((batch[0], labels))

    assert "showed no fault" in find_fault(Net(), steps(run, rows(4)))


def test_a_likely_fault_does_not_hide_a_later_one_that_is_certain():
    def run(cpu_model, batch):
        cpu_model.loss(batch)
        cpu_model.loss((batch[0], torch.randint(3, 9, (4,))))

    assert find_fault(Net(), steps(run, rows(4))).evidence.startswith("likely: it happens on the CPU with other random")
    finding = find_fault(Net(), steps(run, rows(4), BAD))
    assert finding.evidence.startswith("confirmed") and finding.where.endswith("batch 1")
