"""Makes sure that ranks reduce the same metric at the same time. Lightning pairs them by order alone."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_safe.distributed import agreement
from lightning_safe.distributed.places import metric_in
from lightning_safe.findings import Finding, listed, name_ranks
from lightning_safe.frames import stack, user_place
from lightning_safe.plugins import internals
from lightning_safe.reporting import Reporter


def metric_being_logged(frame: FrameType | None) -> str | None:
    """The name given to ``self.log``, if that is what has called ``reduce``, perhaps through a subclass's."""
    callers = (caller for caller, _ in islice(walk_stack(frame), 4) if caller.f_code.co_name == "update")
    return next(filter(None, map(metric_in, callers)), None)


class MetricAgreement:
    def __init__(self, device: torch.device, reporter: Reporter) -> None:
        self.device = device
        self.reporter = reporter
        self._warned = False

    def reduce(self, name: str, tensor: Tensor, group: Any, reduce_op: Any) -> Tensor:
        """Lightning's reduction of a step's metric. The comparison of names takes the place of its barrier."""
        self.agree_on_metric(name, [], group)
        operation = {"mean": "avg"}.get(reduce_op, reduce_op).upper()
        divide = operation == "AVG" and dist.get_backend(group) == "gloo"
        dist.all_reduce(tensor, getattr(dist.ReduceOp, "SUM" if divide else operation), group)
        return tensor.div_(dist.get_world_size(group)) if divide else tensor

    def compute_in_step(self, results: Any, proceed: Callable[[bool], Any], on_step: bool) -> Any:
        """Computes an epoch's synced metrics one agreed name at a time; Lightning then finds them cached.

        Whole lists cannot be compared, since the progress bar has rank 0 compute its first metrics early.
        """
        if on_step:
            return proceed(on_step)
        waiting = {key: item for key, item in results.valid_items() if _needs_the_others(item)}
        while waiting:
            group = _group_of(first := next(iter(waiting.values())))
            names = {_name_of(item): key for key, item in reversed(waiting.items()) if _group_of(item) is group}
            for name in self.agree_on_metric(_name_of(first), list(reversed(names)), group):
                waiting.pop(names[name]).compute()
            # One metric object may be logged under two names, and is then computed only once.
            waiting = {key: item for key, item in waiting.items() if _needs_the_others(item)}
        return proceed(on_step)

    def agree_on_metric(self, name: str, can_wait: Sequence[str], group: Any) -> list[str]:
        """Returns the metrics to reduce next. Those in ``can_wait`` may be taken in any order."""
        if agreement.same_everywhere(name, self.device, group):
            return [name]
        everyone = agreement.gather((name, tuple(can_wait)), group)
        lists = [names for _, names in everyone.values()]
        shown = {rank: names or (next_name,) for rank, (next_name, names) in everyone.items()}
        details = tuple(_who_logs_what(shown))
        if common := [candidate for candidate in lists[0] if all(candidate in names for names in lists)]:
            if not self._warned and len({frozenset(names) for names in lists}) == 1:
                self._warned = True
                message = "the ranks log their synced metrics in different orders. They are matched by name instead."
                fix = "log them in one order on every rank; sort the keys of a set or a dict first."
                self.reporter.warn(Finding("metric-order", message, fix=fix, details=details))
            return common
        self.reporter.stop(
            Finding(
                "metric-keys-differ",
                "the ranks were about to average different metrics with each other.",
                details=details,
                where=user_place(stack()),
                evidence="confirmed by comparing the names across ranks.",
                fix="log the same names in the same order on every rank, or leave out sync_dist.",
            )
        )
        return [name]


def _who_logs_what(names: dict[int, tuple[str, ...]]) -> Iterator[str]:
    for own, ranks in islice(agreement.by_value(names), 8):
        yield f"{name_ranks(ranks)}: {listed([repr(name) for name in own])}"


def _name_of(item: Any) -> str:
    loader = item.meta.dataloader_idx
    return str(item.meta.name) + (f"/dataloader_idx_{loader}" if loader and item.meta.add_dataloader_idx else "")


def _group_of(item: Any) -> Any:
    return item.meta.sync.group if item.is_tensor else item.value.process_group


def _needs_the_others(item: Any) -> bool:
    """Whether computing it starts a collective, so that one more can do no harm."""
    if not item.meta.on_epoch or internals.is_computed(item):
        return False
    if item.is_tensor:
        return bool(item.meta.sync.should and not item.meta.sync.rank_zero_only)
    metric = item.value
    syncs = metric.sync_on_compute and metric.metric_state and metric.distributed_available_fn()
    return bool(syncs) and not internals.is_computed(metric)
