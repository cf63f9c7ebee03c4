import json
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from lightning_safe.checkpoints import checkpoint_internals
from lightning_safe.checkpoints.recovery import identity, internals, search
from lightning_safe.checkpoints.recovery.attempt import Attempt
from lightning_safe.checkpoints.recovery.search import Found
from lightning_safe.checkpoints.resume import stored, writes
from lightning_safe.checkpoints.resume.exact_resume import ExactResume
from lightning_safe.checkpoints.signals import signal_internals
from lightning_safe.distributed.store import LONGEST_WAIT
from lightning_safe.findings import summarise
from lightning_safe.host import loop_internals
from lightning_safe.host.internals import is_tuning, options_of
from lightning_safe.host.run import Repair, TrainerRun
from lightning_safe.records import crashes


class AutoResume(Repair):
    """Stamps each checkpoint with its job, and has a job that is started again go on from its newest one."""

    name = "auto-resume"
    fit_only = True
    needs = (TrainerRun, *internals.RESUME_NAMES, *checkpoint_internals.NAMES, *signal_internals.NAMES)

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        self._trainer, self.attempt = run.trainer, Attempt(run)
        self._resumed: search.Stamp | None = None
        self._first_shapes: dict[str, object] = {}
        self._old_folders: list[tuple[Any, Any]] = []
        self._outcome, self._has_chosen, self._has_trained = "stopped", False, False
        self._saved: tuple[int, bool] | None = None

    @classmethod
    def applies(cls, run: Any) -> bool:
        if not run.saves_checkpoints and not options_of(run.trainer).resumes():
            return False
        return not run.is_smoke_test and (run.world_size == 1 or run.group is not None)

    def on_connected(self) -> None:
        run, trainer = self.run, self._trainer
        if not self.attempt.command or internals.is_tuners_fit(trainer):
            self.attempt.looks = False
            return
        if self.attempt.looks and run.world_size > 1:  # A rank that resumed alone would corrupt the run.
            self.attempt.looks = bool(run.peers.vote(self.name, 0, 0))
            if not self.attempt.looks:
                self.attempt.say("fit cannot go on by itself, as not every rank takes part.")
        if self.attempt.looks:
            run.arguments["may_resume"] = True
        if self.attempt.looks and run.rank == 0:
            self.patches.enter(internals.keeping_csv_logs(run.package))
            internals.remove_same_config(trainer)
        self.patches.around(loop_internals.checkpoint_connector(trainer), "resume_start", self._load)

    def start(self) -> None:
        trainer = self._trainer
        self.patches.after(trainer.precision_plugin, "on_save_checkpoint", self._add_stamp, with_arguments=True)
        if self.attempt.looks or self.attempt.stamp.get("launches"):
            self._first_shapes = self._shapes()
        if self.attempt.looks:
            self.patches.around(trainer.fit_loop, "run", self._run)
        if (attempt := os.environ.get(crashes.ATTEMPT_VARIABLE, "")) and self.run.rank == 0 and os.path.isdir(attempt):
            # So `run --restarts` knows the last step even after SIGKILL.
            file = self.patches.enter(open(os.path.join(attempt, crashes.STEP), "wb")).fileno()  # noqa: SIM115
            note = f"{self.attempt.stamp.get('job')} %20d".encode()
            loop = trainer.fit_loop.epoch_loop
            self.patches.before(loop, "advance", lambda: os.pwrite(file, note % loop.total_batch_idx, 0))

    def on_epoch_start(self) -> None:
        if self.run.rank and not self._has_trained:  # It may be the one that saves after a failure.
            self.attempt.stamp = json.loads(self.run.peers.read("stamp") or "{}")
        self._has_trained = True

    def on_success(self) -> None:
        self._outcome = "finished"

    def close(self) -> None:
        self.attempt.record(self._outcome)

    def _load(self, proceed: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        if self._has_chosen:  # The Tuner's callbacks load files of their own.
            return proceed(path, *args, **kwargs)
        self._has_chosen = True
        found = self.guarded(self.attempt.choose, path) if self.run.rank == 0 else None
        found = self._agree(found) if self.attempt.looks and self.run.world_size > 1 else found
        if not (found or (path and self.attempt.wants_last)):
            self.guarded(internals.delete_kept_logs, self._trainer)
        if found is None:
            return proceed(path, *args, **kwargs)
        self._resumed = found.stamp
        doing = "had finished, and takes its weights" if found.stamp.get("final") else "goes on"
        self.attempt.say(
            f"this fit {doing} from {found.path}, which an earlier attempt saved at step {found.stamp['step']}."
        )
        with self.guarded(self.attempt.allowing_own_classes) or nullcontext():
            proceed(found.path, *args, **kwargs)
        self.guarded(self._keep_best_scores)
        self.patches.around(loop_internals.checkpoint_connector(self._trainer), "restore", self._restore_for_tuner)

    def _restore_for_tuner(self, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with internals.keeping_loaded_checkpoint(self._trainer):
            proceed(*args, **kwargs)

    def _agree(self, found: Found | None) -> Found | None:
        """Returns rank 0's choice, if every rank sees that file."""
        peers = self.run.peers
        if peers.rank == 0:
            peers.post("resume from", json.dumps(found))
        peers.wait(lambda: peers.read("resume from"), LONGEST_WAIT)
        if not (choice := json.loads(peers.read("resume from") or "null")):
            return None
        if peers.vote(self.name, 1, bool(search.stamp_of(choice[0])), is_patient=True) == {1}:
            return Found(*choice)
        self.attempt.say(f"fit cannot go on from {choice[0]}, as not every rank can read it.")
        return None

    def _keep_best_scores(self) -> None:
        """Lets each callback take up its best files. It would forget them, if it has another folder now."""
        states = loop_internals.loaded_checkpoint(self._trainer).get("callbacks", {})
        for saver in checkpoint_internals.savers(self._trainer):
            if (state := states.get(saver.state_key)) and state.get("dirpath") != saver.dirpath:
                self._old_folders.append((saver, state.get("dirpath")))
                state["dirpath"] = saver.dirpath

    def _add_stamp(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        self._saved = trainer.global_step, bool(trainer.should_stop)
        shapes = self._shapes() if self._first_shapes else {}
        has_grown = shapes.keys() != self._first_shapes.keys()
        has_grown |= any(shape not in (None, shapes.get(name)) for name, shape in self._first_shapes.items())
        if self.attempt.stamp and shapes and not self.run.checks.find(ExactResume):
            checkpoint.setdefault(stored.KEY, stored.entry(trainer, [], "exact-resume was off when it was saved"))
        if self.attempt.stamp and stored.KEY in checkpoint:
            now = {"step": self._saved[0], "stops": self._saved[1], "grown": has_grown}
            checkpoint[stored.KEY]["job"] = search.as_text(self.attempt.stamp | now)

    def _shapes(self) -> dict[str, object]:
        """Returns what a checkpoint must fit to be loaded."""
        groups = [[len(group["params"]) for group in optimizer.param_groups] for optimizer in self._trainer.optimizers]
        return identity.shapes([*self.run.model.named_parameters(), *self.run.model.named_buffers()]) | {"": groups}

    def _run(self, proceed: Callable[[], None]) -> None:
        trainer, resumed = self._trainer, self._resumed
        if is_tuning():
            return proceed()
        if resumed and resumed["stops"]:
            trainer.should_stop = True
        proceed()
        if resumed and not self._has_trained and not self._finish(bool(resumed.get("final"))):
            return
        if self.attempt.is_asked:
            self._save_final()

    def _finish(self, is_final: bool) -> bool:
        """Leaves a fit that had nothing to train as the earlier attempt would have. Tells if it ran the last hooks."""
        trainer, has_last_hooks = self._trainer, self.attempt.has_last_hooks()
        for saver, folder in self._old_folders:
            saver.dirpath = folder or saver.dirpath
        if runs_hooks := not is_final if has_last_hooks else bool(writes.user_hooks(trainer, "on_train_start")):
            trainer.fit_loop.on_run_start()
        if exact := self.run.checks.find(ExactResume):
            self.guarded(exact.restore_random)
        if runs_hooks:
            trainer.fit_loop.on_run_end()
        return runs_hooks and has_last_hooks

    def _save_final(self) -> None:
        """Saves the final weights, unless a checkpoint has them and shows that no training is left."""
        trainer, peers, own = self._trainer, self.run.peers, self.attempt.folders()
        has_file = self._saved == (trainer.global_step, trainer.should_stop) and not self.attempt.has_last_hooks()
        if len(own) < 2 or peers.vote(self.name, 2, has_file, is_patient=True) in (None, {1}):
            return
        path = os.path.join(own[0], f"final-{self.attempt.stamp.get('job')}.ckpt")
        self.attempt.stamp["final"] = True
        try:
            with signal_internals.without_save_barrier(trainer):
                trainer.save_checkpoint(path, weights_only=False)
        except Exception as error:  # The script has not asked for this file, and has its weights.
            self.attempt.say(f"the final weights could not be saved, so a rerun will train again: {summarise(error)}")
