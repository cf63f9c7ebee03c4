"""Finds the user's own line in a stack or a traceback, and keeps our wrappers out of the user's traceback."""

import ast
import functools
import inspect
import linecache
import os
import re
import signal
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from types import FrameType, MethodType, SimpleNamespace, TracebackType
from typing import Any, NamedTuple, cast

from lightning_safe.core.scoped import silenced_warnings

# The packages whose lines and classes are never the user's.
FRAMEWORKS = {
    "lightning",
    "lightning_fabric",
    "lightning_safe",
    "lightning_utilities",
    "pytorch_lightning",
    "torch",
    "torch_xla",
    "torchmetrics",
}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_MOST_KEPT = 2
_PASSING_ON = (
    "lightning_safe.core.patches",
    "lightning_safe.loop.internals",
    "lightning_safe.plugins.fabric_internals",
)


class Line(NamedTuple):
    """A frame and the line it was on, which the frame itself forgets as it unwinds."""

    frame: FrameType
    number: int

    @property
    def file(self) -> str:
        return self.frame.f_code.co_filename

    @property
    def function(self) -> str:
        return self.frame.f_code.co_name

    @property
    def module(self) -> str:
        return str(self.frame.f_globals.get("__name__"))

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number, self.frame.f_globals).strip()

    @property
    def installed(self) -> bool:
        """Whether the line is in an installed package."""
        if self.file.endswith((".pyx", ".pxd", ".pxi")):  # Cython gives the path that the package was built from.
            return True
        return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(self.file).parts)

    @property
    def in_framework(self) -> bool:
        """Whether the line is in the framework or in Python's standard library."""
        return is_framework(self.module) or (self.file.startswith(_STANDARD_LIBRARY) and not self.installed)

    def __str__(self) -> str:
        place = place_in_file(self.file, self.number)
        return place if self.function == "<module>" else f"{place} in {self.function}"

    def syntax(self) -> list[ast.AST]:
        """Returns every node of the file that this line is in; none if its source cannot be read.

        All callers get the same nodes, so they must not change them.
        """
        return list(_parse("".join(linecache.getlines(self.file, self.frame.f_globals))))


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> tuple[ast.AST, ...]:
    try:
        with silenced_warnings():  # Such as for a bad escape sequence, of which Python has warned already.
            return tuple(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return ()


def is_framework(module: str) -> bool:
    """Tells whether the module of this name belongs to Lightning, to torch or to this package."""
    return module.partition(".")[0] in FRAMEWORKS


def is_lightning(module: str) -> bool:
    """Tells whether the module of this name lies inside ``pytorch_lightning`` or ``lightning``."""
    return module.startswith(("pytorch_lightning.", "lightning."))


@functools.lru_cache(maxsize=1024)
def is_installed(module: str) -> bool:
    """Tells whether a module is part of Python, the framework or an installed package, and so not the user's own."""
    variables = vars(sys.modules[module]) if module in sys.modules else {}
    line = Line(detached(SimpleNamespace(co_filename=variables.get("__file__") or ""), variables), 0)
    return line.installed or line.in_framework or (not line.file and module != "__main__")


def place_in_file(file: str, number: int) -> str:
    """Returns "file:number", with the path relative to the working directory if the file is inside it.

    In a notebook it gives the cell in place of the file.
    """
    with suppress(AttributeError, KeyError, TypeError):
        return "{} {}:{}".format(*sys.modules["IPython"].get_ipython().compile.format_code_name(file), number)
    with suppress(OSError):  # The working directory may have been deleted.
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{number}"


def stack(frame: FrameType | None = None) -> list[Line]:
    """Returns the calls that lead to a frame (by default the caller's), innermost first."""
    return [Line(*step) for step in traceback.walk_stack(frame or inspect.currentframe())]


def unwound(error: BaseException) -> list[Line]:
    """Returns the calls that an error came through, innermost first."""
    return [Line(*step) for step in traceback.walk_tb(error.__traceback__)][::-1]


def recorded(frames: Iterable[dict[str, Any]]) -> list[Line]:
    """Makes lines of the calls that torch's flight recorder has kept. They are over, so they have no variables."""
    modules = [module for module in list(sys.modules.values()) if type(module) is type(sys)]
    names = {vars(module).get("__file__"): module.__name__ for module in modules}

    def frame(file: str, function: str) -> FrameType:
        return detached(SimpleNamespace(co_filename=file, co_name=function), {"__name__": names.get(file, "")})

    return [Line(frame(entry["filename"], entry["name"]), entry["line"]) for entry in frames]


def printed(text: str) -> list[Line]:
    """Returns the calls of a traceback that Python has printed, innermost first."""
    found = re.findall(r'(?m)^  File "(.+)", line (\d+), in (.+)$', text)
    calls = [{"filename": file, "line": int(number), "name": name} for file, number, name in reversed(found)]
    return recorded(calls) if calls else []


def dumped(text: str) -> list[Line]:
    """Returns the calls of a stack that faulthandler has written, innermost first."""
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', text)
    return recorded({"filename": file, "line": int(number), "name": name} for file, number, name in found)


def definition(function: Any) -> Line | None:
    """Returns the first line of a function or method, unless it is the framework's or is not written in Python."""
    if isinstance(function, MethodType | staticmethod | classmethod):
        function = function.__func__
    if not inspect.isfunction(function) or not inspect.isfunction(function := inspect.unwrap(function)):
        return None
    line = Line(detached(function.__code__, function.__globals__), function.__code__.co_firstlineno)
    return None if line.in_framework else line


def detached(code: object, variables: dict[str, Any]) -> FrameType:
    """Returns what stands for a frame, and holds none of its variables."""
    return cast(FrameType, SimpleNamespace(f_code=code, f_globals=variables, f_locals={}))


def user_line(lines: Iterable[Line]) -> Line | None:
    """Returns the innermost line of the user's own; failing that, of a package that is not the framework."""
    candidates = [line for line in lines if not line.in_framework]
    return next((line for line in candidates if not line.installed), next(iter(candidates), None))


def user_place(lines: Iterable[Line]) -> str:
    """Returns `user_line` as text, or "" if there is none."""
    return str(user_line(lines) or "")


def is_from_signal_handler(error: BaseException) -> bool:
    """Tells whether a signal handler raised the error.

    A handler runs in the middle of whatever code the signal finds, and its error is not that code's.
    """
    return bool(handled_signals(unwound(error)))


def handled_signals(lines: Iterable[Line]) -> list[int]:
    """Returns the signals whose handlers are among these calls."""
    codes = [line.frame.f_code for line in lines]
    numbers = []
    for number in signal.valid_signals():
        if callable(handler := signal.getsignal(number)):
            function = getattr(handler, "func", handler)
            code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
            if code is not None and code in codes:
                numbers.append(int(number))
    return numbers


def hide_our_frames(error: BaseException) -> None:
    """Takes our frames out of an error's traceback, and out of those of the errors behind it.

    The last two stay, to show a fault of ours, unless they only passed a call on.
    """
    seen, pending = set[int](), [error]
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            BaseException.with_traceback(current, _without_ours(current.__traceback__))
            pending += [cause for cause in (current.__cause__, current.__context__) if cause is not None]


def _without_ours(entry: TracebackType | None) -> TracebackType | None:
    """Links the entries anew, in place. Python cannot build one that has no line number, as after some signals."""
    entries = []
    while entry is not None:
        entries.append((entry, str(entry.tb_frame.f_globals.get("__name__"))))
        entry = entry.tb_next
    ours = [index for index, (_, module) in enumerate(entries) if module.startswith("lightning_safe.")]
    is_passing_on = not ours or entries[ours[-1]][1] in _PASSING_ON
    hidden = {index for index in ours if is_passing_on or index <= ours[-1] - _MOST_KEPT}
    first = None
    for kept in reversed([entry for index, (entry, _) in enumerate(entries) if index not in hidden]):
        if kept.tb_next is not first:
            kept.tb_next = first
        first = kept
    return first
