import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, MetricFacts, SyncedMetric
from lightning_safe.core.frames import stack, user_place
from lightning_safe.findings import Finding, listed

_COMPARED_EVERY = 256


@dataclass
class _History:
    """The values that this rank has reduced in one group. ``novelty`` began the latest run of new pairs."""

    count: int = 0
    checksum: int = 0
    last: str = ""
    novelty: str = ""
    was_new: bool = False
    pairs: set[tuple[str, str]] = field(default_factory=set)


class MetricNames(BuiltinCheck):
    """Stops ranks that average different metrics with each other, as Lightning pairs them by order alone."""

    name = "metric-names"
    needs = (MetricFacts,)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        self._objects: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        self._objects_at: object = None

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None and run.reduces_in_group

    def before_step_metric(self, metric: SyncedMetric) -> None:
        """Compares new names at once, and the rest now and then, since a steady run repeats its names."""
        history = self._histories[metric.group]
        is_new = (history.last, metric.name) not in history.pairs
        if is_new:
            history.pairs.add((history.last, metric.name))
            history.novelty = history.novelty if history.was_new else metric.name
        history.was_new = is_new
        history.count += 1
        history.last, history.checksum = metric.name, zlib.crc32(repr(metric.name).encode(), history.checksum)
        if is_new or history.count.bit_count() == 1 or history.count % _COMPARED_EVERY == 0:
            self._compare(metric.group)

    def before_epoch_metrics(self, metrics: Sequence[SyncedMetric]) -> None:
        values = [metric for metric in metrics if metric.attribute is None]
        for metric in values:
            self.before_step_metric(metric)
        for group in {metric.group for metric in values}:
            self._compare(group)
        self._compare_objects([metric for metric in metrics if metric.attribute is not None])

    def on_epoch_start(self) -> None:
        """Compares each group's names. At an epoch's end, rank 0 may already have exited with the store."""
        for group in self._histories:
            self._compare(group)

    def _compare(self, group: str) -> None:
        """Compares with the first rank to get this far. Nobody waits: the later of two ranks finds the difference."""
        history = self._histories[group]
        own: list[Any] = [self.run.rank, history.checksum, history.last, history.novelty]
        first = json.loads(self.run.peers.first(f"metric/{group}/{history.count}", json.dumps(own)))
        if first[1] != own[1]:
            shown = 2 if first[2] != own[2] else 3
            self._stop({rank[0]: [rank[shown]] for rank in (first, own)})

    def _compare_objects(self, metrics: Sequence[SyncedMetric]) -> None:
        """Compares torchmetrics by name. Users also compute them by hand, unseen, so they cannot be counted."""
        now = self.run.batches_trained()
        if now != self._objects_at:
            self._objects_at, self._objects = now, defaultdict(dict)
        for hook, group in {(metric.hook, metric.group) for metric in metrics}:
            names = {m.attribute or "": m.name for m in metrics if (m.hook, m.group) == (hook, group)}
            seen = self._objects[hook, group]
            seen.update(names)
            topic = f"metric objects/{group}/{hook}/{now}/{len(seen)}"
            rank, theirs = json.loads(self.run.peers.first(topic, json.dumps([self.run.rank, seen])))
            if theirs.keys() != seen.keys() and set(theirs.values()) != set(seen.values()):
                self._stop({rank: list(theirs.values()), self.run.rank: list(seen.values())})

    def _stop(self, names: dict[int, list[str]]) -> None:
        self.run.report.stop(
            Finding(
                "metric-keys-differ",
                "the ranks average different metrics with each other.",
                details=tuple(f"rank {rank}: {listed(list(map(repr, own)))}" for rank, own in sorted(names.items())),
                where=user_place(stack()),
                evidence="confirmed by comparing the names across ranks.",
                fix="log the same names in the same order on every rank, or leave out sync_dist.",
            )
        )
