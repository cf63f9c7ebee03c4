"""Says in a run what `explain` would say of the error's text, less the causes that the run rules out."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor, nn

from lightning_safe.batches.shapes import is_array
from lightning_safe.core import catalogue, signatures
from lightning_safe.core.frames import definition, user_line
from lightning_safe.errors.failure import Failure
from lightning_safe.errors.model import inspect_model
from lightning_safe.findings import Finding
from lightning_safe.migration.changes import change_in
from lightning_safe.migration.uncaught import lightning_classes

_NOT_FINITE = re.compile(r"\b(nans?|infs?|infinit\w+|non-?finite|diverged|loss scale)\b", re.IGNORECASE)


def removed_api(failure: Failure) -> Finding | None:
    """Explains an error about a name that Lightning 1.x had."""
    if (change := change_in(failure.summary, lightning_classes(failure.error))) is None or _is_of_a_namesake(failure):
        return None
    # Lightning refuses an old hook without calling it.
    hook = {"hooks": change.name, "signatures": change.owner.rpartition(".")[2]}.get(change.kind, "")
    is_of_model = not user_line(failure.lines) and change.owner.startswith("LightningModule")
    line = definition(getattr(type(failure.model), hook, None)) if is_of_model else None
    return change.finding(failure.at(line), "likely: the error names it, and it was there in Lightning 1.x.")


def _is_of_a_namesake(failure: Failure) -> bool:
    """Tells whether a method that refused an argument is of a class that only shares a name with one of Lightning's."""
    call = re.search(r"(<locals>\.)?(\w+)\.(\w+)\(\) got an unexpected keyword", failure.summary)
    if call is None or not failure.lines:
        return False
    is_local, name, method = call.groups()
    frame = failure.lines[0].frame
    values = [*frame.f_locals.values(), *frame.f_globals.values(), *vars(failure.model).values()]
    values += [vars(value).get(name) for value in values if type(value) is ModuleType]
    classes = {value if issubclass(type(value), type) else type(value) for value in values}
    named = (base for cls in classes for base in cls.__mro__ if base.__name__ == name)
    return bool(is_local) or any(definition(vars(base).get(method)) for base in named)


def by_signature(failure: Failure) -> Finding | None:
    """Returns the likeliest cause of the error's text that this run does not rule out, with the others as details."""
    recognised = signatures.recognise(signatures.text_of(failure.error))
    # The other roles are for errors whose own text says all, or that only point at another.
    telling = [signature for signature in recognised if signature.role <= signatures.Role.VICTIM]
    for signature in sorted(telling, key=lambda signature: signature.role):
        if causes := [(cause, tell) for cause, tell in signature.causes if _POSSIBLE.get(cause, bool)(failure)]:
            (cause, tell), *others = causes
            entry = catalogue.entries()[cause]
            return Finding(
                cause,
                entry.cause,
                where=failure.where,
                evidence="likely, from the error's text." + f" It is this one if {tell}." * bool(others),
                fix=entry.fix,
                details=tuple(f"or {other}, if {how}" for other, how in others),
            )
    return None


def with_known_cause(finding: Finding, failure: Failure) -> Finding:
    """Adds the likely cause to a finding that says where the error came from, and not why."""
    if (known := by_signature(failure)) is None or known.id == finding.id:
        return finding
    return replace(finding, details=(*finding.details, f"likely {known.id}: {known.message} {known.fix}"))


def _is_in_embedding(failure: Failure) -> bool:
    """Tells whether an embedding may have raised. A GPU reports late, so there the traceback rules nothing out."""
    if any("embedding" in line.function for line in failure.lines):
        return True
    is_late = "CUDA" in str(failure.error) or "HIP" in str(failure.error)
    return is_late and any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in failure.model.modules())


def _is_in_loader(failure: Failure) -> bool:
    return not failure.in_step or any(line.module.startswith("torch.utils.data") for line in failure.lines)


def _model_shows(finding_id: str) -> Callable[[Failure], bool]:
    return lambda failure: any(finding.id == finding_id for finding in inspect_model(failure.model))


def _may_have_float64(failure: Failure) -> bool:
    held = [*(item for _, item in failure.fields), *(v for line in failure.lines for v in line.frame.f_locals.values())]
    return any(isinstance(item, Tensor) and item.dtype == torch.float64 for item in held)


def _may_be_non_finite(failure: Failure) -> bool:
    """Tells whether the error may be about a NaN or an infinity.

    Where the error prints the values that it refused, only those count. A GPU's error prints none.
    """
    values = str(failure.error).rpartition("found invalid values")[2]
    return bool(_NOT_FINITE.search(values)) or signatures.is_from_gpu(failure.error)


# For a cause that a run can rule out, whether it is still possible.
_POSSIBLE: dict[str, Callable[[Failure], bool]] = {
    "token-out-of-range": _is_in_embedding,
    "position-out-of-range": _is_in_embedding,
    "sample-shapes": _is_in_loader,
    "sample-type": _is_in_loader,
    "non-finite-loss": _may_be_non_finite,
    **dict.fromkeys(
        ("removed-api", "legacy-argument", "removed-argument", "unknown-argument"),
        lambda failure: not _is_of_a_namesake(failure),
    ),
    "float64-batch": _may_have_float64,
    "numpy-batch": lambda failure: "ndarray" in str(failure.error) and any(is_array(v) for _, v in failure.fields),
    "unregistered-module": _model_shows("unregistered-module"),
    "data-parallel-inside": _model_shows("data-parallel-inside"),
    "mixed-imports": lambda _: "lightning.pytorch" in sys.modules,
    "inference-tensor": lambda failure: "nference" in str(failure.error),
    "nccl-setup": lambda failure: "nccl" in str(failure.error).lower(),
    # Their own checks have looked, and would have spoken.
    "deadlock": lambda failure: not re.search("(?i)timed out|timeout|monitoredBarrier", str(failure.error)),
    "gloo-loopback": lambda _: False,
    "uneven-batches": lambda _: False,
    "stall": lambda _: False,
    "state-in-prepare-data": lambda _: False,
    "metric-on-rank-zero": lambda _: False,
}
