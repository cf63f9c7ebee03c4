import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any

from lightning_safe.checkpoints import checkpoint_internals, files, folders, last_checkpoint
from lightning_safe.checkpoints.recovery import identity, internals, launchers, search
from lightning_safe.checkpoints.recovery.search import Found
from lightning_safe.checkpoints.resume import settings, stored, writes
from lightning_safe.checkpoints.resume.exact_resume import ExactResume
from lightning_safe.checkpoints.signals import signal_internals
from lightning_safe.core import display
from lightning_safe.core.reporting import must_arrive
from lightning_safe.core.usercode import inherits
from lightning_safe.distributed.store import LONGEST_WAIT, digest
from lightning_safe.findings import one_line, summarise
from lightning_safe.host import loop_internals
from lightning_safe.host.internals import guard_of, is_tuning, journal_of, options_of
from lightning_safe.host.run import Repair, TrainerRun
from lightning_safe.records import crashes
from lightning_safe.records.privacy import without_secrets

# How many fits of each setup this process has begun. Folds that look alike differ in that.
_fits: Counter[str] = Counter()


class AutoResume(Repair):
    """Stamps each checkpoint with its job, and has a job that is started again go on from its newest one."""

    name = "auto-resume"
    fit_only = True
    needs = (TrainerRun, *internals.RESUME_NAMES, *checkpoint_internals.NAMES, *signal_internals.NAMES)

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        self._trainer, self._journal = run.trainer, journal_of(run.trainer)
        self._command, self._wants_last = guard_of(run.trainer).call
        self._is_asked = options_of(run.trainer).resumes()
        self._looks = self._is_asked or self._wants_last or launchers.is_requeued() or launchers.torchrun_restarts()
        self._stamp: search.Stamp = {}
        self._resumed: search.Stamp | None = None
        self._first_shapes: dict[str, object] = {}
        self._logs: list[Callable[[bool], None]] = []
        self._outcome, self._has_chosen, self._has_trained, self._saved_step = "stopped", False, False, -1

    @classmethod
    def applies(cls, run: Any) -> bool:
        if not run.saves_checkpoints and not options_of(run.trainer).resumes():
            return False
        return not run.is_smoke_test and (run.world_size == 1 or run.group is not None)

    def on_connected(self) -> None:
        run, trainer = self.run, self._trainer
        if not self._command or internals.is_tuners_fit(trainer):
            self._looks = False
            return
        if self._looks and run.world_size > 1:  # A rank that resumed alone would corrupt the run.
            self._looks = bool(run.peers.vote(self.name, 0, 0))
            self._say("" if self._looks else "fit cannot go on by itself, as not every rank takes part.")
        if self._looks:
            run.arguments["may_resume"] = True
        if self._looks and run.rank == 0:
            self._logs = list(internals.open_csv_logs(trainer, run.package))
            internals.remove_same_config(trainer)
        self.patches.around(loop_internals.checkpoint_connector(trainer), "resume_start", self._load)

    def start(self) -> None:
        trainer = self._trainer
        self.patches.after(trainer.precision_plugin, "on_save_checkpoint", self._add_stamp, with_arguments=True)
        if self._looks or self._stamp.get("launches"):
            self._first_shapes = self._shapes()
        if self._looks:
            self.patches.around(trainer.fit_loop, "run", self._run)
        if (attempt := os.environ.get(crashes.ATTEMPT_VARIABLE, "")) and self.run.rank == 0 and os.path.isdir(attempt):
            # So `run --restarts` knows the last step even after SIGKILL.
            file = self.patches.enter(open(os.path.join(attempt, crashes.STEP), "wb")).fileno()  # noqa: SIM115
            note = f"{self._stamp.get('job')} %20d".encode()
            loop = trainer.fit_loop.epoch_loop
            self.patches.before(loop, "advance", lambda: os.pwrite(file, note % loop.total_batch_idx, 0))

    def on_epoch_start(self) -> None:
        if self.run.rank and not self._has_trained:  # It may be the one that saves after a failure.
            self._stamp = json.loads(self.run.peers.read("stamp") or "{}")
        self._has_trained = True

    def on_success(self) -> None:
        self._outcome = "finished"

    def close(self) -> None:
        self._record(self._outcome)

    def newest(self) -> str | None:
        """Returns the newest valid checkpoint that this run has saved or has started from."""
        found = search.checkpoints(self._folders(), self._suffixes())
        own = (one.path for one in found if one.stamp["job"] == self._stamp.get("job"))
        return next(own, str(self._trainer.ckpt_path or "") or None)

    def _load(self, proceed: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        if self._has_chosen:  # The Tuner's callbacks load files of their own.
            return proceed(path, *args, **kwargs)
        self._has_chosen = True
        found = self.guarded(self._choose, path) if self.run.rank == 0 else None
        found = self._agree(found) if self._looks and self.run.world_size > 1 else found
        for settle in self._logs:
            settle(bool(found or (path and self._wants_last)))
        if found is None:
            return proceed(path, *args, **kwargs)
        self._resumed = found.stamp
        doing = "had finished, and takes its weights" if found.stamp.get("final") else "goes on"
        self._say(f"this fit {doing} from {found.path}, which an earlier attempt saved at step {found.stamp['step']}.")
        proceed(found.path, *args, **kwargs)
        self.guarded(self._keep_best_scores)
        self.patches.around(loop_internals.checkpoint_connector(self._trainer), "restore", self._restore_for_tuner)

    def _restore_for_tuner(self, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with internals.keeping_loaded_checkpoint(self._trainer):
            proceed(*args, **kwargs)

    def _choose(self, path: Any) -> Found | None:
        try:
            setup, weights = self._command + identity.of_setup(self._trainer), identity.of_weights(self.run.model)
        except Exception as error:
            if self._looks or must_arrive(error):
                raise
            return None  # A run that nobody wants to resume is not told that it has no stamp.
        _fits[setup] += 1
        job, given = digest(f"{setup} {_fits[setup]}"), search.stamp_of(path) if path else {}
        origin = given["origin"] if given.get("job") == job else "" if self._wants_last else digest(str(path))
        launches = [[digest(name), count] for name, count in launchers.launches().items()]
        self._stamp = {
            "job": job,
            "origin": origin,
            "launches": launches,
            "weights": weights,
        }
        self.run.peers.post("stamp", json.dumps(self._stamp))
        found = self._search(path) if self._looks else None
        self._record("")
        return found

    def _search(self, given: Any) -> Found | None:
        history = search.History(self._stamp["job"])
        if history.running:
            self._say(f"this fit does not go on from a copy that is still running ({history.running.stem}).")
            return None
        for found in search.checkpoints({*self._folders(), *history.folders}, self._suffixes(), self._siblings()):
            if any(found.stamp[key] != self._stamp[key] for key in ("job", "origin")):
                continue
            if not self._is_asked and not self._is_same_job_again(found, history, self._wants_last and not given):
                break
            if not self._is_asked and (obstacle := self._obstacle(found, history)):
                self._say(f"fit does not go on from {found.path} by itself, since {obstacle}.")
                return None
            return found
        if self._is_asked or any(launchers.launches().values()):
            start = given or "the beginning"
            self._say(f"no checkpoint has this fit's command, model, data and settings, so it starts from {start}.")
        return None

    def _is_same_job_again(self, found: Found, history: search.History, lacks_last: bool) -> bool:
        """Tells whether there is reason to take a file although nobody has asked to resume."""
        before, now = dict(found.stamp["launches"]), self._stamp["launches"]
        if found.stamp["weights"] != self._stamp["weights"]:
            return False
        if any(count > before.get(name, count) for name, count in now):
            return now not in history.finished_under  # A batch script may repeat a command on purpose.
        is_ours = last_checkpoint.is_emergency_file(found.path) and found.time > history.finished
        is_unfinished = (is_ours or found.time >= history.unfinished_since) and not found.stamp.get("final")
        # A test suite gives each of its runs a temporary folder, and some of those runs fail on purpose.
        is_near = not found.path.startswith(tempfile.gettempdir()) or any(
            fnmatch(found.path, f"{s}/*") for s in self._siblings()
        )
        return is_unfinished and ((lacks_last and is_near) or (launchers.torchrun_restarts() and now[-1][0] in before))

    def _obstacle(self, found: Found, history: search.History) -> str:
        """Says why going on might fail or be wrong, where stock Lightning would train from the beginning."""
        file = folders.local_path(found.path) if checkpoint_internals.loads_weights_only(self.run.arguments) else None
        if file and (blocking := files.blocking_classes(file)):
            return f"it holds a {blocking[0]}, for which fit needs weights_only=False"
        if found.stamp["grown"]:
            return "the run had changed its model's layers or its optimizer's groups"
        if history.finished > found.time and not found.stamp.get("final") and self._has_last_hooks():
            return "it lacks what on_train_end has done"
        return ""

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
        self._say(f"fit cannot go on from {choice[0]}, as not every rank can read it.")
        return None

    def _keep_best_scores(self) -> None:
        """Lets each callback take up its best files. It would forget them, if it has another folder now."""
        states = loop_internals.loaded_checkpoint(self._trainer).get("callbacks", {})
        for saver in checkpoint_internals.savers(self._trainer):
            if (state := states.get(saver.state_key)) and state.get("dirpath") != saver.dirpath:
                state["dirpath"] = saver.dirpath

    def _add_stamp(self, checkpoint: dict[str, Any]) -> None:
        trainer, self._saved_step = self._trainer, self._trainer.global_step
        shapes = self._shapes() if self._first_shapes else {}
        has_grown = shapes.keys() != self._first_shapes.keys()
        has_grown |= any(shape not in (None, shapes.get(name)) for name, shape in self._first_shapes.items())
        if self._stamp and shapes and not self.run.checks.find(ExactResume):
            checkpoint.setdefault(stored.KEY, stored.entry(trainer, [], "exact-resume was off when it was saved"))
        if self._stamp and stored.KEY in checkpoint:
            checkpoint[stored.KEY]["job"] = search.as_text(
                self._stamp | {"step": trainer.global_step, "grown": has_grown}
            )

    def _shapes(self) -> dict[str, object]:
        """Returns what a checkpoint must fit to be loaded."""
        groups = [[len(group["params"]) for group in optimizer.param_groups] for optimizer in self._trainer.optimizers]
        return identity.shapes([*self.run.model.named_parameters(), *self.run.model.named_buffers()]) | {"": groups}

    def _run(self, proceed: Callable[[], None]) -> None:
        trainer, resumed = self._trainer, self._resumed
        if is_tuning():
            return proceed()
        if resumed and (resumed.get("final") == "stopped" or settings.has_stopped_early(trainer)):
            trainer.should_stop = True
        proceed()
        if resumed and not self._has_trained:
            if exact := self.run.checks.find(ExactResume):
                self.guarded(exact.restore_random)
            if not resumed.get("final") and self._has_last_hooks():
                trainer.fit_loop.on_run_start()  # The earlier attempt did not get through on_train_end.
                trainer.fit_loop.on_run_end()
            else:
                return
        if self._is_asked:
            self._save_final()

    def _has_last_hooks(self) -> bool:
        trainer = self._trainer
        averages = any(inherits(c, "WeightAveraging", "StochasticWeightAveraging") for c in trainer.callbacks)  # type: ignore[attr-defined]
        return averages or bool(writes.user_hooks(trainer, "on_train_end"))

    def _save_final(self) -> None:
        """Saves the final weights, unless a checkpoint has them and shows that no training is left."""
        trainer, peers, own = self._trainer, self.run.peers, self._folders()
        has_file = self._saved_step == trainer.global_step and not (trainer.should_stop or self._has_last_hooks())
        if len(own) < 2 or peers.vote(self.name, 2, has_file, is_patient=True) in (None, {1}):
            return
        path = os.path.join(own[0], f"final-{self._stamp.get('job')}.ckpt")
        self._stamp["final"] = "stopped" if trainer.should_stop else "finished"
        try:
            with signal_internals.without_save_barrier(trainer):
                trainer.save_checkpoint(path, weights_only=False)
        except Exception as error:  # The script has not asked for this file, and has its weights.
            self._say(f"the final weights could not be saved, so a rerun will train again: {summarise(error)}")

    def _folders(self) -> list[str]:
        """Returns the callbacks' folders, and last the one that Lightning's save for a requeue goes to."""
        savers = checkpoint_internals.savers(self._trainer)
        return [
            folders.name_of(name) for name in (*(s.dirpath for s in savers), self._trainer.default_root_dir) if name
        ]

    def _siblings(self) -> list[str]:
        version = self._trainer.logger and self._trainer.logger.version
        return [search.siblings_of(folder, version) for folder in self._folders()]

    def _suffixes(self) -> set[str]:
        return {".ckpt", *(saver.FILE_EXTENSION for saver in checkpoint_internals.savers(self._trainer))}

    def _record(self, outcome: str) -> None:
        if self._stamp:
            fields = {"folders": without_secrets(self._folders(), keeps_home=True), "launches": self._stamp["launches"]}
            self._journal.write("attempt", job=self._stamp["job"], outcome=outcome, **fields)

    def _say(self, text: str) -> None:
        if text and self.run.rank == 0:
            display.write(f"lightning-safe: {one_line(text)}")
