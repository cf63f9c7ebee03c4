"""Tries every rule that needs only the error's own traceback."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lightning_safe.diagnosis import devices, inputs, ranges
from lightning_safe.diagnosis.failure import Failure
from lightning_safe.diagnosis.prepared_state import prepared_state
from lightning_safe.findings import Finding


def find_cause(failure: Failure, loaders: Iterable[Any], unprepared: Iterable[object]) -> Finding | None:
    finding = (
        prepared_state(failure, unprepared)
        or ranges.out_of_range(failure)
        or ranges.sequence_too_long(failure)
        or inputs.linear_shape(failure)
        or inputs.float64_field(failure)
        or inputs.numpy_field(failure)
        or devices.tensor_on_cpu(failure)
        or devices.cuda_in_dataset(failure, loaders)
    )
    if finding is None:
        return None
    return replace(
        failure.locate(finding), evidence=finding.evidence or "confirmed by the arguments of the failing call."
    )
