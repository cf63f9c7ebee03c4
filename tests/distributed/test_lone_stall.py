"""The stall report on one device."""

import bdb
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, TensorDataset

from lightning_safe import LightningSafeError
from lightning_safe.distributed import watchdog
from tests.support import spies
from tests.support.models import Net, loader, one_cpu, rows
from tests.support.programs import wait_for

pytestmark = pytest.mark.compat
LIMIT = {"LIGHTNING_SAFE_STALL_SECONDS": 1}


def after_watching_for(seconds):
    """An event that is set once the watchdog's clock has got this far, counted from now."""
    passed, times = threading.Event(), []
    spies.spy(watchdog.Watchdog, "look", lambda _, now: times.append(now) or now - times[0] < seconds or passed.set())
    return passed


def wait_until(event):
    event.wait()


def compute_until(event):
    while not event.is_set():
        sum(range(1000))


def dataset_that(pause):
    class Stuck(TensorDataset):
        def __getitem__(self, index):
            if index == 9:
                pause()
            return super().__getitem__(index)

    return DataLoader(Stuck(*rows()), 4)


@pytest.mark.parametrize("pause", [wait_until, compute_until], ids=["waits", "spins"])
def test_a_loader_that_is_stuck_is_named_and_waited_for(cpu, pause):
    def program():
        (trainer := one_cpu(max_epochs=1)).fit(Net(), dataset_that(lambda: pause(after_watching_for(2))))
        return trainer.global_step

    outcome = cpu.run(program, **LIMIT)
    assert re.search(r"where: \S*test_lone_stall.py:\d+ in (wait_until|compute_until)", outcome.warned_with("stall"))
    assert outcome.value == 8


def in_a_debugger(event):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            event.wait()
            self.set_continue()

    Debugger().set_trace()
    return event


@pytest.mark.parametrize("pause", [compute_until, in_a_debugger])
def test_a_long_computation_or_a_breakpoint_is_no_stall(cpu, pause):
    class Model(Net):
        def on_train_epoch_end(self):
            pause(after_watching_for(2))

    cpu.run(lambda: one_cpu(max_epochs=1).fit(Model(), loader()), **LIMIT).healthy()


def test_stop_on_makes_the_wait_raise(cpu):
    def program():
        with pytest.raises(LightningSafeError) as raised:
            one_cpu(stop_on="stall").fit(Net(), dataset_that(threading.Event().wait))
        return raised.value.findings[0].id

    assert cpu.run(program, **LIMIT).healthy() == "stall"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_worker_that_is_stuck_is_asked_for_its_line(cpu, ranks):
    def pause():
        wait_for(lambda: "[stall]" in Path(os.environ["TESTS_LOG"]).read_text())

    def program():
        data = DataLoader(dataset_that(pause).dataset, 4, num_workers=2)
        one_cpu(max_epochs=1, devices=ranks).fit(Net(), data)

    finding = cpu.run_ranks(program, ranks, **LIMIT)[0].warned_with("stall")
    assert re.search(r"the loader's worker \d, which is at \S*\.py:\d+ in (wait_for|<lambda>)", finding)


def download_until(event):
    with open("data.bin", "wb", buffering=0) as file:
        while not event.wait(0.02):
            file.write(bytes(2**17))


def download_in_a_child(event):
    source = "import os, time\nwhile os.write(1, bytes(2**17)): time.sleep(0.02)"
    with subprocess.Popen([sys.executable, "-S", "-c", source], stdout=subprocess.DEVNULL) as child:
        event.wait()
        child.kill()


@pytest.mark.parametrize(
    ("hook", "pause", "is_stall"),
    [
        ("setup", wait_until, True),
        ("setup", download_until, False),
        ("setup", download_in_a_child, False),
        ("prepare_data", wait_until, False),
    ],
)
def test_a_setup_that_waits_is_named_unless_it_downloads(cpu, hook, pause, is_stall):
    def program():
        model = type("Model", (Net,), {hook: lambda *_, **__: pause(after_watching_for(2.5))})()
        one_cpu(max_epochs=1).fit(model, loader())

    outcome = cpu.run(program, **LIMIT)
    assert "in wait_until" in outcome.warned_with("stall") if is_stall else outcome.healthy() is None
