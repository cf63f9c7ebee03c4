"""Reads an autograd graph, and changes nothing in it."""

from collections import deque
from collections.abc import Container, Iterator
from typing import Any


def children(node: Any) -> list[Any]:
    """Returns the nodes to which this one passes its gradients."""
    return [child for child, _ in node.next_functions if child is not None]


def nodes(root: Any, known: Container[Any] = ()) -> Iterator[Any]:
    """Yields the nodes of a graph, nearest to the root first. It does not go to or past those in ``known``."""
    pending, seen = deque([] if root is None else [root]), {root}
    while pending:
        if (node := pending.popleft()) not in known:
            yield node
            fresh = [child for child in dict.fromkeys(children(node)) if child not in seen]
            seen.update(fresh)
            pending += fresh


def operation(node: Any) -> str:
    """Returns the name of a node's operation, such as "Sqrt" for a SqrtBackward0."""
    return type(node).__name__.partition("Backward")[0]
