"""Checks the ranks' copies of the model: their shapes, the gradients that DDP waits for, and their values."""

import json
import math
import re
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_safe.core import tensors, torch_internals
from lightning_safe.core.builtin import BuiltinCheck, TrainingCheck, is_power_of_two
from lightning_safe.core.facts import BuiltinRun, LearningFacts, RankFacts
from lightning_safe.core.tensors import reading
from lightning_safe.distributed.flight_recorder import operations_started, sizes_sent
from lightning_safe.distributed.store import Peers, digest
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

# Replicas that a user averages by hand every few steps are equal at these multiples.
FIRST_BATCH = 240
# A part that DDP does not average gets so many epochs, or batches, to be averaged by hand.
PATIENCE_EPOCHS, PATIENCE_BATCHES = 10, 1000
_BY_HAND, _WERE_EQUAL = "replicas are averaged by hand", "replicas were equal after steps that DDP did not average"
SAMPLE = 2**14
# Where no reason is known, different GPU models may round an update differently.
TOLERANCE = 1e-4
# Under any other communication hook, such as local SGD's, replicas may differ by design.
_AVERAGING = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook", "powerSGD_hook", "batched_powerSGD_hook")
_UNKNOWN = (
    "its gradients are averaged, so something else changes it or them on some ranks only",
    "look for a hook that changes weights or gradients under `if is_global_zero`, or by what only this rank has seen.",
)


def shapes_differ(model: Module, peers: Peers) -> Iterator[Finding]:
    """Compares the shapes of the parameters with those of the first rank to get here.

    DDP pairs parameters by position, so only their names may differ.
    """
    own = [(name, list(weight.shape)) for name, weight in _synchronised(model) if not is_lazy(weight)]
    key = digest(str([shape for _, shape in own]))
    first_rank, first_key = peers.compare("shapes", key, own)
    if first_key == key:
        return
    pairs = zip_longest(json.loads(peers.read(f"shapes/{first_key}") or "[]"), own, fillvalue=("", [-1]))
    differing = next(pair for pair in pairs if pair[0][1] != pair[1][1])
    yield Finding(
        "parameters-differ",
        "the ranks have built different models. The first parameter that differs:",
        details=tuple(
            f"rank {rank}: {f'{name} has shape {tuple(shape)}' if name else 'no further parameter'}"
            for rank, (name, shape) in sorted(zip((first_rank, peers.rank), differing, strict=True))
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


class ReplicaDrift(TrainingCheck):
    """Warns if the ranks' copies of a trained parameter have come to differ."""

    name = "replica-drift"
    needs = (LearningFacts, RankFacts, *torch_internals.DDP_NAMES, *torch_internals.COLLECTIVE_NAMES)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._averaged = {id(weight) for weight in Module.parameters(run.model) if weight.requires_grad}
        self._progress, self._compared_at = run.progress, 0
        self._backward: bool | None = None  # Whether the last one since an update was averaged.
        self._stepped_without_backward = weakref.WeakValueDictionary[int, Optimizer]()
        self._is_off = self._is_due = False
        self._operations: int | None = None  # Before the first step.
        self._apart_since: tuple[int, int] | None = None
        self._checksums: dict[str, int] = {}  # Of what DDP does not average, at the last comparison.

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None and run.wraps_whole_model

    def on_epoch_start(self) -> None:
        if self._operations is None:
            self._operations = operations_started()
        self._is_due |= (
            self._progress.epochs <= 8
            or is_power_of_two(self._progress.epochs)
            or self._progress.batches >= self._compared_at + 100
        )

    def before_training_step(self, args: Sequence[Any]) -> None:
        if self._is_due and not self.run.has_other_passes:
            self._compare()

    def before_backward(self, loss: Tensor) -> None:
        self._backward = (wrapper := self.run.wrapper) is not None and wrapper.require_backward_grad_sync

    def before_update(self, optimizer: Optimizer) -> None:
        if self._is_due and self.run.has_other_passes and self._updates_replicas(optimizer):
            self._compare()
        self._is_off |= self._backward is False  # Local steps, under `no_sync`.
        if self._backward is None:
            self._stepped_without_backward[id(optimizer)] = optimizer
        self._backward = None

    def on_batch_end(self) -> None:
        self._is_due |= self._progress.batches % FIRST_BATCH == 0 and is_power_of_two(
            self._progress.batches // FIRST_BATCH
        )

    def on_success(self) -> None:
        """Compares the replicas once more. Only now is it known that no hook averages the replicas at the end."""
        self._compare(is_last=True)

    def _updates_replicas(self, optimizer: Optimizer) -> bool:
        return (wrapper := self.run.wrapper) is not None and tensors.updates(optimizer, wrapper)

    def _compare(self, is_last: bool = False) -> None:
        run, wrapper, self._is_due, self._compared_at = self.run, self.run.wrapper, False, self._progress.batches
        if self._is_off or wrapper is None or not self._progress.batches or torch_internals.is_joining(wrapper):
            return
        if not all(
            getattr(hook, "__name__", "") in _AVERAGING for hook in torch_internals.communication_hooks(wrapper)
        ):
            return
        model = torch_internals.uncompiled(wrapper.module)
        held, ignored = set(map(id, tensors.held_by(run.optimizers()))), torch_internals.names_ignored_by_ddp(model)
        weights = {
            name: weight
            for name, weight in model.named_parameters()
            if id(weight) in held and weight.requires_grad and name not in ignored and tensors.is_plain(weight)
        }
        local = {id(weight) for weight in tensors.held_by(self._stepped_without_backward.values())}
        unaveraged = {name for name, one in weights.items() if id(one) in local or id(one) not in self._averaged}
        if unaveraged and self._apart_since is None:
            self._apart_since = self._progress.epochs, self._progress.batches
        with reading():
            own = {name: _summary(weight) for name, weight in weights.items()}
        groups = (group for one in filter(self._updates_replicas, run.optimizers()) for group in one.param_groups)
        rates = [rate for group in groups if type(rate := group.get("lr")) is float]
        earlier, self._checksums = self._checksums, {name: own[name][0] for name in unaveraged}
        has_moved_alone = bool(local) or any(own[name][0] != earlier[name] for name in earlier.keys() & own.keys())
        steps = self._steps_of(weights)
        first = self._first_if_different(own, [rates, steps], is_last, has_moved_alone)
        if first is None:
            return
        rank, theirs, (their_rates, their_steps) = first
        differing = [name for name in own if name in theirs and theirs[name][0] != own[name][0]]
        if differing and self._is_averaged_by_hand(weights, differing):
            self._is_off = True
            return
        is_in_step = rates == their_rates and all(steps[name] == their_steps[name] for name in differing)
        if is_last and is_in_step and not unaveraged.issuperset(differing):
            return  # After the last epoch, one rank may load other weights.
        for name in differing:
            # A step that leaves DDP out may be meant to average once, at the end.
            is_due = is_last or (id(weights[name]) not in local and self._has_waited())
            if name in unaveraged and (not is_due or run.peers.read(_WERE_EQUAL) is not None):
                continue
            sizes = own[name][1], theirs[name][1]
            reason = self._reason(weights[name], rates, their_rates) or _unequal_steps(steps[name], their_steps[name])
            if all(map(math.isfinite, sizes)) and (reason or not math.isclose(*sizes, rel_tol=TOLERANCE)):
                self._is_off = True
                when = f"after {self._progress.batches} batches" + ", at the end of fit" * is_last
                where = "" if is_last else str(run.position())
                return run.report.warn(_finding(name, sorted([rank, run.rank]), when, where, reason or _UNKNOWN))

    def _steps_of(self, weights: Mapping[str, Tensor]) -> dict[str, int]:
        """Counts each weight's updates. ``global_step`` also counts an optimizer that one rank has to itself."""
        steps: Counter[int] = Counter()
        # A rank's own pass may have begun its counts anew.
        for optimizer in () if self.run.has_other_passes else self.run.optimizers():
            steps.update(dict.fromkeys(map(id, tensors.held_by([optimizer])), self._progress.updates[id(optimizer)]))
        return {name: steps[id(weight)] for name, weight in weights.items()}

    def _has_waited(self) -> bool:
        epochs, batches = self._apart_since or (self._progress.epochs, self._progress.batches)
        return self._progress.epochs - epochs >= PATIENCE_EPOCHS or self._progress.batches - batches >= PATIENCE_BATCHES

    def _is_averaged_by_hand(self, weights: Mapping[str, Tensor], differing: list[str]) -> bool:
        """Tells whether the program has sent several parameters in one tensor, or most of what differs one by one.

        Not all of it, since a program may keep a bias or a head to each rank.
        """
        sent = sizes_sent(self._operations or 0, integers=False) - {1}
        sizes = [weights[name].numel() for name in differing]
        is_flattened = max(sent, default=0) > max(weight.numel() for weight in weights.values())
        is_seen = is_flattened or 2 * sum(size for size in sizes if size in sent) >= sum(sizes)
        if is_seen:  # The flight recorder forgets, and another rank may be the one to find the next difference.
            self.run.peers.post(_BY_HAND, "")
        return is_seen or self.run.peers.read(_BY_HAND) is not None

    def _first_if_different(self, own: dict[str, Any], progress: object, is_last: bool, has_moved_alone: bool) -> Any:
        """Returns what the first rank to get here has posted, if that differs from this rank's."""
        peers = self.run.peers
        # The ranks may be in different epochs.
        topic = f"replicas/{'end' if is_last else 'step'}/{self.run.step_of_replicas()}"
        key = digest(str([checksum for checksum, _ in own.values()]))
        first_rank, first = peers.compare(topic, key, [self.run.rank, own, progress])
        posted = None if first == key or first_rank == peers.rank else peers.read(f"{topic}/{first}")
        if first == key and first_rank != peers.rank and has_moved_alone:
            peers.post(_WERE_EQUAL, "")
        may_come_again = is_last and self.run.has_other_passes  # Any optimizer's end ends a training.
        if not may_come_again and peers.count(topic) == self.run.world_size:
            peers.forget([], [topic, f"{topic}/{first}"], [topic])
        return posted and json.loads(posted)

    def _reason(self, weight: Tensor, rates: list[float], their_rates: list[float]) -> tuple[str, str] | None:
        if id(weight) not in self._averaged:
            return (
                "it was unfrozen or added after DDP had wrapped the model, so its gradients are not averaged",
                "have it need a gradient when fit begins, and hold it back with a learning rate of 0; or unfreeze it "
                "between two calls of fit. BackboneFinetuning freezes too early for DDP.",
            )
        if rates != their_rates:
            return (
                f"their learning rates differ: {rates[:3]} and {their_rates[:3]}",
                "log the metric that the scheduler monitors with sync_dist=True, and change the rate on every rank.",
            )
        if any(held is weight for held in tensors.held_by(self._stepped_without_backward.values())):
            return (
                "the step calls backward() itself, so DDP has not averaged the gradients",
                "call self.manual_backward(loss) instead of loss.backward().",
            )
        return None


def _unequal_steps(steps: int, their_steps: int) -> tuple[str, str] | None:
    fix = "step on the same batches on every rank; if batch_idx decides that, give the ranks epochs of equal length."
    return None if steps == their_steps else (f"they have made {steps} and {their_steps} optimizer steps", fix)


def _summary(weight: Tensor) -> tuple[int, float]:
    """Returns a checksum and the norm of a weight's first values."""
    sample = weight.detach().flatten()[:SAMPLE].cpu().double()
    return zlib.crc32(sample.contiguous().numpy().data), sample.norm().item()


def _finding(name: str, ranks: list[int], when: str, position: str, reason: tuple[str, str]) -> Finding:
    return Finding(
        "replicas-differ",
        f"the ranks' models have drifted apart, and only rank 0's is saved. The first parameter that differs is "
        f"{name}: {reason[0]}.",
        where=position,
        evidence=f"confirmed by its checksum on ranks {ranks[0]} and {ranks[1]} {when}.",
        fix=reason[1],
    )
