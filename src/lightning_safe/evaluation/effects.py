"""Reads whether an evaluation's code leaves anything behind but logged values and metric updates.

Only then can the program not notice that its batches have changed.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch.nn import Module
from torchmetrics import Metric

from lightning_safe.batches.search import LONGEST_SEARCHED, MOST_PARTS, walk
from lightning_safe.batches.shapes import Kind, attributes, contents, shape_of
from lightning_safe.core import torch_internals
from lightning_safe.core.frames import definition, is_framework, is_installed
from lightning_safe.core.usercode import names_in, plain_function
from lightning_safe.evaluation import statements


class Reading(NamedTuple):
    """What the code behind some hooks does.

    Attributes:
        names: The names that it uses, but for those of functions that were read too.
        names_in_layers: Those that a layer uses, which the hooks may never call.
        effect: The place of a line that keeps or writes something, or that cannot be read.
        chooses_by_data: The batch may decide what it logs or updates.
        objects: The objects that it can reach.
    """

    names: set[str]
    names_in_layers: set[str]
    effect: str
    chooses_by_data: bool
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

    Other packages only give their names. In a layer only a sum or a list counts: what else it keeps is a cache.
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
    chooses = False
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
        code = function.__code__
        if is_strict and is_own(module):  # A helper's `update` is not meant where only metrics are updated.
            paths = (statements.path_of(node) for node in statements.nodes_of(code) if isinstance(node, ast.Attribute))
            used -= {"update"} - {path[-1] for path in paths if layers.isdisjoint(path)}
            used -= {"world_size", "num_devices"} & statements.only_compared(code)
            names |= {"rank_zero_only", "sync_dist_group"} & statements.keywords_in(code)
            names |= {statements.WRITES} if statements.writes(code) else set()
            chooses |= statements.chooses_by_data(code)
        followed = {name: members[name] for name in used if is_own(module) and name in members}
        pending += [(callee, is_strict and strict) for callees in followed.values() for callee, strict in callees]
        own = {name for name, callees in followed.items() if all(s and is_own(f.__module__) for f, s in callees)}
        (names if is_strict else names_in_layers).update(used - own)
        if is_own(module) and not effect:
            states = {
                name for part in objects if not is_strict and isinstance(part, Metric) for name in part.metric_state
            }
            effect = next(statements.effects(code, own, layers) if is_strict else statements.sums(code, states), "")
    return Reading(names, names_in_layers, effect, chooses, objects)


def _function_in(member: Any) -> Any:
    holders = {MethodType: "__func__", functools.partial: "func", property: "fget"}
    return _function_in(getattr(member, holders[type(member)])) if type(member) in holders else plain_function(member)


def _holds_layers(container: Any) -> bool:
    return len(container) <= LONGEST_SEARCHED and any(isinstance(item, Module) for item in contents(container))
