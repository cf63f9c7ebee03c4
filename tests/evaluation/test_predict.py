"""`predict` returns what one device would."""

import collections
import dataclasses
import tracemalloc

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_safe import predict
from tests.support.models import QUIET, Net, ddp, one_cpu, rank

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Names(Net):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"rows": [f"row {number}" for number in torch.as_tensor(batch).view(-1).tolist()], "index": batch_idx}


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


class Groups:
    def __init__(self, *groups):
        self.groups = groups

    def __iter__(self):
        return iter(self.groups)

    def __len__(self):
        return len(self.groups)


class Data(pl.LightningDataModule):
    def predict_dataloader(self):
        return [DataLoader(range(11), batch_size=4), DataLoader(range(1), batch_size=4)]


def on_one_device(model, data, **flags):
    return pl.Trainer(**QUIET | flags, accelerator="cpu", devices=1).predict(model, data)


LOADERS = {
    "more batches than ranks": lambda: DataLoader(range(23), 3),
    "one sample": lambda: DataLoader(range(1), 4),
    "no batch size": lambda: DataLoader(range(5), None),
    "a batch sampler": lambda: DataLoader(range(6), batch_sampler=Groups([5, 0], [1], [2, 3, 4])),
    "workers": lambda: DataLoader(range(11), 2, num_workers=1),
    "a stream": lambda: DataLoader(Numbers(range(11)), 4),
    "a list": lambda: [[torch.arange(3), torch.arange(2)], DataLoader(range(5), 2)],
    "a data module": Data,
}


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.compat), 3])
def test_rank_0_gets_one_devices_result(cpu, ranks):
    def program():
        results = {name: predict(ddp(devices=ranks), Names(), data()) for name, data in LOADERS.items()}
        sampler = DistributedSampler(range(11), ranks, rank(), shuffle=False)
        results["own"] = predict(ddp(devices=ranks), Names(), DataLoader(range(11), 4, sampler=sampler))
        sampler = type("Own", (DistributedSampler,), {})(range(11), ranks, rank(), shuffle=False)
        results["subclass"] = predict(ddp(devices=ranks), Names(), DataLoader(range(11), 4, sampler=sampler))
        results["limit"] = predict(ddp(devices=ranks, limit_predict_batches=3), Names(), DataLoader(range(23), 3))
        return results

    first, *others = (outcome.healthy() for outcome in cpu.run_ranks(program, ranks))
    assert first.pop("own") == first.pop("subclass") == on_one_device(Names(), DataLoader(range(11), 4))
    assert first.pop("limit") == on_one_device(Names(), DataLoader(range(23), 3), limit_predict_batches=3)
    assert first == {name: on_one_device(Names(), data()) for name, data in LOADERS.items()}
    assert {value for results in others for value in results.values()} == {None}


def test_each_row_comes_once_from_shuffled_and_divided_data_and_the_trainer_is_left_as_it_was(cpu):
    def program():
        trainer = ddp()
        results = [predict(trainer, Names(), DataLoader(range(11), 2, shuffle=True))]
        results += [predict(trainer, Names(), DataLoader(Numbers(range(rank(), 11, 2)), 2))]
        results += [predict(ddp(use_distributed_sampler=False), Names(), DataLoader(range(rank(), 11, 2), 2))]
        results += [predict(trainer, Names(), DataLoader(range(11), batch_sampler=Groups(range(rank(), 11, 2))))]
        return results, trainer.predict(Names(), DataLoader(range(4), 4)), trainer.callbacks

    results, stock, callbacks = cpu.run_ranks(program, LIGHTNING_SAFE_IGNORE="predictions-may-repeat")[0].healthy()
    for result in results:
        assert sorted(row for batch in result for row in batch["rows"]) == sorted(f"row {n}" for n in range(11))
    assert (stock, callbacks) == ([{"rows": ["row 0", "row 2"], "index": 0}], [])


def test_the_parent_of_forked_ranks_gets_any_type_with_the_checkpoints_weights_and_little_memory(cpu):
    def program():
        Pair = collections.namedtuple("Pair", "bias filling")

        @dataclasses.dataclass
        class Output:
            pair: Pair

        class Model(Net):
            def predict_step(self, batch):
                return Output(Pair(self.net.bias.tolist(), "." * 2**20))

        (saver := one_cpu()).strategy.connect(trained := Model())
        torch.nn.init.ones_(trained.net.bias)
        saver.save_checkpoint("trained.ckpt")
        tracemalloc.start()
        trainer = one_cpu(devices=2, strategy="ddp_fork")
        outputs = predict(trainer, Model(), DataLoader(range(41)), ckpt_path="trained.ckpt")
        assert tracemalloc.get_traced_memory()[1] < 1.2 * 41 * 2**20
        return outputs == [Output(Pair([1.0] * 3, "." * 2**20))] * 41

    assert cpu.run(program).healthy()


def test_one_device():
    assert predict(one_cpu(), Names(), datamodule=Data()) == on_one_device(Names(), Data())


class Prompts(IterableDataset):
    def __iter__(self):
        return iter([0 for _ in range(torch.distributed.get_rank(), 4, 2)])


class Writer(pl.callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        assert predictions


class Waits(Names):
    def on_predict_end(self):
        self.trainer.strategy.barrier()


def test_equal_shares_of_a_stream_and_the_hooks_of_a_rank_without_a_batch(cpu):
    def program():
        one_batch = DataLoader(range(3), 4)
        written = predict(ddp(callbacks=Writer("epoch")), Names(), one_batch)
        return written, predict(ddp(), Waits(), one_batch), predict(ddp(), Names(), DataLoader(Prompts()))

    written, waited, samples = cpu.run_ranks(program)[0].healthy()
    assert written == waited == [{"rows": ["row 0", "row 1", "row 2"], "index": 0}] and len(samples) == 4
