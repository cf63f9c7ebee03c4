"""A replay repeats no write, and a step that writes still gets as far as its fault."""

import ctypes
import mmap
import multiprocessing
import os
import platform
import random
import shutil
import sqlite3
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_safe import Finding
from lightning_safe.cuda.cpu_replay import find_fault
from lightning_safe.replay import forking, sandbox
from tests.cuda.test_cpu_replay import BAD, steps
from tests.support.models import Net
from tests.support.programs import run_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a fork")


def replay_after(action, **bounds):
    return find_fault(Net(), steps(lambda cpu_model, batch: (action(), cpu_model.loss(batch)), BAD), **bounds)


def insert(name="steps.db"):
    with closing(sqlite3.connect(name)) as database, database:
        database.execute("insert into steps values (2)")
        assert database.execute("select sum(batch) from steps").fetchone() == (3,)


def write_in_c():
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = libc.fopen(b"log", b"a")
    assert file
    libc.fputs(b"again", ctypes.c_void_p(file))
    assert libc.fclose(ctypes.c_void_p(file)) == 0


def write_through_os_open():
    descriptor = os.open("log", os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, b"again")
    os.close(descriptor)


def write_a_temporary_file():
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        file.write(b"again")


def write_in_a_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(Path("log").write_text, "again").result()


THROUGH_PYTHON = {
    "open": lambda: Path("log").write_text("again"),
    "os.open": write_through_os_open,
    "temporary file": write_a_temporary_file,
    "SQLite": insert,
    "SQLite with a write-ahead log": lambda: insert("logged.db"),
    "numpy": lambda: np.save("saved", np.ones(2)),
    "copy": lambda: shutil.copy("log", "copy"),
    "unlink": lambda: os.unlink("log"),
    "rename": lambda: os.replace("log", "other"),
    "mkdir": lambda: os.makedirs("a/b"),
    "chmod": lambda: os.chmod("log", 0o400),
}
WRITES = {**THROUGH_PYTHON, "C": write_in_c, "torch": lambda: torch.save(1, "log"), "thread": write_in_a_thread}


def disk():
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in Path().rglob("*")}


@pytest.fixture
def files():
    Path("log").write_text("once")
    for name, journal in ("steps.db", "delete"), ("logged.db", "wal"):
        with closing(sqlite3.connect(name)) as database:
            database.executescript(f"pragma journal_mode={journal}; create table steps as select 1 as batch")
    return disk()


@on_linux
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_not_repeated_and_the_fault_after_it_is_found(files, name):
    outcome = replay_after(WRITES[name])
    assert isinstance(outcome, Finding), outcome
    assert disk() == files
    WRITES[name]()
    assert disk() != files


@pytest.mark.parametrize("lacking", ["fork", pytest.param("seccomp", marks=on_linux)])
@pytest.mark.slow
def test_without_the_kernels_help_a_write_ends_the_replay_and_a_read_does_not(cpu, files, lacking):
    def program():
        if lacking == "fork":
            sandbox.can_fork = lambda: False
        else:
            platform.machine = lambda: "ppc64le"
        outcomes = [replay_after(write) for write in [Path("log").read_text, *THROUGH_PYTHON.values()]]
        assert disk() == files
        Path("log").write_text("the program itself still can")
        return outcomes

    found, *refused = cpu.run(program).healthy()
    assert isinstance(found, Finding) and all("must not repeat" in outcome for outcome in refused), refused


@on_linux
def test_a_connection_that_was_open_already_writes_nothing(files):
    with closing(sqlite3.connect("steps.db", isolation_level=None)) as database:
        assert "inconclusive" in replay_after(lambda: database.execute("insert into steps values (2)"))
    assert disk() == files


@on_linux
def test_nothing_is_printed_or_drawn(capfd):
    state = random.getstate()
    assert isinstance(replay_after(lambda: print(random.random(), flush=True)), Finding)
    assert capfd.readouterr() == ("", "") and random.getstate() == state


SHARED = {
    "memmap": lambda: np.memmap("results", "uint8", "w+", shape=8),
    "memmap at an offset": lambda: np.memmap("results", "uint8", "w+", offset=2**16, shape=8),
    "memmap beyond the memory bound": lambda: np.memmap("results", "uint8", "w+", shape=2**33),
    "anonymous": lambda: mmap.mmap(-1, 8),
    "tensor": lambda: torch.zeros(8).share_memory_(),
    "multiprocessing": lambda: multiprocessing.Array("i", 8),
}


@on_linux
@pytest.mark.parametrize("name", SHARED)
def test_shared_memory_can_be_read_and_written_but_only_the_replay_sees_that(cpu, name):
    def program():  # In a process of its own, since multiprocessing never unmaps its heap.
        def count():
            shared[1] += 1
            assert shared[1] == 6

        shared = SHARED[name]()
        shared[1] = 5
        return replay_after(count), int(shared[1])

    outcome, value = cpu.run(program).healthy()
    assert isinstance(outcome, Finding) and value == 5, outcome


@on_linux
def test_shared_memory_that_is_too_large_to_copy_is_read_only():
    with mmap.mmap(-1, 2 * forking.MOST_COPIED) as shared:
        assert isinstance(replay_after(lambda: shared[0]), Finding)
        assert "cannot contain" in replay_after(lambda: shared.write(b"x"))
        assert shared[0] == 0


def test_a_thread_does_not_replay_beside_a_mapping_that_it_could_write_to(cpu):
    def program():
        sandbox.can_fork = lambda: False
        Path("results").write_bytes(bytes(8))
        results = np.memmap("results", mode="r")
        beside_read_only = replay_after(results.sum)
        results = np.memmap("results", mode="r+")
        return beside_read_only, replay_after(lambda: results.fill(1)), results.tolist()

    found, refused, results = cpu.run(program).healthy()
    assert isinstance(found, Finding) and "was not run" in refused and results == [0] * 8


def test_the_programs_other_threads_keep_the_real_torch_cuda(cpu):
    def program():
        sandbox.can_fork = lambda: False
        asked, answered, seen = threading.Event(), threading.Event(), []
        before = dict(vars(torch.cuda)), dict(vars(torch.cuda.Event))

        def other():
            asked.wait()
            seen.append(torch.cuda.memory_allocated())
            answered.set()

        threading.Thread(target=other, daemon=True).start()
        replay_after(lambda: (seen.append(torch.cuda.memory_allocated()), asked.set(), answered.wait()), seconds=60)
        assert before == (dict(vars(torch.cuda)), dict(vars(torch.cuda.Event)))
        return seen

    assert cpu.run(program).healthy() == [1, 0]


@pytest.mark.slow
def test_what_torch_imports_late_is_not_taken_for_a_write_of_the_step():
    outcome = run_script("""
        import torch
        from lightning_safe.replay import sandbox
        from lightning_safe.cuda.cpu_replay import Step, find_fault

        sandbox.can_fork = lambda: False
        step = Step(torch.tensor([12]), "", lambda cpu_model, batch: cpu_model(batch))
        print(find_fault(torch.nn.Embedding(10, 4), [step], seconds=60))
    """)
    assert "holds the token 12" in outcome.finding("token-out-of-range")
