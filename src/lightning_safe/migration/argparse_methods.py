"""Under ``lightning-safe run``, gives the stock Trainer 1.x's methods for argparse."""

import ast
import dis
import inspect
import re
from collections.abc import Callable
from types import MethodType
from typing import Any

from lightning_safe.core.frames import Line, stack
from lightning_safe.migration.command_line import add_argparse_args, from_argparse_args, parse_argparser

# A longer block under a handler of every error is the whole program, and no test of the version.
_LONGEST_ATTEMPT = 3


class _OnlyWhenWrittenOut:
    """A class method that ``hasattr`` and ``try`` do not find, since that is how a healthy script tells 1.x from 2."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, instance: object, owner: type) -> MethodType:
        name, frame = self.function.__name__, inspect.currentframe()
        if frame and (caller := frame.f_back):
            *_, step = (step for step in dis.get_instructions(caller.f_code) if step.offset <= caller.f_lasti)
            if step.opname.startswith("LOAD_") and step.argval == name and not any(map(_has_fallback, stack(caller))):
                return MethodType(self.function, owner)
        raise AttributeError(f"type object {owner.__name__!r} has no attribute {name!r}")


def _has_fallback(line: Line) -> bool:
    """The line is in a block that goes on after an AttributeError."""
    for node in () if line.in_framework else line.syntax():
        if isinstance(node, ast.Try):
            caught = [handler.type for handler in node.handlers if not isinstance(handler.body[-1], ast.Raise)]
        elif isinstance(node, ast.With):
            caught = [item.context_expr for item in node.items if "suppress(" in ast.unparse(item.context_expr)]
        else:
            continue
        if node.body[0].lineno <= line.number <= (node.body[-1].end_lineno or 0):
            names = {word for each in caught for word in re.findall(r"\w+", ast.unparse(each) if each else "Exception")}
            is_attempt = len(node.body) <= _LONGEST_ATTEMPT and "_argparse" in ast.unparse(node)
            if "AttributeError" in names or (is_attempt and not names.isdisjoint({"Exception", "BaseException"})):
                return True
    return False


def add_to(trainer_class: type) -> None:
    for function in (add_argparse_args, from_argparse_args, parse_argparser):
        if not hasattr(trainer_class, function.__name__):
            setattr(trainer_class, function.__name__, _OnlyWhenWrittenOut(function))
