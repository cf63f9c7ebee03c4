"""Reads one function's statements for what they leave behind, and for updates that only some samples get."""

import ast
import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

from lightning_safe.core.frames import place_in_file
from lightning_safe.core.scoped import silenced_warnings

_LOGS = {"log", "log_dict"}
# A call with one of these in its name, as in `self.logger.log_image`, keeps nothing that the program reads again.
_WRITERS = {*_LOGS, "logger", "experiment", "print"}
_HARMLESS = {*_WRITERS, "warn", "super", "to", "eval", "set_grad_enabled", "empty_cache", "flatten_parameters"}
# Stands among a function's names if it calls one of the writers, other than the model's own `log`.
WRITES = "<writes>"
_GROWS = {"append", "extend", "add", "insert", "setdefault"}
_LOOKS_UP = {"getattr", "get", "items", "values", "setdefault"}
_OWNERS = {"self", "trainer", "pl_module"}
_NOT_DATA = {*_OWNERS, "stage", "split", "phase", "mode", "prefix", "dataloader_idx"}


@functools.lru_cache(maxsize=256)
def nodes_of(code: CodeType) -> list[ast.AST]:
    """Returns the nodes of a function, whose first line is then line 2; none if its source is not at hand."""
    with suppress(OSError, SyntaxError, TypeError, ValueError), silenced_warnings():
        source = inspect.getsource(code)
        for node in ast.walk(ast.parse(("if 1:\n" if source[0].isspace() else "\n") + source)):
            if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == code.co_name:
                return list(ast.walk(node))
    return []


def path_of(node: ast.AST, through_calls: bool = True) -> list[str]:
    """Returns the names in an expression such as ``self.outputs[stage].append``.

    Args:
        through_calls: If not, an expression that makes a new value has none.
    """
    if isinstance(node, ast.Attribute):
        return [*path, node.attr] if (path := path_of(node.value, through_calls)) or through_calls else []
    if isinstance(node, ast.Subscript | ast.IfExp):
        return path_of(node.value if isinstance(node, ast.Subscript) else node.body, through_calls)
    if isinstance(node, ast.Call):
        path = path_of(node.func, through_calls)
        return path if through_calls or not _LOOKS_UP.isdisjoint(path[-1:]) else []
    return [node.id] if isinstance(node, ast.Name) else []


def effects(code: CodeType, followed: set[str], layers: set[str]) -> Iterator[str]:
    """Yields the places at which a function stores something outside itself, or calls something for its effect.

    Args:
        followed: The names of functions that are read too.
        layers: The names of layers and metrics, and of what holds them.
    """
    if not (nodes := nodes_of(code)):
        yield f"{place_in_file(code.co_filename, code.co_firstlineno)}, whose source cannot be read"
    local, made_here, unknown = _variables(nodes) - _OWNERS, set[str](), {"getattr"}
    for node in nodes:
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.For):
            continue
        source = node.iter if isinstance(node, ast.For) else node.value or node
        names = _variables(list(ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target)))
        path = path_of(source, through_calls=False)
        if path and path[0] not in local and layers.isdisjoint(path):  # Another name for something outside.
            local, unknown = local - names, unknown | (names if "getattr" in path else set())
        elif not isinstance(node, ast.For) and path_of(source)[-1:] in ([], ["list"], ["set"], ["defaultdict"]):
            made_here |= names
    # Every rank makes as many steps as on stock.
    body = getattr(nodes[0], "body", []) if nodes and code.co_name.endswith("_step") else []
    counts = [node.target for node in body if isinstance(node, ast.AugAssign) and isinstance(node.value, ast.Constant)]
    given = set(code.co_varnames[: code.co_argcount]) - {"batch", "data"}
    unused = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        has_effect = isinstance(node, ast.Global | ast.Nonlocal)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            is_count = isinstance(node, ast.Attribute) and node in counts
            path = path_of(node, through_calls=False)
            has_effect = not is_count and (local.isdisjoint(path[:1]) or (len(path) > 1 and path[0] in given))
        elif isinstance(node, ast.Call) and (path := path_of(node.func)):
            is_local, name = path[0] in local, path[-1]
            if name in _GROWS and len(path) > 1 and name not in followed and (name != "add" or node in unused):
                has_effect = not (is_local and path[0] in made_here)
            elif node in unused and name not in followed and name not in layers and _HARMLESS.isdisjoint(path):
                may_be_metric = is_local or path[0] in unknown or not layers.isdisjoint(path)
                is_update = may_be_metric and (name in ("update", "getattr") or len(path) == 1)
                has_effect = not (is_update or (is_local and (name.endswith("_") or name in ("pop", "sort"))))
        if has_effect:
            yield _place(code, node)


def sums(code: CodeType, states: set[str]) -> Iterator[str]:
    """Yields the places at which a layer adds to an attribute of its own, other than a metric's states."""
    for node in nodes_of(code) if code.co_argcount else ():
        grows = isinstance(node, ast.Call) and path_of(node.func)[-1:] in (["append"], ["extend"])
        path = path_of(node.target if isinstance(node, ast.AugAssign) else node)
        is_own = len(path) > 1 and path[0] == code.co_varnames[0]
        if (grows or isinstance(node, ast.AugAssign)) and is_own and states.isdisjoint(path):
            yield _place(code, node)


def chooses_by_data(code: CodeType) -> bool:
    """Tells whether the batch may decide what is logged or updated, as with one metric for each group of samples."""
    nodes = nodes_of(code)
    data = _variables(nodes) - _NOT_DATA
    for node in nodes:
        choice = None
        if isinstance(node, ast.If | ast.For) and any(map(_may_update, ast.walk(node))):
            choice = node.test if isinstance(node, ast.If) else node.iter
        elif isinstance(node, ast.Subscript) and not _OWNERS.isdisjoint(path_of(node, through_calls=False)[:1]):
            choice = node.slice
        elif isinstance(node, ast.Call) and path_of(node.func) == ["getattr"] and len(node.args) > 1:
            choice = node.args[1]
        if choice and any(isinstance(part, ast.Name) and part.id in data for part in ast.walk(choice)):
            return True
    return False


def _may_update(node: ast.AST) -> bool:
    """Tells whether a node may update a metric, or skip the lines that do."""
    call = node.value if isinstance(node, ast.Expr) else node
    if isinstance(call, ast.Call) and (path := path_of(call.func)) and path[-1] not in _LOGS:
        return call is not node or path[0] in _OWNERS
    return isinstance(node, ast.Return | ast.Continue)


def writes(code: CodeType) -> bool:
    models = {*code.co_varnames[: code.co_argcount], "super"}
    paths = (path_of(node.value) for node in nodes_of(code) if isinstance(node, ast.Expr))
    return any(_WRITERS.intersection(path) and not (len(path) == 2 and path[0] in models) for path in paths)


def keywords_in(code: CodeType) -> set[str]:
    return {node.arg or "" for node in nodes_of(code) if isinstance(node, ast.keyword)}


def only_compared(code: CodeType) -> set[str]:
    """Returns the attributes that are read only to be compared, as in ``sync_dist=trainer.world_size > 1``."""
    attributes = [node for node in nodes_of(code) if isinstance(node, ast.Attribute)]
    compared = {node.left for node in nodes_of(code) if isinstance(node, ast.Compare)}
    return {node.attr for node in attributes} - {node.attr for node in attributes if node not in compared}


def _variables(nodes: list[ast.AST]) -> set[str]:
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _place(code: CodeType, node: ast.AST) -> str:
    return place_in_file(code.co_filename, code.co_firstlineno + getattr(node, "lineno", 2) - 2)
