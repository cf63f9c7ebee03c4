"""Tries every rule that needs only the error's own traceback, and the run's objects."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lightning_safe.errors import devices, inputs, ranges
from lightning_safe.errors.dead_workers import dead_worker, slow_worker
from lightning_safe.errors.empty_data import nothing_to_shuffle
from lightning_safe.errors.failure import Failure
from lightning_safe.errors.half_weights import half_weights
from lightning_safe.errors.in_place import in_place_change
from lightning_safe.errors.known_errors import removed_api
from lightning_safe.errors.lost_graph import loss_without_graph
from lightning_safe.errors.prepared_state import prepared_state
from lightning_safe.errors.sample_errors import bad_sample
from lightning_safe.errors.second_backward import second_backward
from lightning_safe.errors.step_results import wrong_result
from lightning_safe.errors.targets import loss_target
from lightning_safe.findings import Finding


def find_cause(
    failure: Failure,
    loaders: Sequence[Any],
    unprepared: Iterable[object],
    loop: str = "training",
    precision: str = "32-true",
) -> Finding | None:
    finding = (
        prepared_state(failure, unprepared)
        or devices.cuda_in_dataset(failure, loaders)
        or removed_api(failure)
        or dead_worker(failure)
        or slow_worker(failure)
        or bad_sample(failure)
        or nothing_to_shuffle(failure)
        or ranges.out_of_range(failure)
        or ranges.sequence_too_long(failure)
        or inputs.linear_shape(failure)
        or inputs.layer_shape(failure)
        or inputs.batch_of_one(failure, loaders)
        or inputs.float64_field(failure)
        or inputs.numpy_field(failure)
        or devices.tensor_on_cpu(failure)
        or devices.cpu_tensor_in_collective(failure)
        or half_weights(failure, precision)
        or loss_target(failure)
        or wrong_result(failure)
        or loss_without_graph(failure, loop)
        or in_place_change(failure)
        or second_backward(failure)
    )
    if finding is None:
        return None
    return replace(
        failure.locate(finding), evidence=finding.evidence or "confirmed by the arguments of the failing call."
    )
