"""Says when a check may stop waiting for what a program could still begin on purpose."""

import math

from lightning_safe.core.facts import BuiltinRun

# A run of fewer batches only shows that the code runs.
FEWEST_BATCHES = 4
LONGEST_TRY_OUT = 1000
LONGEST_WARM_UP = 10_000


def is_conclusive(run: BuiltinRun, batches: int) -> bool:
    """Tells whether the run's end shows that nothing more was to come. A short run may have been cut off early.

    A short one may have been cut off before that.
    """
    return batches >= LONGEST_TRY_OUT or not run.is_cut_short()


def is_overdue(run: BuiltinRun, batches: int) -> bool:
    """Tells whether ``batches`` is longer than a warm-up, and half of the run is over.

    Until then only its end can tell.
    """
    if batches < LONGEST_WARM_UP:
        return False
    length, at = run.length(), run.position()
    is_endless = math.isinf(length.epochs) and math.isinf(length.steps)
    return is_endless or 2 * at.epoch >= length.epochs or 2 * at.step >= length.steps
