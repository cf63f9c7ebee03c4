"""Small collectives that compare a value across ranks."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_safe.distributed.board import digest

Value = TypeVar("Value")


def extremes(number: int, device: torch.device, group: Any = None) -> tuple[int, int]:
    """The lowest and the highest of the ranks' numbers, in one collective."""
    if dist.get_backend(group) == "gloo":
        # Met by a rank's all-reduce of another size, an all-reduce aborts the process; this only waits, and is named.
        gathered = [torch.empty(1, dtype=torch.int64, device="cpu") for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, torch.tensor([number], device="cpu"), group)
        numbers = torch.cat(gathered).tolist()
        return min(numbers), max(numbers)
    pair = torch.tensor([-number, number], device=device)
    dist.all_reduce(pair, dist.ReduceOp.MAX, group)
    negated_lowest, highest = pair.tolist()
    return -negated_lowest, highest


def same_everywhere(text: str, device: torch.device, group: Any = None) -> bool:
    lowest, highest = extremes(int(digest(text), 16), device, group)
    return lowest == highest


def gather(value: Value, group: Any = None) -> dict[int, Value]:
    """Each rank's value by its global rank. For after a disagreement, when the cost no longer matters."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return dict(zip(dist.get_process_group_ranks(group or dist.group.WORLD), values, strict=True))


def by_value(values: dict[int, Value]) -> Iterator[tuple[Value, list[int]]]:
    """Each distinct value, with the ranks that have it."""
    for value in dict.fromkeys(values.values()):
        yield value, [rank for rank, own in values.items() if own == value]
