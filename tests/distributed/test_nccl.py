"""torch's real ProcessGroupNCCL: each test runs on the stand-in, and with ``-m gpu`` on real hardware."""

import atexit
import os
from datetime import timedelta
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn

from lightning_safe import LightningSafeError, SafeTrainer
from lightning_safe.core import torch_internals
from lightning_safe.distributed import process_group, timeouts
from lightning_safe.distributed.between_runs import BetweenRuns
from lightning_safe.distributed.watchdog import Watchdog
from tests.support import cuda_standin
from tests.support.models import QUIET, Net, loader, rank, rows, weights, with_value
from tests.support.nccl import allow_objects, assert_in_a_kernel, is_standin, on_nccl
from tests.support.programs import run_script, wait_for, wait_until_printed
from tests.support.spies import impatient, say, spy, until_every_watchdog_has_looked

pytestmark = pytest.mark.compat
UNREDUCED = "may hold an unreduced step"


def this_line(comment):
    [number] = [n for n, line in enumerate(Path(__file__).read_text().splitlines(), 1) if line.endswith(f"# {comment}")]
    return f"test_nccl.py:{number} "


def test_a_healthy_run_on_default_flags_is_as_on_stock(two_gpus):
    def train(safe):
        allow_objects()
        flags = dict(accelerator="cuda", devices=2, max_epochs=2, default_root_dir=str(safe))
        (trainer := pl.Trainer(**flags, strategy="safe_ddp" if safe else "ddp")).fit(model := Net(), loader())
        calls = dist.group.WORLD._get_sequence_number_for_group()
        return is_standin() or weights(model), trainer.global_step, calls, sorted(os.environ)

    ours, stocks = ([o.healthy() for o in two_gpus.run_ranks(lambda s=safe: train(s))] for safe in (True, False))
    assert ours == stocks


class BadToken(Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3)))

    def training_step(self, batch, batch_idx):
        if batch_idx == 5 and self.device.type == "cuda" and self.global_rank == self.trainer.world_size - 1:
            if dist.is_initialized():  # torch's watchdog looks at the context only while it has a call to watch.
                dist.all_reduce(torch.empty(1, device=self.device), async_op=True)
            assert_in_a_kernel()
            if dist.is_initialized() and is_standin():
                wait_until_printed("event query" if torch_internals.has_new_nccl() else "watchdog thread terminated")
        return self.loss(batch)


def bad_tokens(**options):
    return loader(with_value(torch.arange(32) % 10, 21, 12), **options)


def test_a_kernels_assertion_under_nccl_on_one_gpu(one_gpu_or_more):
    outcome = one_gpu_or_more.run(
        lambda: on_nccl(devices=1, use_distributed_sampler=False).fit(BadToken(), bad_tokens())
    )
    assert outcome.code == 1 and "Traceback" in outcome.output
    assert "token 12, but net.0" in outcome.finding("token-out-of-range")


def test_a_kernels_assertion_on_one_of_two_gpus(two_gpus):
    def program():
        impatient()
        data = bad_tokens() if rank() else loader(torch.arange(32) % 10)
        on_nccl(use_distributed_sampler=False).fit(BadToken(), data)

    outcomes = two_gpus.run_ranks(program)
    assert [outcome.code for outcome in outcomes] == [1, 1]
    assert "rank 1, training, epoch 0, batch 5" in outcomes[0].finding("token-out-of-range")


PINNED = """
    from tests.distributed.test_nccl import BadToken, bad_tokens
    from tests.support.models import one_gpu

    one_gpu().fit(BadToken(), bad_tokens(pin_memory=True))
"""


@pytest.mark.parametrize(
    "hardware", [pytest.param(False, marks=pytest.mark.standin), pytest.param(True, marks=pytest.mark.gpu)]
)
@pytest.mark.slow
def test_pinned_batches_do_not_abort_the_process_even_at_its_exit(hardware, request):
    outcome = run_script(PINNED, **({} if hardware else request.getfixturevalue("standin_variables")))
    assert outcome.code == 1 and "Traceback" in outcome.output and "token 12" in outcome.finding("token-out-of-range")


def test_an_assertion_between_steps_does_not_abort_when_a_pinned_batch_is_let_go(standin):
    class Model(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            if self.global_step == 6:
                cuda_standin.kill_context()
            return batch

    flags = dict(QUIET, accelerator="safe_cuda", devices=1)
    outcome = standin.run(lambda: pl.Trainer(**flags).fit(Model(), loader(pin_memory=True)))
    assert outcome.code == 1 and outcome.finding("cuda-context-dead")


class GathersAlone(Net):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.all_gather(torch.ones(1000, device=self.device))  # the lone call


class AfterAnUnevenGather(GathersAlone):
    def on_train_start(self):
        parts = [torch.empty(size, device=self.device) for size in (1, 2)]
        dist.all_gather(parts, torch.empty_like(parts[rank()]))


@pytest.mark.parametrize(
    ("model", "variables"),
    [(GathersAlone, {}), (AfterAnUnevenGather, {}), (GathersAlone, {"TORCH_NCCL_BLOCKING_WAIT": 1})],
    ids=["plain", "uneven", "blocking"],
)
def test_a_deadlock_names_the_line_of_the_collective(two_gpus, model, variables):
    def program():
        impatient()
        on_nccl().fit(model(), loader(*rows(160)))

    finding = two_gpus.run_ranks(program, **variables)[0].stopped_with("deadlock")
    assert "rank 0: waiting in all_gather" in finding and this_line("the lone call") in finding and UNREDUCED in finding


@pytest.mark.parametrize("variables", [{}, {"TORCH_NCCL_BLOCKING_WAIT": 1}])
def test_a_slow_rank_after_an_uneven_all_gather_is_healthy(two_gpus, variables):
    class Model(AfterAnUnevenGather):
        def on_train_epoch_end(self):
            if self.global_rank:
                until_every_watchdog_has_looked()
            self.trainer.strategy.barrier()

    def program():
        impatient()
        on_nccl(max_epochs=1).fit(Model(), loader())

    assert [outcome.healthy() for outcome in two_gpus.run_ranks(program, **variables)] == [None, None]


class FailsOnRankOne(Net):
    def training_step(self, batch, batch_idx):
        if self.global_step == 2 and self.global_rank == 1:
            raise ValueError("corrupt sample")
        return self.loss(batch)


def test_no_checkpoint_is_written_after_an_abort(two_gpus):
    def program():
        impatient()
        trainer = on_nccl(callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True)
        try:
            trainer.fit(FailsOnRankOne(), loader())
        except LightningSafeError as error:
            with pytest.raises(LightningSafeError, match=UNREDUCED):
                trainer.save_checkpoint("by hand.ckpt")
            return str(error)

    told = two_gpus.run_ranks(program)[0].value
    assert "corrupt sample" in told and UNREDUCED in told and not list(Path().rglob("*.ckpt"))


def test_an_error_on_every_rank_still_gets_its_checkpoint_however_slow_the_save(two_gpus):
    class Model(Net):
        def on_train_epoch_end(self):
            raise InterruptedError

        def on_save_checkpoint(self, checkpoint):
            if self.trainer.is_global_zero:
                wait_until_printed("rank 1 looked")

    def program():
        impatient()
        with pytest.raises(InterruptedError):
            on_nccl(callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True).fit(Model(), loader())

    assert [outcome.healthy() for outcome in two_gpus.run_ranks(program)] == [None, None]
    assert Path("on_exception.ckpt").exists()


def test_a_rank_whose_teardown_is_stuck_behind_a_collective_still_prints_its_error(two_gpus):
    class Model(Net):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                dist.all_reduce(torch.empty(3, device=self.device), async_op=True)
            raise ValueError(f"trouble {self.global_rank}")

    def program():
        impatient()
        on_nccl().fit(Model(), loader())

    outcomes = two_gpus.run_ranks(program)
    assert [outcome.code for outcome in outcomes] == [1, 1]
    assert all(f"ValueError: trouble {number}" in outcomes[0].output for number in (0, 1))


def save(trainer):
    trainer.save_checkpoint("final.ckpt")  # the lone save


@pytest.mark.parametrize("ending", ["exit", "destroy", "exit on another node"])
def test_a_save_on_rank_0_after_the_others_have_finished(two_gpus, ending):
    def program():
        impatient()
        (trainer := on_nccl()).fit(Net(), loader())
        if trainer.is_global_zero:
            save(trainer)
        if ending == "destroy":
            dist.destroy_process_group()

    outcome = two_gpus.run_ranks(program, STANDIN_RANK_PER_NODE=int("node" in ending))[0]
    finding = outcome.stopped_with("rank-failed")
    assert "rank 1 reached its end" in finding and this_line("the lone save") in finding


def test_a_rank_that_fails_between_runs_is_named(two_gpus):
    def program():
        impatient()
        (trainer := on_nccl()).fit(Net(), loader())
        trainer.strategy.barrier() if trainer.is_global_zero else {}["score"]

    assert "rank 1 failed first, with KeyError" in two_gpus.run_ranks(program)[0].stopped_with("rank-failed")


def test_a_rank_that_has_done_its_part_may_finish_while_the_others_wait_for_a_slow_one(standin_nccl):
    def program():
        impatient()
        spy(BetweenRuns, "_say_finished", lambda _: say(f"rank {rank()} has finished"))
        on_nccl(devices=3).fit(Net(), loader())
        if rank() == 2:
            wait_until_printed("rank 1 has finished")
            log = Path(os.environ["TESTS_LOG"])
            assert wait_for(lambda: log.read_text().partition("has finished")[2].count("rank 0 looked") > 2)
        dist.all_reduce(total := torch.ones(1).cuda(), async_op=rank() == 1)
        return None if rank() == 1 else total.item()

    outcomes = standin_nccl.run_ranks(program, 3, STANDIN_GPUS=3, CUDA_VISIBLE_DEVICES="0,1,2")
    assert [outcome.healthy() for outcome in outcomes] == [3, None, 3]


class Late(Net):
    def on_train_epoch_end(self):
        if self.global_rank:
            wait_until_printed(os.environ["LATE_UNTIL"])
            os._exit(0)
        dist.barrier()  # the call that times out


def test_the_groups_timeout_still_ends_the_process(two_gpus):
    def program():
        timeouts.NCCL_GRACE = 0.5
        trainer = on_nccl(callbacks=[pl.callbacks.LambdaCallback(on_train_epoch_end=shorten)])
        trainer.fit(Late(), loader())

    def shorten(*_):  # Not from the start, since a rank may be seconds late on a busy machine.
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))

    outcome = two_gpus.run_ranks(program, LATE_UNTIL="[collective-failed]")[0]
    finding = outcome.stopped_with("collective-failed")
    assert outcome.code == 1 and "timeout" in finding and this_line("the call that times out") in finding


def on_a_mesh(data, tensor):
    """Its groups are named as torch 2.8 and 2.9 name them: by a count, which siblings share."""
    name = dist.distributed_c10d._process_group_name
    dist.distributed_c10d._process_group_name = lambda ranks, use_hashed_name: name(ranks, False)
    allow_objects()
    strategy = ModelParallelStrategy(data_parallel_size=data, tensor_parallel_size=tensor)
    return SafeTrainer(**{**QUIET, "max_epochs": 1}, accelerator="cuda", devices=data * tensor, strategy=strategy)


class Unsharded(Net):
    def configure_model(self):
        pass

    def reduce_in(self, dimension, size):
        dist.all_reduce(torch.empty(size, device=self.device), group=self.device_mesh.get_group(dimension))


@pytest.mark.parametrize(("sizes", "ids"), [([5, 5, 7, 7], set()), ([5, 5, 7, 9], {"deadlock"})])
def test_only_the_members_of_one_group_of_a_mesh_have_to_agree(standin_nccl, sizes, ids):
    class Model(Unsharded):
        def on_train_epoch_end(self):
            if rank() == 1:
                until_every_watchdog_has_looked()
            self.reduce_in("tensor_parallel", sizes[rank()])
            self.reduce_in("data_parallel", 1)
            torch.cuda.synchronize()
            self.trainer.strategy.barrier()

    def program():
        impatient()
        on_a_mesh(2, 2).fit(Model(), loader())

    outcome = standin_nccl.run_ranks(program, 4, STANDIN_GPUS=4, CUDA_VISIBLE_DEVICES="0,1,2,3")[0]
    assert (outcome.code, set(outcome.ids)) == (len(ids), ids), outcome.output
    assert not ids or "of ranks 2-3 is not the same operation" in outcome.output


@pytest.mark.parametrize("when", ["in a step", "in the strategy's set-up"])
def test_a_timeout_in_a_group_of_a_mesh_ends_the_process(standin_nccl, when):
    def time_out(mesh):
        group = mesh.get_group("data_parallel")
        dist.all_reduce(torch.empty(1, device="cuda"), group=group)  # On Lightning 2.4, only this connects the group.
        torch.cuda.synchronize()
        if rank():
            wait_until_printed("[collective-failed]")
            os._exit(0)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
        dist.all_reduce(torch.empty(1, device="cuda"), group=group)
        torch.cuda.synchronize()

    class Model(Unsharded):
        def on_train_epoch_end(self):
            time_out(self.device_mesh)

    def program():
        timeouts.NCCL_GRACE = 0.5
        if when != "in a step":
            spy(ModelParallelStrategy, "setup_environment", lambda strategy: time_out(strategy.device_mesh))
        on_a_mesh(2, 2).fit(Model(), loader())

    outcome = standin_nccl.run_ranks(program, 4, STANDIN_GPUS=4, CUDA_VISIBLE_DEVICES="0,1,2,3")[0]
    assert outcome.code == 1 and "timeout" in outcome.stopped_with("collective-failed")


def test_an_error_inside_nccl_still_ends_the_process(standin_nccl):
    class Model(Late):
        def on_train_epoch_end(self):
            if self.global_rank:
                super().on_train_epoch_end()
            dist.all_reduce(total := torch.empty(1, device=self.device))
            os.environ["STANDIN_NCCL_ERROR"] = "2"
            total.item()

    def program():
        timeouts.NCCL_GRACE = 0.5
        on_nccl().fit(Model(), loader())

    outcome = standin_nccl.run_ranks(program, LATE_UNTIL="[collective-failed]")[0]
    assert "failed inside NCCL" in outcome.stopped_with("collective-failed")


@pytest.mark.parametrize(
    "variable", ["TORCH_NCCL_RETHROW_CUDA_ERRORS=1", "TORCH_NCCL_ASYNC_ERROR_HANDLING=0", "NONE=0"]
)
def test_the_users_own_choice_of_nccls_error_handling_stands(standin_nccl, variable):
    def program():
        on_nccl(devices=1).fit(Net(), loader())
        return "nccl-errors" in process_group.current().threads

    assert standin_nccl.run(program, **dict([variable.split("=")])).healthy() == (variable == "NONE=0")


def destroy_process_group():
    """A script's own helper, under torch's name."""
    if rank() == 0:
        wait_until_printed("rank 1 has waited long")
    dist.barrier()


@pytest.mark.parametrize("where", ["in a helper", "in an exit handler"])
def test_a_last_collective_that_one_rank_joins_late_is_healthy(two_gpus, where):
    class Model(Net):
        def setup(self, stage):
            if where == "in an exit handler":
                atexit.register(destroy_process_group)

    def program():
        impatient()
        on_nccl().fit(Model(), loader())
        spy(Watchdog, "look", lambda dog, _: dog._idle.ticks > 4 and say(f"rank {rank()} has waited long"))
        if where == "in a helper":
            destroy_process_group()

    outcomes = two_gpus.run_ranks(program)
    assert [outcome.healthy() for outcome in outcomes] == [None, None] and "Error" not in outcomes[0].output
