"""Follows a fit, so that it can say at any save where the run stands and what is needed to go on from there."""

import enum
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_safe.checkpoints.contents import has_changed, sample_of
from lightning_safe.checkpoints.resume import attributes, loaders, metric_internals, settings, writes
from lightning_safe.checkpoints.resume.cut_epoch import CutEpoch
from lightning_safe.checkpoints.resume.loaders import Fingerprint, NextFetch
from lightning_safe.checkpoints.resume.unsaved import Changes
from lightning_safe.core import rng
from lightning_safe.core.frames import stack
from lightning_safe.core.patches import Patches
from lightning_safe.distributed.store import Peers
from lightning_safe.findings import listed
from lightning_safe.host import internals, loop_internals

# Keeps our part of a checkpoint small. Only a numpy Generator has less than 2.5 kB of state.
_MOST_GENERATORS, _LARGE_GENERATOR = 480, 20
# What a step changes is observed at the steps 1, 16, 256 and so on of a process.
_OBSERVED_STEPS = 16


class Phase(enum.StrEnum):
    """Says how far the run had come with its latest batch. The values are part of the format."""

    IN_STEP = "in step"
    BEFORE_MODEL_HOOK = "before the model's on_train_batch_end"
    BEFORE_VALIDATION = "before validation"
    VALIDATED = "validated"
    BETWEEN_BATCHES = "between batches"
    EPOCH_END = "epoch end"
    BETWEEN_EPOCHS = "between epochs"


class Recorder:
    """Records one rank's progress and random state during a fit. It calls none of the user's code.

    Args:
        guarded: Calls a function with its arguments, and turns the repair off if it fails.

    Attributes:
        generators: The global ones, and those that the model and the data keep.
        configured_rates: The learning rates that ``configure_optimizers`` gave when the training first began.
        writers: The hooks that were seen to act outside the process; of the epoch's first, only in this epoch.
        loaded: The tensors in plain attributes that loading a checkpoint has changed.
        has_ended: ``on_train_epoch_end`` has had its effect for this epoch in an earlier run.
        waiting_sums: Logged values from before a resume, which no step has taken up yet.
    """

    def __init__(self, trainer: Trainer, peers: Peers, guarded: Callable[..., object]) -> None:
        self.trainer, self.peers, self._guarded = trainer, peers, guarded
        self.phase: Phase | None = None
        self.changes, self.seeds = Changes(trainer), settings.Seeds()
        self.generators: dict[str, Any] = {}
        self.metrics: dict[str, Any] = {}
        self.configured_rates: list[float] = []
        self.writers: set[str] = set()
        self.waiting_sums: dict[str, Any] = {}
        self.split: int | None = None
        self.loaded: set[str] = set()
        self.has_ended = self._has_validated_to_stop = False
        self._progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        self._device = trainer.strategy.root_device
        self._has_new_loaders = True
        self._has_too_many_generators = False
        self._held: list[str] = []
        self._snapshots: dict[str, rng.Snapshot] = {}
        self._fetches: dict[str, tuple[int, rng.Snapshot]] = {}
        self._periods: dict[str, int] = {}
        self._beginning: tuple[Fingerprint, Any] | None = None
        self._steps, self._next_observed, self._step_at_fetch = 0, 1, -1
        self._observing = ExitStack()
        self._set_up, self._objects_set_up = dict[str, Any](), list[str]()
        self._at_validation: dict[str, Any] | None = None
        self._trained: list[Any] = []
        self._at_stop: dict[str, Any] | None = None
        self._at_cut: CutEpoch | None = None

    @property
    def is_cut(self) -> bool:
        """Tells whether ``max_steps`` or a timer has ended the epoch early. A longer run would have gone on in it."""
        return self._at_cut is not None

    def close(self) -> None:
        self._observing.close()

    def progress_dicts(self) -> list[dict[str, Any]]:
        """Returns the dicts that hold where the run stands. Copies of them bring the recorder back to this moment."""
        return [vars(self), self._snapshots, self._fetches]

    def search(self) -> None:
        """Finds the generators, metrics and other objects that the program has now."""
        self.changes.search()
        self.metrics = metric_internals.model_metrics(self.trainer)
        self.generators, room = rng.global_generators(self._device), _MOST_GENERATORS
        for path, generator in self.changes.attributes.generators.items():
            is_small = isinstance(generator, np.random.Generator) or generator in self.generators.values()
            if room >= 0 and (room := room - (1 if is_small else _LARGE_GENERATOR)) >= 0:
                self.generators[path] = generator
        self._has_too_many_generators = room < 0
        self._held = [path for path, found in self.generators.items() if self.changes.attributes.value(path) is found]
        self.seeds.note(self.generators)

    def capture(self) -> rng.Snapshot:
        return rng.capture(self.generators)

    def restore(self, snapshot: rng.Snapshot) -> None:
        rng.restore(snapshot, self.generators)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Notes which tensor attributes the hooks that load a checkpoint change.

        It reads all attributes, which a save has no time for.
        """
        found = self.changes.attributes
        self.changes.search()
        before = found.read(is_bounded=False)
        yield
        changed = attributes.changed(before, found.read(is_bounded=False))
        self.loaded |= {path for path in changed if isinstance(found.value(path), Tensor)}

    def before_load(self) -> None:
        """Records the random state before the loaders are made, since making one may draw its samples."""
        self.search()
        self._snapshots["load"] = self.capture()

    def before_first_iter(self) -> None:
        self.search()
        self._snapshots["iter"], self._has_new_loaders = self.capture(), True

    def before_iter(self) -> None:
        if any(generator is not self.generators.get(path) for path, generator in self._held_generators()):
            self.search()
        self._snapshots["iter"] = self.capture()

    def before_epoch_hooks(self) -> None:
        self.phase = None
        if self._has_new_loaders:
            self._has_new_loaders = False
            self.search()
            self.changes.begin()
            self.split = settings.split(self.changes.attributes)
        self._snapshots["hooks"] = self.capture()

    @contextmanager
    def observing(self, name: str) -> Iterator[None]:
        """Notes which of the user's hooks of this name act outside the process."""
        hooks = writes.user_hooks(self.trainer, name)
        self.writers -= hooks.keys()
        with writes.watching(self.trainer, hooks, self.writers):
            yield

    def after_epoch_hooks(self) -> None:
        has_writer = any(hook.endswith("on_train_epoch_start") for hook in self.writers)
        self._set_up, self._objects_set_up = self.changes.set_up_so_far() if has_writer else ({}, [])

    def obstacle(self) -> str:
        """Returns why a save made now would be of no use, though one between epochs would be; or else ""."""
        if not self._objects_set_up or self.phase in (Phase.EPOCH_END, Phase.BETWEEN_EPOCHS):
            return ""
        names = listed(self._objects_set_up, 3)
        return f"a resume inside this epoch would lack {names}, since on_train_epoch_start also writes files."

    def before_epoch(self) -> None:
        self._fetches.clear()
        self._periods, self._beginning = {}, None
        self._at_cut = self._at_stop = None
        self.has_ended = self._has_validated_to_stop = False
        trainer, training = self.trainer, loop_internals.training_loaders(self.trainer)
        is_share = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches < 1
        for index, (loader, limit) in enumerate(zip(training, loop_internals.limits(trainer), strict=True)):
            if not loaders.is_map_style(loader) and not isinstance(loader, list) and not loaders.has_workers(loader):
                self._periods["stream"] = 1
            elif limit < trainer.num_training_batches:  # A shorter one starts again inside the epoch.
                self._periods[f"cycle {index}"] = 1 if is_share else int(limit) or 1

    def before_step(self) -> None:
        self._steps, self._step_at_fetch = self._steps + 1, self.trainer.global_step
        if self._steps == self._next_observed:
            self._next_observed *= _OBSERVED_STEPS
            self._observe_step()
        self.before_fetch(self._progress.current.ready)

    def before_fetch(self, done: int) -> None:
        """Records the random state before a fetch that may draw from it.

        A sampler draws its seed at the first fetch, and a stream in this process may draw at each.
        """
        self.phase = Phase.IN_STEP
        for name, period in self._periods.items():
            if done % period == 0:  # The data's own generators come back by themselves as its batches are dropped.
                self._fetches[name] = done, rng.capture(rng.global_generators())
        if done == 0:
            self._fetches["first"] = done, self.capture()
            fetcher = internals.training_fetcher(self.trainer)
            if fetcher.length != 1:  # Otherwise there will be nothing to skip.
                self._note_beginning(fetcher)

    def beginning(self) -> dict[str, Any]:
        """Returns checksums of the epoch's first batch and of its indices; for a stream, of its first two batches."""
        fingerprint, indices = self._beginning or (None, None)
        return {
            "batches": fingerprint and fingerprint.value(),
            "indices": loaders.checksum(indices),
            "from the start": any(keys[0] in range(self.peers.world_size) for keys in indices or () if keys),
        }

    def has_other_beginning(self) -> None:
        """Forgets how the epoch began. Its batches no longer count from the first, so a resume cannot skip them."""
        self._beginning = None

    def after_step(self) -> None:
        self._observing.close()
        self.enter(Phase.BEFORE_VALIDATION)

    def before_validation(self) -> None:
        if self.phase is Phase.BEFORE_VALIDATION:  # A save inside it resumes with the whole validation.
            self._at_validation, model = self._running_state(), self.trainer.lightning_module
            self._trained = [] if internals.is_stock(model.on_validation_end) else sample_of(model)
            if loop_internals.validates_only_to_stop(self.trainer):
                self._at_stop, self._has_validated_to_stop = self._state_at_stop(), True

    def enter(self, phase: Phase) -> None:
        if self.phase is not None:  # A sanity check is no part of an epoch.
            self.phase, self._at_validation = phase, None

    def before_epoch_end(self) -> bool:
        """Records the state before the hooks of an epoch that was cut short, and returns `is_cut`."""
        self._observing.close()
        self.phase, self._at_validation = Phase.EPOCH_END, None
        if internals.is_stopping(self.trainer) and not loop_internals.epoch_is_exhausted(self.trainer):
            self.phase = Phase.BETWEEN_BATCHES
            self._at_stop = self._at_stop or self._state_at_stop()
            self._at_cut = CutEpoch(self.trainer, self.changes.attributes)
        else:
            self._at_stop = None
        return self.is_cut

    def after_epoch_end(self) -> None:
        self.phase = Phase.BETWEEN_BATCHES if self._at_cut else Phase.BETWEEN_EPOCHS

    def state(self, is_after_fit: bool = False) -> dict[str, Any]:
        """Returns all that this rank needs to go on from here, in tensors and plain types."""
        trainer, phase, current = self.trainer, self.phase, self._progress.current
        if phase is Phase.IN_STEP and current.processed == current.ready > current.completed:
            in_callback = any(line.function == "_call_callback_hooks" for line in stack())
            phase = Phase.BEFORE_MODEL_HOOK if in_callback else Phase.BEFORE_VALIDATION
        unsaved, model = self.changes.record(), trainer.lightning_module
        values = {path: self.changes.attributes.value(path) for path in unsaved["digests"]}
        self.generators |= {path: value for path, value in values.items() if rng.is_generator(value)}
        state = {
            "phase": str(phase),
            "epoch": trainer.fit_loop.epoch_progress.current.processed - bool(self._at_cut),  # type: ignore[attr-defined]
            "batches": current.completed if phase is Phase.IN_STEP else current.ready,
            "sizes": settings.sizes(trainer),
            "split": self.split,
            "seeds": self.seeds.record(),
            "configured rates": self.configured_rates,
            "rates": settings.learning_rates(trainer),
            "stopped early": trainer.should_stop and settings.has_stopped_early(trainer),
            "accumulating": phase is not Phase.IN_STEP and loop_internals.is_accumulating(trainer),
            "validation workers": list(map(loop_internals.has_workers_running, internals.validation_loaders(trainer))),
            "reloaded": loop_internals.reload_epoch(trainer),
            "validation reloaded": loop_internals.validation_reload_epoch(trainer),
            "has other weights": bool(phase is Phase.VALIDATED and self._trained and has_changed(model, self._trained)),
            "load": rng.to_plain(self._snapshots.get("load", {})),
            "unsaved": unsaved,
            "writers": sorted(self.writers),
            "notes": list(self._notes(phase, is_after_fit)),
            "by signal": trainer.received_sigterm,
            "patience used": [],
            **(self._at_stop or self._at_validation or self._running_state()),
        }
        state["random"] = rng.to_plain(state["random"])
        return state if phase in (Phase.EPOCH_END, Phase.BETWEEN_EPOCHS) else state | self._place(state["batches"])

    def _held_generators(self) -> Iterator[tuple[str, Any]]:
        """Returns what is now in the attributes in which generators were found. A hook may have replaced one."""
        return ((path, self.changes.attributes.value(path)) for path in self._held)

    def _place(self, batches: int) -> dict[str, Any]:
        fetcher = internals.training_fetcher(self.trainer)
        place = {name: rng.to_plain(self._snapshots.get(name, {})) for name in ("iter", "hooks")} | {
            "fetches": {done: rng.to_plain(snapshot) for done, snapshot in self._fetches.values()},
            # A step that takes dataloader_iter may fetch any number of batches.
            "fetched": batches if hasattr(fetcher, "batches") else fetcher.fetched,
            "beginning": self.beginning(),
            "set up": self._set_up,
            "indices": None,
            "next batch": None,
            "ended": {"trained": True, "changed": []} if self.has_ended else None,
        }
        if self._progress.current.ready == batches:
            place["indices"] = loaders.checksum(loaders.latest_indices(fetcher))
            if ahead := loaders.fetched_ahead(fetcher):
                place["next batch"] = Fingerprint(ahead).value() or 0  # If it cannot be read, nothing is its equal.
        if self._at_cut and not self.has_ended:
            place["ended"] = self._at_cut.record()
        return place

    def _notes(self, phase: Phase | None, is_after_fit: bool) -> Iterator[str]:
        """Yields the reasons, known at the save, why a resume will not be exact."""
        trainer, model = self.trainer, self.trainer.lightning_module
        if self._has_too_many_generators:
            yield "the program keeps more random number generators than are saved"
        has_no_step = self._step_at_fetch == trainer.global_step and phase is not Phase.IN_STEP
        if has_no_step and not model.automatic_optimization and any(p.grad is not None for p in model.parameters()):
            yield "it was saved while gradients were being accumulated by hand, and those are lost"
        if phase is Phase.EPOCH_END and not internals.is_stock(model.on_train_epoch_end) and _is_before_models_hook():
            yield "a callback saved it before the model's on_train_epoch_end, which is lost for that epoch"
        plateaus = (config.reduce_on_plateau and config.interval == "step" for config in trainer.lr_scheduler_configs)
        if self._has_validated_to_stop and any(plateaus):
            yield "Lightning validated once more as the run stopped, and a scheduler has acted on that"
        training = loop_internals.training_loaders(trainer)
        stateful = [loader for loader in training if isinstance(loader, DataLoader) and loaders.is_stateful(loader)]
        if is_after_fit and self.is_cut and stateful:
            yield "it was saved after fit, when the loader no longer knew its place in the epoch"

    def _running_state(self) -> dict[str, Any]:
        """Returns what a validation or an epoch's end would change."""
        is_over = self.phase in (Phase.EPOCH_END, Phase.BETWEEN_EPOCHS)
        states, left_out = metric_internals.states_of(self.metrics, self.trainer, is_over)
        sums, are_all = ({}, True) if is_over else metric_internals.logged_values(self.trainer)
        return {
            "random": self.capture(),
            "metrics": states,
            "metrics left out": left_out,
            "logged": {} if is_over else self.waiting_sums | sums,
            "all logged": are_all,
            "latest": metric_internals.latest_values(self.trainer, is_over),
        }

    def _state_at_stop(self) -> dict[str, Any]:
        return self._running_state() | {"patience used": settings.patience_used(self.trainer)}

    def _note_beginning(self, fetcher: Any) -> None:
        ahead = loaders.fetched_ahead(fetcher)

        def note_first(iterator: Iterator[Any]) -> Any:
            item = next(iterator)
            self._guarded(self._set_beginning, fetcher, [*ahead, item[0]])
            return item

        NextFetch(fetcher, note_first)

    def _set_beginning(self, fetcher: Any, batches: list[Any]) -> None:
        self._beginning = Fingerprint(batches), loaders.latest_indices(fetcher)

    def _observe_step(self) -> None:
        if self._steps > 1 or writes.user_hooks(self.trainer, "on_train_epoch_start"):
            self.search()
        self.changes.before_step()
        self._observing.callback(self.changes.after_step)
        hooks = {
            label: owner
            for label, owner in writes.user_hooks(self.trainer, "on_train_batch_end").items()
            if owner is self.trainer.lightning_module
        }
        if hooks:  # Only once the step is over, since a compiled step may call the profiler.
            patches = Patches()
            self._observing.callback(patches.remove)

            def watch() -> None:
                patches.remove()
                self._observing.enter_context(writes.watching(self.trainer, hooks, self.writers))

            patches.after(self.trainer.fit_loop.epoch_loop, "update_lr_schedulers", watch)


def _is_before_models_hook() -> bool:
    """Tells whether a callback is saving before the model's ``on_train_epoch_end``.

    Lightning calls the model before the callbacks that monitor, and after the others.
    """
    calls = (line.frame.f_locals for line in stack() if line.function == "_call_callback_hooks")
    return any(call.get("monitoring_callbacks") is False for call in calls)
