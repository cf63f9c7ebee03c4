"""Divides the time of a run among spans. Time in an inner span does not count for the outer one."""

from collections import Counter, deque
from time import perf_counter
from typing import Any

import torch

from lightning_safe.core.tensors import is_capturing

# The phases in which the device is meant to be at work.
COMPUTING = ("step", "evaluation")
# The shares of the run from which a span is looked into, and from which it is a cause.
_NOTABLE, LARGE = 0.05, 0.15


class Span:
    """Counts the time in one kind of work. Enter it as a context manager, in the thread that runs the loop.

    Attributes:
        longest: The most seconds that it has taken at one go.
        samples: The seconds for which the sampler has seen each kind of stack, and each of the user's lines.
        timed_on_host, timed_on_device: The same stretches of this span, by the two clocks.
        facts: What the host knows of the work, such as a loader's number of workers.
    """

    def __init__(self, clock: "Clock", phase: str, name: str = "") -> None:
        self._clock, self.phase, self.name = clock, phase, name
        self.seconds = self.longest = self.timed_on_host = self.timed_on_device = 0.0
        self.calls, self.outer = 0, self
        self.samples: dict[tuple[str, str], float] = {}
        self.facts: dict[str, Any] = {}
        clock.spans.append(self)

    def __enter__(self) -> None:
        self.calls, self.outer = self.calls + 1, self._clock.current
        self._clock.switch(self)

    def __exit__(self, *_: object) -> None:
        self._clock.switch(self.outer)

    def total(self) -> float:
        """Returns its seconds, with those of the call in progress."""
        return self.seconds + (perf_counter() - self._clock.since if self._clock.current is self else 0.0)

    def is_notable(self) -> bool:
        return self.total() > _NOTABLE * self._clock.elapsed()

    def share(self, *kinds: str) -> float:
        """Returns the share of its samples that were of these kinds."""
        samples = dict(self.samples)
        return sum(seconds for (kind, _), seconds in samples.items() if kind in kinds) / (sum(samples.values()) or 1)

    def busiest_line(self) -> tuple[str, float]:
        """Returns the user's line that was seen most, and its share of the span's own work."""
        lines = Counter({line: seconds for (kind, line), seconds in dict(self.samples).items() if not kind})
        line = max(lines, key=lambda line: (bool(line), lines[line]), default="")
        return line, lines[line] / (lines.total() or 1) if line else 0.0


class Clock:
    """Knows which span is in progress, and since when."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.current = Span(self, "start-up")
        self.started = self.since = perf_counter()
        self.device: DeviceClock | None = None

    def elapsed(self) -> float:
        return perf_counter() - self.started

    def switch(self, span: Span) -> None:
        now, left = perf_counter(), self.current
        left.seconds += (seconds := now - self.since)
        if seconds > left.longest:
            left.longest = seconds
        self.current, self.since = span, now
        if self.device is not None:
            self.device.switch(left, seconds, span)


class DeviceClock:
    """Measures how much of a large span a GPU notices, and never waits for it.

    Between two events the GPU's clock counts only the time for which it had run out of earlier work. The rest was
    hidden behind that work, or was a wait for it.
    """

    def __init__(self, clock: Clock, device: torch.device) -> None:
        self._clock, self._device = clock, device
        self._begun: torch.cuda.Event | None = None
        self._pending: deque[tuple[Span, float, torch.cuda.Event, torch.cuda.Event]] = deque(maxlen=64)

    def switch(self, left: Span, seconds: float, entered: Span) -> None:
        begun, self._begun = self._begun, None
        is_due = entered.phase not in COMPUTING and (not entered.seconds or entered.is_notable())
        try:
            if not (begun or is_due) or is_capturing(self._device):
                return
            (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(self._device))
            self._pending += [(left, seconds, begun, event)] if begun else []
            self._begun = event if is_due else None
            while self._pending and self._pending[0][3].query():
                span, seconds, begun, ended = self._pending.popleft()
                span.timed_on_device += (
                    min(max(begun.elapsed_time(ended), 0) / 1000, seconds) if begun.query() else seconds
                )
                span.timed_on_host += seconds
        except RuntimeError:  # A GPU that has failed is for the program's next call to report.
            self._clock.device = None
