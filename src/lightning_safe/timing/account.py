"""Sums the spans of a run by phase, and names the line or the setting behind each large share that has a fix."""

import linecache
import re
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from lightning_safe.core import torch_internals
from lightning_safe.core.frames import definition
from lightning_safe.timing.clock import COMPUTING, LARGE, Clock, Span
from lightning_safe.timing.pace import Pace

PHASES = ("start-up", "data", "step", "evaluation", "checkpoints", "logging", "hooks", "compiling", "waiting", "other")
_MOVED = ("other", "compiling", "start-up", "waiting")
# The shares from which these are causes. Evaluation is useful work, and the comparison of ranks is rough.
_MUCH_EVALUATION, _SLOW_RANK = 1 / 3, 0.25
_SYNCHRONISES = re.compile(r"\.(item|cpu|tolist|numpy|nonzero|synchronize)\(")


class Cause(NamedTuple):
    """Describes time that could be saved.

    Attributes:
        seconds: The most that the fix can gain.
        is_routine: It comes back with the steps and its fix keeps the results, so it is hardly meant.
    """

    seconds: float
    message: str
    where: str
    fix: str
    is_routine: bool = False


class Account:
    """Holds the times of a run at one moment.

    Attributes:
        own: The seconds of each span, without a debugger, compiling, imports, collectives and what a GPU has hidden.
    """

    def __init__(self, clock: Clock, pace: Pace | None, is_fit: bool) -> None:
        self._pace, self._is_fit, self._on_gpu = pace, is_fit, clock.device is not None
        self.elapsed, self.seconds, self.own = clock.elapsed(), dict.fromkeys(PHASES, 0.0), dict[Span, float]()
        computing = "step" if is_fit else "evaluation"
        for span in list(clock.spans):
            own = total = span.total()
            for kind in _MOVED if span.samples else ():
                # On a GPU, the first collective after a step also waits for that step.
                if not (kind == "waiting" and self._on_gpu and span.phase == computing):
                    self.seconds[kind] += total * span.share(kind)
                    own -= total * span.share(kind)
            self.own[span] = own * span.timed_on_device / span.timed_on_host if span.timed_on_host else own
            self.seconds[span.phase] += self.own[span]
            self.seconds[computing] += own - self.own[span]
        unseen = pace.waiting * pace.age() - self.seconds["waiting"] if pace else 0.0
        self.seconds["waiting"] += (moved := min(max(unseen, 0.0), self.seconds[computing]))
        self.seconds[computing] -= moved

    def fields(self, before: float) -> dict[str, Any]:
        """Returns the account as it is recorded. ``before`` is the time of the process before the run."""
        seconds, hooks, lines = self.seconds | {"start-up": self.seconds["start-up"] + before}, Counter[str](), {}
        for span, own in sorted(self.own.items(), key=lambda item: item[1]):
            if span.phase == "hooks" and own >= max(self.elapsed / 200, 0.001):
                hooks[span.name] += own  # type: ignore[assignment]
            if self._is_large(own) and (busiest := span.busiest_line())[1] >= 0.5:
                lines[span.name if span.phase == "hooks" else span.phase] = busiest[0]
        causes = [dict(zip(Cause._fields[:4], (round(c.seconds, 1), *c[1:4]), strict=True)) for c in self.causes()]
        return {"seconds": _rounded(seconds), "hooks": _rounded(hooks), "lines": lines, "causes": causes}

    def causes(self) -> list[Cause]:
        """Returns the causes, the largest first."""
        if self.elapsed < 1:
            return []
        found = [cause for span, own in self.own.items() if self._is_large(own) for cause in self._of_span(span, own)]
        found += [cause for span in self.own if "first" in span.facts for cause in self._of_loader(span)]
        found += [*self._of_phases(), *self._of_compiling()]
        rank, line, lead = self._pace.slowest if self._pace else (0, "", 0.0)
        if self._pace and lead >= _SLOW_RANK and (rank or not found):
            message = f"the other ranks waited for rank {rank}, for {lead:.0%} of the time."
            fix = "give each rank the same amount of work. If they have that, look at that rank's machine."
            found.append(Cause(lead * self._pace.age(), message, line, fix))
        return sorted((cause for cause in found if self._is_large(cause.seconds)), reverse=True)

    def main_cause(self) -> Cause | None:
        """Returns a routine cause that has taken over half of the time, even without the run's longest pause."""
        pause = max(span.longest for span in self.own if span.phase not in (*COMPUTING, "start-up"))
        return next((c for c in self.causes() if c.is_routine and c.seconds - pause > self.elapsed / 2), None)

    def _is_large(self, seconds: float) -> bool:
        return seconds >= max(LARGE * self.elapsed, 1.0)

    def _took(self, seconds: float) -> str:
        return f"took {seconds / self.elapsed:.0%} of the run's time"

    def _of_span(self, span: Span, own: float) -> Iterator[Cause]:
        (line, share), facts = span.busiest_line(), span.facts
        where = line if share >= 0.2 else facts.get("definition", line)
        if span.phase in ("hooks", "logging"):
            fix = facts.get("fix") or "do this work less often, or make that line faster."
            is_routine = span.name.endswith(("_batch_start", "_batch_end")) or "fix" in facts
            yield Cause(own, f"{span.name} {self._took(own)}.", where, fix, is_routine)
        elif span.phase == "step" and self._on_gpu:
            file, _, number = line.partition(" in ")[0].rpartition(":")
            if line and (call := _SYNCHRONISES.search(linecache.getline(file, int(number)))):
                message = f"the step waits for the GPU at {call[1]}(), so that no further work is queued meanwhile."
                fix = "keep the value on the GPU, as self.log does. The gain is the GPU's idle time, and may be small."
                yield Cause(own * share, message, line, fix)

    def _of_loader(self, span: Span) -> Iterator[Cause]:
        """Judges a loader, from the span of its fetches and that of its starts, each of which has its first fetch."""
        facts, first = span.facts, span.facts["first"]
        workers, starts, own = facts.get("workers"), first.facts.get("fetches", 0), self.own[span] + self.own[first]
        line, share = max(span, first, key=self.own.__getitem__).busiest_line()
        line, starting = line * (share >= 0.2), self.own[first] - starts * self.own[span] / max(span.calls, 1)
        if workers and not facts["is_persistent"] and starts > 1 and starting > own / 2:
            message = f"the {span.name} loader started its workers {starts} times, which {self._took(starting)}."
            fix = "give the DataLoader persistent_workers=True."
            yield Cause(starting * (starts - 1) / starts, message, line, fix, span.calls > 0)
        elif line or own > self.elapsed / 2:  # Otherwise it is torch's own work, and a worker would cost as much.
            can_share = workers is not None and not facts["is_stream"] and starting < own / 2
            fix = "make that line faster, or do its work once before the run."
            fix += f" Or raise the DataLoader's num_workers, which is {workers}." if can_share else ""
            message = f"waiting for the {span.name} loader {self._took(own)}."
            yield Cause(own, message, line or facts.get("definition", ""), fix, can_share)

    def _of_phases(self) -> Iterator[Cause]:
        for span in self.own:
            if span.phase in ("checkpoints", "evaluation") and span.calls > 2 and "fix" in span.facts:
                seconds = self.seconds[span.phase]
                if span.phase == "checkpoints" or seconds > _MUCH_EVALUATION * self.elapsed:
                    message = f"{span.name} {span.calls} times {self._took(seconds)}."
                    yield Cause(seconds, message, "", span.facts["fix"], span.facts["is_by_steps"])

    def _of_compiling(self) -> Iterator[Cause]:
        seconds = self.seconds["compiling"]
        if self._is_large(seconds) and (found := torch_internals.most_recompiled()):
            count, function, changed, where = found
            message = f"compiling {self._took(seconds)}. {function} was compiled {count} times, as {changed} changed."
            fix = "keep it the same in each step, or make it a tensor. For sizes, compile with dynamic=True."
            yield Cause(seconds * (count - 1) / count, message, where, fix)


def describe_loaders(loaders: list[Any]) -> dict[str, Any]:
    """Describes a loop's loader, if it has only one."""
    if (
        len(loaders) != 1
        or not isinstance(loader := loaders[0], DataLoader | SimpleNamespace)
        or "dataset" not in vars(loader)
    ):
        return {}
    is_stream = isinstance(loader.dataset, IterableDataset)
    reader = definition(getattr(type(loader.dataset), "__iter__" if is_stream else "__getitem__", None))
    facts = {"workers": loader.num_workers, "is_persistent": loader.persistent_workers, "is_stream": is_stream}
    return facts | {"definition": str(reader or definition(loader.collate_fn) or "")}


def _rounded(seconds: Any) -> dict[str, float]:
    return {name: round(value, 3) for name, value in seconds.items()}
