"""Puts a fit back where it was saved, and then leaves Lightning on the path of a run that was never stopped."""

import math
from collections.abc import Callable

import torch

from lightning_safe.checkpoints.resume import loaders, metric_internals, settings
from lightning_safe.checkpoints.resume.interrupted_epoch import InterruptedEpoch
from lightning_safe.checkpoints.resume.place import Place
from lightning_safe.checkpoints.resume.recorder import Phase, Recorder
from lightning_safe.checkpoints.resume.saved_run import SavedRun
from lightning_safe.core import rng
from lightning_safe.findings import listed
from lightning_safe.host import internals, loop_internals


class Restorer:
    """Resumes one rank. Its methods are called in their order here, up to `epoch_end`.

    Attributes:
        takes_over: False if the resume is left to Lightning, and no method is to be called.
        is_reload_due: The run goes on by making its loaders anew, so Lightning's first iterator is the right one.
    """

    def __init__(self, recorder: Recorder, saved: SavedRun) -> None:
        self._recorder, self.saved, self._trainer = recorder, saved, recorder.trainer
        self._loop, self._place = self._trainer.fit_loop.epoch_loop, Place(recorder, saved)
        self._configured_rates = recorder.configured_rates
        recorder.configured_rates = saved["configured rates"] or recorder.configured_rates
        recorder.search()
        self.is_mid_epoch = saved.is_mid_epoch
        self._epoch = InterruptedEpoch(recorder, saved) if saved.is_mid_epoch and saved.has_same_ranks else None
        self.takes_over = self._epoch.can_go_on if self._epoch else not saved.is_mid_epoch
        every = self._trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        self.is_reload_due = not saved.is_mid_epoch and 0 < every <= saved["epoch"] - saved["reloaded"]

    def before_fit(self) -> None:
        """Sets Lightning's counters and logged values to the saved ones, and takes the resume over from it."""
        trainer, saved = self._trainer, self.saved
        self._place.take_states()
        loop_internals.forget_restart(trainer)
        loop_internals.set_count(trainer.fit_loop.epoch_progress, saved["epoch"])
        loop_internals.set_count(self._loop.batch_progress, saved["batches"])
        loop_internals.mark_step_as_saved(trainer)
        self._loop.batch_progress.is_last_batch = saved.had_last_batch
        if not (self._epoch and self._epoch.may_lack_monitored_values):  # An earlier epoch's would stand in for them.
            metric_internals.set_latest_values(trainer, saved["latest"])
        if saved["stopped early"] and saved["by signal"] and settings.has_stopped_early(trainer):
            trainer.should_stop = True  # The run was over, and the signal only kept its script from going on.
        settings.set_patience_used(trainer, saved["patience used"])
        if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            self._make_loaders()

    def before_epoch_hooks(self) -> None:
        """Compares the settings, and restores what the first hooks need. It runs after ``on_train_start``."""
        saved = self.saved
        self._prepare_validation()
        self._recorder.before_epoch_hooks()
        self._compare_settings()
        if saved["epoch"] > 0 and not self.is_reload_due:
            self._place.start_persistent_workers()
        if not saved.is_mid_epoch:
            self._start_between_epochs()
            return
        if saved["epoch"] == 0:  # The first epoch's iterator is made before its hooks.
            self._place.start()
        saved.restore_random(saved["hooks"])

    def epoch_hooks(self, proceed: Callable[[], None]) -> None:
        with self.saved.losses.comparing_frozen(self._trainer.lightning_module, self.saved.differences):
            self._epoch.start_again(proceed) if self._epoch else proceed()
        if not self.is_mid_epoch:
            self.saved.losses.before_first_step(is_mid_epoch=False)

    def in_place_of_epoch_start(self) -> None:
        """Puts the loaders, metrics and random state back in the middle of the interrupted epoch."""
        saved = self.saved
        self._recorder.search()
        saved.losses.compare()
        self._keep_seed_of_hook()
        if saved["epoch"] > 0:
            self._place.start()
        self._place.find()
        self._restore_running_state()
        saved.losses.before_first_step(is_mid_epoch=True)
        loop_internals.enter_epoch(self._trainer)
        self._recorder.waiting_sums = dict(saved["logged"])
        if saved.has_lost_gradients:
            when = "inside a step" if saved.phase is Phase.IN_STEP else "while gradients were being accumulated"
            saved.differences.append(f"it was saved {when}, and that work is lost or done again")
        if not saved["all logged"]:
            saved.differences.append("too many values are logged to save all their sums, so some start again")

    def finish_step(self) -> None:
        if self._epoch:
            self._epoch.finish_step()

    def epoch_end(self, proceed: Callable[[], None]) -> None:
        """Ends the first epoch of the resumed run."""
        self._place.end_epoch()
        self._epoch.end(proceed) if self._epoch else proceed()

    def note_differences(self) -> None:
        """Adds the differences that show only as the run goes on."""
        self.saved.differences += self.saved.losses.differences()
        self._place.note_differences()

    def close(self) -> None:
        self.saved.losses.close()
        self._place.close()

    def _make_loaders(self) -> None:
        """Makes them once, in the epoch and with the random state in which the interrupted run makes them."""
        trainer, saved, recorder = self._trainer, self.saved, self._recorder
        epoch = saved["epoch"] if self.is_reload_due else saved["reloaded"]
        if loop_internals.reload_epoch(trainer) == epoch:  # estimated_stepping_batches has made them.
            return
        saved.reseeded = recorder.seeds.changed(saved["seeds"])
        scripts = rng.capture(rng.global_generators())
        saved.restore_random(saved["random" if self.is_reload_due else "load"])
        loop_internals.set_reload_epoch(trainer, -math.inf)
        with loop_internals.in_epoch(trainer, epoch):
            trainer.fit_loop.setup_data()
        if self.is_reload_due:  # The new loaders' generators have seeds of their own.
            seeds = {name: seeds for name, seeds in saved["seeds"].items() if name == "torch"}
            saved.state |= {"random": recorder.capture(), "seeds": seeds}
        recorder.restore(scripts)

    def _compare_settings(self) -> None:
        trainer, saved, differences = self._trainer, self.saved, self.saved.differences
        saved.reseeded |= self._recorder.seeds.changed(saved["seeds"])
        if saved.reseeded and saved.has_same_ranks:
            whose = "" if "torch" in saved.reseeded else f" for {listed(sorted(saved.reseeded), 3)}"
            differences.append(f"the script has another seed{whose} than the saved run had, and that seed is kept")
        if saved.has_same_ranks and not self.is_reload_due:
            differences += settings.other_data(saved.state, settings.sizes(trainer), self._recorder.split)
        differences += settings.overruled_rates(saved.state, self._configured_rates, settings.learning_rates(trainer))
        if saved["stopped early"] and not trainer.should_stop and settings.has_stopped_early(trainer):
            differences.append("EarlyStopping had ended the saved run, and this one trains on")
        if settings.has_cudnn_dropout(trainer):
            differences.append("cuDNN keeps the state of an RNN's dropout to itself, so that draws other numbers")

    def _keep_seed_of_hook(self) -> None:
        """Keeps and reports a seed that ``on_train_epoch_start`` has given torch, if it is not the earlier one."""
        saved, seed = self.saved, rng.chosen_seed(torch.default_generator)
        states = [snapshot.get("torch") for snapshot in (saved["hooks"], saved["fetches"].get(0, {}))]
        is_known = seed is not None and "torch" not in saved.reseeded and all(state is not None for state in states)
        if is_known and seed not in [rng.seed_in(state) for state in states]:
            saved.reseeded.add("torch")
            saved.differences.append("on_train_epoch_start sets another seed than it did, and that seed is kept")

    def _prepare_validation(self) -> None:
        """Starts the validation's persistent workers early.

        That draws a random number, which the interrupted run had already drawn.
        """
        trainer, running = self._trainer, self.saved["validation workers"]
        if running and trainer.enable_validation:
            trainer.validating = True
            self._loop.val_loop.setup_data()
            trainer.training = True
            if trainer.reload_dataloaders_every_n_epochs and self.saved["validation reloaded"] is not None:  # type: ignore[attr-defined]
                loop_internals.set_validation_reload_epoch(trainer, self.saved["validation reloaded"])
        for loader, was_running in zip(internals.validation_loaders(trainer), running, strict=False):
            if was_running and loaders.has_persistent_workers(loader):
                iter(loader)

    def _start_between_epochs(self) -> None:
        saved = self.saved
        if not self.is_reload_due:  # A loader's state takes up the old epoch, and Lightning then starts the next.
            self._place.start()
            self._place.end_epoch()
        self._restore_running_state()
        was_exhausted = saved.had_last_batch or [saved["batches"]] == saved["sizes"]["number of batches"]
        if saved.phase is Phase.EPOCH_END and saved["batches"] and was_exhausted:
            # The save came before this, and before Lightning counted the epoch as complete.
            plateaus = (c for c in self._trainer.lr_scheduler_configs if c.reduce_on_plateau and c.interval == "epoch")
            needed = [str(c.monitor) for c in plateaus if c.strict and saved["epoch"] % c.frequency == 0]
            if not metric_internals.has_monitored_values(self._trainer, needed):
                saved.differences.append("the value that a scheduler monitors was not there yet, so it skips an epoch")
                return
            with loop_internals.in_epoch(self._trainer, saved["epoch"] - 1):
                self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def _restore_running_state(self) -> None:
        saved, recorder = self.saved, self._recorder
        recorder.search()  # Loading a batch may have made a generator.
        metrics = recorder.metrics
        for path in sorted(saved["metrics"].keys() & metrics.keys()) if saved.has_same_ranks else ():
            if not metric_internals.set_state(metrics[path], saved["metrics"][path]):
                saved.differences.append(f"the metric {path} has another shape now, and starts empty")
        saved.restore_random(saved["random"])
        saved.losses.watch({path: metrics[path] for path in saved["metrics left out"] if path in metrics})
