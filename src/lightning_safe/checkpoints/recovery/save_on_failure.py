import functools
import re
import signal
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from lightning_safe.checkpoints import checkpoint_internals, last_checkpoint
from lightning_safe.checkpoints.recovery import internals, launchers
from lightning_safe.checkpoints.recovery.auto_resume import AutoResume
from lightning_safe.checkpoints.recovery.failure_file import HALF_UPDATED, FailureFile, Unsaved, bounded
from lightning_safe.checkpoints.recovery.marks import Mark, Moment
from lightning_safe.checkpoints.recovery.one_writer import save_together
from lightning_safe.checkpoints.resume.exact_resume import ExactResume
from lightning_safe.checkpoints.resume.recorder import Phase
from lightning_safe.checkpoints.signals import signal_internals
from lightning_safe.checkpoints.signals.save_on_signal import SaveOnSignal
from lightning_safe.core import display
from lightning_safe.core.frames import unwound
from lightning_safe.core.usercode import inherits
from lightning_safe.distributed import children, echo, timeouts
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.waiting import within
from lightning_safe.findings import Finding, LightningSafeError
from lightning_safe.host import loop_internals
from lightning_safe.host.internals import TUNER_NAMES, has_process_launcher, is_tuning, journal_of, options_of
from lightning_safe.host.run import Repair, TrainerRun

# Where no restart is expected, less work than this is not worth a file that nobody has asked for.
WORTH_SECONDS = 60.0


class SaveOnFailure(Repair):
    """After an error or a rank's death, has a rank that is alive save the last whole step, with no collective."""

    name = "save-on-failure"
    fit_only = True
    needs = (TrainerRun, *internals.FAILURE_NAMES, *checkpoint_internals.NAMES, *signal_internals.NAMES, *TUNER_NAMES)

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        self._trainer, self._peers, self._loop = run.trainer, run.peers, run.trainer.fit_loop.epoch_loop
        self._progress: Any = self._loop.batch_progress
        self._earlier, exact = last_checkpoint.EmergencyFiles(run.trainer), run.checks.find(ExactResume)
        self._file = FailureFile(run, exact.recorder) if exact else None
        self._patience = 0.0 if options_of(run.trainer).resumes() or launchers.launches() else WORTH_SECONDS
        self._due, self._next_look = float("inf"), 0.0
        self._saved: tuple[int, object] = (0, None)
        self._updates, self._updates_at_step = 0, -1
        self._outcome: tuple[str | None, str] | None = None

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
        if self._file is not None:
            children.unsaved_runs.add(self._has_work_to_save)
            patches.on_removal(children.unsaved_runs.discard, self._has_work_to_save)
            for saver in savers:
                patches.around(saver, checkpoint_internals.SAVE_TOP_K, functools.partial(self._file.save_top_k, saver))
            patches.before(self._loop, "advance", self._before_step)
            patches.before(self._loop.val_loop, "run", self._before_validation)
            patches.before(trainer.fit_loop, "on_advance_end", lambda: self._mark(Moment.EPOCH_END))
            patches.after(trainer.fit_loop, "on_advance_end", lambda: self._mark(Moment.AFTER_EPOCH))
        if self._file is not None and self.run.world_size > 1:
            patches.after(self._loop.val_loop, signal_internals.EVALUATION_STEP, self._look_at_other_ranks)

    def before_update(self, optimizer: object) -> None:
        self._updates += 1

    def on_success(self) -> None:
        self._earlier.after_training()

    def on_failure(self) -> None:
        """Outlasts the SIGTERM of a launcher. A forked rank's handler ends the process unless it is wrapped."""
        handler = signal.getsignal(signal.SIGTERM)
        if self._has_work_to_save() and callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, functools.partial(handler))

    def after_failure(self, error: Exception) -> None:
        if monotonic() < self._due or inherits(error, "TrialPruned") or is_tuning(unwound(error)):
            return
        path, problem = self._recover(error)
        if path:
            message = f"the last whole step is saved in {path}."
        else:
            resume = self.run.checks.find(AutoResume)
            path = within(timeouts.POST, resume.attempt.newest) if resume else None
            message = "nothing was saved for this error." + f" The newest valid checkpoint is {path}." * bool(path)
        fix = f'run the same command with LIGHTNING_SAFE_RESUME=1, or pass ckpt_path="{path}" to fit.' if path else ""
        if (path or problem) and self.run.report.wants(self.name):
            self.run.report.annotate(error, [finding := Finding(self.name, message, evidence=problem, fix=fix)])
            is_echo = echo.is_echo(error) or isinstance(error, LightningSafeError)
            if is_echo and self._file and self._file.is_written and has_process_launcher(self._trainer):
                display.write(str(finding))  # The parent shows only the error of the rank that ended first.

    def _has_work_to_save(self) -> bool:
        is_on_nccl = self.run.group is not None and self.run.group.uses_nccl
        return monotonic() >= self._due and self._outcome is None and not is_on_nccl

    def _begin(self) -> None:
        if not is_tuning():
            self._due, self._saved = monotonic() + self._patience, (self._trainer.global_step, self._trainer.ckpt_path)
            if self.run.rank == 0 and not self.run.checks.find(SaveOnSignal):
                self._earlier.watch(self.patches, self.run.report)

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
        if self._file is None:
            return
        if monotonic() >= self._due:
            after_epoch = moment is Moment.AFTER_EPOCH and self._file.recorder.phase
            self._file.marks.take(moment, after_epoch or phase, self._updates)
        else:
            self._file.marks.latest.clear()

    def _look_at_other_ranks(self) -> None:
        """Joins the save from inside a validation, which may go on for minutes before it notices a failed rank."""
        if (now := monotonic()) < max(self._due, self._next_look) or self._outcome:
            return
        self._next_look = now + 1
        with suppress(StoreLost):
            if (ending := self._peers.ending()) is None or ending.finished is not None:
                return
        self._recover(None)

    def _recover(self, error: Exception | None) -> tuple[str | None, str]:
        """Returns the file, or else why there is none. It saves only once."""
        if self._outcome is None:
            with children.saving:
                try:
                    self._outcome = (path := self._save(error)), ""
                except Unsaved as problem:
                    self._outcome = None, str(problem) and f"{problem}."
                else:
                    self._after_save(path)
        return self._outcome

    def _after_save(self, path: str) -> None:
        if not options_of(self._trainer).resumes():
            last_checkpoint.hidden.add(Path(path))
        with suppress(Exception):
            if self.run.rank == 0:
                journal_of(self._trainer).saved(path, int(re.findall(r"failure-(\d+)", path)[-1]))
                self._earlier.find_earlier()
                self._earlier.after_save(path, weights_only=False)

    def _save(self, error: Exception | None) -> str:
        peers, mark, problem = self._peers, None, None
        try:
            mark = bounded(self.run, lambda: self._last_whole_step(error))
        except Unsaved as unsaved:
            problem = unsaved
        with suppress(StoreLost):
            if self.run.group is not None and self._file is not None:
                return save_together(self._file, mark, problem)
        if self._file is None or mark is None or peers.rank > 1:
            raise problem or Unsaved("rank 0 has gone, and then only rank 1 saves")
        return self._file.write(mark, {})

    def _last_whole_step(self, error: Exception | None) -> Mark:
        trainer, group, progress = self._trainer, self.run.group, self._progress.current
        step, path = self._saved
        if step == trainer.global_step and (not path or last_checkpoint.exists(str(path))):
            raise Unsaved("")
        if self._file is None or any(hasattr(o, "consolidate_state_dict") for o in trainer.optimizers):
            raise Unsaved("one rank cannot save this run: it is sharded or on XLA, or exact-resume is off")
        if group is not None and group.uses_nccl and (group.aborted or (error and echo.is_echo(error))):
            raise Unsaved("NCCL was aborted, so the optimizer may have stepped on unreduced gradients")
        if not (marks := self._file.marks.latest) or marks[-1].updates != self._updates:
            schedules = self._loop.scheduler_progress.current
            is_in_batch = self._file.recorder.phase in (Phase.IN_STEP, Phase.BEFORE_VALIDATION) and trainer.training
            if self._updates == self._updates_at_step or not is_in_batch:  # It has only now become worth a save.
                raise Unsaved("")
            if progress.processed != progress.ready or schedules.ready != schedules.completed:
                raise Unsaved(HALF_UPDATED)
            in_hooks = progress.completed != progress.ready
            self._mark(Moment.BATCH_END, Phase.BEFORE_MODEL_HOOK if in_hooks else Phase.BEFORE_VALIDATION)
        return self._file.checked_mark()
