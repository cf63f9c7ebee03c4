"""Decides whether a fit is the same job again, and from which file it goes on."""

import json
import pickle
import pkgutil
import tempfile
from collections import Counter
from contextlib import AbstractContextManager, suppress
from fnmatch import fnmatch
from typing import Any

import torch

from lightning_safe.checkpoints import checkpoint_internals, contents, files, folders, last_checkpoint
from lightning_safe.checkpoints.recovery import identity, launchers, search
from lightning_safe.checkpoints.recovery.search import Found
from lightning_safe.checkpoints.resume import writes
from lightning_safe.core import display
from lightning_safe.core.reporting import must_arrive
from lightning_safe.core.usercode import inherits
from lightning_safe.distributed.store import digest
from lightning_safe.findings import one_line
from lightning_safe.host.internals import guard_of, journal_of, options_of
from lightning_safe.host.run import TrainerRun
from lightning_safe.records.privacy import without_secrets

# How many fits of each setup this process has begun. Folds that look alike differ in that.
_fits: Counter[str] = Counter()


class Attempt:
    """Knows which job a fit belongs to, and chooses the checkpoint that it goes on from.

    Attributes:
        is_asked: The user has asked to resume.
        looks: There is a reason to look for an earlier attempt.
        stamp: What each checkpoint is to hold. Rank 0 makes it.
    """

    def __init__(self, run: TrainerRun) -> None:
        self.run, self._trainer = run, run.trainer
        self.command, self.wants_last = guard_of(run.trainer).call
        self.is_asked = options_of(run.trainer).resumes()
        self.looks = self.is_asked or self.wants_last or launchers.is_requeued() or launchers.torchrun_restarts()
        self.stamp: search.Stamp = {}

    def choose(self, path: Any) -> Found | None:
        """Makes the stamp, and returns the checkpoint to take in place of the script's ``path``, if any."""
        try:
            setup, weights = self.command + identity.of_setup(self._trainer), identity.of_weights(self.run.model)
        except Exception as error:
            if self.looks or must_arrive(error):
                raise
            return None  # A run that nobody wants to resume is not told that it has no stamp.
        _fits[setup] += 1
        job, given = digest(f"{setup} {_fits[setup]}"), search.stamp_of(path) if path else {}
        # Where the first attempt has started. A script may itself pass a later file of this job.
        takes_last = self.wants_last or any(
            inherits(c, "OnExceptionCheckpoint") for c in self._trainer.checkpoint_callbacks
        )
        origin = "" if takes_last else digest(str(path))
        origin, weights = (given["origin"], given["weights"]) if given.get("job") == job else (origin, weights)
        launches = [[digest(name), count] for name, count in launchers.launches().items()]
        self.stamp = {"job": job, "origin": origin, "launches": launches, "weights": weights}
        self.run.peers.post("stamp", json.dumps(self.stamp))
        found = self._search(path) if self.looks else None
        self.record("")
        return found

    def _search(self, given: Any) -> Found | None:
        history = search.History(self.stamp["job"])
        if history.running:
            self.say(f"this fit does not go on from a copy that is still running ({history.running.stem}).")
            return None
        for found in search.checkpoints({*self.folders(), *history.folders}, self._suffixes(), self._siblings()):
            if any(found.stamp[key] != self.stamp[key] for key in ("job", "origin", "weights")):
                continue
            if not self.is_asked and not self._is_same_job_again(found, history, self.wants_last and not given):
                break
            if not self.is_asked and (obstacle := self._obstacle(found, history)):
                self.say(f"fit does not go on from {found.path} by itself, since {obstacle}.")
                return None
            return found
        if self.is_asked or any(launchers.launches().values()):
            start = given or "the beginning"
            self.say(f"no checkpoint has this fit's command, model, data and settings, so it starts from {start}.")
        return None

    def _is_same_job_again(self, found: Found, history: search.History, lacks_last: bool) -> bool:
        """Tells whether there is reason to take a file although nobody has asked to resume."""
        before, now = dict(found.stamp["launches"]), self.stamp["launches"]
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
            try:
                with self.allowing_own_classes():
                    torch.load(file, "meta", weights_only=True)
            except pickle.UnpicklingError:
                return f"it holds a {blocking[0]}, for which fit needs weights_only=False"
        if found.stamp["grown"]:
            return "the run had changed its model's layers or its optimizer's groups"
        if history.finished > found.time and not found.stamp.get("final") and self.has_last_hooks():
            return "it lacks what on_train_end has done"
        return ""

    def allowing_own_classes(self) -> AbstractContextManager[object]:
        """Lets ``weights_only=True`` take the classes of the script's own hyperparameters, such as ``Path``."""
        own = []
        for _, value in checkpoint_internals.hyperparameters(self._trainer):
            for name in contents.blocking_classes(value):
                with suppress(AttributeError, ImportError, ValueError):
                    own.append((pkgutil.resolve_name(name), name))
        return torch.serialization.safe_globals(own)  # type: ignore[arg-type]

    def newest(self) -> str | None:
        """Returns the newest valid checkpoint that this run has saved or has started from."""
        found = search.checkpoints(self.folders(), self._suffixes())
        own = (one.path for one in found if one.stamp["job"] == self.stamp.get("job"))
        return next(own, str(self._trainer.ckpt_path or "") or None)

    def folders(self) -> list[str]:
        """Returns the callbacks' folders, and last the one that Lightning's save for a requeue goes to."""
        savers = checkpoint_internals.savers(self._trainer)
        return [
            folders.name_of(name) for name in (*(s.dirpath for s in savers), self._trainer.default_root_dir) if name
        ]

    def _siblings(self) -> list[str]:
        version = self._trainer.logger and self._trainer.logger.version
        return [search.siblings_of(folder, version) for folder in self.folders()]

    def _suffixes(self) -> set[str]:
        return {".ckpt", *(saver.FILE_EXTENSION for saver in checkpoint_internals.savers(self._trainer))}

    def record(self, outcome: str) -> None:
        if self.stamp:
            fields = {"folders": without_secrets(self.folders(), keeps_home=True), "launches": self.stamp["launches"]}
            journal_of(self._trainer).write("attempt", job=self.stamp["job"], outcome=outcome, **fields)

    def has_last_hooks(self) -> bool:
        trainer = self._trainer
        averages = any(inherits(c, "WeightAveraging", "StochasticWeightAveraging") for c in trainer.callbacks)  # type: ignore[attr-defined]
        return averages or bool(writes.user_hooks(trainer, "on_train_end"))

    def say(self, text: str) -> None:
        if self.run.rank == 0:
            display.write(f"lightning-safe: {one_line(text)}")
