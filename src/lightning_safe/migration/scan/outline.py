"""Reads from one file what it defines, and each place that mentions a name which Lightning 2 has removed.

What an expression stands for is kept as a reference: a dotted path from an import or from the file's own class, with
``()`` where it was called. Only the whole project can say whether that leads to Lightning.
"""

import ast
import bisect
import builtins
import functools
import re
import string
import typing
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_safe.migration import changes

OWN = "."  # Starts a reference to one of the file's own classes. Each further dot is a level of a relative import.
UNBOUND = "*"  # Starts a name that only a star import can have bound.
SUPER = "<super>"
_CONSTRUCTORS = {"from_argparse_args", "load_from_checkpoint"}
_BINDS_NOTHING = (ast.expr, ast.Expr, ast.Return, ast.Raise, ast.Assert, ast.keyword)
_ASSIGN_ATTRIBUTES = {"__init__", "setup"}
_REGISTER_ATTRIBUTES = {"register_buffer", "register_parameter", "register_module", "add_module"}
_USUAL_PARAMETERS = {"trainer": "<Trainer>", "pl_module": "<LightningModule>"}
_VERSION_TEST = re.compile(r"__version__|\b_?(?:is_|use_)?(?:pl|ptl|(?:pytorch_)?lightning)_(?:v|g|is|\d)", re.I)
_CATCHES_A_REMOVAL = re.compile(r"ImportError|ModuleNotFoundError|AttributeError|TypeError")
_PUNCTUATION = string.punctuation.replace("_", "").encode()
_TO_SPACES = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))
Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Mention:
    """Records a name that may be a removed one, if ``reference`` turns out to be Lightning's.

    Attributes:
        details: For a keyword, its value if that is a constant; for a method, its parameters and the optional ones.
    """

    cell: int | None
    line: int
    kind: changes.ChangeKind
    reference: str
    name: str
    details: Any = None


@dataclass(eq=False)
class Class:
    bases: list[str]
    defined: set[str] = field(default_factory=set)
    attributes: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class Outline:
    """Holds what one file defines and mentions.

    Attributes:
        names: The reference of each name at its top level.
        assigned: Attributes with a removed name that it assigns or tests for, on any object.
        read_blindly: Those that it reads from an object whose class the source does not show.
    """

    file: Path
    names: dict[str, str] = field(default_factory=dict)
    starred: list[str] = field(default_factory=list)
    classes: dict[str, Class] = field(default_factory=dict)
    mentions: list[Mention] = field(default_factory=list)
    assigned: set[str] = field(default_factory=set)
    read_blindly: set[str] = field(default_factory=set)


@functools.cache
def _removed_names() -> frozenset[str]:
    """Returns the removed names, with the hooks that lost a parameter and the arguments that lost a value."""
    names = [change.name for kind in typing.get_args(changes.ChangeKind) for change in changes.every(kind)]
    owners = [change.owner for change in (*changes.every("signatures"), *changes.every("values"))]
    return frozenset(path.rpartition(".")[2] for path in (*names, *owners))


@functools.cache
def _worth_reading() -> frozenset[bytes]:
    return frozenset(word.encode() for word in _removed_names() | {"update"})


def _lines_worth_reading(text: str) -> list[int]:
    """Returns the numbers of the lines that have a removed name, or that update or unpack a dict."""
    source, words = text.encode(errors="replace"), _worth_reading()
    lines = enumerate(zip(source.split(b"\n"), source.translate(_TO_SPACES).split(b"\n"), strict=True), start=1)
    return [number for number, (line, spaced) in lines if b"**" in line or not words.isdisjoint(spaced.split())]


def outline(file: Path, cells: list[tuple[int | None, str, ast.Module]]) -> Outline:
    """Returns the outline of a file. A notebook's cells share their names."""
    reader = _Reader(Outline(file))
    for reader.cell, text, tree in cells:
        reader.lines = _lines_worth_reading(text)
        reader.visit(tree)
    reader.read_functions()
    return reader.found


class _Reader(ast.NodeVisitor):
    def __init__(self, found: Outline) -> None:
        self.found = found
        self.cell: int | None = None
        self.lines: list[int] = []
        self._scope: ChainMap[str, str] = ChainMap(found.names)
        self._dicts: ChainMap[str, list[tuple[str, ast.expr]]] = ChainMap()
        self._class: Class | None = None
        self._self = ""
        self._guarded = False
        self._functions: list[tuple[Function, dict[str, Any]]] = []

    def visit(self, node: ast.AST) -> None:
        """Visits a node, unless it is an expression on lines with no word of interest. That halves the time."""
        is_read = isinstance(node, _BINDS_NOTHING) and not isinstance(getattr(node, "ctx", None), ast.Store)
        if not (is_read and self._is_dull(node)):
            super().visit(node)

    def _is_dull(self, node: Any) -> bool:
        index = bisect.bisect_left(self.lines, node.lineno)
        return index == len(self.lines) or self.lines[index] > node.end_lineno

    def read_functions(self) -> None:
        """Reads the bodies of the functions. This comes last, since a function can use names bound after it."""
        for node, state in self._functions:
            vars(self).update(state)
            self._scope, self._dicts = self._scope.new_child(), self._dicts.new_child()
            parameters = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
            for parameter in parameters:
                usual = _USUAL_PARAMETERS.get(parameter.arg, "") if self._self else ""
                usual = usual and f"{self._self}.{usual}"
                self._scope[parameter.arg] = self._instance_of(parameter.annotation) or usual
            decorators = {self._reference(decorator) for decorator in node.decorator_list}
            if self._self and parameters and "staticmethod" not in decorators:
                self._scope[parameters[0].arg] = self._self
            self._class, self._self = None, ""
            self._visit_all(node.body)
        self._functions.clear()  # They refer to this list, and would keep the tree until a garbage collection.

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._scope[alias.asname or top] = alias.name if alias.asname else top
            self._mention_import(alias, alias.name)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = OWN * (node.level + 1) * bool(node.level) + (f"{node.module}." if node.module else "")
        for alias in node.names:
            if alias.name == "*":
                self.found.starred.append(module)
            else:
                self._scope[alias.asname or alias.name] = module + alias.name
            self._mention_import(alias, module + alias.name)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._visit_all([*node.bases, *node.decorator_list])
        is_taken = node.name in self.found.classes
        name = f"{node.name}@{len(self.found.classes)}" if is_taken else node.name
        outer = self._class, self._self, self._scope
        self._class = self.found.classes[name] = Class([self._reference(base) for base in node.bases])
        self._self, self._scope = f"{OWN}{name}()", self._scope.new_child()
        self._visit_all(node.body)
        self._class.defined.update(self._scope.maps[0])
        self._class, self._self, self._scope = outer
        self._scope[node.name] = OWN + name

    def visit_FunctionDef(self, node: Function) -> None:
        every = [*node.args.posonlyargs, *node.args.args]
        annotations = [parameter.annotation for parameter in every]
        self._visit_all([*node.decorator_list, *node.args.defaults, *annotations, node.returns])
        if self._self:
            names = [parameter.arg for parameter in every[1:]]
            optional = names[len(names) - len(node.args.defaults) :]
            self._mention(node, "hooks", self._self, node.name, (names, optional))
        # A method does not see its class's names.
        scope = self._scope.parents if self._self else self._scope
        if node.name in _ASSIGN_ATTRIBUTES or not self._is_dull(node):
            self._functions.append((node, {**vars(self), "_scope": scope}))
        self._scope[node.name] = self._instance_of(node.returns).removesuffix("()")

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        self.generic_visit(node)
        annotated = self._instance_of(node.annotation) if isinstance(node, ast.AnnAssign) else ""
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            reference = annotated or self._reference(node.value)
            if isinstance(target, ast.Name):
                self._scope[target.id], self._dicts[target.id] = reference, self._items(node.value)
            elif isinstance(target, ast.Attribute) and (owner := self._own_class(target.value)) and reference:
                owner.attributes[target.attr] = reference
            elif isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant) and node.value:
                self._items_of(target.value).append((str(target.slice.value), node.value))

    visit_AnnAssign = visit_Assign

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self._scope[node.id] = ""

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.visit(node.value)
        if node.attr not in _removed_names():
            return
        owner = self._reference(node.value)
        if isinstance(node.ctx, ast.Load):
            self._mention(node, "attributes", owner, node.attr)
            if not owner:
                self.found.read_blindly.add(node.attr)
        else:
            self.found.assigned.add(node.attr)
            self._mention(node, "assignments", owner, node.attr)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        function = self._reference(node.func)
        if function in ("hasattr", "setattr") and node.args[1:] and isinstance(name := node.args[1], ast.Constant):
            self.found.assigned.add(str(name.value))
        if isinstance(node.func, ast.Attribute) and node.func.attr in _REGISTER_ATTRIBUTES:
            names = [*node.args[:1], *(keyword.value for keyword in node.keywords if keyword.arg == "name")]
            self.found.assigned.update(str(name.value) for name in names if isinstance(name, ast.Constant))
        if isinstance(node.func, ast.Attribute) and node.func.attr == "update":
            self._items_of(node.func.value).extend(self._keywords(node))
        for keyword, value in self._keywords(node) if function else ():
            self._mention(value, "keywords", function, keyword, str(value.value) if type(value) is ast.Constant else "")

    def visit_Constant(self, node: ast.AST) -> None:
        """Skips the node, which is faster than the base class's method."""

    visit_Load = visit_Store = visit_Constant

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        """Reads both branches. Code that asks for Lightning's version is taken to serve each version rightly."""
        self.visit(node.test)
        names = (getattr(part, "attr", None) or getattr(part, "id", "") for part in ast.walk(node.test))
        asks = not self._is_dull(node) and any(map(_VERSION_TEST.search, filter(None, names)))
        self._visit_all([*_listed(node.body), *_listed(node.orelse)], asks)

    visit_IfExp = visit_If

    def visit_Try(self, node: ast.Try) -> None:
        """Reads a ``try``. Code with a fallback is taken to serve both versions: the fallback runs only on failure."""
        has_fallback = any(
            not isinstance(handler.body[-1], ast.Raise)
            and (
                _CATCHES_A_REMOVAL.search(ast.unparse(handler.type) if handler.type else "")
                or all(isinstance(statement, ast.Import | ast.ImportFrom) for statement in node.body)
            )
            for handler in node.handlers
        )
        self._visit_all([*node.handlers, *node.body, *node.orelse], has_fallback)
        self._visit_all(node.finalbody)

    def _visit_all(self, nodes: Iterable[ast.AST | None], guarded: bool = False) -> None:
        outer, self._guarded = self._guarded, self._guarded or guarded
        for node in filter(None, nodes):
            self.visit(node)
        self._guarded = outer

    def _mention_import(self, node: ast.alias, path: str) -> None:
        if not self._guarded and path.startswith(changes.PACKAGES):
            self.found.mentions.append(Mention(self.cell, node.lineno, "names", path, ""))

    def _mention(
        self, node: ast.expr | Function, kind: changes.ChangeKind, reference: str, name: str, details: Any = None
    ) -> None:
        if reference and name in _removed_names() and not self._guarded:
            line = node.end_lineno if kind == "attributes" else node.lineno
            self.found.mentions.append(Mention(self.cell, line or node.lineno, kind, reference, name, details))

    def _reference(self, node: ast.expr | None) -> str:
        """Returns the reference of an expression, or an empty string if it is not known."""
        match node:
            case ast.Name(name):
                return self._scope.get(name, f"{UNBOUND}{name}" if name not in vars(builtins) else name)
            case ast.Attribute(value, name):
                return (owner := self._reference(value)) and f"{owner}.{name}"
            case ast.Call(ast.Name("super")):
                return (owner := self._scope.get("self", "")) and f"{owner}.{SUPER}"
            case ast.Call(ast.Attribute(value, name)) if name in _CONSTRUCTORS:
                return (owner := self._reference(value)) and f"{owner.removesuffix('()')}()"
            case ast.Call(function):
                return (owner := self._reference(function)) and f"{owner}()"
        return ""

    def _instance_of(self, annotation: ast.expr | None) -> str:
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            first, dot, rest = annotation.value.partition(".")
            cls = self._scope.get(first, "") and f"{self._scope[first]}{dot}{rest}"
        else:
            cls = self._reference(annotation)
        return cls and f"{cls}()"

    def _own_class(self, node: ast.expr) -> Class | None:
        return self.found.classes.get(self._reference(node).removeprefix(OWN).removesuffix("()"))

    def _keywords(self, call: ast.Call) -> list[tuple[str, ast.expr]]:
        """Returns a call's keywords, with the keys of a dict that is unpacked, if it was written out."""
        groups = ([(item.arg, item.value)] if item.arg else self._items(item.value) for item in call.keywords)
        return [pair for group in groups for pair in group]

    def _items(self, node: ast.expr | None) -> list[tuple[str, ast.expr]]:
        match node:
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                return [(str(key.value), value) for key, value in pairs if isinstance(key, ast.Constant)]
            case ast.Call(ast.Name("dict")):
                return self._keywords(node)
        return list(self._items_of(node))

    def _items_of(self, node: ast.expr | None) -> list[tuple[str, ast.expr]]:
        return self._dicts.get(node.id, []) if isinstance(node, ast.Name) else []


def _listed(branch: ast.expr | list[ast.stmt]) -> list[ast.AST]:
    return [*branch] if isinstance(branch, list) else [branch]
