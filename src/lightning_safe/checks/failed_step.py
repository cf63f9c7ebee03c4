from collections.abc import Iterator

from lightning_safe.checks.base import BuiltinCheck, BuiltinRun
from lightning_safe.diagnosis.failure import Failure
from lightning_safe.findings import Finding, summarise


class FailedStep(BuiltinCheck):
    """Adds the line, epoch and batch to a step's error that nothing else explains."""

    name = "failed-step"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is None  # Otherwise `rank-failed` says where.

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if failure.in_step:
            yield Finding("step-failed", f"a step raised {summarise(failure.error)}", where=failure.where)
