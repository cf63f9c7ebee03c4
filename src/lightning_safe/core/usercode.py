"""Reads which names the user's functions use, also where their source is not at hand."""

import dis
from collections.abc import Iterator
from types import CodeType


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and classes that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)
