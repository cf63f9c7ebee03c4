"""Looks at a model before fit, for layers that would never train."""

from collections.abc import Iterator

from torch import nn

from lightning_safe.batches.shapes import SCALARS, Kind, base_of, places, shape_of
from lightning_safe.core.torch_internals import own_attributes
from lightning_safe.findings import Finding, listed

# A container this long holds data, and walking it would delay the first step.
_LONGEST_CONTAINER = 2_000


def inspect_model(model: nn.Module, with_metrics: bool = True) -> list[Finding]:
    """Finds layers that are hidden in plain containers, and ``nn.DataParallel`` inside the model.

    A hidden metric has nothing to train, and works or else raises. So it counts only as the cause of an error.
    """
    return [*_unregistered(model, with_metrics), *_data_parallel(model)]


def _unregistered(model: nn.Module, with_metrics: bool) -> Iterator[Finding]:
    registered = {id(part) for part in (*nn.Module.modules(model), *nn.Module.parameters(model))}
    found = [(path, part) for path, part in _contained(model) if id(part) not in registered]
    hidden = [path for path, part in found if _is_lost(part, registered, with_metrics)]
    if hidden:
        yield Finding(
            "unregistered-module",
            f"{listed([f'self.{path}' for path in hidden])}: held in a plain container, where the model cannot see "
            "it. It is not trained, moved to the device, synchronised or saved.",
            fix="use nn.ModuleList or nn.ModuleDict (nn.ParameterList for parameters, MetricCollection for metrics). "
            "If it is hidden on purpose, call .requires_grad_(False) on it.",
        )


def _contained(model: nn.Module) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    pending = [(path, value) for path, value in own_attributes(model) if shape_of(value).kind is Kind.BUILTIN]
    seen: set[int] = set()
    for path, value in pending:
        if isinstance(value, nn.Module | nn.Parameter):
            yield path, value
        elif shape_of(value).kind is Kind.BUILTIN and id(value) not in seen:
            seen.add(id(value))
            if base_of(value).__len__(value) <= _LONGEST_CONTAINER:
                pending += [(f"{path}[{key!r}]", item) for key, item in places(value) if type(item) not in SCALARS]


def _is_lost(part: nn.Module | nn.Parameter, registered: set[int], with_metrics: bool) -> bool:
    if isinstance(part, nn.Parameter):
        return part.requires_grad
    if with_metrics and any(is_metric(layer) and id(layer) not in registered for layer in nn.Module.modules(part)):
        return True
    # A teacher that was frozen or put in evaluation mode is hidden on purpose.
    return part.training and any(
        weight.requires_grad and id(weight) not in registered for weight in nn.Module.parameters(part)
    )


def is_metric(layer: nn.Module) -> bool:
    return any(base.__module__ == "torchmetrics.metric" for base in type(layer).__mro__)


def _data_parallel(model: nn.Module) -> Iterator[Finding]:
    if paths := [f"self.{path}" for path, layer in model.named_modules() if isinstance(layer, nn.DataParallel)]:
        yield Finding(
            "data-parallel-inside",
            f"{listed(paths)}: nn.DataParallel spreads each batch over every GPU, against the Trainer's own placement.",
            fix="remove the wrapper and pass Trainer(devices=N, strategy=SafeDDPStrategy()); divide batch_size by N.",
        )
