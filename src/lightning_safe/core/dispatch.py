"""Builds the checks that apply to a run, calls them, and drops any that raises."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

from lightning_safe.check import Check
from lightning_safe.core import private, signatures
from lightning_safe.core.builtin import BuiltinCheck, EndEpoch, Event, StepEvent, TrainingCheck, overridden_events
from lightning_safe.core.facts import BaseFacts, Progress
from lightning_safe.core.frames import unwound, user_place
from lightning_safe.core.private import Private
from lightning_safe.core.reporting import Reporter, Unremarkable, must_arrive
from lightning_safe.findings import Finding, LightningSafeError, LightningSafeWarning, summarise

if TYPE_CHECKING:
    from lightning_safe.errors.failure import Failure

AnyCheck = Check[Any]
Found = TypeVar("Found", bound=AnyCheck)
_OURS = (LightningSafeError, LightningSafeWarning)
_STEP_EVENTS = frozenset(get_args(StepEvent))
_complete: set[tuple[type, type, str]] = set()


def _is_fit_only(cls: type[AnyCheck]) -> bool:
    return issubclass(cls, BuiltinCheck) and cls.fit_only


class Dispatcher:
    """Hands the events of one run to its checks, in their order, and counts its progress.

    Args:
        describe: Returns the facts as they are now.
        is_fit: Whether the run trains.
    """

    def __init__(
        self, classes: Iterable[type[AnyCheck]], describe: Callable[[], BaseFacts], report: Reporter, is_fit: bool
    ) -> None:
        self.progress = Progress()
        self._events = {cls: events_of(cls) for cls in classes if is_fit or not _is_fit_only(cls)}
        self._unbuilt = dict(self._events)
        self.describe, self._report = describe, report
        self._checks: dict[type[AnyCheck], AnyCheck] = {}  # By class, since a check of the user's may have no hash.
        self._listeners: dict[Event, list[tuple[AnyCheck, Any]]] = {}
        self._asleep: dict[type[AnyCheck], float] = {}
        self._next_waking = math.inf
        self._is_trial = False

    def build(self, event: Event | None = None) -> None:
        """Builds those that have a method for the event, or all that are left."""
        if not (due := [cls for cls, events in self._unbuilt.items() if event is None or event in events]):
            return
        run = self.describe()
        for cls in due:
            del self._unbuilt[cls]
            try:
                gone = lacking(cls, type(run), run.package)
                if gone is not None and cls.applies(run):
                    if gone:
                        self._report.unavailable(f"the check {cls.name}", gone)
                    else:
                        self._checks[cls] = cls(run)
            except BaseException as error:
                if must_arrive(error):
                    raise
                self._warn(cls, error)
        self._checks = {cls: self._checks[cls] for cls in self._events if cls in self._checks}
        self._listeners = {}

    def find(self, cls: type[Found]) -> Found | None:
        """Returns the run's check of this class, if it has been built and not dropped."""
        return cast(Found | None, self._checks.get(cls))

    def events(self) -> set[Event]:
        """Returns the events that some check has a method for."""
        return set[Event]().union(*map(self._events.__getitem__, self._checks))

    def listeners(self, event: Event) -> list[tuple[AnyCheck, Any]]:
        """Returns the checks that want this event now, each with its method."""
        if event not in self._listeners:
            asleep = self._asleep if event in _STEP_EVENTS else ()
            self._listeners[event] = [
                (check, getattr(check, event))
                for cls, check in self._checks.items()
                if event in self._events[cls] and cls not in asleep
                if not (self._is_trial and issubclass(cls, TrainingCheck))
            ]
        return self._listeners[event]

    def emit(self, event: Event, *args: Any) -> None:
        """Calls each listener of an event."""
        listeners = self._listeners.get(event)
        for check, method in self.listeners(event) if listeners is None else listeners:
            try:  # Not through `call`, as this runs in each step.
                if type(check) in self._checks:  # An earlier listener may have set off an event that dropped it.
                    method(*args)
            except BaseException as error:
                if not self.contain(check, error):
                    raise

    def begin_epoch(self) -> None:
        self.progress.epochs += not self._is_trial
        self.emit("on_epoch_start")

    def begin_update(self, optimizer: object) -> None:
        self.progress.updates[id(optimizer)] += not self._is_trial
        self.emit("before_update", optimizer)

    def end_batch(self, *_: object, **__: object) -> None:
        """Counts a batch, and wakes the checks that have slept until its end."""
        self.progress.batches = batches = self.progress.batches + (not self._is_trial)
        if batches >= self._next_waking:
            self._asleep = {cls: until for cls, until in self._asleep.items() if until > batches}
            self._next_waking, self._listeners = min(self._asleep.values(), default=math.inf), {}
        self.emit("on_batch_end")

    def sleep(self, check: AnyCheck, until: float) -> None:
        """Keeps the events of steps from a check until so many batches have ended."""
        was_asleep = self._asleep.pop(type(check), None) is not None
        if is_asleep := until > self.progress.batches:
            self._asleep[type(check)], self._next_waking = until, min(until, self._next_waking)
        if is_asleep != was_asleep:
            self._listeners = {}

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Keeps the events of the block from the checks of learning, and does not count its steps."""
        earlier, self._is_trial, self._listeners = self._is_trial, True, {}
        try:
            yield
        finally:
            self._is_trial, self._listeners = earlier, {}

    def call(self, check: AnyCheck, function: Callable[..., Any], *args: Any) -> Any:
        """Calls a function for a check, unless that check has been dropped."""
        try:
            return function(*args) if type(check) in self._checks else None
        except BaseException as error:
            if not self.contain(check, error):
                raise
        return None

    def contain(self, check: AnyCheck, error: BaseException) -> bool:
        """Drops a check for an error of its own. Returns False for an error that has to reach the program."""
        if must_arrive(error) or isinstance(error, EndEpoch):
            return False
        if type(check) in self._checks:
            self._drop(check, error)
        return True

    def explain(self, failure: "Failure") -> list[Finding]:
        """Returns the first of our own explanations, and all of the user's. Nothing here may replace the error."""
        with suppress(*_OURS):
            self.build("explain")
        ours: list[Finding] = []
        theirs: list[Finding] = []
        for check in [check for cls, check in self._checks.items() if "explain" in self._events[cls]]:
            found = ours if isinstance(check, BuiltinCheck) else theirs
            try:
                found += [] if found is ours and ours else self._report.wanted(check.explain(failure) or ())
            except BaseException as error:
                if not must_arrive(error):
                    with suppress(*_OURS):
                        self._drop(check, error)
        return ours + theirs

    def close(self, failed: bool) -> None:
        """Closes every check. One may still stop a run that has not failed."""
        stops = []
        while self._checks:
            _, check = self._checks.popitem()
            try:
                _close(check)
            except BaseException as error:
                if must_arrive(error):
                    stops.append(error)
                    continue
                with suppress(*_OURS):
                    self._warn(type(check), error)
        self._listeners, self._unbuilt, self._asleep = {}, {}, {}
        if stops and not failed:
            raise stops[0]

    def _drop(self, check: AnyCheck, error: BaseException) -> None:
        del self._checks[type(check)]
        self._listeners = {}
        with suppress(Exception):
            _close(check)
        self._warn(type(check), error)

    def _warn(self, cls: type[AnyCheck], error: BaseException) -> None:
        if not issubclass(cls, BuiltinCheck):
            place = user_place(unwound(error))
            self._report.unavailable(f"the check {cls.name}", f"{summarise(error)}, at {place}", "fix the check.")
        # A dead GPU will be reported by the next step.
        elif not isinstance(error, Unremarkable) and not signatures.is_from_gpu(error):
            self._report.unavailable(f"the check {cls.name}", summarise(error))


def events_of(cls: type[AnyCheck]) -> frozenset[Event]:
    """Returns the events that a class has methods of its own for."""
    return cls.events if issubclass(cls, BuiltinCheck) else overridden_events(cls, Check)


def lacking(cls: type[AnyCheck], facts: type[BaseFacts], package: str) -> str | None:
    """Says which name of a check has gone, if one has. Returns ``None`` if the host lacks one of its facts."""
    if (cls, facts, package) in _complete:
        return ""
    if issubclass(cls, BuiltinCheck) and not all(
        issubclass(facts, need) for need in cls.needs if isinstance(need, type)
    ):
        return None
    if not (gone := private.missing(names_needed(cls, facts), package)) and issubclass(cls, BuiltinCheck):
        _complete.add((cls, facts, package))
    return gone


def names_needed(cls: type[AnyCheck], facts: type[BaseFacts]) -> list[Private]:
    """Returns the private names that a check needs under a host: its own, and those behind its facts and events."""
    needs = cls.needs if issubclass(cls, BuiltinCheck) else ()
    keys = [*needs, *sorted(events_of(cls)), *([TrainingCheck] if issubclass(cls, TrainingCheck) else ())]
    return [name for key in keys for name in ((key,) if isinstance(key, Private) else facts.private.get(key, ()))]


def _close(check: AnyCheck) -> None:
    try:
        check.close()
    finally:
        if isinstance(check, BuiltinCheck) and "patches" in vars(check):
            check.patches.remove()
