"""Explains tensors on the wrong device: one left on the CPU, or CUDA tensors in a dataset that has workers."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

from torch import Tensor
from torch.nn import Module
from torch.utils.data import Dataset

from lightning_safe.batches import fields
from lightning_safe.core.frames import Line, user_line
from lightning_safe.core.torch_internals import own_attributes
from lightning_safe.errors import source, step_internals
from lightning_safe.errors.failure import Failure
from lightning_safe.errors.model import is_metric
from lightning_safe.findings import Finding

_FACTORIES = {"arange", "as_tensor", "empty", "eye", "from_numpy", "full", "linspace", "normal", "ones", "rand"}
_FACTORIES |= {"randint", "randn", "randperm", "tensor", "zeros", "FloatTensor", "LongTensor", "Tensor"}
_CONFIRMED = "confirmed: the failing line used this tensor, and it is on the CPU."
_MAKE_ON_DEVICE = "make it with device=self.device (or device=x.device in a plain layer), or add .to(self.device)."
_MOVE_THE_FIELD = (
    "move it in your transfer_batch_to_device or in the batch's .to method, or return it in a dict or a tuple."
)


def tensor_on_cpu(failure: Failure) -> Finding | None:
    """Finds the tensor of the failing line that was left on the CPU."""
    line = user_line(failure.lines)
    if "tensor-on-cpu" not in failure.suspects or line is None:
        return None
    nodes = line.syntax()
    statement = _without_the_moved(_statement_at(nodes, line.number))
    variables = {**line.frame.f_globals, **line.frame.f_locals}
    written = {ast.unparse(node): source.value_of(node, variables) for node in statement if isinstance(node, ast.expr)}
    inner = failure.lines[: failure.lines.index(line)]
    used = [*(value for callee in inner for value in _held_by(callee)), *written.values()]
    unregistered = _unregistered(failure.model)
    for tensor in filter(_is_left_behind, used):
        if path := failure.field_that_is(tensor):
            return _on_cpu(f"{path} was left on the CPU.", fix=_MOVE_THE_FIELD)
        if id(tensor) in unregistered:
            path, fix = unregistered[id(tensor)]
            message = f"self.{path} is not registered with the model, so it stayed on the CPU when the model moved."
            return _on_cpu(message, fix=fix)
    for name, value in written.items():
        if _is_left_behind(value):
            made = _assignment(nodes, name, line)
            origin = f", made at {made} by `{made.source}`," if made else ""
            return _on_cpu(f"{name}{origin} is on the CPU.")
    for call in filter(_makes_a_cpu_tensor, statement):
        evidence = "likely: it is on the failing line, and names no device."
        return _on_cpu(f"`{ast.unparse(call)}` makes a tensor on the CPU.", evidence)
    return None


def _on_cpu(message: str, evidence: str = _CONFIRMED, fix: str = _MAKE_ON_DEVICE) -> Finding:
    return Finding("tensor-on-cpu", message, evidence=evidence, fix=fix)


def cpu_tensor_in_collective(failure: Failure) -> Finding | None:
    """Names the logged value or the metric that reached NCCL while it was on the CPU."""
    if "cpu-tensor-in-nccl" not in failure.suspects:
        return None
    owners = [line.frame.f_locals.get("self") for line in failure.lines]
    if name := step_internals.metric_being_synced(failure.lines):
        what, fix = f"the value logged as {name!r}", "log value.to(self.device), or a plain number."
    elif metric := next((owner for owner in owners if isinstance(owner, Module) and is_metric(owner)), None):
        held = (
            path
            for name, value in own_attributes(failure.model)
            for path, item in fields(value, name)
            if item is metric
        )
        path = failure.layer or next(held, "")
        what = f"the state of the metric {f'self.{path}' if path else type(metric).__name__}"
        fix = (
            "make the metric an attribute of the module, or part of a MetricCollection, and update it with tensors on "
            "the GPU; or call .to(self.device) on it."
        )
    else:
        what, fix = "a tensor", "move it with .to(self.device) before the collective."
    return Finding(
        "cpu-tensor-in-nccl",
        f"{what} is on the CPU, and NCCL's collectives take GPU tensors only.",
        evidence="confirmed: the process group refused it.",
        fix=fix,
    )


def cuda_in_dataset(failure: Failure, loaders: Iterable[Any]) -> Finding | None:
    """Finds a dataset that uses CUDA although its loader has workers or pins memory."""
    if "cuda-in-dataset" not in failure.suspects:
        return None
    for loader in loaders:
        workers, pinned = getattr(loader, "num_workers", 0), getattr(loader, "pin_memory", False)
        path = next(_cuda_tensors(getattr(loader, "dataset", None), "dataset", {}), None)
        setting = f"num_workers={workers}" if workers else "pin_memory=True"
        fix = "keep the dataset on the CPU, since Lightning moves each batch; or use num_workers=0 without pin_memory."
        if path and (workers or pinned):
            message = f"{path} is a CUDA tensor, which a DataLoader with {setting} cannot use."
            return Finding("cuda-in-dataset", message, evidence="confirmed by looking in the dataset.", fix=fix)
        if workers and "DataLoader worker" in str(failure.error) and "CUDA" in str(failure.error):
            message = f"the dataset or its collate function uses CUDA, which a DataLoader with {setting} cannot do."
            return Finding("cuda-in-dataset", message, evidence="likely: a worker raised this error.", fix=fix)
    return None


def _cuda_tensors(dataset: object, name: str, seen: dict[int, object], depth: int = 0) -> Iterator[str]:
    """Yields the paths of a dataset's CUDA tensors. ``seen`` is shared, since many subsets may be of one dataset."""
    seen[id(dataset)] = dataset
    for attribute, value in getattr(dataset, "__dict__", {}).items():
        for path, item in fields(value[:100] if type(value) is list else value, f"{name}.{attribute}", seen):
            if isinstance(item, Tensor) and item.is_cuda:
                yield path
            elif isinstance(item, Dataset) and depth < 8 and id(item) not in seen:
                yield from _cuda_tensors(item, path, seen, depth + 1)


def _is_left_behind(value: object) -> TypeGuard[Tensor]:
    """Tells whether a value is a CPU tensor that cannot meet a GPU's. One with no dimensions mixes with any device."""
    return isinstance(value, Tensor) and value.device.type == "cpu" and value.dim() > 0


def _held_by(line: Line) -> Iterator[object]:
    for value in line.frame.f_locals.values():
        yield from source.parts_of(value).values() if isinstance(value, Module) else [value]


def _unregistered(model: Module) -> dict[int, tuple[str, str]]:
    """Returns, by its id, the path of each tensor that the model holds without knowing it, and the fix."""
    found: dict[int, tuple[str, str]] = {}
    seen: dict[int, object] = {}
    for name, value in own_attributes(model):
        for path, item in fields(value, name, seen):
            if isinstance(item, Tensor):
                fix = f'register it: self.register_buffer("{name.rpartition(".")[2]}", tensor), or nn.Parameter.'
                found.setdefault(id(item), (path, fix))
            elif isinstance(item, Module) and id(item) not in seen:
                seen[id(item)] = item
                for weight in item.parameters():
                    found.setdefault(id(weight), (path, "hold the layers in nn.ModuleList or nn.ModuleDict."))
    return found


def _statement_at(nodes: list[ast.AST], number: int) -> list[ast.AST]:
    """Returns the nodes of the innermost statement that covers a line."""
    covering = [
        node for node in nodes if isinstance(node, ast.stmt) and node.lineno <= number <= (node.end_lineno or 0)
    ]
    return list(ast.walk(covering[-1])) if covering else []


def _without_the_moved(statement: list[ast.AST]) -> list[ast.AST]:
    """Leaves out what the statement itself sends to a device, as ``self.mean`` in ``self.mean[0].to(x.device)``."""
    moved = set()
    for node in statement:
        method = source.method_of(node)
        if method in ("cuda", "type_as") or (method == "to" and _names_a_device(node)):
            while isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
                node = node.func if isinstance(node, ast.Call) else node.value
                moved.add(node)
    return [node for node in statement if node not in moved]


def _names_a_device(call: Any) -> bool:
    """Tells whether a call of ``.to`` is given more than a dtype."""
    words = map(ast.unparse, [*call.args, *call.keywords])
    return not all(re.search(r"dtype|^torch\.\w+$|^non_blocking=", word) for word in words)


def _assignment(nodes: list[ast.AST], name: str, use: Line) -> Line | None:
    stores = (n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and n.id == name)
    earlier = [store.lineno for store in stores if use.frame.f_code.co_firstlineno <= store.lineno < use.number]
    return Line(use.frame, max(earlier)) if earlier else None


def _makes_a_cpu_tensor(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or any(keyword.arg in ("device", None) for keyword in node.keywords):
        return False
    return ast.unparse(node.func) in {f"torch.{name}" for name in _FACTORIES}
