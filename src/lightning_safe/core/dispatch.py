"""Builds the checks that apply to a run, calls them, and drops any that raises."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any

from lightning_safe.check import Check, Run
from lightning_safe.core import signatures
from lightning_safe.core.builtin import BuiltinCheck, EndEpoch
from lightning_safe.core.frames import unwound, user_place
from lightning_safe.core.reporting import Reporter, must_arrive
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, LightningSafeError, LightningSafeWarning, summarise

_OURS = (LightningSafeError, LightningSafeWarning)


class Dispatcher:
    def __init__(self, classes: Iterable[type[Check[Any]]], describe: Callable[[], Run], report: Reporter) -> None:
        self._unbuilt = list(classes)
        self._order = {cls: index for index, cls in enumerate(self._unbuilt)}
        self._describe = describe
        self._report = report
        self._checks: list[Check[Any]] = []
        self._listeners: dict[str, list[Any]] = {}
        self._muted: tuple[type, ...] = ()

    def build(self, event: str | None = None) -> None:
        """Builds those that have a method for the event, or all that are left."""
        due = [cls for cls in self._unbuilt if event is None or _listens(cls, event)]
        self._unbuilt = [cls for cls in self._unbuilt if cls not in due]
        run = self._describe()
        for cls in due:
            try:
                if cls.applies(run):
                    self._checks.append(cls(run))
            except BaseException as error:
                if must_arrive(error):
                    raise
                self._warn(cls, error)
        self._checks.sort(key=lambda check: self._order[type(check)])
        self._listeners = {}

    def listeners(self, event: str) -> list[Any]:
        if event not in self._listeners:
            checks = [check for check in self._checks if not isinstance(check, self._muted)]
            self._listeners[event] = [_bound(check, event) for check in checks if _listens(type(check), event)]
        return self._listeners[event]

    @contextmanager
    def muting(self, kind: type) -> Iterator[None]:
        self._muted, self._listeners = (kind,), {}
        try:
            yield
        finally:
            self._muted, self._listeners = (), {}

    def emit(self, event: str, *args: Any) -> None:
        listeners = self._listeners
        for method in listeners.get(event) or self.listeners(event):
            if listeners is not self._listeners and method.__self__ not in self._checks:
                continue  # Dropped in an event that an earlier listener set off.
            try:  # Not through `call`, as this runs twenty times in each step.
                method(*args)
            except BaseException as error:
                if not self._is_contained(method.__self__, error):
                    raise

    def call(self, method: Any, *args: Any) -> Any:
        """Calls a method of a check, unless that check has been dropped."""
        if method.__self__ in self._checks:
            try:
                return method(*args)
            except BaseException as error:
                if not self._is_contained(method.__self__, error):
                    raise
        return None

    def explain(self, failure: Failure) -> list[Finding]:
        """The first of our own explanations, and all of the user's. Nothing here may replace the error."""
        with suppress(*_OURS):
            self.build("explain")
        ours: list[Finding] = []
        theirs: list[Finding] = []
        for check in [check for check in self._checks if _listens(type(check), "explain")]:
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
            check = self._checks.pop()
            try:
                check.close()
            except BaseException as error:
                if must_arrive(error):
                    stops.append(error)
                    continue
                with suppress(*_OURS):
                    self._warn(type(check), error)
        self._listeners, self._unbuilt = {}, []
        if stops and not failed:
            raise stops[0]

    def _is_contained(self, check: Check[Any], error: BaseException) -> bool:
        if must_arrive(error) or isinstance(error, EndEpoch):
            return False
        if check in self._checks:
            self._drop(check, error)
        return True

    def _drop(self, check: Check[Any], error: BaseException) -> None:
        self._checks.remove(check)
        self._listeners = {}
        with suppress(Exception):
            check.close()
        self._warn(type(check), error)

    def _warn(self, cls: type[Check[Any]], error: BaseException) -> None:
        if not issubclass(cls, BuiltinCheck):
            place = user_place(unwound(error))
            self._report.unavailable(f"the check {cls.name}", f"{summarise(error)}, at {place}", "fix the check.")
        # A store that has gone with a finished rank 0 is no news, and a dead GPU will be reported by the next step.
        elif not isinstance(error, StoreLost) and not signatures.is_from_gpu(error):
            self._report.unavailable(f"the check {cls.name}", summarise(error))


def _listens(cls: type[Check[Any]], event: str) -> bool:
    base = BuiltinCheck if issubclass(cls, BuiltinCheck) else Check
    return hasattr(base, event) and getattr(cls, event) is not getattr(base, event)


def _bound(check: Check[Any], event: str) -> MethodType:
    """`Dispatcher.call` finds a check through its method, which a static method or a mock would not allow."""
    method = getattr(check, event)
    return method if getattr(method, "__self__", None) is check else MethodType(lambda _, *args: method(*args), check)
