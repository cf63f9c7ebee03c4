"""Warns of the values of an evaluation that could not be made those of one device."""

import json
import re
from typing import Any

from lightning_safe.core import tensors
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.evaluation import internals
from lightning_safe.evaluation.evidence import Evidence
from lightning_safe.evaluation.shares import Share
from lightning_safe.findings import Finding

# Figures that rightly differ between ranks.
_OF_THE_MACHINE = re.compile(r"time|second|duration|speed|throughput|latency|mem|gpu|rank", re.IGNORECASE)
_EVALUATIONS_COMPARED = 4


def warn_of_repeats(run: BuiltinRun, loop: Any, seen: Evidence, share: Share) -> None:
    """A repeated sample that is a batch by itself has been taken back, but a hook may have kept its result."""
    is_in_steps = internals.items_of(loop) and (seen.gathers or share.stock_last[1] != 1)
    if is_in_steps or _logged_by_hand(loop):
        reason = seen.obstacle or "the loader drops its last batch or has its own batch sampler"
        run.report.warn(
            Finding(
                "samples-repeated",
                f"{share.repeated} of the {share.samples} {seen.stage} samples count(s) twice: the sampler repeats "
                f"samples to give {share.sampler.num_replicas} ranks equal shares.",
                evidence=f"the batches are left as they are, since {reason}.",
                fix="use only self.log and torchmetrics in the step, or a number of samples that the ranks divide. If "
                'your code drops the repeats, pass ignore="samples-repeated".',
            )
        )


def warn_of_shares(run: BuiltinRun, loop: Any, seen: Evidence, evaluation: int, marks: object) -> None:
    """Warns of a figure from kept outputs that differs between ranks with different data. The later rank finds that."""
    for item in (
        _logged_by_hand(loop) if seen.effect and not seen.gathers and evaluation <= _EVALUATIONS_COMPARED else ()
    ):
        if not internals.is_of_all_ranks(item) or item.meta.sync.should or _OF_THE_MACHINE.search(item.meta.name):
            continue
        own = [str(marks), f"{tensors.numbers([item.compute()])[0]:.5g}"]
        first = json.loads(run.peers.first(f"by hand/{evaluation}/{item.meta.name}", json.dumps(own)))
        if first[0] != own[0] and first[1] != own[1] and not seen.communicates_at_end():
            run.report.warn(
                Finding(
                    "metric-of-one-rank",
                    f"{item.meta.name!r} is computed by hand from one rank's share of the {seen.stage} samples.",
                    where=seen.effect,
                    evidence=f"confirmed: one rank has logged {first[1]}, and another {own[1]}.",
                    fix="log it in the step, or use a torchmetrics object, or collect the ranks' outputs with "
                    "self.all_gather first.",
                )
            )


def _logged_by_hand(loop: Any) -> list[Any]:
    return [item for item in internals.items_of(loop).values() if item.is_tensor and item.meta.fx.endswith("epoch_end")]
