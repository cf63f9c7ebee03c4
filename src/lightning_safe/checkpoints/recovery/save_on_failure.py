import functools
import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar, cast

import torch

from lightning_safe.checkpoints import checkpoint_internals, contents, last_checkpoint
from lightning_safe.checkpoints.recovery import internals, launchers
from lightning_safe.checkpoints.recovery.auto_resume import AutoResume
from lightning_safe.checkpoints.recovery.marks import Mark, Marks, Moment
from lightning_safe.checkpoints.resume import exchange, stored, writes
from lightning_safe.checkpoints.resume.exact_resume import ExactResume
from lightning_safe.checkpoints.resume.recorder import Phase
from lightning_safe.checkpoints.signals import agreement, signal_internals
from lightning_safe.checkpoints.signals.save_on_signal import SaveOnSignal
from lightning_safe.core import display
from lightning_safe.core.frames import unwound
from lightning_safe.core.usercode import inherits
from lightning_safe.distributed import children, echo, timeouts
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.waiting import wait_until, within
from lightning_safe.findings import Finding, LightningSafeError, name_ranks, summarise
from lightning_safe.host import loop_internals
from lightning_safe.host.internals import TUNER_NAMES, has_process_launcher, is_stock, is_tuning, journal_of, options_of
from lightning_safe.host.run import Repair, TrainerRun

# Where no restart is expected, less work than this is not worth a file that nobody has asked for.
WORTH_SECONDS = 60.0
# A save is given up after `timeouts.SAVE`, and a second more for so many bytes of the weights.
_BYTES_PER_SECOND = 5 * 2**20
_PLACE, _OUTCOME, _UNABLE, _STATE = (f"failure/{name}" for name in ("place", "outcome", "unable", "state"))
_HALF_UPDATED = "the weights have changed since the last whole step, and may be half updated"
# The hooks that may run between a mark and the next.
_HOOKS = {
    Moment.VALIDATION: [f"on_validation_{name}" for name in ("start", "epoch_start", "epoch_end", "end")],
    Moment.EPOCH_END: ["on_train_epoch_end"],
    Moment.AFTER_EPOCH: ["on_train_epoch_start"],
}
Result = TypeVar("Result")


class Unsaved(Exception):
    """Says why nothing is saved."""


class SaveOnFailure(Repair):
    """After an error or a rank's death, has a rank that is alive save the last whole step, with no collective."""

    name = "save-on-failure"
    fit_only = True
    needs = (TrainerRun, *internals.FAILURE_NAMES, *checkpoint_internals.NAMES, *signal_internals.NAMES, *TUNER_NAMES)

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        self._trainer, self._peers, self._loop = run.trainer, run.peers, run.trainer.fit_loop.epoch_loop
        self._progress: Any = self._loop.batch_progress
        self._files, self._exact = last_checkpoint.EmergencyFiles(run.trainer), run.checks.find(ExactResume)
        self._patience = 0.0 if options_of(run.trainer).resumes() or launchers.launches() else WORTH_SECONDS
        self._marks: Marks | None = None
        self._due, self._next_look = float("inf"), 0.0
        self._saved: tuple[int, object] = (0, None)
        self._updates, self._updates_at_step = 0, -1
        self._before_failed_save: dict[str, dict[str, Any]] = {}
        self._has_written = False
        self._outcome: list[Any] | None = None

    @classmethod
    def applies(cls, run: Any) -> bool:
        return bool(run.saves_checkpoints and not run.is_smoke_test)

    def start(self) -> None:
        trainer, patches = self._trainer, self.patches
        patches.before(trainer.fit_loop, "run", self._begin)
        patches.after(trainer, "save_checkpoint", self._note_save, with_arguments=True)
        savers = checkpoint_internals.savers(trainer)
        if not (options_of(trainer).resumes() or any(saver.save_top_k or saver.save_last for saver in savers)):
            self._patience = float("inf")
        if self._exact is not None:
            children.unsaved_runs.add(self._has_work_to_save)
            patches.on_removal(children.unsaved_runs.discard, self._has_work_to_save)
            for saver in savers:
                patches.around(saver, checkpoint_internals.SAVE_TOP_K, functools.partial(self._save_top_k, saver))
            patches.before(self._loop, "advance", self._before_step)
            patches.before(self._loop.val_loop, "run", self._before_validation)
            patches.before(trainer.fit_loop, "on_advance_end", lambda: self._mark(Moment.EPOCH_END))
            patches.after(trainer.fit_loop, "on_advance_end", lambda: self._mark(Moment.AFTER_EPOCH))
        if self._exact is not None and self.run.world_size > 1:
            patches.after(self._loop.val_loop, signal_internals.EVALUATION_STEP, self._look_at_other_ranks)

    def before_update(self, optimizer: object) -> None:
        self._updates += 1

    def on_success(self) -> None:
        self._files.after_training()

    def on_failure(self) -> None:
        """Outlasts the SIGTERM of a launcher. A forked rank's handler ends the process unless it is wrapped."""
        handler = signal.getsignal(signal.SIGTERM)
        if self._has_work_to_save() and callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, functools.partial(handler))

    def after_failure(self, error: Exception) -> None:
        if monotonic() < self._due or inherits(error, "TrialPruned") or self._is_from_trial(error):
            return
        path, step, problem = self._recover(error)
        if path:
            message = f"the last whole step, {step}, is saved in {path}."
        else:
            resume = self.run.checks.find(AutoResume)
            path = within(timeouts.POST, resume.newest) if resume else None
            message = "nothing was saved for this error." + f" The newest valid checkpoint is {path}." * bool(path)
        fix = f'run the same command with LIGHTNING_SAFE_RESUME=1, or pass ckpt_path="{path}" to fit.' if path else ""
        if path or problem:
            self.run.report.annotate(error, [finding := Finding(self.name, message, evidence=problem, fix=fix)])
            is_unseen = has_process_launcher(self._trainer) and (
                echo.is_echo(error) or isinstance(error, LightningSafeError)
            )
            if self._has_written and is_unseen and self.run.report.wants(self.name):  # The parent shows one error.
                display.write(str(finding))

    def _has_work_to_save(self) -> bool:
        is_on_nccl = self.run.group is not None and self.run.group.uses_nccl
        return monotonic() >= self._due and self._outcome is None and not is_on_nccl

    def _save_top_k(self, saver: Any, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Remembers the callback's state if its save fails, since it names a new best file before it writes that."""
        before = vars(saver) | {"best_k_models": dict(saver.best_k_models)}
        try:
            return proceed(*args, **kwargs)
        except Exception:
            self._before_failed_save[saver.state_key] = before
            raise

    def _is_from_trial(self, error: Exception) -> bool:
        return any(line.function == "_try_loop_run" for line in unwound(error))

    def _begin(self) -> None:
        if not is_tuning():
            self._due, self._saved = monotonic() + self._patience, (self._trainer.global_step, self._trainer.ckpt_path)
            if self.run.rank == 0 and not self.run.checks.find(SaveOnSignal):
                self._files.watch(self.patches, self.run.report)

    def _note_save(self, filepath: object = None, weights_only: bool | None = None, *_: Any, **__: Any) -> None:
        if not weights_only and self._due < float("inf") and not loop_internals.is_accumulating(self._trainer):
            self._due, self._saved = monotonic() + self._patience, (self._trainer.global_step, filepath)

    def _before_step(self) -> None:
        """Marks the start of each optimizer step. While gradients accumulate, the earlier mark stands."""
        if self._updates != self._updates_at_step or not self._progress.current.ready:
            self._mark(Moment.STEP)
        self._updates_at_step = self._updates

    def _before_validation(self) -> None:
        if self._updates != self._updates_at_step and not self._trainer.sanity_checking:
            self._mark(Moment.VALIDATION, Phase.BEFORE_VALIDATION)

    def _mark(self, moment: Moment, phase: Phase = Phase.BETWEEN_BATCHES) -> None:
        if monotonic() >= self._due and self._exact is not None:
            self._marks = self._marks or Marks(self._exact.recorder)
            after_epoch = moment is Moment.AFTER_EPOCH and self._exact.recorder.phase
            self._marks.take(moment, after_epoch or phase, self._updates)
        elif self._marks:
            self._marks.latest.clear()

    def _look_at_other_ranks(self) -> None:
        """Joins the save from inside a validation, which may go on for minutes before it notices a failed rank."""
        if (now := monotonic()) < self._due or self._outcome or not (now >= self._next_look or self._peers.signal):
            return
        self._next_look = now + 1
        with suppress(StoreLost):
            ending = self._peers.ending()
            if (ending is None or ending.finished is not None) and not agreement.is_a_rank_silent(self._peers):
                return
        self._recover(None)

    def _recover(self, error: Exception | None) -> list[Any]:
        """Returns the file and its step, or else why there is none. It saves only once."""
        if self._outcome is None:
            with children.saving:
                try:
                    self._outcome = [self._save(error), self._trainer.global_step, ""]
                except Unsaved as problem:
                    self._outcome = [None, None, str(problem) and f"{problem}."]
                if self._outcome[0] and not options_of(self._trainer).resumes():
                    last_checkpoint.hidden.add(Path(self._outcome[0]))
                with suppress(Exception):
                    if self._outcome[0] and self.run.rank == 0:
                        journal_of(self._trainer).saved(*self._outcome[:2])
                        self._files.find_earlier()
                        self._files.after_save(self._outcome[0], weights_only=False)
        return self._outcome

    def _save(self, error: Exception | None) -> str:
        peers, mark, problem = self._peers, None, None
        try:
            mark = self._bounded(lambda: self._last_whole_step(error))
        except Unsaved as unsaved:
            problem = unsaved
        with suppress(StoreLost):
            if self.run.group is not None and self._exact is not None:
                return self._save_together(mark, problem)
        if mark is None or peers.rank > 1:  # The store has gone with rank 0, so rank 1 saves alone.
            raise problem or Unsaved("rank 0 has gone, and then only rank 1 saves")
        return self._write(mark, {})

    def _last_whole_step(self, error: Exception | None) -> Mark:
        trainer, group, progress = self._trainer, self.run.group, self._progress.current
        if self._saved[0] == trainer.global_step and (
            not self._saved[1] or last_checkpoint.exists(str(self._saved[1]))
        ):
            raise Unsaved("")
        if self._exact is None or any(hasattr(o, "consolidate_state_dict") for o in trainer.optimizers):
            raise Unsaved("one rank cannot save this run: it is sharded or on XLA, or exact-resume is off")
        if group is not None and group.uses_nccl and (group.aborted or (error and echo.is_echo(error))):
            raise Unsaved("NCCL was aborted, so the optimizer may have stepped on unreduced gradients")
        if not (self._marks and self._marks.latest and self._marks.latest[-1].updates == self._updates):
            schedules = self._loop.scheduler_progress.current
            is_in_batch = self._exact.recorder.phase in (Phase.IN_STEP, Phase.BEFORE_VALIDATION) and trainer.training
            if self._updates == self._updates_at_step or not is_in_batch:  # It has only now become worth a save.
                raise Unsaved("")
            if progress.processed != progress.ready or schedules.ready != schedules.completed:
                raise Unsaved(_HALF_UPDATED)
            in_hooks = progress.completed != progress.ready
            self._mark(Moment.BATCH_END, Phase.BEFORE_MODEL_HOOK if in_hooks else Phase.BEFORE_VALIDATION)
        assert self._marks is not None
        mark = self._marks.latest[-1]
        with self._marks.rewound(mark, mark.phase):
            states = (
                (f"{o}.{p}.{name}", value)
                for o, optimizer in enumerate(trainer.optimizers)
                for p, state in enumerate(optimizer.state.values())
                if isinstance(state, dict)
                for name, value in state.items()
            )
            if contents.non_finite(contents.weights_of(self.run.model) | dict(states)):
                raise Unsaved("the weights or the optimizer's state are not finite")
            if self._marks.skips_batches(mark) and progress.ready >= trainer.num_training_batches:
                raise Unsaved("a loader's state has passed the end of the epoch, and cannot be turned back")
            if obstacle := self._exact.recorder.obstacle():
                raise Unsaved(obstacle.removesuffix("."))
        if not self._marks.has_same_weights(mark):
            raise Unsaved(_HALF_UPDATED)
        return mark

    def _save_together(self, mark: Mark | None, problem: Unsaved | None) -> str:
        """Has one rank write, with the states that the others post. All wait for it, as one exit may end the job."""
        peers, ending = self._peers, self._peers.ending()
        first = ending and ending.raised_on
        alive = peers.world_size - (first is None and (ending is None or ending.findings[0].id == "rank-failed"))
        if mark is None:
            peers.add_to(f"{peers.run}/{_UNABLE}", str(peers.rank))
            if not str(problem) and not peers.read(_PLACE):
                raise Unsaved("")

        def is_settled(ranks: int, rank: object = None) -> bool:
            unable = peers.items_of(f"{peers.run}/{_UNABLE}")
            return bool(peers.read(_PLACE)) or len(unable) >= ranks or str(rank) in unable

        if first not in (None, peers.rank):  # The others may be ahead of that rank, and cannot be behind it.
            wait_until(lambda: is_settled(alive, first), timeouts.GATHER)
        if mark is not None and peers.claim(_PLACE):
            return self._lead(mark, alive)
        wait_until(lambda: (mark is None and is_settled(alive)) or peers.read(_PLACE), timeouts.GATHER)
        if not (place := peers.read(_PLACE)):
            raise problem or Unsaved("")
        path, reason = None, "the rank that was saving did not answer"
        with suppress(StoreLost):
            with suppress(Unsaved):
                part: Any = self._bounded(lambda: self._part(*json.loads(place)))
                peers.store.set(f"{_STATE}/{peers.run}/{peers.rank}", part)
            peers.count(_STATE)
            wait_until(lambda: peers.read(_OUTCOME), timeouts.GATHER + 2 * self._seconds())
            path, reason = json.loads(peers.read(_OUTCOME) or json.dumps([path, reason]))
        if not path:
            raise Unsaved(reason)
        return str(path)

    def _lead(self, mark: Mark, alive: int) -> str:
        peers, path, reason = self._peers, None, ""
        peers.post(_PLACE, json.dumps([*mark.place, mark.phase]))
        wait_until(lambda: peers.counted(_STATE) >= alive - 1, timeouts.GATHER)
        keys = {rank: f"{_STATE}/{peers.run}/{rank}" for rank in range(peers.world_size)}
        parts = {rank: stored.unpack(peers.store.get(key)) for rank, key in keys.items() if peers.store.check([key])}
        try:
            return (path := self._write(mark, parts))
        except Unsaved as problem:
            reason = str(problem)
            raise
        finally:
            with suppress(StoreLost):
                peers.post(_OUTCOME, json.dumps([path, reason]))

    def _part(self, batches: int, moment: int, phase: str) -> bytes:
        """Packs this rank's state at the writer's place. Rank 0 adds its buffers, which DDP gives to all ranks."""
        marks = self._marks.latest if self._marks else ()
        # The end of a batch has a mark only on a rank that has failed there. The next one is as good.
        fitting = (m for m in marks if m.place == (batches, moment) or (not moment and m.place[0] == batches))
        if self._marks is None or (mark := next(fitting, None)) is None:
            raise Unsaved("")
        with self._marks.rewound(mark, Phase(phase)):
            mark = mark._replace(place=(batches, Moment(moment)))
            is_ahead = self._marks.has_fetched and moment != Moment.STEP  # It then gets the writer's loader states.
            state = self._marks.state(mark)
            state["loaders"] = None if is_ahead else exchange.packed_loader_states(self._trainer)
            kept = {id(store.get(name)) for places in mark.kept.tensors for store, name in places if not self.run.rank}
            buffers = {name: value for name, value in self.run.model.named_buffers() if id(value) in kept}
            return stored.pack([state, buffers])

    def _write(self, mark: Mark, parts: dict[int, Any]) -> str:
        trainer, marks = self._trainer, self._marks
        assert marks is not None
        with marks.rewound(mark, mark.phase):
            own = self._bounded(lambda: marks.state(mark))
            checkpoint = self._bounded(lambda: loop_internals.checkpoint_connector(trainer).dump_checkpoint(False))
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
        path, self._has_written = self._bounded(lambda: self._write_file(checkpoint)), True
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
        strategy, path = self._trainer.strategy, self._files.new_path("failure")
        if path is None:
            raise Unsaved("")
        is_plain = is_stock(strategy.save_checkpoint) or self.run.rank
        (strategy.checkpoint_io if is_plain else strategy).save_checkpoint(checkpoint, path)
        if error := signal_internals.wait_for_writes(self._trainer, take_error=True):
            raise error
        return path

    def _seconds(self) -> float:
        return timeouts.SAVE + contents.size_of(self.run.model.parameters()) / _BYTES_PER_SECOND

    def _bounded(self, work: Callable[[], Result]) -> Result:
        """Does the work in a thread, and raises `Unsaved` if it fails, starts a collective or takes too long."""

        def attempt() -> tuple[Any, str | None]:
            try:
                if self.run.device.type == "cuda":
                    torch.cuda.set_device(self.run.device)
                with internals.NoCollectives():
                    return work(), None
            except Exception as error:  # The script's hooks run in there, and a dead GPU fails each read.
                return None, str(error) if isinstance(error, Unsaved) else f"the save failed with {summarise(error)}"

        result, problem = within(seconds := self._seconds(), attempt) or (None, f"the save took over {seconds:.0f} s")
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
