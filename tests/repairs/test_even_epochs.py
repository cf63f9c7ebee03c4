"""Ranks with unequal numbers of training batches."""

import time

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import (
    Callback,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    ModelPruning,
)
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_safe.distributed import store
from tests.support import spies
from tests.support.models import QUIET, Net, Stream, ddp, findings_warned, loader, rank, rows, weights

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


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= self.step


class ValidatesAlone(Validates):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


class DecaysLate(Lengths):
    def __init__(self, epochs):
        super().__init__()
        self.epochs = epochs

    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(optimizer, self.epochs)]


class DecaysInAChain(DecaysLate):
    def configure_optimizers(self):
        optimizers, schedules = super().configure_optimizers()
        return optimizers, [torch.optim.lr_scheduler.ChainedScheduler(schedules)]


class DecaysByItsHook(DecaysLate):
    def lr_scheduler_step(self, scheduler, metric):
        scheduler.optimizer.param_groups[0]["lr"] = 0.1 / (1 + (self.current_epoch + 1) // self.epochs)


class StepsItsSchedule(DecaysLate):
    def __init__(self, epochs, by_batch=False):
        super().__init__(epochs)
        self.automatic_optimization, self.by_batch = False, by_batch

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        if self.by_batch:
            self.lr_schedulers().step()

    def on_train_epoch_end(self):
        if not self.by_batch:
            self.lr_schedulers().step()


class ReducesInItsOwnGroup(Lengths):
    def setup(self, stage):
        self.group = [dist.new_group([number]) for number in range(2)][rank()]

    def on_train_epoch_end(self):
        dist.all_reduce(torch.ones(1), group=self.group)


class GathersLate(Lengths):
    def on_train_epoch_end(self):
        if self.current_epoch == 3:
            self.all_gather(torch.ones(1))


class StepsAtTheLastBatch(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 3 == 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()


class FetchesItself(Lengths):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Clamps(Lengths):
    def __init__(self, bound):
        super().__init__()
        self.bound = bound

    def on_train_epoch_end(self):
        self.net.weight.data.clamp_(-self.bound, self.bound)


class RaisesItsDecay(Lengths):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] = self.current_epoch / 10


class DecaysATensor(Lengths):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=torch.tensor(0.1))
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]


class SyncsFromTheSecondEpoch(Lengths):
    def on_train_batch_start(self, batch, batch_idx):
        if self.current_epoch:
            self.log("rows", 4.0, sync_dist=True)


def every(epochs):
    return {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(every_n_epochs=epochs)]}


def fit_by_steps(make, model, data, **flags):
    trainer = make(**{"max_epochs": -1, "max_steps": 20, "use_distributed_sampler": False, **flags})
    with findings_warned() as said:
        trainer.fit(model, data)
    trainer.strategy.barrier()
    return [finding.id for finding in said], (trainer.current_epoch, trainer.global_step, weights(model))


def stock(**flags):
    return pl.Trainer(**{**QUIET, "accelerator": "cpu", "devices": 2, "strategy": "ddp", **flags})


# One pair of processes runs each table, since starting one takes longer than a case.
RUN_ON_STOCK = {
    "should_stop before max_steps": lambda: (Lengths(), dict(max_epochs=9, callbacks=[StopAt(14)])),
    "should_stop before max_epochs": lambda: (Lengths(), dict(max_epochs=9, max_steps=-1, callbacks=[StopAt(14)])),
    "early stopping by steps": lambda: (
        Validates(),
        dict(
            max_epochs=99,
            max_steps=-1,
            val_check_interval=5,
            check_val_every_n_epoch=None,
            callbacks=[EarlyStopping("val_loss", min_delta=99, patience=2)],
        ),
    ),
    "a write that changes no weight": lambda: (Clamps(99), {}),
    "a time limit": lambda: (Lengths(), dict(max_epochs=4, max_time="00:01:00:00", callbacks=[StopAt(14)])),
    "a schedule stepped with each batch": lambda: (StepsItsSchedule(5, by_batch=True), {}),
    "a rate that has not changed yet": lambda: (DecaysLate(30), {}),
    "validation with no collective": lambda: (ValidatesAlone(), {}),
    "the same inside the epoch": lambda: (ValidatesAlone(), dict(val_check_interval=3)),
    "validation that is not reached": lambda: (Validates(), dict(check_val_every_n_epoch=50)),
    "a checkpoint that is not reached": lambda: (Lengths(), every(50)),
    "a reload that is not reached": lambda: (Lengths(), dict(reload_dataloaders_every_n_epochs=50)),
    "accumulation that stays": lambda: (Lengths(), dict(callbacks=[GradientAccumulationScheduler({50: 2})])),
    "a collective among the ranks ahead": lambda: (ReducesInItsOwnGroup(), {}),
    "a checkpoint after the last step": lambda: (Lengths(), dict(max_steps=4, enable_checkpointing=True)),
    "the same with two steps to a batch": lambda: (Manual(4), dict(max_steps=8, enable_checkpointing=True)),
    "the same by should_stop": lambda: (Lengths(), dict(callbacks=[StopAt(4)], enable_checkpointing=True)),
    "epochs that the user ends": lambda: (EndsItsOwnEpochs(), dict(enable_checkpointing=True)),
}


@pytest.mark.parametrize("data", [shard, sized])
def test_what_runs_on_stock_is_left_as_it_is(cpu, data):
    def program():
        for name, case in RUN_ON_STOCK.items():
            results = []
            for make in (stock, ddp):
                model, flags = case()
                results.append((fit_by_steps(make, model, data([4, 6]), **flags), model.lengths))
            assert results[0] == results[1], (name, results)

    outcomes = cpu.run_ranks(program, LIGHTNING_SAFE_IGNORE="checkpoint-never-due")
    assert [outcome.healthy() for outcome in outcomes] == [None, None]


NEED_THE_OTHERS_LATER = {
    "max_epochs": lambda: (Lengths(), dict(max_epochs=4, max_steps=-1)),
    "min_epochs": lambda: (Lengths(), dict(min_epochs=3, callbacks=[StopAt(13)])),
    "a collective": lambda: (GathersLate(), {}),
    "a checkpoint": lambda: (Lengths(), every(4)),
    "validation": lambda: (Validates(), dict(check_val_every_n_epoch=4)),
    "validation inside the epoch": lambda: (Validates(), dict(val_check_interval=3, enable_checkpointing=True)),
    "a write to the weights": lambda: (Clamps(0.1), {}),
    "pruning": lambda: (Lengths(), dict(callbacks=[ModelPruning("l1_unstructured", amount=0.2)])),
    "weight decay": lambda: (RaisesItsDecay(), {}),
    "a rate in a tensor": lambda: (DecaysATensor(), {}),
    "a reload": lambda: (Lengths(), dict(reload_dataloaders_every_n_epochs=4)),
    "a schedule": lambda: (DecaysLate(4), dict(max_steps=40)),
    "a schedule with no count": lambda: (DecaysInAChain(4), dict(max_steps=40)),
    "a schedule that is given the epoch": lambda: (DecaysByItsHook(4), dict(max_steps=40)),
    "max_epochs where a stop is possible": lambda: (Lengths(), dict(max_epochs=4, callbacks=[StopAt(99)])),
    "a schedule stepped by hand": lambda: (StepsItsSchedule(4), dict(max_steps=40)),
    "accumulation": lambda: (Lengths(), dict(callbacks=[GradientAccumulationScheduler({4: 3})])),
    "is_last_batch": lambda: (StepsAtTheLastBatch(1), dict(max_epochs=3, enable_checkpointing=True)),
}


@pytest.mark.parametrize(("data", "batches"), [(shard, [4, 6]), (sized, [6, 4]), (shard, [7, 4, 5])])
def test_ranks_in_different_epochs_join_the_one_that_needs_them(cpu, data, batches):
    def program():
        store.WAIT_SECONDS, results = 600, {}
        for name, case in NEED_THE_OTHERS_LATER.items():
            model, flags = case()
            results[name] = fit_by_steps(ddp, model, data(batches), devices=len(batches), **flags)
        return results

    ranks = [outcome.healthy() for outcome in cpu.run_ranks(program, len(batches))]
    for name in NEED_THE_OTHERS_LATER:
        assert [found for results in ranks for found in results[name][0]] == ["uneven-batches"], name
        assert all(results[name][1] == ranks[0][name][1] for results in ranks), name


def test_loaders_are_cut_in_advance_if_max_epochs_ends_the_run(cpu):
    def program():
        for flags in ({"max_steps": -1}, {"max_steps": 13}):
            fit_by_steps(ddp, model := SyncsFromTheSecondEpoch(), sized([9, 4]), max_epochs=3, **flags)
            assert model.lengths == [4, 4, 4]
        return fit_by_steps(ddp, Manual(1), sized([5, 8]), max_epochs=3, max_steps=-1)[1]

    first, second = (outcome.healthy() for outcome in cpu.run_ranks(program))
    assert first == second


def test_streams_whose_shards_change_ranks_keep_all_their_batches(cpu):
    def program():
        model = Lengths()
        data = DataLoader(Stream(lambda: range(rank(), 32 + 16 * ((rank() + model.current_epoch) % 2), 2)), 4)
        return fit_by_steps(ddp, model, data, max_epochs=4, max_steps=-1)[0], model.lengths

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [([], [4, 6, 4, 6]), ([], [6, 4, 6, 4])]


def test_ranks_that_step_on_other_batches_of_their_streams_are_told_so(cpu):
    def program():
        ddp(max_epochs=3).fit(Manual(1), shard([5, 8]))

    assert "optimizer steps" in cpu.run_ranks(program)[0].finding("replicas-differ")


def test_the_steps_of_one_ranks_own_optimizer_are_not_held_against_shared_weights(cpu):
    class Model(Manual):
        def configure_optimizers(self):
            return super().configure_optimizers(), torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)

        def training_step(self, batch, batch_idx):
            shared, own = self.optimizers()
            shared.zero_grad()
            self.manual_backward(self.loss(batch))
            shared.step()
            if self.global_rank == 0:
                own.step()

        def on_train_end(self):
            if self.global_rank == 0:  # As for a moving average.
                next(self.parameters()).data.mul_(0.5)

    def program():
        (trainer := ddp(max_epochs=1)).fit(Model(1), loader())
        return trainer.global_step

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [8, 4]


def test_the_warning_says_which_epochs_a_rank_has_left_out(cpu):
    def program():
        ddp(max_epochs=-1, max_steps=20).fit(GathersLate(), shard([4, 9]))

    assert "went from epoch 1 to 3" in cpu.run_ranks(program)[0].warned_with("uneven-batches")


@pytest.mark.parametrize("data", [shard, sized])
def test_a_run_that_was_cut_late_resumes_as_it_was_cut(cpu, data):
    class Model(Net):
        validation_step = Validates.validation_step

    def program():
        results = []
        for path in (None, "saved/step=10.ckpt"):
            saves = ModelCheckpoint("saved", "{step}", every_n_train_steps=10, save_top_k=-1)
            flags = dict(max_epochs=-1, max_steps=24, check_val_every_n_epoch=2, use_distributed_sampler=False)
            trainer = ddp({"ignore": "uneven-batches"}, enable_checkpointing=True, callbacks=[saves], **flags)
            trainer.fit(model := Model(), data([4, 6]), loader(), ckpt_path=path)
            results.append((trainer.current_epoch, weights(model)))
        assert results[0] == results[1]

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [None, None]


def test_what_only_a_loader_with_a_length_allows(cpu):
    def program():
        return [
            fit_by_steps(ddp, Validates(), sized([4, 6]), val_check_interval=0.5),
            fit_by_steps(ddp, FetchesItself(), sized([4, 6]), enable_checkpointing=True),
            fit_by_steps(ddp, FetchesItself(), sized([4, 6])),
        ]

    first, second = (outcome.healthy() for outcome in cpu.run_ranks(program))
    assert [one[0] + other[0] for one, other in zip(first, second, strict=True)] == [["uneven-batches"]] * 2 + [[]]
    assert [one[1] == other[1] for one, other in zip(first, second, strict=True)] == [True, True, False]


@pytest.mark.parametrize("data", [shard, sized])
def test_a_run_that_was_cut_resumes(cpu, data):
    def program():
        flags = dict(max_steps=-1, enable_checkpointing=True)
        whole = fit_by_steps(ddp, Net(), data([6, 4]), max_epochs=3, **flags)[1]
        fit_by_steps(ddp, Net(), data([6, 4]), max_epochs=1, callbacks=[ModelCheckpoint("cut", "one")], **flags)
        trainer = ddp({"ignore": "uneven-batches"}, max_epochs=3, use_distributed_sampler=False, **flags)
        trainer.fit(model := Net(), data([6, 4]), ckpt_path="cut/one.ckpt")
        assert (trainer.current_epoch, trainer.global_step, weights(model)) == whole

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [None, None]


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


def test_a_rank_that_is_slow_after_its_last_batch_is_waited_for(cpu):
    class Slow(Validates):
        def on_train_batch_end(self, *_):
            if self.global_step == 4 and not rank():
                time.sleep(0.5)
            store.WAIT_SECONDS = 0.05 if self.global_step == 4 and rank() else 30

        def on_validation_start(self):
            store.WAIT_SECONDS = 30

    def program():
        cases = [(data, saves) for data in (shard, sized) for saves in (False, True)]
        return [fit_by_steps(ddp, Slow(), data([4, 6]), enable_checkpointing=saves)[1] for data, saves in cases]

    first, second = (outcome.healthy() for outcome in cpu.run_ranks(program))
    assert first == second


@pytest.mark.parametrize(("batches", "seconds", "ids"), [(30, 0.1, []), (1, 3, ["stall"])])
def test_a_validation_on_trial_is_a_stall_only_if_it_gets_no_further(cpu, batches, seconds, ids):
    class Slow(Lengths):
        def validation_step(self, batch, batch_idx):
            time.sleep(seconds)

    def program():
        trainer = ddp({"stall_seconds": 1.5}, max_epochs=-1, max_steps=5, use_distributed_sampler=False)
        trainer.fit(Slow(), sized([4, 6]), sized([batches] * 2))

    assert cpu.run_ranks(program)[0].ids == ids


def test_a_vote_that_one_rank_has_given_up_counts_for_none(monkeypatch):
    monkeypatch.setattr(store, "WAIT_SECONDS", 0.01)
    keys = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert [store.Peers(keys, number, 2).vote("batch", 1, number) for number in range(2)] == [None, None]


def test_votes_do_not_fill_the_store():
    peers = store.Peers(keys := dist.HashStore(), 0, 1)
    assert [peers.vote("batch", number, number % 3) for number in range(99)] == [{0}, {1}, {2}] * 33
    assert keys.num_keys() == 2
