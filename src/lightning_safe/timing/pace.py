"""Finds the rank that the others wait for. Each rank posts a few numbers whenever the run's age has doubled."""

import json
from statistics import median_low

from lightning_safe.distributed.store import Peers
from lightning_safe.timing.clock import Clock, Span
from lightning_safe.timing.sampler import Sampler

# Before this, there are too few samples.
_FIRST_ROUND = 4.0


class Pace:
    """Compares the share of their time that the ranks spend outside collectives and backward passes.

    They keep in step, so the others wait for the rank whose share is largest.

    Attributes:
        waiting: On rank 0, the share of its time in which it has waited for that rank.
        slowest: On rank 0: that rank, its busiest line, and its lead over the middle rank.
    """

    def __init__(self, peers: Peers, clock: Clock, sampler: Sampler) -> None:
        self._peers, self._clock, self._sampler = peers, clock, sampler
        self._started, self._shared_before = clock.elapsed(), sampler.shared_seconds
        self._posted = self._read = 0
        self.waiting, self.slowest = 0.0, (0, "", 0.0)

    def age(self) -> float:
        return self._clock.elapsed() - self._started

    def exchange(self) -> None:
        peers = self._peers
        if self.age() >= _FIRST_ROUND * 2**self._posted:
            share = 1 - (self._sampler.shared_seconds - self._shared_before) / self.age()
            spans = [span for span in self._clock.spans if span.phase != "start-up"]
            line = max(spans, key=_seconds_at_busiest_line).busiest_line()[0]
            peers.add_to(f"pace/{peers.run}/{self._posted}", json.dumps([share, peers.rank, line]))
            self._posted += 1
        if peers.rank or self._read == self._posted:
            return
        ranks = [json.loads(item) for item in peers.items_of(f"pace/{peers.run}/{self._posted - 1}")]
        if len(ranks) == peers.world_size:
            shares, (most, rank, line) = {rank: share for share, rank, _ in ranks}, max(ranks)
            self.waiting, self.slowest = most - shares[0], (rank, line, most - median_low(shares.values()))
            self._read = self._posted


def _seconds_at_busiest_line(span: Span) -> float:
    return span.samples.get(("", line), 0.0) if (line := span.busiest_line()[0]) else 0.0
