"""Tells the run's clock what the loop is doing."""

from typing import Any, Self

from lightning_safe.core import loader_internals
from lightning_safe.timing.account import describe_loaders
from lightning_safe.timing.clock import Clock, Span


class Spans:
    """A span lasts until the next begins, so a step includes what the loop does before it takes the next batch."""

    def __init__(self) -> None:
        self._clock: Clock | None = None
        self._spans: dict[object, Span] = {}

    def on(self, clock: Clock, _: object) -> Self:
        self._clock, self._spans = clock, {phase: Span(clock, phase) for phase in ("step", "evaluation", "other")}
        return self

    def switch(self, phase: str) -> None:
        if self._clock is not None and (span := self._spans[phase]) is not self._clock.current:
            self._clock.switch(span)

    def fetch(self, iterator: Any) -> None:
        """Begins the span of a dataset. Only the first few have one of their own."""
        if (clock := self._clock) is None:
            return
        key = loader_internals.batches_given(iterator)[0]
        if (span := self._spans.get(key := key if key in self._spans or len(self._spans) < 16 else 0)) is None:
            span = self._spans[key] = Span(clock, "data", "data")
            span.facts = describe_loaders([loader_internals.settings_of(iterator)]) | {"first": Span(clock, "data")}
        span.calls += 1
        clock.switch(span)

    def attach(self, _: object) -> None: ...

    def identify(self, at_least: float = 0.0) -> None: ...
