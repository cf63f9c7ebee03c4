"""Parameters that differ between ranks, or that took no part in the loss."""

import re
from collections.abc import Iterator

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from lightning_safe import torch_internals
from lightning_safe.distributed import agreement
from lightning_safe.findings import Finding, listed, name_ranks


def shapes_differ(model: Module, device: torch.device) -> Iterator[Finding]:
    """A collective. DDP pairs parameters by position, so their names may differ but their shapes may not."""
    shapes = [(name, tuple(weight.shape)) for name, weight in _synchronised(model) if not is_lazy(weight)]
    if agreement.same_everywhere(str([shape for _, shape in shapes]), device):
        return
    everyone = agreement.gather(shapes)
    for position in range(max(map(len, everyone.values()))):
        here = {rank: own[position] if position < len(own) else ("", None) for rank, own in everyone.items()}
        if len({shape for _, shape in here.values()}) > 1:
            yield Finding(
                "parameters-differ",
                "the ranks have built different models. The first parameter that differs:",
                details=tuple(
                    f"{name_ranks(ranks)}: {f'{name} has shape {shape}' if name else 'no further parameter'}"
                    for (name, shape), ranks in agreement.by_value(here)
                ),
                evidence="confirmed by comparing the shapes across ranks.",
                fix="build the model from values that are the same on every rank: count classes or tokens on the "
                "whole dataset rather than a shard, and seed anything random.",
            )
            return


def without_gradient(model: Module) -> list[str]:
    """The trainable parameters that a backward pass has missed; none if there has been no backward pass."""
    trainable = [(name, weight) for name, weight in _synchronised(model) if weight.requires_grad]
    missed = [name for name, weight in trainable if weight.grad is None]
    return missed if len(missed) < len(trainable) else []


def unused_parameters(model: Module, error: BaseException) -> Finding | None:
    trainable = [name for name, weight in _synchronised(model) if weight.requires_grad]
    indices = re.search(r"indices which did not receive grad for rank \d+:((?: \d+)+)", str(error))
    named = [trainable[index] for index in map(int, indices[1].split()) if index < len(trainable)] if indices else []
    if not (names := named or without_gradient(model)):
        return None
    return Finding(
        "unused-parameters",
        f"{listed(names)}: took no part in the last step's loss, but DDP waits for the gradient of every parameter.",
        evidence="confirmed by DDP's own list." if named else "confirmed: they have no gradient, and the others do.",
        fix="remove them or call .requires_grad_(False) on them; if they are used in some steps only, pass "
        "SafeDDPStrategy(find_unused_parameters=True).",
    )


def _synchronised(model: Module) -> Iterator[tuple[str, torch.nn.Parameter]]:
    ignored = torch_internals.names_ignored_by_ddp(model)
    return ((name, weight) for name, weight in model.named_parameters() if name not in ignored)
