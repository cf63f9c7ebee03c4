"""Parameters that differ between ranks, or that took no part in the loss."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from lightning_safe.core import torch_internals
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, RankFacts
from lightning_safe.distributed.store import Peers, digest
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed


def shapes_differ(model: Module, peers: Peers) -> Iterator[Finding]:
    """Compares the shapes of the parameters with those of the first rank to get here.

    DDP pairs parameters by position, so only their names may differ.
    """
    own = [(name, list(weight.shape)) for name, weight in _synchronised(model) if not is_lazy(weight)]
    key = digest(str([shape for _, shape in own]))
    if peers.read("shapes") is None:
        peers.post(f"shapes/{key}", json.dumps(own))
    first_rank, first_key = peers.first("shapes", f"{peers.rank} {key}").split()
    if first_key == key:
        return
    pairs = zip_longest(json.loads(peers.read(f"shapes/{first_key}") or "[]"), own, fillvalue=("", [-1]))
    differing = next(pair for pair in pairs if pair[0][1] != pair[1][1])
    yield Finding(
        "parameters-differ",
        "the ranks have built different models. The first parameter that differs:",
        details=tuple(
            f"rank {rank}: {f'{name} has shape {tuple(shape)}' if name else 'no further parameter'}"
            for rank, (name, shape) in sorted(zip((int(first_rank), peers.rank), differing, strict=True))
        ),
        evidence="confirmed by comparing the shapes across ranks.",
        fix="build the model from values that are the same on every rank: count classes or tokens on the whole "
        "dataset rather than a shard, and seed anything random.",
    )


def without_gradient(model: Module) -> list[str]:
    """Returns the trainable parameters that a backward pass has missed; none if there has been no backward pass."""
    trainable = [(name, weight) for name, weight in _synchronised(model) if weight.requires_grad]
    missed = [name for name, weight in trainable if weight.grad is None]
    return missed if len(missed) < len(trainable) else []


def unused_parameters(model: Module, error: str) -> Finding | None:
    """Names the parameters that took no part in the loss, from DDP's error or else from their gradients."""
    trainable = [name for name, weight in _synchronised(model) if weight.requires_grad]
    indices = re.search(r"indices which did not receive grad for rank \d+:((?: \d+)+)", error)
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


class ParameterShapes(BuiltinCheck):
    """Stops ranks that have built different models, before DDP wraps them."""

    name = "parameter-shapes"
    needs = (RankFacts, *torch_internals.DDP_NAMES)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None and run.wraps_whole_model

    def before_setup(self) -> None:
        self.run.report.stop(*shapes_differ(self.run.model, self.run.peers))


class UnusedParameters(BuiltinCheck):
    """Names the parameters whose gradients DDP has waited for in vain."""

    name = "unused-parameters"
    needs = (RankFacts, *torch_internals.DDP_NAMES)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None and run.layout == "replicated"

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if "unused-parameters" not in failure.suspects:
            return
        # DDP numbers the parameters of the module that it wraps.
        if finding := unused_parameters(failure.model, str(failure.error) if self.run.wraps_whole_model else ""):
            yield replace(finding, where=failure.position)
