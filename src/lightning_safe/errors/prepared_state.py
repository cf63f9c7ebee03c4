"""State assigned in ``prepare_data``, which runs in one process only, and read in another."""

import dis
import inspect
from collections.abc import Iterable

from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding


def prepared_state(failure: Failure, unprepared: Iterable[object]) -> Finding | None:
    """``unprepared`` are the module and the data module whose ``prepare_data`` this rank has not run."""
    for owner in unprepared:
        assigned = _assigned_by(type(owner), "prepare_data", set())
        missing = getattr(failure.error, "name", None) if isinstance(failure.error, AttributeError) else None
        # nn.Module raises its own AttributeError, which has no `name` on some Python versions.
        for name in sorted(assigned):
            if not hasattr(owner, name) and (name == missing or f"no attribute {name!r}" in str(failure.error)):
                return _finding(
                    owner, name, "confirmed: this rank did not run prepare_data, and has no such attribute."
                )
        if "NoneType" in str(failure.error):
            read = _read_by(failure, owner)
            for name in sorted(assigned & read):
                if vars(owner).get(name, ...) is None:
                    return _finding(owner, name, "likely: this rank did not run prepare_data, and it is still None.")
    return None


def _assigned_by(cls: type, method: str, visited: set[str]) -> set[str]:
    """The attributes that a method assigns, itself or through the methods that it calls."""
    function = inspect.getattr_static(cls, method, None)
    if method in visited or not inspect.isfunction(function):
        return set()
    visited.add(method)
    code = inspect.unwrap(function).__code__
    stored = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    return stored.union(*(_assigned_by(cls, name, visited) for name in code.co_names))


def _read_by(failure: Failure, owner: object) -> set[str]:
    """A None travels before it fails, so the hooks that hand data on count as readers too."""
    hooks = [name for name in dir(type(owner)) if name == "setup" or name.endswith("_dataloader")]
    codes = [line.frame.f_code for line in failure.lines if not line.in_framework]
    codes += [code for hook in hooks if (code := getattr(getattr(type(owner), hook), "__code__", None))]
    return {name for code in codes for name in code.co_names}


def _finding(owner: object, name: str, evidence: str) -> Finding:
    return Finding(
        "state-in-prepare-data",
        f"{type(owner).__name__}.{name} is assigned in prepare_data, which runs in one process only.",
        evidence=evidence,
        fix=f"assign self.{name} in setup, which runs on every rank; keep prepare_data for writing files.",
    )
