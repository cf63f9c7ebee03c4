"""Reads whether an evaluation's code leaves anything behind but logged values and metric updates.

Only then can the program not notice that its batches have changed. The answer is only ever used to leave them alone.
"""

import ast
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch.nn import Module

from lightning_safe.batches.search import LONGEST_SEARCHED, MOST_PARTS, walk
from lightning_safe.batches.shapes import Kind, attributes, contents, shape_of
from lightning_safe.core import torch_internals
from lightning_safe.core.frames import definition, is_framework, is_installed, place_in_file
from lightning_safe.core.scoped import silenced_warnings
from lightning_safe.core.usercode import names_in, plain_function

# A call with one of these in its name, as in `self.logger.log_image`, keeps nothing that the program reads again.
_HARMLESS = {"log", "log_dict", "logger", "experiment", "super", "warn", "empty_cache", "flatten_parameters", "eval"}
_GROWS = {"append", "extend", "add", "insert", "setdefault"}
_LOOKS_UP = {"getattr", "get", "items", "values", "setdefault"}


class Reading(NamedTuple):
    """What the code behind some hooks does.

    Attributes:
        names: The names that it uses, but for those of functions that were read too.
        names_in_layers: Those that a layer uses, which the hooks may never call.
        effect: The place of a line that keeps or writes something, or that cannot be read.
        objects: The objects that it can reach.
    """

    names: set[str]
    names_in_layers: set[str]
    effect: str
    objects: list[Any]


def reachable(values: Iterable[object]) -> list[Any]:
    """Returns the layers, helpers and containers that these values are or hold, a few thousand at most."""

    def items_in(value: Any) -> Any:
        if (kind := shape_of(value).kind) is Kind.BUILTIN:
            return items if len(items := contents(value)) <= LONGEST_SEARCHED else ()
        if kind is Kind.MODULE:
            return (value for _, value in torch_internals.own_attributes(value))
        return attributes(value).values() if kind is Kind.OBJECT and not is_framework(type(value).__module__) else None

    found = [part for part, _ in walk(list(values), items_in, MOST_PARTS)]
    return [*found, *(layer for part in found if isinstance(part, Module) for layer in part.modules())]


def held_by(owners: list[Any]) -> list[Any]:
    """The same for a model, its data module and its callbacks, which are Lightning's kind of object."""
    return reachable([*owners, *(attributes(owner) for owner in owners if not isinstance(owner, Module))])


def read(hooks: Iterable[Any], owners: list[Any]) -> Reading:
    """Follows calls by their names, through the user's code and the packages that the owners come from.

    Layers, and other packages, only give their names: what they keep is a cache, or a metric's state.
    """
    packages = {cls.__module__.partition(".")[0] for owner in owners for cls in type(owner).__mro__}
    members: defaultdict[str, list[tuple[Any, bool]]] = defaultdict(list)
    pending, objects, seen = [(hook, True) for hook in hooks], list[Any](), set[object]()
    layers, names, names_in_layers, effect = set[str](), set[str](), set[str](), ""

    def is_own(module: str) -> bool:
        return not is_framework(module) and (not is_installed(module) or module.partition(".")[0] in packages)

    def add(named: dict[Any, Any], is_strict: bool) -> None:
        for name, value in named.items():
            if isinstance(value, Module) or (type(value) in (dict, list) and _holds_layers(value)):
                layers.add(name)
            elif type(function := _function_in(value)) is FunctionType:
                members[name].append((function, is_strict))

    def meet(found: list[Any]) -> None:
        objects.extend(found)
        for part in found:
            is_layer = isinstance(part, Module) and not any(part is owner for owner in owners)
            if isinstance(part, ModuleType) and is_own(part.__name__):
                add(vars(part), True)
            for cls in type(part).__mro__[:-1]:
                if cls not in seen and not is_framework(cls.__module__):
                    seen.add(cls)
                    add(dict(vars(cls)) if is_own(cls.__module__) else {}, not is_layer)
                    pending.extend((vars(cls).get(name), False) for name in ("forward", "update") if is_layer)
            if is_own(type(part).__module__):
                add(attributes(part) | (dict(part.named_children()) if isinstance(part, Module) else {}), not is_layer)

    meet(held_by(owners))
    for member, is_strict in pending:
        if type(function := _function_in(member)) is not FunctionType or (function, is_strict) in seen:
            continue
        seen.add((function, is_strict))
        if hasattr(function, "__wrapped__"):
            pending.append((function.__wrapped__, is_strict))
        if is_framework(module := function.__globals__.get("__name__", "")) or not definition(function):
            continue
        used = names_in(function)
        if is_own(module):
            variables = {name: function.__globals__.get(name) for name in used}
            with suppress(ValueError):  # A cell may be empty.
                cells = (cell.cell_contents for cell in function.__closure__ or ())
                variables |= (closure := dict(zip(function.__code__.co_freevars, cells, strict=True)))
                used |= closure.keys()
            add(variables, True)
            meet(reachable(value for value in variables.values() if id(value) not in seen))
            seen.update(map(id, variables.values()))
        if is_strict and is_own(module):  # A helper's `update` is not meant where only metrics are updated.
            paths = (_path(node, True) for node in _syntax(function.__code__) if isinstance(node, ast.Attribute))
            used -= {"update"} - {path[-1] for path in paths if layers.isdisjoint(path)}
        followed = {name: members[name] for name in used if is_own(module) and name in members}
        pending += [(callee, is_strict and strict) for callees in followed.values() for callee, strict in callees]
        own = {name for name, callees in followed.items() if all(s and is_own(f.__module__) for f, s in callees)}
        (names if is_strict else names_in_layers).update(used - own)
        if is_strict and is_own(module) and not effect:
            effect = next(_effects(function.__code__, own, layers), "")
    return Reading(names, names_in_layers, effect, objects)


def _function_in(member: Any) -> Any:
    holders = {MethodType: "__func__", functools.partial: "func", property: "fget"}
    return _function_in(getattr(member, holders[type(member)])) if type(member) in holders else plain_function(member)


def _holds_layers(container: Any) -> bool:
    return len(container) <= LONGEST_SEARCHED and any(isinstance(item, Module) for item in contents(container))


def _effects(code: CodeType, followed: set[str], layers: set[str]) -> Iterator[str]:
    """Yields the places at which a function stores something outside itself, or calls something for its effect."""
    if not (nodes := _syntax(code)):
        yield f"{place_in_file(code.co_filename, code.co_firstlineno)}, whose source cannot be read"
    given = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self", "trainer", "pl_module"}
    local = given | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    unknown = {"getattr"}  # What that gives may well be a metric.
    for node in nodes:  # Another name for something outside is outside too.
        if isinstance(node, ast.Assign | ast.For):
            source, target = (node.iter, node.target) if isinstance(node, ast.For) else (node.value, node.targets[0])
            if (path := _path(source)) and path[0] not in local and layers.isdisjoint(path):
                local -= (aliases := {part.id for part in ast.walk(target) if isinstance(part, ast.Name)})
                unknown |= aliases if "getattr" in path else set()
    counters = {id(n.target) for n in nodes if isinstance(n, ast.AugAssign) and isinstance(n.value, ast.Constant)}
    unused = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        has_effect = isinstance(node, ast.Global | ast.Nonlocal)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            has_effect = id(node) not in counters and local.isdisjoint(_path(node)[:1])
        elif isinstance(node, ast.Call) and (path := _path(node.func, through_calls=True)):
            is_local, name = path[0] in local, path[-1]
            if name in _GROWS and len(path) > 1 and name not in followed and (name != "add" or id(node) in unused):
                has_effect = not is_local or path[0] in given
            elif id(node) in unused and name not in followed and name not in layers and _HARMLESS.isdisjoint(path):
                is_metric = is_local or path[0] in unknown or not layers.isdisjoint(path)
                is_update = is_metric and (name in ("update", "getattr") or len(path) == 1)
                has_effect = not (is_update or (is_local and (name.endswith("_") or name in ("pop", "sort"))))
        if has_effect:
            yield place_in_file(code.co_filename, code.co_firstlineno + getattr(node, "lineno", 2) - 2)


def _path(node: ast.AST, through_calls: bool = False) -> list[str]:
    """Returns the names in an expression such as ``self.outputs[stage].append``, or none if it makes a new value."""
    if isinstance(node, ast.Attribute):
        return [*path, node.attr] if (path := _path(node.value, through_calls)) or through_calls else []
    if isinstance(node, ast.Subscript):
        return _path(node.value, through_calls)
    if isinstance(node, ast.Call):
        path = _path(node.func, through_calls)
        return path if through_calls or not _LOOKS_UP.isdisjoint(path[-1:]) else []
    return [node.id] if isinstance(node, ast.Name) else []


@functools.lru_cache(maxsize=256)
def _syntax(code: CodeType) -> list[ast.AST]:
    """Returns the nodes of a function, whose first line is then line 2; none if its source is not at hand."""
    with suppress(OSError, SyntaxError, TypeError, ValueError), silenced_warnings():
        source = inspect.getsource(code)
        tree = ast.parse(("if 1:\n" if source[0].isspace() else "\n") + source)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                return list(ast.walk(node))
            if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
                return list(ast.walk(node))
    return []
