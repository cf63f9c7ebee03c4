"""When an error ends a job, has one rank tell its cause, and has that rank speak last.

Every rank's exception carries the findings. This only decides who prints them, and only if the error is not caught.
"""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from lightning_safe.distributed.children import Children
from lightning_safe.distributed.session import Session

# A launcher stops every rank when one exits, so the others hold back for the one that speaks.
HOLD_BACK_SECONDS = 2.0


@dataclass(frozen=True)
class Part:
    """This rank's part in the end of a job.

    Attributes:
        speaks: It prints the findings.
        own_error: The error is its own, and not the echo of another rank's, so its traceback is worth printing.
        children: The processes that it started.
        external: The ranks were started by torchrun, SLURM or the like.
    """

    speaks: bool
    own_error: bool
    children: Children | None
    external: bool
    session: Session | None


class _Hook:
    def __init__(self, previous: Callable[..., Any]) -> None:
        self.previous = previous
        # An id, because a caught error must be free to release its tensors.
        self.error_id = 0
        self.part: Part | None = None

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        part = self.part if id(error) == self.error_id else None
        if part is None:
            self.previous(kind, error, traceback)
            return
        _tell_torchrun(error, traceback)
        if part.own_error and not part.speaks:
            error.__notes__ = [note for note in getattr(error, "__notes__", []) if "lightning-safe[" not in note]
            self.previous(kind, error, traceback)
        if part.session is not None:
            part.session.break_default_group()  # The others find out now, rather than when this process has ended.
        if part.children is not None:
            part.children.end_all(seconds=3)
        elif part.external:
            time.sleep(0.5 if part.speaks else HOLD_BACK_SECONDS)
        if part.speaks:
            self.previous(kind, error, traceback)


def if_uncaught(error: BaseException, part: Part) -> None:
    hook = sys.excepthook if isinstance(sys.excepthook, _Hook) else _Hook(sys.excepthook)
    hook.error_id, hook.part = id(error), part
    sys.excepthook = hook


def _tell_torchrun(error: BaseException, traceback: TracebackType | None) -> None:
    """torchrun ends with a summary, which shows the error only of a worker that has recorded it."""
    if "TORCHELASTIC_ERROR_FILE" not in os.environ:
        return
    from torch.distributed.elastic.multiprocessing.errors.handlers import get_error_handler

    try:
        raise error
    except BaseException:
        get_error_handler().record_exception(error)
    error.__traceback__ = traceback
