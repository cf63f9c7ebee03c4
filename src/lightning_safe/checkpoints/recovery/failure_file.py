"""Makes the checkpoint of a run that has failed, with no collective and within a time limit."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from lightning_safe.checkpoints import contents, last_checkpoint
from lightning_safe.checkpoints.recovery import internals
from lightning_safe.checkpoints.recovery.marks import Mark, Marks, Moment
from lightning_safe.checkpoints.resume import exchange, stored, writes
from lightning_safe.checkpoints.resume.recorder import Phase, Recorder
from lightning_safe.checkpoints.signals import signal_internals
from lightning_safe.core.usercode import inherits
from lightning_safe.distributed import timeouts
from lightning_safe.distributed.waiting import within
from lightning_safe.findings import name_ranks, summarise
from lightning_safe.host import loop_internals
from lightning_safe.host.internals import is_stock
from lightning_safe.host.run import TrainerRun

# A save is given up after `timeouts.SAVE`, and a second more for so many bytes of the weights.
_BYTES_PER_SECOND = 5 * 2**20
HALF_UPDATED = "the weights have changed since the last whole step, and may be half updated"
# The hooks that may run between a mark and the next.
_HOOKS = {
    Moment.VALIDATION: [f"on_validation_{name}" for name in ("start", "epoch_start", "epoch_end", "end")],
    Moment.EPOCH_END: ["on_train_epoch_end"],
    Moment.AFTER_EPOCH: ["on_train_epoch_start"],
}
Result = TypeVar("Result")


class Unsaved(Exception):
    """Says why nothing is saved."""


class FailureFile:
    """Builds and writes the checkpoint of a mark, or this rank's part of it.

    Attributes:
        is_written: This rank has written it.
    """

    def __init__(self, run: TrainerRun, recorder: Recorder) -> None:
        self.run, self._trainer, self.recorder = run, run.trainer, recorder
        self.marks, self.is_written = Marks(recorder), False
        self._before_failed_save: dict[str, dict[str, Any]] = {}

    def save_top_k(self, saver: Any, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Remembers the callback's state if its save fails, since it names a new best file before it writes that."""
        before = vars(saver) | {"best_k_models": dict(saver.best_k_models)}
        try:
            return proceed(*args, **kwargs)
        except Exception:
            self._before_failed_save[saver.state_key] = before
            raise

    def checked_mark(self) -> Mark:
        """Returns the latest mark if it can be saved, and raises `Unsaved` if not."""
        trainer, mark = self._trainer, self.marks.latest[-1]
        with self.marks.rewound(mark, mark.phase):
            states = contents.leaves([list(optimizer.state.values()) for optimizer in trainer.optimizers])
            if contents.non_finite(contents.weights_of(self.run.model) | dict(states)):
                raise Unsaved("the weights or the optimizer's state are not finite")
            if (
                self.marks.skips_batches(mark)
                and trainer.fit_loop.epoch_loop.batch_progress.current.ready >= trainer.num_training_batches
            ):
                raise Unsaved("a loader's state has passed the end of the epoch, and cannot be turned back")
            if obstacle := self.recorder.obstacle():
                raise Unsaved(obstacle.removesuffix("."))
        if not self.marks.has_same_weights(mark):
            raise Unsaved(HALF_UPDATED)
        return mark

    def part(self, batches: int, moment: int, phase: str) -> bytes:
        """Packs this rank's state at the writer's place. Rank 0 adds its buffers, which DDP gives to all ranks."""
        # The end of a batch has a mark only on a rank that has failed there. The next one is as good.
        fitting = (
            m for m in self.marks.latest if m.place == (batches, moment) or (not moment and m.place[0] == batches)
        )
        if (mark := next(fitting, None)) is None:
            raise Unsaved("")
        with self.marks.rewound(mark, Phase(phase)):
            mark = mark._replace(place=(batches, Moment(moment)))
            is_ahead = self.marks.has_fetched and moment != Moment.STEP  # It then gets the writer's loader states.
            state = self.marks.state(mark)
            state["loaders"] = None if is_ahead else exchange.packed_loader_states(self._trainer)
            kept = {id(store.get(name)) for places in mark.kept.tensors for store, name in places if not self.run.rank}
            buffers = {name: value for name, value in self.run.model.named_buffers() if id(value) in kept}
            return stored.pack([state, buffers])

    def write(self, mark: Mark, parts: dict[int, Any]) -> str:
        """Writes the file and returns its path. A rank that is not in ``parts`` borrows this one's state."""
        trainer, marks = self._trainer, self.marks
        with marks.rewound(mark, mark.phase):
            own = bounded(self.run, lambda: marks.state(mark))
            checkpoint = bounded(self.run, lambda: loop_internals.checkpoint_connector(trainer).dump_checkpoint(False))
            checkpoint = {name: _detached(value) for name, value in checkpoint.items()}
        own["notes"] += self._notes(mark)
        for key, before in self._before_failed_save.items():
            state = checkpoint.get("callbacks", {}).get(key, {})
            state.update({name: before[name] for name in state.keys() & before.keys()})
        if self.run.world_size > 1:
            own["loaders"] = exchange.packed_loader_states(trainer, checkpoint)
        if lost := set(range(self.run.world_size)) - parts.keys() - {self.run.rank}:
            own["notes"].append(f"the random state, buffers and metrics of {name_ranks(lost)} were lost at the failure")
        stand_in = own | {"beginning": None, "indices": None, "next batch": None, "borrowed": True}
        states = {rank: state for rank, (state, _) in parts.items()} | {self.run.rank: own}
        if stored.KEY in checkpoint:
            packed = [stored.pack(states.get(rank, stand_in)) for rank in range(self.run.world_size)]
            checkpoint[stored.KEY] |= {"problem": "", **stored.packed(packed)}
        weights = checkpoint.get("state_dict", {})
        weights.update({name: value for name, value in parts.get(0, (None, {}))[1].items() if name in weights})
        path, self.is_written = bounded(self.run, lambda: self._write_file(checkpoint)), True
        return path

    def _notes(self, mark: Mark) -> Iterator[str]:
        """Yields what may have moved since the mark, beyond what that has kept."""
        trainer, moment = self._trainer, mark.place[1]
        if moment is Moment.AFTER_EPOCH and any(inherits(c, "StochasticWeightAveraging") for c in trainer.callbacks):  # type: ignore[attr-defined]
            yield "StochasticWeightAveraging may have begun the epoch before the error, and does so again"
        if mark.phase is Phase.BEFORE_MODEL_HOOK and writes.user_hooks(trainer, "on_train_batch_end"):
            yield "the error came in on_train_batch_end, whose work may be lost or done twice there"
        if len(set(self.run.progress.updates.values())) > 1:
            yield "the optimizers step at different rates, and any gradients that they held are lost"
        stateful = [c for c in trainer.callbacks if not is_stock(c.state_dict)]  # type: ignore[attr-defined]
        stateful += [] if is_stock(trainer.lightning_module.on_save_checkpoint) else [trainer.lightning_module]
        for hook, owner in (
            item for name in _HOOKS.get(moment, ()) for item in writes.user_hooks(trainer, name).items()
        ):
            if any(owner is other for other in stateful):
                yield f"{hook.partition(']')[2]} may have changed saved state before the error, and runs again"

    def _write_file(self, checkpoint: dict[str, Any]) -> str:
        strategy, path = self._trainer.strategy, last_checkpoint.EmergencyFiles(self._trainer).new_path("failure")
        if path is None:
            raise Unsaved("")
        is_plain = is_stock(strategy.save_checkpoint) or self.run.rank
        (strategy.checkpoint_io if is_plain else strategy).save_checkpoint(checkpoint, path)
        if error := signal_internals.wait_for_writes(self._trainer, take_error=True):
            raise error
        return path


def time_limit(run: TrainerRun) -> float:
    return timeouts.SAVE + contents.size_of(run.model.parameters()) / _BYTES_PER_SECOND


def bounded(run: TrainerRun, work: Callable[[], Result]) -> Result:
    """Does the work in a thread, and raises `Unsaved` if it fails, starts a collective or takes too long."""

    def attempt() -> tuple[Any, str | None]:
        try:
            if run.device.type == "cuda":
                torch.cuda.set_device(run.device)
            with internals.NoCollectives():
                return work(), None
        except Exception as error:  # The script's hooks run in there, and a dead GPU fails each read.
            return None, str(error) if isinstance(error, Unsaved) else f"the save failed with {summarise(error)}"

    result, problem = within(seconds := time_limit(run), attempt) or (None, f"the save took over {seconds:.0f} s")
    if problem is not None:
        raise Unsaved(problem)
    return cast(Result, result)


def _detached(value: Any, depth: int = 0) -> Any:
    """Copies the plain dicts and lists in a value, since a ``state_dict`` may return the very ones that are rewound."""
    if type(value) is list and depth < 4:
        return [_detached(item, depth + 1) for item in value]
    if type(value) is dict and depth < 4:
        return {name: _detached(item, depth + 1) for name, item in value.items()}
    return value
