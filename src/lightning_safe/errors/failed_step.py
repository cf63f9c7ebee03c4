from collections.abc import Iterator

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.errors.failure import Failure
from lightning_safe.errors.known_errors import by_signature
from lightning_safe.errors.monitors import metric_not_logged
from lightning_safe.findings import Finding


class FailedStep(BuiltinCheck):
    """For an error that nothing else explains, says what `explain` knows of it, or else its line, stage and batch."""

    name = "failed-step"

    def explain(self, failure: Failure) -> Iterator[Finding]:
        run = self.run
        known = metric_not_logged(failure, run.logged_names(), run.validation_loaders(), run.evaluation()[1] > 0)
        if (known := known or by_signature(failure)) and run.report.wants(known.id):
            yield known
        elif run.group is None and (failure.in_step or run.world_size == 1):  # Otherwise `rank-failed` says where.
            # In the output of several ranks, the line must say which error it is about.
            subject = f"{failure.summary}, " if run.world_size > 1 else ""
            yield Finding("step-failed" if failure.in_step else "hook-failed", f"{subject}raised at {failure.where}")
