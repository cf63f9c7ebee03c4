"""The collectives that the program has made itself, as opposed to those of DDP and Lightning."""

import math

from lightning_safe.core import torch_internals
from lightning_safe.distributed.flight_recorder import operations_started, uses_nccl

# The functions from which DDP, logged values, torchmetrics and Lightning's loops start theirs.
_NOT_OWN = {
    "backward",
    "_pre_forward",
    "_post_forward",
    "log",
    "metrics",
    "_sync_dist",
    "barrier",
    "broadcast_object_list",
    "reduce_boolean_decision",
    "_broadcast_sigterm_tensor",
}


def sizes_sent(since: int, integers: bool = True) -> set[int]:
    """The element counts of their tensors, as far back as the flight recorder goes. Reading it takes tens of ms.

    Args:
        since: What ``operations_started`` gave at the time from which they count.
        integers: Whether tensors such as labels count. Bytes always do, since they may be pickled weights.
    """
    entries = [entry for nccl in {False, uses_nccl()} for entry in torch_internals.flight_recorder(nccl, frames=True)]
    entries.sort(key=lambda entry: entry["time_created_ns"], reverse=True)
    return {
        math.prod(shape)
        for entry in entries[: max(operations_started() - since, 0)]
        # Only autograd's thread, where DDP averages the gradients on a GPU, has no frames.
        if entry.get("frames") and _NOT_OWN.isdisjoint(frame["name"] for frame in entry["frames"])
        for shape, dtype in zip(entry["input_sizes"], entry["input_dtypes"], strict=False)
        if integers or dtype not in ("Long", "Int", "Short", "Bool")
    }
