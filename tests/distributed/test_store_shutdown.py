"""Rank 0 finishes a healthy run before another rank, and the job's store goes with it."""

import gc
import os
import signal
import threading
from multiprocessing.util import Finalize
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from lightning_safe.distributed import timeouts
from lightning_safe.distributed.connection import Connection
from tests.support.models import Net, ddp, loader, rank
from tests.support.programs import wait_for, wait_until_printed
from tests.support.spies import say, spy

pytestmark = pytest.mark.compat


@pytest.mark.parametrize("destroys", [False, True])
def test_rank_zero_goes_on_at_once_but_keeps_the_store_for_a_late_rank(cpu, destroys):
    class Model(Net):
        def teardown(self, stage):
            if self.global_rank:
                wait_until_printed("fit has returned")
                self.was_left_alone = wait_for(Path("gone").exists, 1)

    def program():
        timeouts.STORE_CLOSING = 600
        Finalize(None, Path("gone").touch, exitpriority=-1)
        ddp().fit(model := Model(), loader())
        if destroys:
            Finalize(None, id, [dist.group.WORLD], exitpriority=-2)  # It lives on, as in a cycle of references.
            dist.destroy_process_group()
        say("fit has returned")
        return getattr(model, "was_left_alone", None)

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [None, False]


def test_a_rank_makes_one_connection_for_all_its_runs(cpu):
    def program():
        made = []
        spy(Connection, "__init__", lambda *_: made.append(1))
        ddp().fit(Net(), loader())
        ddp().fit(Net(), loader())
        return len(made)

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [1, 1]


@pytest.mark.parametrize("start_method", ["popen", "fork"])
def test_a_rank_that_is_very_late_asks_nothing_of_a_store_that_is_closing(cpu, start_method):
    def stop_answering():
        """As a process does for a moment when it exits, with its sockets still open."""
        wait_until_printed("rank 1 has stopped polling")
        os.kill(os.getpid(), signal.SIGSTOP)

    class Model(Net):
        def on_train_start(self):
            self.first = psutil.Process(self.trainer.strategy.broadcast(os.getpid()))

        def teardown(self, stage):
            Finalize(None, self.first.resume if self.global_rank else stop_answering, exitpriority=-1)
            if self.global_rank:
                (poller,) = [thread for thread in threading.enumerate() if thread.name == "lightning-safe-signals"]
                assert wait_for(lambda: not poller.is_alive())
                say("rank 1 has stopped polling")
                assert wait_for(lambda: self.first.status() == psutil.STATUS_STOPPED)

    def program():
        ddp({"start_method": start_method}).fit(Model(), loader())

    for outcome in cpu.run_ranks(program) if start_method == "popen" else [cpu.run(program)]:
        outcome.healthy()
        assert "TCPStore" not in outcome.output


def test_the_file_of_a_store_goes_with_its_group(cpu):
    def program():
        dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank(), world_size=2)
        ddp().fit(Net(), loader())
        dist.destroy_process_group()

        def is_gone():
            gc.collect()
            return not Path("store").exists()

        return wait_for(is_gone, 20)

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [True, True]


def test_the_file_of_a_store_that_the_script_has_removed_does_not_come_back(cpu):
    class Model(Net):
        def teardown(self, stage):
            if self.global_rank:
                wait_until_printed("fit has returned")

    def program():
        dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank(), world_size=2)
        (trainer := ddp()).fit(Model(), loader())
        say("fit has returned")
        Finalize(None, id, [dist.group.WORLD], exitpriority=-2)  # It lives on, as in a Trainer that is kept.
        dist.barrier()
        dist.destroy_process_group()
        if trainer.global_rank:
            say("rank 1 is done")
            wait_until_printed("the file is there")
        else:
            wait_until_printed("rank 1 is done")
            Path("store").unlink()
            Finalize(None, lambda: say(f"the file is there: {Path('store').exists()}"), exitpriority=-1)

    assert "the file is there: False" in cpu.run_ranks(program)[0].output
