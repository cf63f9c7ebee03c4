"""When an error ends a job, has one rank tell its cause, and has that rank print last.

Every rank's exception carries the findings. This only decides who prints them, and only if the error is not caught.
"""

import os
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch.distributed as dist

from lightning_safe.distributed import hang_findings, timeouts
from lightning_safe.distributed.children import Children
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.store import Ending
from lightning_safe.distributed.waiting import wait_until, within
from lightning_safe.findings import summarise

_PLAN = "_lightning_safe_plan"


@dataclass(frozen=True)
class ExitPlan:
    """Says what this rank does if its error ends the job. It is kept on the error, and does not survive pickling.

    Attributes:
        reports: It prints the findings.
        own_error: The error is its own, and not the echo of another rank's, so its traceback is worth printing.
        children: The processes that it started.
        external: The ranks were started by torchrun, SLURM or the like.
    """

    ending: Ending
    reports: bool
    own_error: bool
    children: Children | None
    external: bool
    group: GroupState | None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Hook:
    """Stands in for ``sys.excepthook``, and carries out the plan of an error that has ended the script."""

    def __init__(self, previous: Callable[..., Any]) -> None:
        self.previous = previous
        self.errors = 0

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        plan = vars(error).get(_PLAN)
        # Only the interpreter sets `last_value`. A script may call the hook to log an error that it has caught.
        if plan is None or getattr(sys, "last_value", None) is not error:
            self.previous(kind, error, traceback)
            return
        _tell_torchrun(error, traceback)
        if plan.own_error and not plan.reports:
            error.__notes__ = [note for note in getattr(error, "__notes__", []) if "lightning-safe[" not in note]
            self.previous(kind, error, traceback)
        if plan.group is not None and plan.group.is_current:
            # The others find out now, and destroy_process_group will not wait for ranks that wait for this one.
            plan.group.abort(plan.ending)
        if plan.children is not None:
            plan.children.end_all(timeouts.CHILDREN_PRINT)
        elif plan.external:
            time.sleep(timeouts.FAIL_TOO if plan.reports else timeouts.HOLD_BACK)
        if plan.reports:
            _add_other_errors(error, plan)
            self.previous(kind, error, traceback)
        if plan.external and (group := plan.group) is not None and "TORCHELASTIC_RUN_ID" not in os.environ:
            within(timeouts.LINGER, lambda: _keep_store_open(group))

    def forget_one(self) -> None:
        self.errors -= 1
        if not self.errors and sys.excepthook is self:
            sys.excepthook = self.previous


def if_uncaught(error: BaseException, plan: ExitPlan) -> None:
    """Has the plan carried out if nothing catches the error. The hook stays for as long as the error exists."""
    hook = sys.excepthook if isinstance(sys.excepthook, _Hook) else _Hook(sys.excepthook)
    hook.errors += 1
    vars(error)[_PLAN] = plan
    weakref.finalize(plan, hook.forget_one)
    sys.excepthook = hook


def show(error: BaseException, hook: Callable[..., Any]) -> None:
    """Carries out the plan of an error that nothing has caught, if it has one. The hook prints it."""
    sys.last_value = error
    _Hook(hook)(type(error), error, error.__traceback__)


def has_plan(error: BaseException) -> bool:
    return _PLAN in vars(error)


def _add_other_errors(error: BaseException, plan: ExitPlan) -> None:
    """Adds a note with the other ranks' errors.

    A rank that is ended before it can print its own error has at least posted it.
    """
    if (group := plan.group) is None:
        return
    told = "\n".join([summarise(error), str(error), *getattr(error, "__notes__", ())])
    errors = within(timeouts.POST, lambda: group.connect().errors()) or {}
    if others := {rank: text for rank, text in errors.items() if text not in told and rank != plan.ending.raised_on}:
        error.add_note(hang_findings.other_errors(others))


def _keep_store_open(group: GroupState) -> None:
    """Holds rank 0 until all ranks know the cause. The store goes with it, and late ranks would never learn."""
    if group.is_current and dist.get_rank() == 0:
        wait_until(group.connect().all_have_heard, timeouts.LINGER - 0.5)


def _tell_torchrun(error: BaseException, traceback: TracebackType | None) -> None:
    """Records the error for torchrun.

    torchrun ends with a summary, which shows the error only of a worker that has recorded it.
    """
    if "TORCHELASTIC_ERROR_FILE" not in os.environ:
        return
    from torch.distributed.elastic.multiprocessing.errors.handlers import get_error_handler

    try:
        raise error
    except BaseException:
        get_error_handler().record_exception(error)
    error.__traceback__ = traceback
