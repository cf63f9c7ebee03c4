"""Gives the replacement for a removed import, attribute or keyword that fails outside any run."""

import atexit
import functools
import re
import sys
from contextlib import suppress
from typing import Any

from lightning_safe.core.frames import Line, is_lightning, unwound, user_line
from lightning_safe.core.reporting import Reporter
from lightning_safe.findings import Finding
from lightning_safe.migration.changes import change_in

_MOST_CAUSES = 10


@functools.cache
def watch() -> None:
    """Explains an uncaught error once it is printed, at exit or after a cell, so ``sys.excepthook`` is left alone."""
    atexit.register(lambda: _tell(getattr(sys, "last_value", None)))
    with suppress(AttributeError, KeyError):
        events = sys.modules["IPython"].get_ipython().events
        events.register("post_run_cell", lambda result: _tell(getattr(result, "error_in_exec", None)))


def _tell(error: BaseException | None) -> None:
    with suppress(Exception):  # The stream may be closed.
        for finding in Reporter().wanted(filter(None, [removed_api(error)] if error is not None else [])):
            print(finding, file=sys.stderr)


def removed_api(error: BaseException) -> Finding | None:
    """Finds the removal behind an error or one that it was raised from, unless a finding of ours has explained it."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None or "lightning-safe[" in " ".join([str(cause), *map(str, getattr(cause, "__notes__", ()))]):
            break
        line = user_line(unwound(cause))
        change = change_in(str(cause), lightning_classes(cause))
        if change and not (change.kind in ("keywords", "assignments") and _is_namesake(str(cause), line)):
            return change.finding(where=str(line or ""))
        cause = cause.__cause__
    return None


def _names_in_lightning(cls: type) -> list[str]:
    return [base.__name__ for base in cls.__mro__ if is_lightning(base.__module__)]


def lightning_classes(error: BaseException) -> list[str] | None:
    """Names the classes of Lightning's behind an object that lacks an attribute; ``None`` if only the text is known."""
    if not isinstance(error, AttributeError) or (error.obj is None and error.name is None):
        return None
    return _names_in_lightning(error.obj if isinstance(error.obj, type) else type(error.obj))


def _is_namesake(text: str, line: Line | None) -> bool:
    """Tells whether the class in the error is another library's.

    Keras has a ModelCheckpoint too, and transformers a Trainer, and Python names only the class.
    """
    match = re.match(r"(\w+)\.\w+\(\)|property '\w+' of '(\w+)'", text)
    if line is None or match is None:
        return False
    name = match[1] or match[2]
    scope: dict[str, Any] = {**line.frame.f_globals, **line.frame.f_locals}
    values = [scope.get(name), *(scope.get(word) for word in re.findall(r"\w+", line.source))]
    classes = [value if isinstance(value, type) else type(value) for value in values]
    named = [cls for cls in classes if cls.__name__ == name]
    return bool(named) and not any(map(_names_in_lightning, named))
