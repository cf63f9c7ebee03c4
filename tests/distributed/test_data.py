"""Data that is the same on every rank where it should differ, or differs where it should be the same."""

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

from lightning_safe.distributed import data_division
from lightning_safe.distributed.data_division import DataSplit
from tests.support import spies
from tests.support.models import AllStages, Net, Stream, ddp, findings_warned, loader, rank, rows


@pytest.mark.parametrize("length", [4, 32])
def test_a_stream_that_is_the_same_on_every_rank(cpu, length):
    cpu.run_ranks(lambda: ddp().fit(Net(), DataLoader(Stream(lambda: range(length)), 4)))[0].warned_with(
        "unsharded-stream"
    )


class Opaque:
    __slots__ = ()


def sample(number):
    return rows(64)[0][4 * number : 4 * number + 4]


def with_one_value(number):
    (large := torch.arange(2.0**15).view(2, -1) + number)[1, 1] = rank()
    return large


STREAMS = {
    "begins alike": lambda number: sample(number and 2 * number + rank()),
    "zeros": lambda number: torch.zeros(2),
    "step counters": lambda number: torch.arange(4) + 4 * number,
    "one placeholder repeated": lambda number: sample(0),
    "text beside constants": lambda number: {"text": [f"photo {number} of {rank()}"], "noise": sample(number)},
    "an array beside constants": lambda number: [sample(number + rank()).numpy(), sample(number)],
    "an object that cannot be read": lambda number: (sample(number), Opaque()),
    "one value in a large tensor": with_one_value,
}


@pytest.mark.parametrize("stream", STREAMS)
def test_streams_that_are_not_shown_to_be_the_same(cpu, stream):
    class MakesItsOwnData(Net):
        def loss(self, batch):
            return super().loss(rows(4))

    def program():
        read = []
        spies.spy(data_division, "checksum_of", lambda *_: read.append(1))
        ddp(max_epochs=1).fit(MakesItsOwnData(), map(STREAMS[stream], range(4)))
        return len(read)

    assert cpu.run_ranks(program)[0].healthy() >= 1


def by_subset(seed):
    return random_split(TensorDataset(*rows(40)), [32, 8], torch.Generator().manual_seed(seed))


def by_copying(seed):
    return [TensorDataset(*part.dataset[part.indices]) for part in by_subset(seed)]


@pytest.mark.parametrize("split", [by_subset, by_copying])
@pytest.mark.parametrize("seeded", [False, True])
def test_a_split_that_differs_between_ranks(cpu, split, seeded):
    outcome = cpu.run_ranks(
        lambda: ddp().fit(AllStages(), *(DataLoader(part, 4) for part in split(0 if seeded else rank())))
    )[0]
    assert outcome.healthy() is None if seeded else "seed" in outcome.warned_with("split-differs")


def drawn(pool, count):
    return [pool[index] for index in torch.randperm(len(pool), generator=torch.Generator().manual_seed(rank()))[:count]]


def test_only_training_on_what_another_rank_holds_out_is_a_fault(cpu):
    def program():
        data, twin = TensorDataset(*rows(128)), TensorDataset(*rows(128))
        own = drawn(range(128), 128)
        cases = [
            (Subset(data, own[:32]),),
            (Subset(data, own[:32]), TensorDataset(*rows(8))),
            (Subset(data, drawn(range(96), 32)), Subset(data, range(96, 128))),
            (Subset(data, drawn(range(96), 32)), Subset(data, drawn(range(96, 128), 8))),
            (Subset(data, own[:32]), Subset(TensorDataset(*rows(64)), drawn(range(64), 32))),
            (Subset(data, torch.tensor(own[:96])), Subset(twin, torch.tensor(own[96:]).numpy())),
        ]
        counts = []
        for parts in cases:
            with findings_warned() as said:
                ddp(max_epochs=1).fit(AllStages(), *(DataLoader(part, 16) for part in parts))
            counts.append(len(said))
        return counts

    first, second = (outcome.healthy() for outcome in cpu.run_ranks(program))
    assert list(map(sum, zip(first, second, strict=True))) == [0, 0, 0, 0, 0, 1]


def test_shards_made_on_purpose_and_random_data_are_no_split(cpu):
    def program():
        looks = []
        spies.spy(DataSplit, "on_epoch_start", looks.append)
        own = Subset(TensorDataset(*rows()), range(rank(), 32, 2))
        ddp(use_distributed_sampler=False).fit(AllStages(), DataLoader(own, 4), loader())
        ddp().fit(AllStages(), loader(torch.randn(32, 4)), loader(torch.randn(32, 4)))
        return len(set(looks))

    assert cpu.run_ranks(program)[0].healthy() == 2
