"""Synced metrics that differ between ranks: `metric-order` repairs, and `metric-names` stops."""

import pytest
import torchmetrics
from pytorch_lightning.strategies import DDPStrategy

from lightning_safe.distributed.store import Peers
from tests.support import spies
from tests.support.models import Net, ddp, loader, one_cpu

pytestmark = pytest.mark.compat


def logging(names_by_rank, **options):
    class Model(Net):
        def validation_step(self, batch, batch_idx):
            for name in names_by_rank[self.global_rank]:
                self.log(name, {"low": 1.0}.get(name, 100.0) + self.global_rank, sync_dist=True, **options)

    return lambda: ddp().validate(Model(), loader(), verbose=False)


def test_epoch_metrics_in_different_orders_are_matched_by_name(cpu):
    first, second = cpu.run_ranks(logging([["low", "high"], ["high", "low"]]))
    assert first.warned_with("metric-order") and first.value == second.value == [{"low": 1.5, "high": 100.5}]


@pytest.mark.parametrize(
    ("names", "options"),
    [([["low", "high"], ["high", "low"]], {"on_step": True}), ([["same", "low"], ["same", "high"]], {})],
)
def test_different_metrics_are_never_averaged(cpu, names, options):
    finding = cpu.run_ranks(logging(names, **options))[0].stopped_with("metric-keys-differ")
    assert "rank 0: 'low'" in finding and "rank 1: 'high'" in finding


def test_the_order_is_repaired_although_the_progress_bar_has_rank_0_reduce_early(cpu):
    class Model(Net):
        def on_train_batch_end(self, *_):
            for name, value in [("low", 1.0), ("high", 100.0)][:: -1 if self.global_rank else 1]:
                self.log(name, value, on_step=False, on_epoch=True, sync_dist=True)

        def on_train_epoch_end(self):
            self.log("later", 7.0, sync_dist=True)

    def program():
        (trainer := ddp(enable_progress_bar=True)).fit(Model(), loader())
        return {name: value.item() for name, value in trainer.callback_metrics.items()}

    first, second = cpu.run_ranks(program)
    assert first.warned_with("metric-order") and first.value == second.value == {"low": 1, "high": 100, "later": 7}


def test_without_the_repair_the_check_stops_it(cpu):
    outcome = cpu.run_ranks(logging([["low", "high"], ["high", "low"]]), LIGHTNING_SAFE_DISABLE="metric-order")[0]
    outcome.stopped_with("metric-keys-differ")


def test_a_name_that_one_rank_changes_late_in_an_epoch(cpu):
    class Model(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("odd" if (self.global_rank, batch_idx) == (1, 10) else "usual", 1.0, sync_dist=True)

    outcome = cpu.run_ranks(lambda: ddp().fit(Model(), loader(batch_size=1)))[0]
    assert "rank 1: 'odd'" in outcome.stopped_with("metric-keys-differ")


@pytest.mark.parametrize("same_object", [False, True])
def test_metric_objects_are_told_apart_by_their_place_on_the_model(cpu, same_object):
    class Model(Net):
        def setup(self, stage):
            self.first, self.second = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

        def validation_step(self, batch, batch_idx):
            (metric := self.first if same_object or self.global_rank else self.second)(1.0)
            self.log(f"rank{self.global_rank}", metric)

    outcome = cpu.run_ranks(lambda: ddp().validate(Model(), loader(), verbose=False))[0]
    assert outcome.healthy() == [{"rank0": 1}] if same_object else outcome.stopped_with("metric-keys-differ")


def test_a_subclass_reduces_in_its_own_way(cpu):
    class Local(DDPStrategy):
        def reduce(self, tensor, *args, **kwargs):
            return tensor

    class Model(Net):
        def validation_step(self, batch, batch_idx):
            self.log(f"rank{self.global_rank}", float(self.global_rank), sync_dist=True)

    outcomes = cpu.run_ranks(lambda: one_cpu(devices=2, strategy=Local()).validate(Model(), loader(), verbose=False))
    assert [outcome.healthy() for outcome in outcomes] == [[{"rank0": 0}], [{"rank1": 1}]]


def test_a_steady_run_seldom_asks_the_store(cpu):
    class Model(Net):
        def on_train_batch_end(self, *_):
            self.log_dict({"a": 1.0, "b": 2.0}, sync_dist=True)

    def program():
        topics = []
        spies.spy(Peers, "first", lambda _, topic, value: topics.append(topic))
        ddp(max_epochs=4).fit(Model(), loader(batch_size=1))
        return sum(topic.startswith("metric/") for topic in topics)

    assert 8 <= cpu.run_ranks(program)[0].healthy() <= 13
