"""Shows a finding on the terminal, and hands it to the program's log files."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any, Literal

from lightning_safe.core.frames import stack, user_line
from lightning_safe.findings import Finding, LightningSafeWarning

Route = Literal["nowhere", "terminal", "warnings"]
# A log file that gets Lightning's messages is meant for ours too.
_LIGHTNING = ("pytorch_lightning", "lightning.pytorch")


def route(finding: Finding, place: tuple[str, int] = ("lightning_safe", 0)) -> Route:
    """Says where a warning goes under the program's filters.

    A filter that ignores all warnings was not written with us in mind. Only one that names our category or the text is.
    """
    is_ignored = False
    for action, text, category, module, number in list(getattr(warnings, "_get_filters", lambda: warnings.filters)()):
        is_here = number in (0, place[1]) and _matches(module, place[0].removesuffix(".py"))
        if not (is_here and issubclass(LightningSafeWarning, category) and _matches(text, str(finding))):
            continue
        if action == "error" and not is_ignored:
            return "warnings"
        if action != "ignore":
            break
        if category is LightningSafeWarning or (text and not re.match(text.pattern, "any other text")):
            return "nowhere"
        is_ignored = True
    return "warnings" if _is_intercepted() and not is_ignored else "terminal"


def _matches(pattern: Any, text: str) -> bool:
    """Reads one field of a filter. Python's own filters have a plain string there."""
    return pattern is None or (pattern == text if isinstance(pattern, str) else bool(pattern.match(text)))


def _is_intercepted() -> bool:
    """Tells whether the program records warnings, as ``catch_warnings`` can, or shows them by a function of its own."""
    functions = warnings.showwarning, getattr(warnings, "_showwarnmsg_impl", None)
    is_pythons = all(getattr(each, "__module__", "") in ("warnings", "_py_warnings", "logging") for each in functions)
    context = getattr(warnings, "_get_context", lambda: None)()  # From Python 3.14 on.
    return not is_pythons or getattr(context, "log", None) is not None


def warn(finding: Finding) -> None:
    """Prints a finding, unless the program wants it as a warning: to raise it, record it or show it in its own way."""
    line = user_line(stack())
    place = (line.file, line.number) if line else ("lightning_safe", 0)
    if (way := route(finding, place)) == "warnings":
        warnings.warn_explicit(LightningSafeWarning(finding), LightningSafeWarning, *place)
    elif way == "terminal":
        write(str(finding))


def write(text: str) -> None:
    """Prints to stderr from the start of a line, with tqdm's bars out of the way."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # The stream may be closed or absent. A thread that hangs may hold tqdm's lock.
    with suppress(Exception), bars.external_write_mode(nolock=True) if bars else nullcontext():
        sys.stderr.write(f"\n{text}\n")
        sys.stderr.flush()


def log(finding: Finding, level: int) -> bool:
    """Hands a finding to each of the program's handlers that does not write to the terminal. Tells if there was one."""
    # Got only now, since configuring logging from a dict turns off the loggers that exist by then.
    is_captured = getattr(warnings.showwarning, "__module__", "") == "logging"
    logger = logging.getLogger("py.warnings" if is_captured else "lightning_safe.findings")
    if not logger.isEnabledFor(level) or (level < logging.ERROR and route(finding) == "nowhere"):
        return False
    found = (handler for each in (logger, *map(logging.getLogger, _LIGHTNING)) for handler in _handlers(each))
    handlers = [handler for handler in dict.fromkeys(found) if level >= handler.level and not _is_console(handler)]
    if handlers and logger.filter(record := logger.makeRecord(logger.name, level, __file__, 0, str(finding), (), None)):
        for handler in handlers:
            with suppress(Exception):  # A handler that cannot open its file raises.
                handler.handle(record)
    return bool(handlers)


def _handlers(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger is not None:
        yield from (handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler))
        logger = logger.parent if logger.propagate else None


def _is_console(handler: logging.Handler) -> bool:
    """Knows the standard library's handler, absl's, rich's, and those that write through tqdm."""
    if "tqdm" in type(handler).__name__.lower():
        return True
    stream = getattr(getattr(handler, "python_handler", handler), "stream", None)
    stream = getattr(getattr(handler, "console", None), "file", stream)
    return any(stream is console for console in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if console)
