"""Renames a private name throughout the loaded modules of Lightning, as one of its releases might."""

import contextlib
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from unittest import mock

from lightning_safe.core import dispatch, private

PACKAGES = ("pytorch_lightning", "lightning_fabric")


def forget_lookups():
    private._found.clear()
    dispatch._complete.clear()


@contextlib.contextmanager
def renamed(name):
    """Objects that were made before the block keep the old name."""
    _rename(name, f"{name}_next")
    read_code = SourceFileLoader.get_code

    def get_code(loader, module):
        code = read_code(loader, module)
        return _with_name(code, name, f"{name}_next") if module.partition(".")[0] in PACKAGES else code

    try:
        with mock.patch.object(SourceFileLoader, "get_code", get_code):
            yield
    finally:
        _rename(f"{name}_next", name)


def _rename(old, new):
    forget_lookups()
    modules = [module for path, module in list(sys.modules.items()) if path.partition(".")[0] in PACKAGES]
    classes = {cls for module in modules for cls in vars(module).values() if isinstance(cls, type) and _is_theirs(cls)}
    for owner in (*modules, *classes):
        for function in {function for value in list(vars(owner).values()) for function in _functions_in(value)}:
            function.__code__ = _with_name(function.__code__, old, new)
        if old in vars(owner):
            setattr(owner, new, vars(owner)[old])
            delattr(owner, old)


def _is_theirs(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def _functions_in(value):
    if isinstance(value, property):
        yield from (function for part in (value.fget, value.fset) for function in _functions_in(part))
    elif isinstance(value, staticmethod | classmethod):
        yield from _functions_in(value.__func__)
    elif type(value) is FunctionType:
        if value.__globals__["__name__"].partition(".")[0] in PACKAGES:
            yield value
            inside = (cell.cell_contents for cell in value.__closure__ or ())  # What a decorator has wrapped.
            yield from (inner for inner in inside if type(inner) is FunctionType)
        yield from _functions_in(vars(value).get("__wrapped__"))


def _with_name(code, old, new):
    def change(value):
        if isinstance(value, CodeType):
            return _with_name(value, old, new)
        return new if type(value) is str and value == old else value

    names, constants = tuple(map(change, code.co_names)), tuple(map(change, code.co_consts))
    return code.replace(co_names=names, co_consts=constants, co_name=change(code.co_name))
