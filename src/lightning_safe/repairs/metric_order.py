import json
from collections import defaultdict
from collections.abc import Sequence

from lightning_safe.core.facts import BuiltinRun, MetricFacts, SyncedMetric
from lightning_safe.distributed.store import digest
from lightning_safe.findings import Finding, listed
from lightning_safe.host import internals
from lightning_safe.host.run import Repair, TrainerRun


class MetricOrder(Repair):
    """If ranks log the same epoch metrics from one hook in different orders, has all reduce them in one order."""

    name = "metric-order"
    needs = (TrainerRun, MetricFacts)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None

    def start(self) -> None:
        self._agreed: dict[str, tuple[int, dict[str, str]]] = {}

    def before_epoch_metrics(self, metrics: Sequence[SyncedMetric]) -> None:
        """Agrees hook by hook: for the progress bar, rank 0 reduces a step's metrics before a later hook logs."""
        by_hook: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for metric in metrics:
            by_hook[metric.hook, metric.group][metric.key] = metric.name
        for (_, group), own in by_hook.items():
            if len(own) < 2:
                continue
            topic = f"metric order/{group}/{digest(str(sorted(own)))}"
            if topic not in self._agreed:  # The first rank to get here decides, so none waits.
                self._agreed[topic] = json.loads(self.run.peers.first(topic, json.dumps([self.run.rank, own])))
            rank, agreed = self._agreed[topic]
            if list(agreed) != list(own):
                self._reorder(list(agreed))
                self._warn({rank: agreed, self.run.rank: own})

    def _reorder(self, keys: list[str]) -> None:
        for results in internals.result_collections(self.run.trainer):
            if results.keys() >= (moved := set(keys)):
                in_order = iter(keys)
                items = {(key := next(in_order) if old in moved else old): results[key] for old in results}
                results.clear()
                results.update(items)

    def _warn(self, orders: dict[int, dict[str, str]]) -> None:
        self.run.report.warn(
            Finding(
                "metric-order",
                "the ranks log their synced metrics in different orders. They are matched by name instead.",
                details=tuple(f"rank {r}: {listed(list(map(repr, orders[r].values())))}" for r in sorted(orders)),
                fix="log them in one order on every rank; sort the keys of a set or a dict first.",
            )
        )
