"""Looks at the user's objects and functions without running them, also where their source is not at hand."""

import dis
import itertools
import sys
from collections.abc import Iterator, MutableSequence
from types import CodeType, FrameType, FunctionType
from typing import Any

_LOADS_OF_A_WORD = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST")


def inherits(value: object, *names: str) -> bool:
    """Tells whether a value's class or a base has one of these names, which covers both Lightning packages."""
    return any(base.__name__ in names for base in type(value).__mro__)


def items_of(value: Any) -> list[Any]:
    """Returns the items of an argument that takes one object or a list.

    Any other iterable counts as one object, since reading it might use it up.
    """
    if value is None:
        return []
    return list(value) if isinstance(value, MutableSequence | tuple) else [value]


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of the code, and of the functions and classes that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def plain_function(member: Any) -> Any:
    """Returns the function inside a static method or a class method, and any other value as it is."""
    return member.__func__ if type(member) is staticmethod or type(member) is classmethod else member


def returns_only_none(function: Any) -> bool:
    """Tells whether every way out of a function gives ``None``."""
    if (code := getattr(function, "__code__", None)) is None:
        return False
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        gives_none = before.opname == "LOAD_CONST" and before.argval is None and not step.is_jump_target
        if (step.opname == "RETURN_VALUE" and not gives_none) or (step.opname == "RETURN_CONST" and step.argval):
            return False
    return True


def names_in(function: FunctionType) -> set[str]:
    """Returns the names of the globals, attributes and imports in a function."""
    return {step.argval for step in instructions(function.__code__) if step.opcode in dis.hasname}


def attributes_and_strings_in(function: FunctionType) -> set[str]:
    """Returns the attributes that a function reads, and its strings, which may be meant for ``getattr``."""
    loads = (step for step in instructions(function.__code__) if step.opname in _LOADS_OF_A_WORD)
    return {step.argval for step in loads if isinstance(step.argval, str)}


def globals_read_by(function: FunctionType) -> list[Any]:
    """Returns the values of the globals that a function reads."""
    loads = (step for step in instructions(function.__code__) if step.opname == "LOAD_GLOBAL")
    return [function.__globals__.get(step.argval) for step in loads]


def used_in_frame(frame: FrameType) -> tuple[set[str], list[FunctionType]]:
    """Returns the names of the methods that a frame's own code calls, and the global functions that it names."""
    called, values = set(), []
    for step in dis.get_instructions(frame.f_code):
        # From 3.12 on, the lowest bit marks the load of a method.
        is_marked = sys.version_info >= (3, 12) and step.opname == "LOAD_ATTR" and (step.arg or 0) & 1
        if step.opname == "LOAD_METHOD" or is_marked:
            called.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            values.append(frame.f_globals.get(step.argval))
    return called, [value for value in values if type(value) is FunctionType]


def is_loading(frame: FrameType, name: str) -> bool:
    """Tells whether a frame is reading this name as written out, and not through ``getattr`` or ``hasattr``."""
    *_, step = (step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti)
    return step.opname.startswith("LOAD_") and step.argval == name
