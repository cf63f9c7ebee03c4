"""Collects what shows whether an evaluation's batches may change: from its code, and from its first steps."""

import functools
import re
from collections.abc import Callable
from typing import Any

from torch.utils.data import TensorDataset, default_collate
from torchmetrics import CatMetric, Metric

from lightning_safe.batches.search import generators_in
from lightning_safe.batches.shapes import SCALARS, Kind, attributes, contents, shape_of
from lightning_safe.core import rng, torch_internals
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.frames import definition
from lightning_safe.distributed.flight_recorder import calls_started, operations_started, sizes_sent
from lightning_safe.evaluation import effects, internals, statements

_STEP_HOOKS = ("{}_step", "on_{}_batch_start", "on_{}_batch_end", "on_before_batch_transfer", "on_after_batch_transfer")
_END_HOOKS = ("on_{}_epoch_end", "on_{}_end")
_GATHERS = re.compile(r"all_gather|gather_(all|object|distributed|features)|world_size|num_devices")
COMMUNICATES = re.compile(rf"{_GATHERS.pattern}|all_reduce|all_to_all|^strategy$|^compute$")
_ASKS_RANK = re.compile(r"^(global_|local_|node_|get_)?rank$|is_global_zero|rank_zero_only|sync_dist_group|environ")
_DRAWS = re.compile(r"^rand|^(bernoulli|multinomial|normal|uniform)_?$|^r?sample$")


class Evidence:
    """Holds it for one run.

    Attributes:
        obstacle: Why the batches must be stock's.
        doubt: The same, until a step has shown that it starts no collective.
        gathers: The steps work across ranks, so that one rank cannot take back its own.
        draws: The steps, or the loader in this process, draw random numbers.
        needs_stocks_order: A rank must see the samples that it sees on stock, though it need not see any twice.
        has_validated: An evaluation of this job, if only the sanity check, has shown whether anything is drawn.
        writes: The steps print, or call a logger themselves, so none of them may run twice.
        effect: The place at which a step may keep or write something.
        knows_rank: The steps ask which rank they are on.
    """

    def __init__(self, run: BuiltinRun, stage: str) -> None:
        self._run, self.stage, self.steps_seen = run, stage, 0
        hooks = [*self._hooks(_STEP_HOOKS), run.model.forward, *internals.forward_hooks(run.model)]
        names, in_layers, self.effect, chooses_by_data, self._objects = effects.read(hooks, run.owners())
        self.knows_rank, self.draws = any(map(_ASKS_RANK.search, names)), False
        self.doubt = next((f"a layer uses {name}" for name in sorted(in_layers) if _GATHERS.search(name)), "")
        metrics = _metrics_in(self._objects)
        reasons = [f"the step uses {name}" for name in sorted(names) if COMMUNICATES.search(name)]
        reasons += [f"{type(m).__name__} needs equal shares" for m in metrics if internals.needs_equal_shares(m)]
        self.gathers = bool(reasons)
        reasons += [f"the step may keep or write something at {self.effect}"] * bool(self.effect)
        if any(internals.list_states(metrics)) and any(map(_GATHERS.search, self._names_at_end)):
            reasons.append("a hook may gather a metric's samples")
        self.writes, may_draw = statements.WRITES in names, any(map(_DRAWS.search, names))
        reasons += ["the step may both draw random numbers and write"] * (self.writes and may_draw)
        self.obstacle = next(iter(reasons), "")
        # Sorted data in one device's batches can leave a rank without any sample of a group.
        self.needs_stocks_order = (
            self.knows_rank
            or self.writes
            or (run.stage == "fit" and may_draw)
            or any(chooses_by_data or not metric.sync_on_compute or isinstance(metric, CatMetric) for metric in metrics)
        )
        self._layers_may_draw, self.has_validated = any(map(_DRAWS.search, in_layers)), False
        self._metrics: list[Metric] | None = None
        self._generators: dict[str, Any] = {}

    def verdict(self) -> list[Any]:
        """Returns what decides the batches, which must be the same on all ranks. Each part is its worst if largest."""
        return [self.obstacle, self.doubt, self.gathers, self.draws, self.needs_stocks_order]

    def agree(self, verdict: list[Any]) -> None:
        self.obstacle, self.doubt, self.gathers, self.draws, self.needs_stocks_order = verdict

    def may_draw_unseen(self, loader: Any) -> bool:
        """Tells whether a fit's first validation runs code that may draw, by amounts that depend on the samples."""
        dataset = getattr(getattr(loader, "dataset", None), "dataset", getattr(loader, "dataset", None))
        is_torchs = type(dataset) is TensorDataset and loader.collate_fn is default_collate
        may_draw = self._layers_may_draw or not (loader.num_workers or is_torchs)
        return self._run.stage == "fit" and not self.has_validated and may_draw

    def begin_evaluation(self, loaders: list[Any]) -> None:
        """Looks for the generators that it may share with the training."""
        self._metrics = None
        used = [(getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)) for loader in loaders]
        roots = (getattr(part, "__self__", part) for parts in used for part in parts)
        found = [
            *filter(rng.is_generator, self._objects),
            *(one for root in roots for one in generators_in(root).values()),
        ]
        self._generators = rng.global_generators(self._run.device) | {str(id(one)): one for one in found}

    @functools.cached_property
    def _names_at_end(self) -> set[str]:
        hooks = self._hooks(_END_HOOKS)
        return set[str]().union(*effects.read(hooks, self._run.owners())[:2]) if hooks else set()

    def communicates_at_end(self) -> bool:
        return any(map(COMMUNICATES.search, self._names_at_end - {"compute"}))

    def adds_up_itself(self) -> bool:
        """Tells whether a hook may gather the ranks' logged values, and would add up a sum a second time."""
        return "callback_metrics" in self._names_at_end and self.communicates_at_end()

    def metrics(self) -> list[Metric]:
        """Returns the torchmetrics objects that a step can reach. An evaluation's first hooks may make new ones."""
        if self._metrics is None:
            self._metrics = _metrics_in([*effects.held_by(self._run.owners()), *self._objects])
        return self._metrics

    def random_state(self) -> rng.Snapshot:
        return rng.capture(self._generators)

    def restore_random_state(self, state: rng.Snapshot) -> None:
        rng.restore(state, self._generators)

    def has_drawn(self, before: rng.Snapshot) -> bool:
        return not all(rng.is_same(state, before[name]) for name, state in self.random_state().items())

    def watch_step(self) -> Callable[[], None]:
        """Returns what to call after the step.

        The run's first shows its collectives. The second shows changes to the model: the first fills its caches, and
        has DDP copy its buffers.
        """
        self.steps_seen += 1
        is_first, operations = self.steps_seen == 1, operations_started()
        held = [] if is_first else effects.reachable([self._run.model])
        of_metrics = {id(value) for metric in _metrics_in(held) for value in vars(metric).values()}
        before = _state_of(held := [part for part in held if id(part) not in of_metrics])

        def after() -> None:
            if before != _state_of(held):
                self.obstacle = self.obstacle or "the step changes the model's buffers or helpers"
            self.doubt = ""
            # Only the flight recorder tells its own from those of DDP and of logging, and that may be off.
            has_started = is_first and not self.gathers and operations_started() > operations
            if has_started and (sizes_sent(operations) or not calls_started({})):
                self.gathers, self.obstacle = True, "the step starts a collective that may be its own"

        return after

    def _hooks(self, names: tuple[str, ...]) -> list[Any]:
        hooks = (getattr(owner, name.format(self.stage), None) for owner in self._run.owners() for name in names)
        return [hook for hook in hooks if definition(hook)]


def _metrics_in(parts: list[Any]) -> list[Metric]:
    return list({id(part): part for part in parts if isinstance(part, Metric)}.values())


def _state_of(parts: list[Any]) -> list[object]:
    """Returns the versions of the layers' buffers, and the lengths and numbers in their helpers."""
    state: list[object] = []
    for part in parts:
        if (kind := shape_of(part).kind) is Kind.MODULE:
            buffers = torch_internals.tensor_stores(part)[1].values()
            state += [torch_internals.version_of(buffer) for buffer in buffers if buffer is not None]
        elif kind is Kind.BUILTIN:
            state.append(len(contents(part)))
        elif kind is Kind.OBJECT:
            state += [repr(value) for value in attributes(part).values() if type(value) in SCALARS]
    return state
