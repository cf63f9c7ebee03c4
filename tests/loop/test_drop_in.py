"""What the watch must leave as it is on stock."""

import copy
import gc
import io
import pickle
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules import module
from torch.optim import optimizer

import lightning_safe
from lightning_safe.loop.watcher import Watcher
from tests.loop.script import Loop, watched
from tests.support.spies import spy
from tests.support.versions import scripted

pytestmark = pytest.mark.compat


def test_no_global_hook_is_left_once_the_model_is_known(cpu):
    class Counts(Loop):
        def step(self, x, y):
            counts.append(len(module._global_forward_pre_hooks) + len(optimizer._global_optimizer_pre_hooks))
            super().step(x, y)

    counts = []
    assert cpu.run(lambda: watched(Counts)() and counts).healthy() == [1] + [0] * 23


@pytest.mark.parametrize("part", ["model", "loss", "step", "model, later", "in place"])
def test_the_compiler_gets_stocks_graphs(cpu, stock_cpu, part):
    class Own(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    class Compiles(Loop):
        def network(self):
            return Own(*super().network())

        def run(self):
            def backend(graph, _):
                graphs.append([node.name for node in graph.graph.nodes])
                return graph.forward

            graphs, name = [], part.partition(",")[0]
            "later" in part and super().run()
            if part == "in place":
                self.model.compile(backend=backend, fullgraph=True)
            else:
                setattr(self, name, torch.compile(getattr(self, name), backend=backend, fullgraph=name != "step"))
            return super().run(), graphs

    ours, stock = cpu.run(watched(Compiles)), stock_cpu.run(lambda: Compiles().run())
    assert ours.healthy() == stock.healthy() and stock.value[1] and ours.output.count("\n") == stock.output.count("\n")


def test_a_model_in_mid_training_is_saved_copied_and_traced_as_on_stock(cpu, stock_cpu):
    class Saves(Loop):
        def after_epoch(self):
            x, model = self.x[:4], self.model.eval()
            torch.save([model, self.optimizer], file := io.BytesIO())
            assert b"lightning_safe" not in file.getvalue() + pickle.dumps(copy.deepcopy(model))
            self.seen = [scripted(model)(x).tolist(), torch.jit.trace(model, x)(x).tolist()]
            self.seen += [torch.fx.symbolic_trace(model).code, torch.export.export(model, (x,)).module()(x).tolist()]
            self.seen += [torch.func.vmap(model)(x).tolist(), sorted(vars(model))]
            model.train()

        def run(self):
            self.epochs = 2
            return super().run(), self.seen

    assert cpu.run(watched(Saves)).healthy() == stock_cpu.run(lambda: Saves().run()).healthy()


def test_nothing_is_kept_alive(cpu):
    def program():
        lightning_safe.watch()
        gc.disable()
        (loop := Loop()).run()
        Loop()  # The first optimizer imports torch._dynamo, whose errors hold the frames.
        parts = [weakref.ref(part) for part in (loop.model, loop.optimizer, loop.model[0].weight, loop.x)]
        del loop
        return [part() is None for part in parts]

    assert cpu.run(program).healthy() == [True] * 4


def test_a_fault_of_ours_ends_the_watch_and_not_the_run(cpu, stock_cpu):
    def program():
        spy(Watcher, "before_backward", lambda *_: 1 / 0)
        return watched(Loop)(), "__call__" in vars(nn.Sequential)

    outcome = cpu.run(program)
    assert "ZeroDivisionError" in outcome.warned_with("check-unavailable")
    assert outcome.value == (stock_cpu.run(lambda: Loop().run()).value, False)


def test_a_quiet_step_makes_few_calls_of_ours(cpu):
    def count(frame, event, _):
        calls.extend([frame.f_code.co_name] * (event == "call" and frame.f_code.co_filename.startswith(ours)))

    class Counts(Loop):
        epochs = 13

        def clear(self):
            sys.setprofile(count if self.at == (12, 4) else None)
            super().clear()

    calls, ours = [], str(Path(lightning_safe.__file__).parent)
    assert 0 < len(cpu.run(lambda: watched(Counts)() and calls).healthy()) <= 115
