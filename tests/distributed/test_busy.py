"""Work that takes longer than the stall limit, beside the hangs that look like it."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import TCPStore
from torch.utils.data import DataLoader

from lightning_safe.distributed import rendezvous, watchdog
from tests.support.models import Net, Stream, loader, one_cpu, rank
from tests.support.nccl import on_nccl
from tests.support.programs import free_port, wait_for
from tests.support.spies import spy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LIMIT = {"LIGHTNING_SAFE_STALL_SECONDS": 2, "LIGHTNING_SAFE_IGNORE": "ranks-missing"}
SPINS = [sys.executable, "-c", "import os\nwhile not os.path.exists('over'): pass"]


def over_after_the_limit(is_a_hang):
    """Makes the file "over" after a report, or once a watchdog has let a longer time than the limit pass."""
    patience = 30 if is_a_hang else 3
    spy(watchdog.Watchdog, "_report_stall", lambda _: Path("over").touch())
    spy(watchdog.Watchdog, "look", lambda dog, now: now - dog._idle.since > patience and Path("over").touch())


def compute():
    while not os.path.exists("over"):
        sum(range(1000))


def sleep():
    while not os.path.exists("over"):
        time.sleep(0.1)


def compiling(work):
    return lambda: torch.compile(lambda x: x + 1, backend=lambda graph, _: work() or graph.forward)(torch.ones(1))


def in_a_grandchild():
    subprocess.run(["sh", "-c", '"$@"; true', "sh", *SPINS], check=True)


def in_many_short_children():
    while not os.path.exists("over"):
        subprocess.run([sys.executable, "-S", "-c", "sum(range(10**6))"], check=True)


def in_a_child_that_sleeps():
    subprocess.run(["sh", "-c", "until [ -e over ]; do sleep 0.5; done"], check=True)


class Pauses(Net):
    def __init__(self, *pauses):
        super().__init__()
        self.pause = pauses[rank()]

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and self.pause:
            self.pause()


def ids_of(cpu, *pauses, is_a_hang=False):
    def program():
        over_after_the_limit(is_a_hang)
        one_cpu(max_epochs=1, devices=len(pauses)).fit(Pauses(*pauses), loader())

    outcome = cpu.run_ranks(program, len(pauses), **LIMIT)[0]
    assert outcome.code == 0, outcome.output
    return set(outcome.ids)


@pytest.mark.parametrize(
    "pauses",
    [[in_a_grandchild], [None, in_many_short_children], [compiling(compute), None], [compute, compute]],
    ids=["grandchild", "children of one rank", "one rank compiles", "all ranks compute"],
)
def test_work_is_no_stall(cpu, pauses):
    assert ids_of(cpu, *pauses) == set()


@pytest.mark.parametrize(
    "pauses",
    [[in_a_child_that_sleeps], [compiling(sleep)], [None, compute]],
    ids=["child sleeps", "compiler waits for a lock", "one rank spins"],
)
def test_a_hang_that_looks_like_work_is_one(cpu, pauses):
    assert ids_of(cpu, *pauses, is_a_hang=True) == {"stall"}


def test_a_rank_that_lightning_started_is_no_helper_of_its_parent(cpu):
    def beside_a_spinning_rank():
        subprocess.run(SPINS, env={**os.environ, "LOCAL_RANK": "1"}, check=True)

    assert ids_of(cpu, beside_a_spinning_rank, is_a_hang=True) == {"stall"}


@pytest.mark.parametrize(("pause", "workers", "ids"), [(compute, 0, []), (compute, 1, []), (sleep, 1, ["stall"])])
def test_a_stream_that_computes_is_no_stall(cpu, pause, workers, ids):
    def program():
        over_after_the_limit(is_a_hang=bool(ids))
        data = Stream(lambda: (index for index in range(32) if index != 9 or not pause()))
        one_cpu(max_epochs=1).fit(Net(), DataLoader(data, 4, num_workers=workers))

    outcome = cpu.run(program, **LIMIT)
    assert (outcome.code, outcome.ids) == (0, ids), outcome.output


@pytest.mark.parametrize(("crosses", "ids"), [(False, set()), (True, {"stall"})])
def test_ranks_that_spin_while_nccl_has_a_call_open_are_not_computing(standin_nccl, crosses, ids):
    class Model(Net):
        def on_train_epoch_end(self):
            groups = [dist.new_group(), dist.new_group()]
            for group in groups:
                dist.all_reduce(torch.empty(1, device=self.device), group=group)
            torch.cuda.synchronize()
            if crosses:
                dist.all_reduce(torch.empty(1, device=self.device), group=groups[rank()])
            compute()  # As a real host does while it waits for its GPU.
            os._exit(0)

    def program():
        over_after_the_limit(is_a_hang=crosses)
        on_nccl().fit(Model(), loader())

    assert set(standin_nccl.run_ranks(program, **LIMIT)[0].ids) == ids


def test_a_child_that_is_still_starting_is_missed_by_no_rank_until_it_hangs():
    port, said, stopped = free_port(), [], threading.Event()
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    child = subprocess.Popen([*SPINS[:2], SPINS[2] + "\ninput()"], stdin=subprocess.PIPE)

    def waiting(number, children):
        meeting = rendezvous.Rendezvous("127.0.0.1", port, number, number, 3)
        return rendezvous.watching_arrivals(meeting, 1.2, lambda f: said.append((f, stopped.is_set())), children)

    try:
        with waiting(0, {2: child.pid}), waiting(1, {}):
            assert wait_for(lambda: said or store.add(f"{rendezvous._PREFIX}/count/0/starting", 0) > 4)
            stopped.set()
            Path("over").touch()
            assert wait_for(lambda: said)
    finally:
        child.kill()
        child.communicate()
    [(finding, was_idle)] = said
    assert was_idle and "rank 2 of 3 had not arrived" in finding.message
