"""Tries every rule that needs only the error's own traceback."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lightning_safe.diagnosis import devices, inputs, ranges
from lightning_safe.diagnosis.prepared_state import prepared_state
from lightning_safe.diagnosis.scene import Scene
from lightning_safe.findings import Finding


def find_cause(scene: Scene, loaders: Iterable[Any], unprepared: Iterable[object]) -> Finding | None:
    finding = (
        prepared_state(scene, unprepared)
        or ranges.out_of_range(scene)
        or ranges.sequence_too_long(scene)
        or inputs.linear_shape(scene)
        or inputs.float64_field(scene)
        or inputs.numpy_field(scene)
        or devices.tensor_on_cpu(scene)
        or devices.cuda_in_dataset(scene, loaders)
    )
    if finding is None:
        return None
    return replace(
        scene.locate(finding), evidence=finding.evidence or "confirmed by the arguments of the failing call."
    )
