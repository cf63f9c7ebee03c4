"""Programs that are correct on stock Lightning: identical results, no finding, nothing left behind."""

import collections
import gc
import math
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.support.models import QUIET, AllStages, Net, Stream, ddp, loader, rank, rows, weights
from tests.support.programs import run_script, wait_for
from tests.support.spies import impatient, say, until_every_watchdog_has_looked

pytestmark = pytest.mark.compat


def pause(is_late=True):
    if is_late:
        until_every_watchdog_has_looked()


def stock(**flags):
    return pl.Trainer(**{**QUIET, "accelerator": "cpu", "devices": 2, "strategy": "ddp", **flags})


class Logged(AllStages):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Dropout(), nn.Linear(4, 3), nn.BatchNorm1d(3)))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        for reduction in ("mean", "sum", "max"):
            self.log(reduction, loss, sync_dist=True, on_step=True, on_epoch=True, reduce_fx=reduction)
        return loss


def test_weights_metrics_and_checkpoints_are_bit_identical_to_stocks(cpu):
    def train(make, ckpt_path=None):
        def program():
            pl.seed_everything(1)
            callbacks = [
                EarlyStopping("val_loss", patience=9),
                ModelCheckpoint(make.__name__, "last", "val_loss", enable_version_counter=False),
            ]
            flags = dict(max_epochs=4 if ckpt_path else 2, enable_checkpointing=True, accumulate_grad_batches=3)
            (trainer := make(callbacks=callbacks, **flags)).fit(
                model := Logged(), loader(shuffle=True), loader(), ckpt_path=ckpt_path
            )
            metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
            metrics["val_loss"] = round(metrics["val_loss"], 5)  # It is summed in the batches of one device.
            return weights(model), metrics, torch.get_rng_state().tolist(), trainer.global_step

        return [outcome.healthy() for outcome in cpu.run_ranks(program)]

    assert train(ddp) == train(stock)
    ours, theirs = (torch.load(f"{name}/last.ckpt", weights_only=True) for name in ("ddp", "stock"))
    assert ours.pop("lightning_safe")["format"] == 2
    assert repr({**ours, "callbacks": list(ours["callbacks"])}) == repr(
        {**theirs, "callbacks": list(theirs["callbacks"])}
    )
    Path("ddp/last.ckpt").rename("ours.ckpt"), Path("stock/last.ckpt").rename("theirs.ckpt")
    assert train(ddp, "theirs.ckpt") == train(stock, "ours.ckpt")


def test_a_step_starts_no_more_collectives_than_on_stock(cpu):
    def count(make):
        class Model(Logged):
            def on_train_batch_start(self, batch, batch_idx):
                self.counts = [*getattr(self, "counts", []), dist.group.WORLD._get_sequence_number_for_group()]

        def program():
            make(max_epochs=1).fit(model := Model(), loader())
            return model.counts[-1] - model.counts[0]

        return cpu.run_ranks(program)[0].healthy()

    assert count(ddp) == count(stock)


@pytest.mark.parametrize("saves", [False, True])
def test_lengths_and_states_are_asked_for_as_often_as_on_stock(cpu, saves):
    calls = collections.Counter()

    def counting(base, **methods):
        """A subclass that counts the calls of its ``__len__``, ``state_dict`` and ``__iter__``."""

        def counted(name, method):
            return lambda *args, **kwargs: calls.update([f"{base.__name__}.{name}"]) or method(*args, **kwargs)

        inherited = {name: getattr(base, name) for name in ("__len__", "state_dict", "__iter__") if hasattr(base, name)}
        return type(base.__name__, (base,), {name: counted(name, one) for name, one in (inherited | methods).items()})

    def dataset():
        return counting(TensorDataset)(*rows(64))

    def split():
        data = dataset()
        return [DataLoader(counting(Subset)(data, part), 4, drop_last=True) for part in (range(48), range(48, 64))]

    def own_batches(count):
        return DataLoader(dataset(), batch_sampler=counting(list)([[n, n + 1 + rank()] for n in range(count)]))

    def stateful():
        kind = counting(DataLoader, state_dict=lambda _: {}, load_state_dict=lambda *_: None)
        return kind(Stream(lambda: range(rank(), 32, 2)), 4)

    own = dict(use_distributed_sampler=False)
    cases = {
        "a split": (split, {}),
        "a batch sampler": (lambda: [own_batches(4), own_batches(2)], own),
        "a limit": (lambda: [own_batches(4)], dict(own, limit_train_batches=3, reload_dataloaders_every_n_epochs=1)),
        "a stream with a state": (lambda: [stateful()], {}),
    }

    def program():
        counts = {stock: {}, ddp: {}}
        for make, counted in counts.items():
            for name, (data, flags) in cases.items():
                calls.clear()
                trainer, model = (
                    make(enable_checkpointing=saves, num_sanity_val_steps=2, **flags),
                    counting(AllStages)(),
                )
                trainer.fit(model, *data())
                for stage in (trainer.validate, trainer.test, trainer.predict) if name == "a split" else ():
                    stage(model, data()[1])
                counted[name] = dict(calls)
        return counts[ddp], counts[stock]

    for outcome in cpu.run_ranks(program):
        ours, theirs = outcome.healthy()
        assert ours == theirs and theirs["a split"]["Subset.__len__"]


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        with self.trainer.model.no_sync():
            self.manual_backward(self.loss(batch))
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


class SlowOnRankZero(Net):
    def on_train_epoch_end(self):
        pause(self.trainer.is_global_zero)


class Asynchronous(Net):
    def on_train_epoch_end(self):
        pause(self.global_rank)
        works = [dist.all_reduce(torch.ones(size), async_op=True) for size in (1, 2, 3)]
        pause(self.global_rank == 0)
        for work in works:
            work.wait()


class TwoGroups(Net):
    def on_train_epoch_end(self):
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        for group in groups[:: -1 if self.global_rank else 1]:
            self.work = dist.all_reduce(torch.ones(1 + groups.index(group)), group=group, async_op=True)
            pause()
        self.work.wait()


class SendsAndReceives(Net):
    def on_train_epoch_end(self):
        pair = dist.new_group([0, 1])
        if self.global_rank < 2:
            dist.send(torch.ones(1), 1) if self.global_rank == 0 else dist.recv(torch.ones(1), 0)
            dist.all_reduce(torch.ones(5), group=pair)
        dist.all_reduce(torch.ones(2))
        pause(self.global_rank == 1)
        dist.barrier()


class Joins(Net):
    def on_train_epoch_end(self):
        inner = DistributedDataParallel(nn.Linear(4, 1))
        with inner.join():
            for _ in range(1 + 2 * self.global_rank):
                inner(rows(2)[0]).sum().backward()
            pause(self.global_rank)


class ReadsMetricsEarlyOnRankZero(Net):
    def training_step(self, batch, batch_idx):
        self.log("first", loss := self.loss(batch), on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            assert "first" in self.trainer.callback_metrics
            self.log("mine", 1.0, rank_zero_only=True, sync_dist=True)
        self.log("second", 2.0, sync_dist=True)


@pytest.mark.parametrize(
    ("model", "ranks"),
    [
        (Manual, 2),
        (SlowOnRankZero, 2),
        (Asynchronous, 2),
        (TwoGroups, 2),
        (SendsAndReceives, 3),
        (Joins, 2),
        (ReadsMetricsEarlyOnRankZero, 2),
    ],
)
def test_oddities_stay_silent(cpu, model, ranks):
    def program():
        impatient()
        (trainer := ddp(max_epochs=1, devices=ranks)).fit(model(), loader())
        say(f"rank {rank()} is done")
        trainer.strategy.barrier()
        return weights(trainer.lightning_module)

    trained = [outcome.healthy() for outcome in cpu.run_ranks(program, ranks)]
    assert trained[0] == trained[-1] != weights(Net())


def test_a_model_inside_join_keeps_its_uneven_batches(cpu):
    class Model(Net):
        def on_train_epoch_start(self):
            # Lightning's own broadcast in each step knows nothing of Join.
            self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
            self.join = self.trainer.model.join()
            self.join.__enter__()

        def on_train_epoch_end(self):
            self.join.__exit__(None, None, None)

    def program():
        trainer = ddp(max_epochs=1, use_distributed_sampler=False)
        trainer.fit(Model(), loader(*rows(8 + 8 * rank())))
        return trainer.global_step

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [2, 4]


def test_several_stages_and_trainers_leave_one_connection_and_one_thread_until_the_groups_end(cpu):
    def sockets(most):
        """The store's server closes its side of a connection a moment after the client has."""
        gc.collect()
        wait_for(lambda: len(psutil.Process().net_connections()) <= most, 10)
        return len(psutil.Process().net_connections())

    def leftovers(make, most):
        def program():
            for _ in range(2):
                trainer, model = make(), AllStages()
                trainer.fit(model, loader(), loader())
                for stage in (trainer.validate, trainer.validate, trainer.test, trainer.predict):
                    stage(model, loader())
            trainer.strategy.barrier()
            between_runs = sockets(most[rank()][0])
            assert wait_for(lambda: threading.active_count() <= 2, 10)
            trainer.strategy.barrier()
            del trainer, model, stage
            dist.destroy_process_group()
            wait_for(lambda: threading.active_count() == 1, 10)
            counts = between_runs, sockets(most[rank()][1])
            return counts, [thread.name for thread in threading.enumerate()], sorted(os.environ)

        return [outcome.healthy() for outcome in cpu.run_ranks(program)]

    on_stock = leftovers(stock, [(math.inf, math.inf)] * 2)
    # A connection has two sockets, and rank 0 also has the server's side of both ranks'.
    wanted = [((left[0] + ours, left[1]), *rest) for (left, *rest), ours in zip(on_stock, [6, 2], strict=True)]
    assert leftovers(ddp, [counts for counts, *_ in wanted]) == wanted


def test_an_error_that_every_rank_catches_allows_another_run(cpu):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def program():
        impatient()
        with pytest.raises(torch.OutOfMemoryError):
            ddp().fit(Model(), loader())
        (trainer := ddp(max_epochs=1)).fit(SlowOnRankZero(), loader())
        say(f"rank {rank()} is done")
        return trainer.global_step

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [4, 4]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_behave_as_on_stock(cpu, number):
    class Model(Net):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                signal.raise_signal(number)

    def end(make):
        outcomes = cpu.run_ranks(lambda: make().fit(Model(), loader()) or "finished")
        return [(outcome.code, outcome.value, outcome.ids) for outcome in outcomes]

    assert end(lambda: ddp(dict(disable="save-on-signal") if number == signal.SIGTERM else {})) == end(stock)


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_is_not_reported_as_a_failure():
    source = """
        import signal, time
        from tests.support.models import *

        class Model(Net):
            def on_train_batch_end(self, *_):
                if self.trainer.is_global_zero:
                    os.killpg(0, signal.SIGINT)
                time.sleep(60)

        ddp().fit(Model(), loader())
    """
    outcome = run_script(source)
    assert (outcome.code, outcome.ids) == (1, []) and "Detected KeyboardInterrupt" in outcome.output


def test_a_one_shot_generator_loses_no_batch(cpu):
    def program():
        (trainer := ddp(max_epochs=1)).fit(
            Net(), (batch for batch in DataLoader(Stream(lambda: range(rank(), 32, 2)), 4))
        )
        return trainer.global_step

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [4, 4]
