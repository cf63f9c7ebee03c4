"""Adds up what the ranks have logged. They meet in the store, since on stock some may evaluate without the others."""

import json
import math
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, NamedTuple

from lightning_safe.distributed import flight_recorder, timeouts
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.store import LONGEST_WAIT, WAIT_SECONDS, Peers


class Logged(NamedTuple):
    """What one rank has logged under one key.

    Attributes:
        value: For a mean, the sum of each step's value times its batch size.
        count: For a mean, the sum of the batch sizes.
        names: Those for callbacks; the last is also for loggers, if ``is_for_logger``.
    """

    reduction: str
    value: float
    count: float  # type: ignore[assignment]
    is_synced: bool
    names: tuple[str, ...]
    is_for_logger: bool


def combine(knows_rank: bool, notes: list[Any]) -> list[Any]:
    """Makes one note of all ranks': the values' results, the longest lists, and what any rank has seen of its steps."""
    marks, logs, lengths, verdicts = zip(*notes, strict=True)
    values = {}
    for key in {key: None for own in logs for key in own}:
        held = [(mark, Logged(*own[key])) for mark, own in zip(marks, logs, strict=True) if key in own]
        if (value := total(held, len(notes), knows_rank)) is not None:
            values[key] = [held[0][1], value]
    longest = dict(sorted(pair for own in lengths for pair in own.items()))
    return [values, longest, worst(verdicts)]


def worst(verdicts: Iterable[Any]) -> list[Any]:
    return [*map(max, zip(*verdicts, strict=True))]


def total(held: list[tuple[Any, Logged]], ranks: int, knows_rank: bool) -> float | None:
    """Returns one device's value, or ``None`` where stock's is to stay.

    Args:
        held: The ranks' values, each with a mark of the data that it is from; ``None`` if that is not known.
        knows_rank: The code asks for its rank, so a key that some ranks lack may belong to the others.
    """
    first, is_everywhere = held[0][1], len(held) == ranks
    if not is_everywhere and knows_rank and (first.is_synced or len(held) == 1):
        return None
    if any(mark is None for mark, _ in held):
        if is_everywhere and len({repr(logged) for _, logged in held}) == 1:  # The program has added them up itself.
            return None
        held = [(number, logged) for number, (_, logged) in enumerate(held)]
    parts = {repr(pair): pair for pair in held}.values()  # Ranks that share their data count once.
    values, reductions = [logged.value for _, logged in parts], {logged.reduction for _, logged in held}
    if len(reductions) > 1 or (first.reduction == "sum" and len({mark for mark, _ in parts}) < len(parts)):
        return None
    is_even = len({logged.count for _, logged in held}) == 1 and (first.reduction != "sum" or len(parts) == len(held))
    if is_everywhere and first.is_synced and is_even:
        return None
    if first.reduction in ("min", "max"):
        return math.nan if any(map(math.isnan, values)) else min(values) if first.reduction == "min" else max(values)
    count = sum(logged.count for _, logged in parts) if first.reduction == "mean" else 1
    return sum(values) / count if count else None


class Meetings:
    """Brings the ranks together in the evaluations of one run.

    Attributes:
        is_off: Some rank has not come. Every rank then leaves the rest of the run to Lightning.
    """

    def __init__(self, peers: Peers, group: GroupState, has_watchdog: bool) -> None:
        self._peers, self._group, self._has_watchdog = peers, group, has_watchdog
        self._meetings, self.is_off = 0, False

    def meet(self, own: object, combine: Callable[[list[Any]], Any], is_first: bool = False) -> Any:
        """Returns what the last rank to come has made of all ranks' notes, or ``None`` on all if one cannot come."""
        if self.is_off:
            return None
        self._meetings += 1
        peers, topic, result = self._peers, f"evaluation/{self._meetings}", None
        peers.add_to(notes := f"{peers.run}/{topic}", json.dumps([peers.rank, own]))
        if peers.count(topic) == peers.world_size:
            result = combine([note for _, note in sorted(map(json.loads, peers.items_of(notes)))])
            peers.forget([notes], [f"evaluation/{self._meetings - 1}"], [topic])
        else:
            since, calls = monotonic(), dict[str, int]()
            peers.wait(
                lambda: peers.read(topic) or self._is_in_vain(monotonic() - since, calls, is_first), LONGEST_WAIT
            )
        result = json.loads(peers.first(topic, json.dumps(result)))
        self.is_off = result is None
        return result

    def _is_in_vain(self, seconds: float, calls: dict[str, int], is_first: bool) -> bool:
        """Tells whether a rank waits for this one in a collective. Its watchdog posts that, from the flight recorder.

        Without them, a rank that is long in coming to an evaluation's first meeting is taken not to evaluate.
        """
        if seconds < timeouts.IDLE:
            return False
        calls.update(calls or flight_recorder.calls_started(self._group.recorded_before))
        if not (self._has_watchdog and calls):
            return is_first and seconds > WAIT_SECONDS
        return any(self._peers.is_awaited(group, number + 1) for group, number in calls.items())
