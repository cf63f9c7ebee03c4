"""A compiled ``optimizer.step`` takes in the closure, and with it the methods that we hook."""

import pytest
import pytorch_lightning as pl
import torch

from lightning_safe import SafeTrainer
from lightning_safe.core.dispatch import Dispatcher
from tests.support.models import QUIET, Net, loader, weights
from tests.support.spies import spy

pytestmark = pytest.mark.compat


def test_the_compiler_gets_stocks_graphs_and_the_checks_hear_of_every_step(cpu):
    def train(trainer_class):
        graphs = []
        torch.compiler.reset()

        def backend(graph, _):
            graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
            return graph.forward

        class Model(Net):
            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                optimizer.step = torch.compile(optimizer.step, backend=backend)
                return optimizer

        trainer_class(**QUIET, accelerator="cpu").fit(model := Model(), loader())
        return graphs, weights(model)

    def program():
        steps = []
        spy(Dispatcher, "emit", lambda _, event, *told: event == "before_training_step" and steps.append(told[0][1]))
        assert train(SafeTrainer) == train(pl.Trainer) and steps == [*range(8)] * 2

    cpu.run(program).healthy()
