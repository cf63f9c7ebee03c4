"""Fabric under a safe name, in both packages."""

import dataclasses
import importlib
import math
import os
import pickle
import pickletools
import socket
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_safe
from tests.loop.script import Loop, rank
from tests.support.programs import free_port

pytestmark = pytest.mark.compat
BOTH = pytest.mark.parametrize("package", ["lightning_fabric", "lightning.fabric"])


def fabric(package="lightning_fabric", **arguments):
    return importlib.import_module(package).Fabric(**{"accelerator": "cpu", **arguments})


class OnFabric(Loop):
    def __init__(self, fabric):
        super().__init__()
        self.fabric, (self.model, self.optimizer) = fabric, fabric.setup(self.model, self.optimizer)

    def loader(self):
        return self.fabric.setup_dataloaders(super().loader())

    def step(self, x, y):
        self.clear()
        self.fabric.backward(self.loss(x, y))
        self.optimizer.step()


def train(loop=OnFabric, **arguments):
    return fabric(**arguments).launch(lambda made: loop(made).run())


class HasANaN(OnFabric):
    def loader(self):
        self.x[9, 2] = math.nan
        return super().loader()


@BOTH
def test_a_safe_name_gives_stocks_weights(cpu, stock_cpu, package):
    ours = cpu.run_ranks(lambda: train(package=package, devices=2, strategy="safe_ddp"))
    stock = stock_cpu.run_ranks(lambda: train(package=package, devices=2, strategy="ddp"))
    assert [one.healthy() for one in ours] == [one.value for one in stock]


@BOTH
def test_only_a_safe_name_turns_the_watch_on(cpu, package):
    cpu.run(lambda: train(HasANaN, package=package)).healthy()
    outcome = cpu.run(lambda: train(HasANaN, package=package, accelerator="safe_cpu"))
    assert "sample 9" in outcome.warned_with("non-finite-loss")


@BOTH
def test_arguments_are_checked(standin, package):
    def program(**arguments):
        lightning_safe.watch()
        made = importlib.import_module(package).Fabric(**arguments)
        return type(made.accelerator).__name__, type(made.strategy).__name__

    old = standin.run(lambda: program(gpus=1))
    assert "devices=1" in old.warned_with("legacy-argument") and old.value == (
        "CUDAAccelerator",
        "SingleDeviceStrategy",
    )
    misplaced = standin.run(lambda: program(accelerator="ddp", devices=2))
    assert 'strategy="ddp"' in misplaced.warned_with(*misplaced.ids) and misplaced.value[1] == "DDPStrategy"
    misspelt = standin.run(lambda: program(devics=1))
    assert "devices" in misspelt.stopped_with("unknown-argument") and "Trainer" not in misspelt.output


def test_a_save_on_one_rank_is_a_deadlock(cpu):
    class SavesAlone(OnFabric):
        def after_epoch(self):
            rank() or self.fabric.save("model.ckpt", {"model": self.model})

    outcome = cpu.run_ranks(lambda: train(SavesAlone, devices=2, strategy="safe_ddp"))[0]
    assert "in after_epoch" in outcome.stopped_with("deadlock")


def test_a_port_that_is_taken(cpu):
    with socket.create_server(("127.0.0.1", port := free_port())):
        outcome = cpu.run(lambda: train(devices=2, strategy="safe_ddp"), MASTER_PORT=port)
    assert str(port) in outcome.stopped_with("port-in-use")


def test_the_error_of_a_forked_rank(cpu):
    class BadLabel(OnFabric):
        def loader(self):
            self.y[:] = 3 * self.fabric.global_rank
            return super().loader()

    outcome = cpu.run(lambda: train(BadLabel, devices=2, strategy="safe_ddp_fork"))
    assert "rank 1" in outcome.stopped_with("label-out-of-range")


@pytest.mark.slow
def test_a_fork_survives_cuda(standin):
    def program():
        torch.ones(1).cuda()
        return train(devices=2, strategy="safe_ddp_notebook")

    outcome = standin.run(program)
    assert " in program" in outcome.warned_with("cuda-before-fork") and len(outcome.value) == 2


def test_a_batch_that_stock_cannot_move(standin):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor

    def program(name):
        return fabric(accelerator=name, devices=1).to_device(Batch(torch.ones(2))).x.device.type

    assert standin.run(lambda: program("safe_cuda")).healthy() == "cuda"
    assert standin.run(lambda: program("cuda")).value != "cuda"


def test_a_save_that_is_killed_leaves_the_earlier_file(cpu):
    def program():
        (made := fabric(accelerator="safe_cpu")).save("model.ckpt", {"step": 1})
        os.fsync = lambda _: os._exit(9)
        made.save("model.ckpt", {"step": 2, "model": nn.Linear(4, 4)})

    assert cpu.run(program).code == 9 and torch.load(Path("model.ckpt")) == {"step": 1}


def test_a_pickled_fabric_loads_without_us(cpu):
    def program():
        return [text for _, text, _ in pickletools.genops(pickle.dumps(fabric(accelerator="safe_cpu")))]

    modules = {text.partition(".")[0] for text in cpu.run(program).healthy() if isinstance(text, str)}
    assert "lightning_fabric" in modules and "lightning_safe" not in modules
