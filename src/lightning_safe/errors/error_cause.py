from collections.abc import Iterable

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.errors.causes import find_cause
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding


class ErrorCause(BuiltinCheck):
    """After an error, looks for its cause in the traceback's values, the batch's samples and the step's code."""

    name = "error-cause"

    def explain(self, failure: Failure) -> Iterable[Finding]:
        run = self.run
        return filter(None, [find_cause(failure, run.loaders(), run.unprepared(), run.position().loop, run.precision)])
