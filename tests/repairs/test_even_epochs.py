"""Ranks with unequal numbers of training batches."""

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_safe.distributed import store
from tests.support import spies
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


class Lengths(Net):
    """Notes how many batches each of its epochs had."""

    def on_train_start(self):
        self.lengths = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.lengths[self.current_epoch :] = [batch_idx + 1]


class Gathers(Lengths):
    def on_train_epoch_end(self):
        self.all_gather(torch.ones(1))


class BarrierAtTheStart(Lengths):
    def on_train_epoch_start(self):
        dist.barrier()


class LogsTheEpoch(Lengths):
    def on_train_batch_start(self, batch, batch_idx):
        self.log("rows", 4.0, on_step=False, on_epoch=True, sync_dist=True)


class Validates(Lengths):
    def val_dataloader(self):
        return loader()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)


class Decays(Lengths):
    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class DecaysByHand(Lengths):
    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


class Manual(Lengths):
    """Makes `steps` optimizer steps in every second batch."""

    def __init__(self, steps):
        super().__init__()
        self.automatic_optimization, self.steps = False, steps

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for _ in range(self.steps * (batch_idx % 2)):
            self.optimizers().step()
        self.optimizers().zero_grad()


class EndsItsOwnEpochs(Gathers):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


class WantsToStop(Lengths):
    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.should_stop = True


class Prints(Lengths):
    def on_train_epoch_end(self):
        print("an epoch has ended")


def by_steps(cpu, model, data, flags):
    def program():
        looked, store.WAIT_SECONDS = spies.checks_that_look(), 600  # So that a vote that is left waiting hangs.
        trainer = ddp(**{"max_epochs": -1, "max_steps": 12, "use_distributed_sampler": False, **flags()})
        trainer.fit(trained := model(), data([4, 6]))
        trainer.strategy.barrier()
        assert "even-epochs" in looked
        return trained.lengths, weights(trained)

    first, second = cpu.run_ranks(program)
    assert first.code == second.code == 0 and first.value[1] == second.value[1]
    return first.ids, first.value[0], second.value[0]


@pytest.mark.parametrize("data", [shard, sized])
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        *((model, dict) for model in (Gathers, BarrierAtTheStart, LogsTheEpoch, Validates, Decays, DecaysByHand)),
        (Lengths, lambda: {"enable_checkpointing": True}),
        (Lengths, lambda: {"max_epochs": 3, "max_steps": 13}),
        (lambda: Manual(1), lambda: {"max_epochs": 3}),
        (Lengths, lambda: {"max_steps": 10, "callbacks": [GradientAccumulationScheduler({2: 2})]}),
    ],
)
def test_a_run_bounded_by_steps_is_cut_if_an_epochs_end_concerns_every_rank(cpu, model, data, flags):
    assert by_steps(cpu, model, data, flags) == (["uneven-batches"], [4, 4, 4], [4, 4, 4])


@pytest.mark.parametrize("data", [shard, sized])
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (Prints, dict),
        (WantsToStop, lambda: {"max_steps": 20, "min_steps": 12}),
        (lambda: Manual(4), lambda: {"max_epochs": 5, "max_steps": 24}),
        (Lengths, lambda: {"max_epochs": 3}),
        (Lengths, lambda: {"max_steps": 6, "accumulate_grad_batches": 2}),
        (Lengths, lambda: {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(every_n_train_steps=5)]}),
        (Validates, lambda: {"enable_checkpointing": True, "check_val_every_n_epoch": None, "val_check_interval": 3}),
    ],
)
def test_otherwise_each_rank_keeps_all_its_batches(cpu, model, data, flags):
    assert by_steps(cpu, model, data, flags) == ([], [4, 4, 4], [6, 6])


@pytest.mark.parametrize("data", [shard, sized])
def test_an_end_that_is_never_reached_is_not_mentioned(cpu, data):
    assert by_steps(cpu, Gathers, data, lambda: {"max_steps": 3}) == ([], [3], [3])


@pytest.mark.parametrize("data", [shard, sized])
def test_epochs_that_the_user_evens_out_are_not_mentioned(cpu, data):
    assert by_steps(cpu, EndsItsOwnEpochs, data, lambda: {"max_steps": 9}) == ([], [3, 3, 3], [3, 3, 3])


def test_validation_that_falls_on_the_same_steps_needs_no_cut(cpu):
    flags = {"enable_checkpointing": True, "val_check_interval": 2}
    assert by_steps(cpu, Validates, sized, lambda: flags) == ([], [4, 4, 4], [6, 6])


def test_ranks_that_wait_for_each_other_inside_their_streams_are_left_to_it(cpu):
    class Receives(Lengths):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if self.global_rank and batch[0] < 5:
                dist.recv(torch.zeros(1), 0)
            return batch[1]

    def batches():
        for number in range(6):
            if number and not rank():
                dist.send(torch.zeros(1), 1)
            yield number, next(iter(loader(rows(64)[0][rank() :: 2])))

    def program():
        store.WAIT_SECONDS = 0.3
        (trainer := ddp(max_epochs=1)).fit(Receives(), batches())
        return trainer.global_step

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [6, 6]


def test_votes_do_not_fill_the_store():
    peers = store.Peers(keys := dist.HashStore(), 0, 1)
    assert [peers.vote("batch", number, number % 3) for number in range(99)] == [{0}, {1}, {2}] * 33
    assert keys.num_keys() == 2
