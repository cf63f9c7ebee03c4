"""Reads the user's code of a step, for causes whose line the traceback does not hold. It runs none of it."""

import ast
import inspect
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

from torch.nn import Module

from lightning_safe.core.frames import Line, definition

_MOST_FUNCTIONS = 200
_PLACE = attrgetter("lineno", "col_offset")


@dataclass(frozen=True)
class Function:
    """One of the user's functions, with the object that its ``self`` is."""

    start: Line
    tree: ast.FunctionDef
    owner: object

    def line(self, node: ast.expr | ast.stmt) -> Line:
        return Line(self.start.frame, node.lineno)

    def nodes(self) -> list[Any]:
        """Returns the function's nodes in the order of the source."""
        return sorted((node for node in ast.walk(self.tree) if hasattr(node, "lineno")), key=_PLACE)

    def assignments(self) -> dict[str, list[ast.expr]]:
        """Returns, by the text of a name or an attribute, all that is assigned or appended to it."""
        found = defaultdict(list)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
                pairs = [(target, node.value) for target in getattr(node, "targets", None) or [node.target]]  # type: ignore[union-attr]
            elif isinstance(node, ast.For | ast.comprehension):
                pairs = [(node.target, node.iter)]
            elif isinstance(node, ast.Call) and method_of(node) == "append" and node.args:
                pairs = [(node.func.value, node.args[0])]  # type: ignore[attr-defined]
            else:
                continue
            for target, value in pairs:
                for name in getattr(target, "elts", [target]):
                    found[ast.unparse(name.value if isinstance(name, ast.Subscript) else name)].append(value)
        return found

    def value_of(self, node: ast.AST) -> object:
        return value_of(node, ChainMap({"self": self.owner}, self.start.frame.f_globals))

    def callees(self, node: ast.AST) -> Iterator[tuple[Any, object]]:
        """Yields what a call or a loop may run, each with its ``self``."""
        target = node.func if isinstance(node, ast.Call) else node
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "super()":
            yield from ((vars(base).get(target.attr), self.owner) for base in type(self.owner).__mro__)
        elif not isinstance(value := self.value_of(target), Module):
            yield value, self.value_of(target.value) if isinstance(target, ast.Attribute) else None
        elif isinstance(node, ast.Call) or value is not self.owner:
            has_own_code = definition(_forward_of(value)) is not None
            yield from ((_forward_of(layer), layer) for layer in ([value] if has_own_code else value.modules()))


def training_step(model: Module) -> Function | None:
    """Returns the model's ``training_step``, if the user wrote it and its source can be read."""
    return _read(getattr(type(model), "training_step", None), model)


def walk(
    step: Function, choose: Callable[[Function], Iterable[Any]] = Function.nodes
) -> Iterator[tuple[Function, Any]]:
    """Yields the chosen nodes of the step, and then of the user's functions that those call."""
    pending, seen = deque([step]), {step.start.frame.f_code}
    while pending:
        function = pending.popleft()
        for node in choose(function):
            yield function, node
            # A layer that is only named counts too, as in `for block in self.blocks`.
            for callee, owner in function.callees(node) if isinstance(node, ast.Call | ast.Attribute) else ():
                start = definition(callee)
                is_new = start and start.frame.f_code not in seen and len(seen) < _MOST_FUNCTIONS
                if start and is_new and start.installed <= step.start.installed:
                    seen.add(start.frame.f_code)
                    pending.extend(filter(None, [_read(callee, owner)]))


def value_of(node: ast.AST, variables: Mapping[str, Any]) -> object:
    """Looks up ``x``, ``self.a.b`` or ``batch["x"]`` among these variables, without running a property."""
    match node:
        case ast.Name(name):
            return variables.get(name)
        case ast.Attribute(value, name) if (owner := value_of(value, variables)) is not None:
            parts = parts_of(owner) if isinstance(owner, Module) else {}
            return parts.get(name, inspect.getattr_static(owner, name, None))
        case ast.Subscript(value, ast.Constant(key)):
            owner = value_of(value, variables)
            if isinstance(owner, list | tuple) and isinstance(key, int):
                return next(islice(owner, key, None), None)
            return dict.get(owner, key) if isinstance(owner, dict) else None
    return None


def method_of(node: ast.AST) -> str:
    """Returns the last name of what a call calls: ``detach`` for ``x.detach()``, ``float`` for ``float(x)``."""
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""


def quote(line: Line) -> str:
    """Returns a line's place and its code, without its comment."""
    return f"{line}: `{line.source.partition('  #')[0]}`"


def parts_of(layer: Module) -> dict[str, object]:
    """Returns a layer's own children, parameters and buffers, by torch's methods, since the user may override them."""
    tensors = [*Module.named_parameters(layer, recurse=False), *Module.named_buffers(layer, recurse=False)]
    return dict([*Module.named_children(layer), *tensors])


def _forward_of(layer: Module) -> object:
    return inspect.getattr_static(type(layer), "forward", None)


def _read(function: Any, owner: object) -> Function | None:
    if (start := definition(function)) is None:
        return None
    for node in reversed(start.syntax()):  # Innermost first.
        if isinstance(node, ast.FunctionDef) and node.name == start.function:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first <= start.number <= (node.end_lineno or 0):
                return Function(start, node, owner)
    return None
