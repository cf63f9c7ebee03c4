"""A callback or a scheduler that monitors a name which has not been logged."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from lightning_safe.errors import empty_data
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_MONITORED = re.compile(r"conditioned on metric `?(.+?)`? which is not available|monitor='(.+?)'")


def metric_not_logged(
    failure: Failure, logged: Sequence[str], validation_loaders: Sequence[Any], has_validated: bool
) -> Finding | None:
    if "metric-not-logged" not in failure.suspects or not (quoted := _MONITORED.search(str(failure.error))):
        return None
    name = quoted[1] or quoted[2]
    details: tuple[str, ...] = ()
    so_far = f"only {listed([repr(key) for key in logged])}" if logged else "nothing"
    message = f"{name!r} is monitored, but {so_far} has been logged by now."
    longer = [key for key in logged if key.startswith(name)]
    nearest = longer or difflib.get_close_matches(name, logged, n=1, cutoff=0.8)
    if not has_validated and "val" in name.lower() and not nearest:
        message = f"{name!r} is monitored, but no validation batch has run, and {so_far} has been logged."
        empty = [empty_data.empty_loader(one, "validation") for one in validation_loaders if empty_data.is_empty(one)]
        details = tuple(finding.message for finding in empty[:1])
        fix = (
            "give the validation loader some batches."
            if empty
            else "give fit a validation loader and the module a validation_step. If validation runs only now and then, "
            "set the scheduler's 'frequency' to check_val_every_n_epoch, or monitor a training metric."
        )
    elif nearest:
        fix = f"monitor {nearest[0]!r}, or log the value under the name {name!r}."
    else:
        fix = f"monitor one of those, or call self.log({name!r}, value); a value that a step returns is not logged."
    return Finding(
        "metric-not-logged", message, failure.where, "confirmed by the names that this rank has logged.", fix, details
    )
