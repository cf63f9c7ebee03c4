"""Collects what shows whether an evaluation's batches may change: from its code, and from its first steps."""

import functools
import re
from collections.abc import Callable
from typing import Any

from torchmetrics import Metric

from lightning_safe.core import rng, torch_internals
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.frames import definition
from lightning_safe.distributed.flight_recorder import operations_started, sizes_sent
from lightning_safe.evaluation import effects, internals

_STEP_HOOKS = ("{}_step", "on_{}_batch_start", "on_{}_batch_end", "on_before_batch_transfer", "on_after_batch_transfer")
_END_HOOKS = ("on_{}_epoch_end", "on_{}_end")
_GATHERS = re.compile(r"all_gather|gather_(all|object|distributed|features)|world_size|num_devices")
_COMMUNICATES = re.compile(rf"{_GATHERS.pattern}|all_reduce|all_to_all|^strategy$|^compute$")
_ASKS_RANK = re.compile(r"^(global_|local_|node_|get_)?rank$|is_global_zero|environ")


class Evidence:
    """Holds it for one run.

    Attributes:
        obstacle: Why the batches must be stock's.
        doubt: The same, until a step has shown that it starts no collective.
        gathers: The steps work across ranks, so that one rank cannot take back its own.
        draws: The steps, or the loader in this process, draw random numbers.
        effect: The place at which a step may keep or write something.
        knows_rank: The steps ask which rank they are on.
    """

    def __init__(self, run: BuiltinRun, stage: str) -> None:
        self._run, self._stage, self.steps_seen = run, stage, 0
        hooks = [*self._hooks(_STEP_HOOKS), run.model.forward, *internals.forward_hooks(run.model)]
        names, in_layers, self.effect, self._objects = effects.read(hooks, run.owners())
        self.knows_rank, self.draws = any(map(_ASKS_RANK.search, names)), False
        self.doubt = next((f"a layer uses {name}" for name in sorted(in_layers) if _GATHERS.search(name)), "")
        metrics = self.metrics()
        reasons = [f"the step uses {name}" for name in sorted(names) if _COMMUNICATES.search(name)]
        reasons += [f"{type(m).__name__} needs equal shares" for m in metrics if internals.needs_equal_shares(m)]
        self.gathers = bool(reasons)
        reasons += [f"the step may keep or write something at {self.effect}"] * bool(self.effect)
        if any(internals.list_states(metrics)) and any(map(_GATHERS.search, self._names_at_end)):
            reasons.append("a hook may gather a metric's samples")
        self.obstacle = next(iter(reasons), "")

    @functools.cached_property
    def _names_at_end(self) -> set[str]:
        hooks = self._hooks(_END_HOOKS)
        return set[str]().union(*effects.read(hooks, self._run.owners())[:2]) if hooks else set()

    def communicates_at_end(self) -> bool:
        return any(map(_COMMUNICATES.search, self._names_at_end - {"compute"}))

    def metrics(self) -> list[Metric]:
        """Returns the torchmetrics objects that a step can reach. A hook may have made new ones."""
        parts = [*effects.held_by(self._run.owners()), *self._objects]
        return list({id(part): part for part in parts if isinstance(part, Metric)}.values())

    def random_state(self) -> rng.Snapshot:
        return rng.capture(rng.global_generators(self._run.device))

    def has_drawn(self, before: rng.Snapshot) -> bool:
        return not all(rng.is_same(state, before[name]) for name, state in self.random_state().items())

    def watch_step(self) -> Callable[[], None]:
        """Returns what to call after the step.

        The run's first shows its collectives. The second shows changed buffers, which DDP copies in the first.
        """
        self.steps_seen += 1
        is_first, operations = self.steps_seen == 1, operations_started()
        buffers = list(self._run.model.buffers()) if self.steps_seen == 2 else []
        versions = list(map(torch_internals.version_of, buffers))

        def after() -> None:
            if versions != list(map(torch_internals.version_of, buffers)):
                self.obstacle = self.obstacle or "the step changes the model's buffers"
            self.doubt = ""
            if is_first and not self.gathers and operations_started() > operations and sizes_sent(operations):
                self.gathers, self.obstacle = True, "the step starts a collective of its own"

        return after

    def _hooks(self, names: tuple[str, ...]) -> list[Any]:
        hooks = (getattr(owner, name.format(self._stage), None) for owner in self._run.owners() for name in names)
        return [hook for hook in hooks if definition(hook)]
