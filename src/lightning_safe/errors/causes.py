"""Explains an error in a run: by a rule if one fits, or else by its text or its place."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lightning_safe.core import loader_internals
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import DataFacts, HookFacts, MetricFacts, RankFacts
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding


def find_cause(
    failure: Failure,
    loaders: Sequence[Any],
    unprepared: Iterable[object],
    loop: str = "training",
    precision: str = "32-true",
) -> Finding | None:
    """Returns the finding of the first rule that fits the error. The rules are imported only now, to start faster."""
    from lightning_safe.errors import backward, devices, empty_loader, hooks, inputs, known_errors, loading, ranges

    finding = (
        hooks.prepared_state(failure, unprepared)
        or devices.cuda_in_dataset(failure, loaders)
        or known_errors.removed_api(failure)
        or loading.dead_worker(failure)
        or loading.slow_worker(failure)
        or loading.bad_sample(failure)
        or empty_loader.nothing_to_shuffle(failure)
        or ranges.out_of_range(failure)
        or ranges.sequence_too_long(failure)
        or inputs.linear_shape(failure)
        or inputs.layer_shape(failure)
        or inputs.batch_of_one(failure, loaders)
        or inputs.float64_field(failure)
        or inputs.numpy_field(failure)
        or devices.tensor_on_cpu(failure)
        or devices.cpu_tensor_in_collective(failure)
        or inputs.half_weights(failure, precision)
        or inputs.loss_target(failure)
        or hooks.wrong_result(failure)
        or backward.loss_without_graph(failure, loop)
        or backward.in_place_change(failure)
        or backward.second_backward(failure)
    )
    if finding is None:
        return None
    return replace(
        failure.locate(finding), evidence=finding.evidence or "confirmed by the arguments of the failing call."
    )


class ErrorCause(BuiltinCheck):
    """After an error, looks for its cause in the traceback's values, the batch's samples and the step's code."""

    name = "error-cause"
    needs = (DataFacts, HookFacts, *loader_internals.NAMES)

    def explain(self, failure: Failure) -> Iterable[Finding]:
        run = self.run
        return filter(None, [find_cause(failure, run.loaders(), run.unprepared(), run.position().loop, run.precision)])


class FailedStep(BuiltinCheck):
    """For an error that nothing else explains, says what `explain` knows of it, or else its line, stage and batch."""

    name = "failed-step"
    needs = (DataFacts, MetricFacts, RankFacts)

    def explain(self, failure: Failure) -> Iterator[Finding]:
        from lightning_safe.errors.hooks import metric_not_logged
        from lightning_safe.errors.known_errors import by_signature

        run = self.run
        known = metric_not_logged(failure, run.logged_names(), run.validation_loaders(), run.evaluation()[1] > 0)
        if (known := known or by_signature(failure)) and run.report.wants(known.id):
            yield known
        elif run.group is None and (failure.in_step or run.world_size == 1):  # Otherwise `rank-failed` says where.
            # In the output of several ranks, the line must say which error it is about.
            subject = f"{failure.summary}, " if run.world_size > 1 else ""
            yield Finding("step-failed" if failure.in_step else "hook-failed", f"{subject}raised at {failure.where}")


class SampleIndices(BuiltinCheck):
    """Keeps the indices that the loaders have last drawn, so that a finding can name the sample."""

    name = "sample-indices"
    needs = loader_internals.NAMES

    def on_connected(self) -> None:
        """Starts recording before the set-up, since ``estimated_stepping_batches`` makes the first iterator there."""
        self.patches.enter(loader_internals.recording_indices())
