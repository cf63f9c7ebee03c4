"""Declares the private names of other packages that a piece of our code needs, and looks them up."""

import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import NamedTuple


class Private(NamedTuple):
    """Private names of one module: its own, those of its classes, and those that their methods use.

    Attributes:
        module: With a leading dot, it is in the host's package, as ``.loops.fit_loop`` is in either Lightning.
        names: Separated by spaces.
        since: The package's first version that has them. Our code allows for their lack in earlier ones.
    """

    module: str
    names: str
    since: tuple[int, ...] = ()


_found: set[tuple[Private, str]] = set()


def missing(needs: Iterable[Private], package: str = "") -> str:
    """Says which of the names has gone, or nothing if all are there."""
    for need in needs:
        if (need, package) not in _found:
            if gone := _look_up(need, package + need.module if need.module.startswith(".") else need.module):
                return gone
            _found.add((need, package))
    return ""


def _look_up(need: Private, path: str) -> str:
    root = importlib.import_module(path.partition(".")[0])
    version = str(getattr(root, "__version__", ""))
    if need.since and tuple(map(int, re.findall(r"\d+", version)[:3])) < need.since:
        return ""
    wanted = set(need.names.split())
    for names in _names_in(path):
        if not (wanted := wanted.difference(names)):
            return ""
    return f"{root.__name__} {version} has no {min(wanted)} in {path}."


def _names_in(path: str) -> Iterator[Iterable[str]]:
    """Yields the names of a module, quickest first. Its file comes last, for those that a monkeypatch has hidden."""
    try:
        module = importlib.import_module(path)
    except ImportError:
        return
    yield (members := dict(vars(module)))
    for cls in (member for member in members.values() if issubclass(type(member), type)):
        yield from map(vars, cls.__mro__)
        yield from (method.__code__.co_names for method in list(vars(cls).values()) if type(method) is FunctionType)
    codes = []
    with suppress(AttributeError, ImportError, KeyError, OSError):  # A compiled module has no code to read.
        codes.append(members["__loader__"].get_code(path))
    for code in (code for code in codes if code is not None):
        yield code.co_names
        codes += [inner for inner in code.co_consts if type(inner) is CodeType]
