"""Runs that hang, or go wrong and exit 0, on stock DDP."""

import pytest
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

from lightning_safe.distributed.board import Board
from lightning_safe.distributed.losses import LossWatch
from tests.support.models import Net, Stream, ddp, loader, rank, rows, weights

pytestmark = pytest.mark.compat


class Counting(Net):
    validated = 0

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def validation_step(self, batch, batch_idx):
        self.validated += 1


def shard(batches):
    return DataLoader(Stream(lambda: range(rank(), 8 * batches[rank()], 2)), batch_size=4)


def sized(batches):
    return loader(*rows(4 * batches[rank()]))


@pytest.mark.parametrize(
    ("data", "flags", "steps", "counts"),
    [
        (lambda: sized([5, 3]), {}, 6, ["rank 0: 5", "rank 1: 3"]),
        (lambda: sized([5, 3]), {"accumulate_grad_batches": 2}, 4, ["rank 1: 3"]),
        (lambda: CombinedLoader([sized([5, 3]), sized([2, 2])], "max_size_cycle"), {}, 6, ["rank 0: 5"]),
        (lambda: shard([4, 6]), {}, 8, ["rank 0: 4", "rank 1: more than 4"]),
        (lambda: shard([4, 6]), {"accumulate_grad_batches": 3}, 4, ["rank 0: 4"]),
    ],
)
def test_unequal_epochs_end_together_and_validation_sees_everything(cpu, data, flags, steps, counts):
    class Model(Counting):
        def loss(self, batch):
            return super().loss(batch if isinstance(batch[0], torch.Tensor) else batch[0])

    def program():
        (trainer := ddp(use_distributed_sampler=False, **flags)).fit(model := Model(), data(), sized([1, 2]))
        return trainer.global_step, model.estimate, weights(model), model.validated

    first, second = cpu.run_ranks(program)
    assert all(count in first.warned_with("uneven-batches") for count in counts)
    assert first.value[:3] == second.value[:3] and first.value[0] == steps
    assert (first.value[3], second.value[3]) == (2, 4)


@pytest.mark.parametrize(("batches", "flags", "steps"), [([0, 3], {}, 0), ([2, 9], {"limit_train_batches": 5}, 4)])
def test_a_stream_that_is_empty_or_ends_before_its_limit(cpu, batches, flags, steps):
    def program():
        (trainer := ddp(**flags)).fit(Net(), shard(batches))
        return trainer.global_step

    first, second = cpu.run_ranks(program)
    assert first.warned_with("uneven-batches") and first.value == second.value == steps


def test_silencing_the_warning_keeps_the_repair(cpu):
    cpu.run_ranks(lambda: ddp({"ignore": "uneven-batches"}).fit(Net(), shard([2, 3])))[0].healthy()


def logging(names_by_rank, **options):
    class Model(Net):
        def validation_step(self, batch, batch_idx):
            for name in names_by_rank[self.global_rank]:
                self.log(name, {"low": 1.0}.get(name, 100.0) + self.global_rank, sync_dist=True, **options)

    return lambda: ddp().validate(Model(), loader(), verbose=False)


def test_epoch_metrics_in_different_orders_are_matched_by_name(cpu):
    first, second = cpu.run_ranks(logging([["low", "high"], ["high", "low"]]))
    assert first.warned_with("metric-order") and first.value == second.value == [{"low": 1.5, "high": 100.5}]


@pytest.mark.parametrize(
    ("names", "options"),
    [([["low", "high"], ["high", "low"]], {"on_step": True}), ([["same", "low"], ["same", "high"]], {})],
)
def test_different_metrics_are_never_averaged(cpu, names, options):
    finding = cpu.run_ranks(logging(names, **options))[0].stopped_with("metric-keys-differ")
    assert "rank 0: 'low'" in finding and "rank 1: 'high'" in finding


@pytest.mark.parametrize("length", [4, 32])
def test_a_stream_that_is_the_same_on_every_rank(cpu, length):
    cpu.run_ranks(lambda: ddp().fit(Net(), DataLoader(Stream(lambda: range(length)), 4)))[0].warned_with(
        "unsharded-stream"
    )


def test_streams_that_only_begin_alike_or_hold_placeholders_are_healthy(cpu):
    class FromASimulator(Net):
        def loss(self, batch):
            return super().loss(rows(4))

    def program():
        ddp().fit(Net(), DataLoader(Stream(lambda: [0, 1, 2, 3, *range(4 + rank(), 28, 2)]), 4))
        ddp(max_epochs=1).fit(FromASimulator(), (torch.zeros(2) for _ in range(4)))

    cpu.run_ranks(program)[0].healthy()


def by_subset(seed):
    return random_split(TensorDataset(*rows(40)), [32, 8], torch.Generator().manual_seed(seed))


def by_copying(seed):
    return [TensorDataset(*part.dataset[part.indices]) for part in by_subset(seed)]


@pytest.mark.parametrize("split", [by_subset, by_copying])
@pytest.mark.parametrize("seeded", [False, True])
def test_a_split_that_differs_between_ranks(cpu, split, seeded):
    outcome = cpu.run_ranks(
        lambda: ddp().fit(Counting(), *(DataLoader(part, 4) for part in split(0 if seeded else rank())))
    )[0]
    assert outcome.healthy() is None if seeded else "seed" in outcome.warned_with("split-differs")


def test_shards_made_on_purpose_and_random_data_are_no_split(cpu):
    def program():
        own = Subset(TensorDataset(*rows()), range(rank(), 32, 2))
        ddp(use_distributed_sampler=False).fit(Counting(), DataLoader(own, 4), loader())
        ddp().fit(Counting(), loader(torch.randn(32, 4)), loader(torch.randn(32, 4)))

    cpu.run_ranks(program)[0].healthy()


def test_the_first_bad_loss_is_named_and_not_its_spread(cpu):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (torch.nan if (self.global_rank, self.global_step) == (1, 2) else 1)

    assert "nan on rank 1 at step 2" in cpu.run_ranks(lambda: ddp().fit(Model(), loader()))[0].warned_with(
        "non-finite-loss"
    )


def test_gpu_losses_are_read_without_waiting_for_the_device_in_any_step(standin):
    def program():
        import os

        from lightning_safe.distributed import losses

        # The stand-in has no kernel to stack with, so the same result is put together by copies.
        def stack(tensors):
            stacked = torch.empty(len(tensors), device="cuda")
            for slot, tensor in zip(stacked, tensors, strict=True):
                slot.copy_(tensor)
            return stacked

        torch.stack, said, seen = stack, [], []
        watch = LossWatch(Board(torch.distributed.HashStore(), 0, 1), lambda: len(seen), said.append)
        values = [
            torch.tensor(float("inf") if step in (70, 80) else 1.0).cuda() for step in range(losses.STEPS_PER_COPY * 4)
        ]
        os.environ["STANDIN_LOG"] = "calls"
        for loss in values:
            watch.observe(loss)
            seen.append(loss)
        with open("calls") as calls:
            return said, {call for call in calls.read().split() if "Synchronize" in call}

    [finding], waits = standin.run(program).healthy()
    # The one wait is on an event that was first seen to have passed.
    assert "inf on rank 0 at step 70" in finding.message and waits == {"cudaEventSynchronize"}
