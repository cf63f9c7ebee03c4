"""Checks apply by the facts of a run, whatever the strategy's class."""

import runpy

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch import nn

from lightning_safe import Check
from tests.support import spies
from tests.support.models import Net, findings_warned, loader, one_cpu, rank
from tests.support.programs import ROOT

TABLE = runpy.run_path(str(ROOT / "docs/write_checks.py"))


class Subclass(DDPStrategy):
    pass


class TrunkOnly(DDPStrategy):
    def configure_ddp(self):
        self.lightning_module.net = nn.parallel.DistributedDataParallel(self.lightning_module.net)


class OwnHeads(Net):
    def setup(self, stage):
        self.head = nn.Linear(3, 5 + rank())

    def forward(self, x):
        return self.head(self.net(x))


class Sharded(Net):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


SETUPS = {
    "DDP": (Subclass, Net),
    "Own `configure_ddp`": (TrunkOnly, OwnHeads),
    "FSDP, ModelParallel": (lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1), Sharded),
}


@pytest.mark.parametrize("column", SETUPS)
def test_a_healthy_run_has_the_facts_that_the_docs_assume(cpu, column):
    def program():
        facts, (strategy, model) = {}, SETUPS[column]

        class Facts(Check):
            name = "facts"

            def start(self):
                facts.update({name: getattr(self.run, name) for name in TABLE["STRATEGIES"][column]})

        looked = spies.checks_that_look()
        one_cpu(devices=2, strategy=strategy(), checks=[Facts]).fit(model(), loader())
        return {**facts, "group": bool(facts["group"])}, looked

    facts, looked = cpu.run_ranks(program)[0].healthy()
    assert facts == {**TABLE["STRATEGIES"][column], "group": True}
    assert {"watchdog", "loss", "even-epochs"} <= looked and ("parameter-shapes" in looked) == (column == "DDP")


@pytest.mark.parametrize("column", SETUPS)
def test_a_deadlock_is_proved(cpu, column):
    def program():
        spies.impatient()
        strategy, model = SETUPS[column]

        class Model(model):
            def on_train_start(self):
                dist.barrier() if rank() else dist.all_reduce(torch.ones(7))

        one_cpu(devices=2, strategy=strategy()).fit(Model(), loader())

    assert "rank 0: waiting in all_reduce of 7" in cpu.run_ranks(program)[0].stopped_with("deadlock")


def test_a_subclass_gets_the_safe_launcher():
    assert type(one_cpu(devices=2, strategy=Subclass()).strategy.launcher).__name__ == "SafeScriptLauncher"


def test_a_subclass_is_called_with_lightnings_own_keywords():
    class Own(SingleDeviceStrategy):
        def batch_to_device(self, batch, **keywords):
            self.keywords = keywords
            return super().batch_to_device(batch, **keywords)

    one_cpu(strategy=(strategy := Own())).fit(Net(), loader())
    assert strategy.keywords == {"dataloader_idx": 0}


def test_ranks_that_share_no_store_are_told_once_what_is_off():
    class Horovod(SingleDeviceStrategy):
        def __init__(self):
            super().__init__()
            self.world_size = 2

    with findings_warned() as said:
        (trainer := one_cpu(strategy=Horovod())).fit(Net(), loader())
    [finding] = said
    assert finding.id == "check-unavailable" and "comparison of ranks" in finding.message and trainer.global_step == 16
