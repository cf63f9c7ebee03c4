"""A plain loop under torch.distributed, on two gloo ranks."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import lightning_safe
from tests.loop.script import OnRanks, rank, watched
from tests.support.programs import free_port, run_commands, write_script


def test_healthy_ranks_have_stocks_weights(cpu, stock_cpu):
    ours, stock = cpu.run_ranks(watched(OnRanks)), stock_cpu.run_ranks(lambda: OnRanks().run())
    assert [one.healthy() for one in ours] == [one.value for one in stock]


class BarrierOnRank0(OnRanks):
    def after_epoch(self):
        if rank() == 0:
            dist.barrier()


class BadLabelOnRank1(OnRanks):
    def __init__(self):
        super().__init__()
        self.y[13] = 3 * rank()


class DestroysInFinally(BadLabelOnRank1):
    def run(self):
        try:
            super().run()
        finally:
            dist.destroy_process_group()


def test_a_deadlock_is_proved(cpu):
    outcomes = cpu.run_ranks(watched(BarrierOnRank0))
    assert "in after_epoch" in outcomes[0].stopped_with("deadlock") and outcomes[1].code == 1


@pytest.mark.parametrize("loop", [BadLabelOnRank1, DestroysInFinally])
def test_the_rank_that_failed_gives_its_cause_once(cpu, loop):
    outcomes = cpu.run_ranks(watched(loop))
    assert "rank 1, training, epoch 0, batch 3" in outcomes[0].finding("label-out-of-range")
    assert [one.code for one in outcomes] == [1, 1] and "Connection closed" not in outcomes[0].output


def test_the_parent_of_forked_ranks_shows_the_cause(cpu):
    def work(index):
        os.environ["LOCAL_RANK"] = str(index)
        BadLabelOnRank1().run()

    def program():
        lightning_safe.watch()
        mp.start_processes(work, nprocs=2, start_method="fork")

    outcome = cpu.run(program)
    assert "Process 1 terminated" in outcome.output and "sample 13" in outcome.stopped_with("label-out-of-range")
    assert len(outcome.ids) == 1


def test_replicas_that_drift(cpu):
    class GoesRoundTheWrapper(OnRanks):
        def loss(self, x, y):
            return torch.nn.functional.cross_entropy(self.model.module(x), y)

    outcome = cpu.run_ranks(watched(GoesRoundTheWrapper))[0]
    assert ".module" in outcome.finding("replicas-differ")


def test_ranks_without_ddp_may_differ(cpu):
    class Alone(OnRanks):
        def wrapped(self):
            return self.model

    first, second = (one.healthy() for one in cpu.run_ranks(watched(Alone)))
    assert first != second


@pytest.mark.slow
def test_spawned_ranks_of_an_unchanged_script():
    write_script("""
        import os
        import torch.multiprocessing as mp
        from tests.loop.script import OnRanks

        def work(rank):
            os.environ["LOCAL_RANK"] = str(rank)
            loop = OnRanks()
            loop.y[13] = 3 * rank
            loop.run()

        if __name__ == "__main__":
            mp.spawn(work, nprocs=2)
    """)
    [outcome] = run_commands(["-m", "lightning_safe", "run", "train.py"])
    assert "sample 13" in outcome.stopped_with("label-out-of-range")


@pytest.mark.slow
def test_torchrun_shows_the_ranks_cause_and_no_guess_of_its_own():
    write_script("from tests.loop.script import OnRanks\n(loop := OnRanks()).y[13] = 3\nloop.run()")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    [outcome] = run_commands(["-m", "lightning_safe", "run", *torchrun, f"--master-port={free_port()}", "train.py"])
    assert outcome.code == 1 and "sample 13" in outcome.output and "from the error's text" not in outcome.output
