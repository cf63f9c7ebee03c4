"""The checks of learning, in a loop of the program's own."""

import ast
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_safe
from lightning_safe.loop import words
from lightning_safe.training import memory_growth
from tests.loop.script import Loop, watched


class LeavesOutALayer(Loop):
    def trained(self):
        return self.model[2].parameters()


class Detaches(Loop):
    def __init__(self):
        super().__init__()
        self.model[0].register_forward_hook(lambda _, __, output: output.detach())


class NeverClears(Loop):
    def clear(self):
        pass


class NeverSteps(Loop):
    def step(self, x, y):
        self.clear()
        self.loss(x, y).backward()


class HasNoRate(Loop):
    def __init__(self):
        super().__init__()
        self.optimizer.param_groups[0]["lr"] = 0.0


class StaysInEvalMode(Loop):
    def after_epoch(self):
        self.model.eval()


class SoftmaxTwice(Loop):
    def loss(self, x, y):
        return nn.functional.cross_entropy(self.model(x).softmax(1), y)


class SchedulesByEpoch(Loop):
    def __init__(self):
        super().__init__()
        self.after_epoch = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=24).step


class NaNInTheData(Loop):
    def __init__(self):
        super().__init__()
        self.x[9, 2] = math.nan


class NaNInTheLoss(Loop):
    def loss(self, x, y):
        return super().loss(x, y) * (math.nan if self.at == (0, 5) else 1)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class NaNInALayer(Loop):
    def network(self):
        return super().network().insert(1, Root())


class NaNUnderAClosure(NaNInTheData):
    def step(self, x, y):
        self.optimizer.step(lambda: self.clear() or self.loss(x, y).backward())


class TheSecondOfTwoModels(Loop):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.other = torch.optim.SGD(self.head.parameters(), 0.1)

    def step(self, x, y):
        self.clear()
        nn.functional.cross_entropy(self.head(self.model(x)), y).backward()
        self.optimizer.step()
        self.other.step()


MISTAKES = [
    (LeavesOutALayer, "not-in-optimizer", "pass them to an optimizer"),
    (Detaches, "no-gradient", "detach"),
    (NeverClears, "gradients-not-cleared", "zero_grad"),
    (TheSecondOfTwoModels, "gradients-not-cleared", "zero_grad"),
    (NeverSteps, "no-weight-changed", "call optimizer.step()"),
    (HasNoRate, "no-weight-changed", "learning rate"),
    (StaysInEvalMode, "left-in-eval-mode", "after the evaluation"),
    (SoftmaxTwice, "activation-before-loss", "softmax"),
    (SchedulesByEpoch, "schedule-per-epoch", "scheduler.step()"),
    (NaNInTheData, "non-finite-loss", "sample 9"),
    (NaNUnderAClosure, "non-finite-loss", "sample 9"),
    (NaNInTheLoss, "non-finite-loss", "it begins in the loss or its targets"),
    (NaNInALayer, "non-finite-loss", "sqrt"),
]


@pytest.mark.parametrize(("loop", "finding", "said"), MISTAKES, ids=[loop.__name__ for loop, *_ in MISTAKES])
def test_each_mistake_is_told_in_the_words_of_a_loop(cpu, loop, finding, said):
    text = cpu.run(watched(loop)).warned_with(finding)
    assert said in text and not re.search("Trainer|configure_optimizers|training_step|manual|Lightning", text)


def test_a_healthy_loop_has_stocks_weights_and_output(cpu, stock_cpu):
    ours, stock = cpu.run(watched(Loop)), stock_cpu.run(lambda: Loop().run())
    assert (ours.healthy(), ours.output) == (stock.healthy(), stock.output)


def test_the_options_apply(cpu):
    cpu.run(watched(NeverClears, ignore="gradients-not-cleared")).healthy()
    cpu.run(watched(NeverClears, disable="stale-gradients")).healthy()
    assert "sample 9" in cpu.run(watched(NaNInTheData, stop_on="non-finite-loss")).stopped_with("non-finite-loss")
    assert "non-finite-loss" in cpu.run(watched(Loop, ignore="non-finite-los")).stopped_with("unknown-argument")


def test_a_check_of_the_users_hears_each_batch(cpu):
    def program():
        class Counts(lightning_safe.Check):
            name = "counts"

            def on_batch(self, batch):
                sizes.append(len(batch[0]))

        sizes = []
        watched(Loop, checks=[Counts])()
        return sizes

    assert cpu.run(program).healthy() == [4] * 24


def test_each_of_several_trainings_is_judged_by_itself(cpu):
    cpu.run(lambda: [watched(loop)() for loop in (Loop, Loop, LeavesOutALayer, Loop)]).warned_with("not-in-optimizer")


@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_variable_that_grows_is_named(cpu, is_bounded):
    class Keeps(Loop):
        def run(self):
            outputs = []
            for _ in range(8):
                for x, y in self.loader():
                    self.step(x, y)
                    outputs.append(self.loss(x, y) * torch.ones(2**18))
                    del outputs[: -4 if is_bounded else 0]

    def program():
        memory_growth.LARGE = 12 * 2**20
        watched(Keeps)()

    outcome = cpu.run(program)
    assert outcome.healthy() is None if is_bounded else "outputs" in outcome.warned_with("memory-growth")


def test_each_phrase_that_is_reworded_is_in_the_source():
    files = [file for file in Path(lightning_safe.__file__).parent.rglob("*") if file.parent.name != "loop"]
    nodes = (node for file in files if file.suffix == ".py" for node in ast.walk(ast.parse(file.read_text())))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    everything = "\n".join([*texts, *(file.read_text() for file in files if file.suffix == ".toml")])
    assert [part for phrase in words.phrases() for part in phrase.split(": ") if part not in everything] == []
