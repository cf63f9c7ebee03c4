"""Tells whether a line that has read a value from the Trainer expects the one that Lightning 1.x gave."""

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from typing import Any

from lightning_safe.core.frames import Line, is_installed
from lightning_safe.findings import Finding
from lightning_safe.migration.changes import find

_OLD_PRECISIONS = {"16-mixed": 16, "bf16-mixed": "bf16", "32-true": 32, "64-true": 64}
_OPTION = r"[\w.]+(?<!trainer)\.max_steps"
_TESTS_FOR_NONE = re.compile(rf"\b{_OPTION} is (not )?None|\b(if|not) {_OPTION}(:| else )|[^<>=!]= ?{_OPTION} or ")


def changed_meaning(message: str, where: object, fix: str) -> Finding:
    return Finding("changed-meaning", message, where=str(where), fix=fix)


def limit(name: str, value: object, line: Line) -> Finding | None:
    """Finds code that takes ``None`` for no limit in ``max_steps`` or ``max_epochs``.

    A test for None beside a comparison with a number serves both versions.
    """
    if value != -1:
        return None
    # If the function makes neither test, it may have handed the value on.
    for uses in (_Uses(name, line, nodes) for nodes in (_function_at(line), line.syntax())):
        if any(type(constant) is int for constant in uses.compared_with()):
            break
        if None in uses.compared_with() or uses.has_truth_test():
            return changed_meaning(
                f"trainer.{name} is -1, which means no limit, but your code tests it as if that were None, as up to "
                "Lightning 1.4. So it takes -1 for the limit, and a schedule made from that is wrong.",
                line,
                f"test trainer.{name} == -1. The run's number of steps is trainer.estimated_stepping_batches.",
            )
    return None


def precision(value: str, line: Line) -> Finding | None:
    """Finds code that compares ``trainer.precision`` only with 1.x's value."""
    old, constants = _OLD_PRECISIONS.get(value), _Uses("precision", line, _function_at(line)).compared_with()
    if old is None or old not in constants or value in constants:
        return None
    message = f'trainer.precision is "{value}", so it no longer equals {old!r}, and your code takes the other branch.'
    return changed_meaning(message, line, f'compare it with "{value}".')


def missing(name: str, line: Line) -> Finding | None:
    """Finds code that falls back silently when an attribute has gone.

    A plain read raises, and code that names the replacement serves both versions.
    """
    nodes = _function_at(line)
    named = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    change = find("attributes", "Trainer", name) or find("keywords", "Trainer", name)
    today = {"num_devices", "world_size", "device_ids", "strategy", "precision", "ckpt_path"}
    tries = (node.body for node in nodes if isinstance(node, ast.Try) and node.handlers)
    goes_on = name not in named or any(body[0].lineno <= line.number <= (body[-1].end_lineno or 0) for body in tries)
    if change is None or not goes_on or named & today:
        return None
    message = (
        f"trainer.{name} is not in Lightning 2, so your code goes on with its fallback, not with this run's value."
    )
    return changed_meaning(message, line, change.fix)


def expects_none_for_max_steps() -> bool:
    """Tells whether the user's files test an option ``max_steps`` for None, its default up to Lightning 1.4."""
    modules = [module for name, module in list(sys.modules.items()) if _is_own(name, module)]
    return any(_TESTS_FOR_NONE.search("".join(linecache.getlines(str(module.__file__)))) for module in modules)


def _is_own(name: str, module: Any) -> bool:
    return type(module) is type(sys) and isinstance(vars(module).get("__file__"), str) and not is_installed(name)


def _function_at(line: Line) -> list[ast.AST]:
    nodes = line.syntax()
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    around = [node for node in functions if node.lineno <= line.number <= (node.end_lineno or 0)]
    return list(ast.walk(around[-1])) if around else nodes


class _Uses:
    """Finds what code does with a value, under its own name or that of a variable to which the line assigns it."""

    def __init__(self, name: str, line: Line, nodes: list[ast.AST]) -> None:
        self._nodes, self._name, self._names = nodes, name, {name}
        # Other objects have attributes of this name too, such as the parsed arguments.
        here = [node for node in nodes if isinstance(node, ast.Attribute) and node.lineno == line.number]
        owners = {_last_name(node.value): node.ctx for node in here if node.attr == name}
        self._owners = {own for own, use in owners.items() if len(owners) == 1 or isinstance(use, ast.Store)}
        for node in nodes:
            is_assignment = isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr)
            if is_assignment and node.lineno == line.number and self._is_it(node.value):  # type: ignore[attr-defined]
                self._names.update(map(_last_name, getattr(node, "targets", None) or [node.target]))  # type: ignore[attr-defined]

    def compared_with(self) -> list[object]:
        constants: list[object] = []
        for node in self._nodes:
            if isinstance(node, ast.Compare):
                # In `"bf16" in precision`, the constant is only a part of the value.
                sides = [node.left] if isinstance(node.ops[0], ast.In | ast.NotIn) else [node.left, *node.comparators]
                if any(map(self._is_it, sides)):
                    constants += [leaf.value for leaf in ast.walk(node) if isinstance(leaf, ast.Constant)]
        return constants

    def has_truth_test(self) -> bool:
        return any(map(self._is_it, self._tested()))

    def _tested(self) -> Iterator[ast.AST]:
        for node in self._nodes:
            if isinstance(node, ast.If | ast.IfExp | ast.While):
                yield node.test
            elif isinstance(node, ast.BoolOp):
                yield from node.values
            elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
                yield node.operand

    def _is_it(self, node: ast.AST | None) -> bool:
        if isinstance(node, ast.Attribute) and node.attr == self._name:
            return "trainer" in (owner := _last_name(node.value)).lower() or owner in self._owners
        return node is not None and _last_name(node) in self._names


def _last_name(node: ast.AST) -> str:
    """Returns "x" for ``x``, ``a.x``, ``getattr(a, "x")`` or ``(b := a.x)``."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            return name
        case ast.NamedExpr(_, value):
            return _last_name(value)
    return ast.dump(node)
