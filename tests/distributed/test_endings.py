"""How a job of several ranks ends: who is named, what is printed, and what is left."""

import contextlib
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_safe import LightningSafeError
from lightning_safe.distributed import store, timeouts, watchdog
from lightning_safe.distributed.children import exit_with
from lightning_safe.findings import Finding
from tests.support.models import AllStages, Net, Stream, ddp, forget_gloos_addresses, loader, rank
from tests.support.programs import run_script, wait_for, wait_until_printed
from tests.support.spies import impatient, say, spy, until_every_watchdog_has_looked
from tests.support.versions import BROADCASTS_EVERY_STEP


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def pid_of(other):
    dist.all_gather_object(pids := [None] * dist.get_world_size(), os.getpid())
    return pids[other]


class Raises(Net):
    def on_train_epoch_end(self):
        raise ValueError(f"trouble on rank {self.global_rank}")


class Slow(Net):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            until_every_watchdog_has_looked()
        self.trainer.strategy.barrier()


def test_a_new_group_on_the_same_store_does_not_inherit_an_error(cpu):
    def program():
        impatient()
        port = int(os.environ["MASTER_PORT"])
        shared = dist.TCPStore("127.0.0.1", port, 2, is_master=rank() == 0)
        for trial, model in enumerate([Raises(), Slow()]):
            dist.init_process_group("gloo", store=shared, rank=rank(), world_size=2)
            with pytest.raises(ValueError) if trial == 0 else contextlib.nullcontext():
                ddp(max_epochs=1).fit(model, loader())
            dist.barrier()
            forget_gloos_addresses()
            dist.destroy_process_group()
            shared.set(f"{trial}/{rank()}", "left")
            shared.wait([f"{trial}/0", f"{trial}/1"])
        shared.set(f"read by {rank()}", "")
        rank() or shared.wait(["read by 1"])

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [None, None]


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_comes_very_late_to_a_group_of_the_users_is_still_watched(cpu, late):
    class Model(Net):
        def on_train_start(self):
            dist.barrier() if rank() else dist.all_reduce(torch.ones(1))

    def program():
        impatient()
        dist.init_process_group("gloo", rank=rank(), world_size=2)
        spy(store.Peers, "draw_name", lambda _: say("gave up waiting"))
        store.WAIT_SECONDS = 0.1
        if rank() == late:
            wait_until_printed("gave up waiting")
        spy(watchdog.Watchdog, "start", lambda *_: setattr(store, "WAIT_SECONDS", 30))
        ddp().fit(Model(), loader())

    assert cpu.run_ranks(program, TORCH_FR_BUFFER_SIZE=100)[0].ids == ["deadlock"]


def test_a_deadlock_between_a_run_and_a_save_outside_it(cpu):
    def program():
        impatient()
        (trainer := ddp()).fit(model := AllStages(), loader())
        if trainer.is_global_zero:
            dist.all_reduce(torch.ones(7))
        trainer.test(model, loader())

    outcome = cpu.run_ranks(program)[0]
    assert outcome.code == 1 and "rank 0: waiting in all_reduce of 7" in outcome.findings("deadlock")[-1]


@pytest.mark.slow
def test_a_save_on_rank_0_after_the_others_have_ended(cpu):
    def program():
        (trainer := ddp()).fit(Net(), loader())
        if trainer.is_global_zero:
            trainer.save_checkpoint("final.ckpt")

    assert "in trainer.save_checkpoint at" in cpu.run_ranks(program)[0].stopped_with("rank-failed")


def test_a_long_wait_between_runs_is_no_stall(cpu):
    def program():
        impatient()
        with pytest.raises(ValueError):
            ddp({"stall_seconds": 60}).fit(Raises(), loader())
        spy(watchdog.Watchdog, "look", lambda dog, _: dog._idle.ticks > 4 and say("has waited long"))
        rank() or wait_until_printed("has waited long")
        dist.barrier()

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [None, None]


@pytest.mark.parametrize("start_method", ["popen", "fork"])
def test_every_distinct_error_is_printed(cpu, start_method):
    class Model(Raises):
        def on_train_epoch_end(self):
            self.trainer.strategy.barrier()
            super().on_train_epoch_end()

    def program():
        ddp({"start_method": start_method}).fit(Model(), loader())

    outcome = cpu.run_ranks(program)[0] if start_method == "popen" else cpu.run(program)
    assert "ValueError: trouble on rank 0" in outcome.output and "ValueError: trouble on rank 1" in outcome.output


def test_a_rank_that_comes_after_rank_0_has_gone_still_has_its_error(cpu):
    class Model(Net):
        def on_train_epoch_end(self):
            first = pid_of(0)
            if self.trainer.is_global_zero:
                raise ValueError("corrupt sample")
            assert wait_for(lambda: has_ended(first))
            dist.barrier()

    def program():
        impatient()
        with contextlib.nullcontext() if rank() == 0 else pytest.raises(LightningSafeError) as raised:
            ddp().fit(Model(), loader())
        return str(raised.value)

    outcome = cpu.run_ranks(program)[1]
    assert "rank 0 failed first, with ValueError: corrupt sample" in outcome.value


@pytest.mark.compat
def test_a_rank_that_works_on_after_rank_0_has_ended_prints_nothing(cpu):
    class Model(AllStages):
        def on_predict_end(self):
            first = pid_of(0)
            if self.global_rank:
                assert wait_for(lambda: has_ended(first))
                os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
                looks = []
                spy(watchdog.Watchdog, "look", lambda dog, _: looks.append(dog._idle.ticks))
                assert wait_for(lambda: len(list(filter(None, looks))) > 4)

    def program():
        impatient()
        ddp().predict(Model(), loader())

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [None, None]
    assert Path("errors").read_text() == ""


SCRIPT = """
    import contextlib, signal, sys, threading
    from lightning_safe.distributed import timeouts
    from tests.distributed.test_endings import has_ended, wait_for
    from tests.support.models import *

    timeouts.CHILDREN_GRACE, timeouts.ORPHAN_GRACE, first = 0, 0.5, os.getppid()

    def outlive_rank_0():
        assert wait_for(lambda: has_ended(first))
        assert wait_for(lambda: "lightning-safe-parent" not in [thread.name for thread in threading.enumerate()])
        print("rank 1 has done its work")

    class Model(Net):
        def on_fit_end(self):
            {code}

    with contextlib.suppress(InterruptedError):
        ddp().fit(Model(), loader())
    {after}
"""


@pytest.mark.parametrize(
    ("code", "words"),
    [("os.kill(os.getpid(), signal.SIGKILL)", "rank 0 went away"), ("sys.exit(3)", "rank 0 exited with code 3")],
)
@pytest.mark.slow
def test_no_child_outlives_a_rank_0_that_dies(code, words, tmp_path):
    source = SCRIPT.format(code=f"threading.Event().wait() if rank() else {code}", after="")
    assert words in run_script(source, TMPDIR=tmp_path).stopped_with("rank-failed")
    assert not list(tmp_path.glob("lightning-safe-*"))


@pytest.mark.parametrize(
    "code",
    [
        dict(code="rank() and outlive_rank_0()", after=""),
        dict(code="raise InterruptedError", after="rank() and outlive_rank_0()"),
    ],
    ids=["inside the run", "after a caught error"],
)
@pytest.mark.slow
def test_a_child_may_work_on_after_rank_0_has_ended_well(code):
    outcome = run_script(SCRIPT.format(**code))
    assert outcome.healthy() is None and "rank 1 has done its work" in outcome.output


@pytest.mark.parametrize("stdout", ["none", "closed", "full"])
def test_the_state_of_stdout_cannot_keep_a_job_alive(cpu, stdout):
    def program():
        _, writer = os.pipe()
        os.set_blocking(writer, False)
        os.write(writer, bytes(2**20))
        os.set_blocking(writer, True)
        sys.stdout = None if stdout == "none" else os.fdopen(writer, "w")
        sys.stdout.close() if stdout == "closed" else print("in the buffer")
        exit_with([Finding("rank-failed", "rank 1 was killed.")])

    assert cpu.run(program).stopped_with("rank-failed")


def test_a_frozen_rank_0_is_reported_and_the_job_goes_on(cpu):
    class Model(Net):
        def on_train_epoch_end(self):
            first = pid_of(0)
            if self.global_rank == 0:
                os.kill(first, signal.SIGSTOP)
            else:
                threading.Thread(target=thaw, args=(first,)).start()
            dist.barrier()

    def thaw(pid):
        wait_until_printed("does not answer")
        os.kill(pid, signal.SIGCONT)

    def program():
        timeouts.QUERY = 0.5
        ddp({"stall_seconds": 2, "ignore": "ranks-missing"}, max_epochs=1).fit(Model(), loader())

    outcomes = cpu.run_ranks(program)
    assert [outcome.code for outcome in outcomes] == [0, 0] and set(outcomes[0].ids) == {"stall"}
    assert any("rank 1: waiting in" in finding and "store" in finding for finding in outcomes[0].findings("stall"))


@pytest.mark.compat
def test_an_abort_leaves_the_users_connections_open(cpu):
    class Model(Net):
        def on_train_start(self):
            server = socket.create_server(("127.0.0.1", 0))
            self.ends = socket.create_connection(server.getsockname()), server.accept()[0]
            group = dist.new_group([0, 1])
            dist.barrier(group) if rank() else dist.all_reduce(torch.ones(2), group=group)

    def program():
        impatient()
        with pytest.raises(LightningSafeError, match="deadlock"):
            ddp().fit(model := Model(), loader())
        model.ends[0].sendall(b"failed")
        return model.ends[1].recv(9)

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [b"failed"] * 2


def test_a_later_error_is_printed_though_an_earlier_one_is_still_held(cpu):
    class Model(Net):
        def on_train_epoch_end(self):
            dist.barrier() if rank() else {}["first"]

    def program():
        impatient()
        with pytest.raises((KeyError, LightningSafeError)) as held:
            ddp().fit(Model(), loader())
        raise OSError(f"unrelated on rank {rank()}, after {held.typename}")

    output = cpu.run_ranks(program)[0].output
    assert "OSError: unrelated on rank 0" in output and "OSError: unrelated on rank 1" in output


@pytest.mark.skipif(not BROADCASTS_EVERY_STEP, reason="this Lightning's handler makes no collective")
def test_sigterm_among_ranks_that_are_out_of_step_is_not_blamed_on_the_user(cpu):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            if self.global_step == 2 and self.global_rank == 0:
                signal.raise_signal(signal.SIGTERM)
            return self.loss(batch)

    def program():
        impatient()
        ddp(dict(disable="save-on-signal")).fit(Model(), loader())

    outcome = cpu.run_ranks(program)[0]
    finding = outcome.stopped_with("signal-out-of-step")
    assert "SIGTERM reached rank 0" in finding and "test_endings.py" not in finding and len(outcome.ids) == 1


@pytest.mark.parametrize(
    ("rows_on_rank_1", "words"), [(16, "rank 0 ended validation after 2 batch(es)"), (8, "is_global_zero")]
)
@pytest.mark.compat
def test_unequal_validation_is_told_from_a_call_on_one_rank(cpu, rows_on_rank_1, words):
    class Model(Net):
        def validation_step(self, batch, batch_idx):
            if rows_on_rank_1 != 8 or self.global_rank:
                self.all_gather(self.loss(batch))

    def program():
        impatient()
        ddp().fit(
            Model(), loader(), DataLoader(Stream(lambda: range(8, 8 + rows_on_rank_1) if rank() else range(8)), 4)
        )

    assert words in cpu.run_ranks(program)[0].stopped_with("deadlock")


def test_a_sweep_may_log_a_caught_error_through_the_excepthook(cpu):
    def program():
        try:
            ddp().fit(Raises(), loader())
        except ValueError:
            sys.excepthook(*sys.exc_info())
        (trainer := ddp()).fit(Net(), loader())
        return trainer.global_step

    assert [(outcome.code, outcome.value) for outcome in cpu.run_ranks(program)] == [(0, 8)] * 2


def test_the_group_may_be_destroyed_in_teardown(cpu):
    class Model(Net):
        def teardown(self, stage):
            dist.destroy_process_group()

    assert [outcome.healthy() for outcome in cpu.run_ranks(lambda: ddp().fit(Model(), loader()))] == [None, None]
