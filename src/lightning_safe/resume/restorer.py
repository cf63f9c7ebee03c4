"""Puts a fit back where it was saved, and then leaves Lightning on the path of a run that was never stopped."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.findings import listed
from lightning_safe.host import internals, loop_internals, metric_internals
from lightning_safe.resume import generators, loader_states, loaders, settings, stored, writes
from lightning_safe.resume.place import Skipper
from lightning_safe.resume.recorder import Phase, Recorder
from lightning_safe.resume.repeated_hooks import Backup, guarded, needing, reads_its_batch, shown
from lightning_safe.resume.unsaved import Losses

_START, _BATCH_END, _END = "on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end"
_VALIDATION = [f"on_validation_{name}" for name in ("start", "epoch_start", "epoch_end", "end")]
# Lightning's callbacks that change weights or optimizers at an epoch's start.
_CHANGERS = ("StochasticWeightAveraging", "BaseFinetuning")
# Stock Lightning's own resume leaves out all that was still to do for the latest batch.
_UNFINISHED = (Phase.BEFORE_MODEL_HOOK, Phase.BEFORE_VALIDATION)


class Restorer:
    """Resumes one rank. Its public methods are called in their order here, up to `epoch_end`.

    Args:
        state: What `Recorder.state` gave this rank.
        world_size: How many ranks the saved run had.

    Attributes:
        differences: Why the run will not be the uninterrupted one's equal. Whoever reports one takes it out.
    """

    def __init__(self, recorder: Recorder, state: dict[str, Any], world_size: int, differences: list[str]) -> None:
        self.differences = differences
        self._recorder, self._state = recorder, state
        self._trainer: Trainer = recorder.trainer
        self._loop = self._trainer.fit_loop.epoch_loop
        self._phase, self._batches = Phase(state["phase"]), state["batches"]
        self.is_mid_epoch = self._phase not in (Phase.EPOCH_END, Phase.BETWEEN_EPOCHS)
        self._had_last_batch = self._loop.batch_progress.is_last_batch
        self._has_same_ranks = world_size == self._trainer.world_size
        self._losses = Losses(recorder.changes, state["unsaved"])
        self._skipper = Skipper(recorder, state, self._restore_random, differences)
        self._reseeded: set[str] = set()
        self._loader_states: list[Any] = []
        self._forget_loader_states: Callable[[], None] = lambda: None
        self._left_out: set[str] = set()
        self._has_lost_worker_state = False
        self._resumed_at: int | None = None
        self._configured_rates, recorder.configured_rates = recorder.configured_rates, state["configured rates"]
        recorder.configured_rates = recorder.configured_rates or self._configured_rates
        differences += state["notes"]
        if not self._has_same_ranks:
            differences.append(f"it was saved by {world_size} rank(s), and this run has {self._trainer.world_size}")

    def takes_over(self) -> bool:
        """False if the resume is left to Lightning. The ranks agree on this, and on the hooks that they leave out."""
        self._recorder.search()
        if not self.is_mid_epoch:
            return True
        if not self._has_same_ranks:
            return False
        trainer, state, peers = self._trainer, self._state, self._recorder.peers
        lost = self._losses.names_of_step_results() | {path.split(".")[-1] for path in state["metrics left out"]}
        own = {
            *state["writers"],
            *(hook for name in (_BATCH_END, *_VALIDATION, _END) for hook in needing(trainer, name, lost)),
        }
        ended = state["ended"]
        is_over = ended and (
            ended["trained"] or self._losses.intact & {*ended["changed"]} or _named(state["writers"], _END)
        )
        answers = peers.all_gather("resume", [bool(is_over), sorted(own)]) or {0: [is_over, own]}
        self._left_out = {hook for _, hooks in answers.values() for hook in hooks}
        if any(is_over for is_over, _ in answers.values()):
            self.differences.append(f"the run stopped inside an epoch, and {_END} has already had its effect for it")
            return False
        return True

    @property
    def makes_first_iterator(self) -> bool:
        """Whether the one that Lightning makes with the loaders must read nothing, since it would not be used."""
        return not self._is_reload_due

    def before_fit(self) -> None:
        trainer, state = self._trainer, self._state
        states = loop_internals.take_loader_states(trainer)
        if states and trainer.global_rank and self._has_same_ranks:
            if state["loaders"] is None:
                self.differences.append("a loader's state is too large or not plain, so every rank got rank 0's")
            states = stored.unpack(state["loaders"]) if state["loaders"] else states
        # A finished epoch's is loaded only where Lightning would: it may hold the number of the epoch.
        if not self._had_last_batch or (trainer.fit_loop.restarting and (self.is_mid_epoch or "format 1" not in state)):
            self._loader_states = states
        loop_internals.forget_restart(trainer)
        loop_internals.set_count(trainer.fit_loop.epoch_progress, state["epoch"])
        loop_internals.set_count(self._loop.batch_progress, self._batches)
        loop_internals.mark_step_as_saved(trainer)
        if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            self._reload()

    def before_epoch_hooks(self) -> None:
        """``on_train_start`` is over, and the loaders exist."""
        self._prepare_validation()
        self._recorder.before_epoch_hooks()
        self._compare_settings()
        training = loop_internals.training_loaders(self._trainer)
        if self._state["epoch"] > 0 and not self._is_reload_due:
            self._start_persistent_workers(training)
            if any(isinstance(loader, Iterator) for loader in training) and not self.is_mid_epoch:
                self.differences.append("an iterator that runs across epochs starts from its beginning")
        if not self.is_mid_epoch:
            self._start_between_epochs()
            return
        if self._state["epoch"] == 0:  # The first epoch's iterator is made before its hooks.
            self._start_data()
        self._restore_random(self._state["hooks"])

    def epoch_hooks(self, proceed: Callable[[], None]) -> None:
        """Inside an epoch, reruns ``on_train_epoch_start`` for unsaved state, and undoes its effect on saved state."""
        trainer = self._trainer
        with ExitStack() as stack:
            if self.is_mid_epoch:
                writers = _named(self._left_out, _START)
                self._say_left_out(writers, "since it writes files or starts programs")
                left_out = {*writers, *self._state.get("restoring hooks", ())}
                changers = (internals.inherits(c, *_CHANGERS) for c in trainer.callbacks)  # type: ignore[attr-defined]
                if writes.user_hooks(trainer, _START).keys() - left_out or any(changers):
                    stack.callback(self._backup().restore)
                stack.enter_context(guarded(trainer, _START, left_out, self.differences))
            stack.enter_context(self._losses.comparing_frozen(trainer.lightning_module, self.differences))
            proceed()
        self._recorder.writers |= self._left_out.intersection(self._state["writers"]) if self.is_mid_epoch else set()

    def in_place_of_epoch_start(self) -> None:
        trainer, state = self._trainer, self._state
        self._recorder.search()
        self._losses.compare()
        if state["epoch"] > 0:
            self._start_data()
        self._find_place()
        self._restore_running_state()
        loop_internals.enter_epoch(trainer)
        loop_internals.profile_fetches(trainer)
        self._recorder.waiting_sums = dict(state["logged"])
        if not state["all logged"]:
            self.differences.append(
                "too many values were logged to save all their sums, so some cover part of the epoch"
            )

    def finish_step(self) -> None:
        """Does what the interrupted run had left to do for its latest batch, unless that needs what is lost."""
        trainer, fetcher = self._trainer, internals.training_fetcher(self._trainer)
        self._recorder.phase = Phase.BETWEEN_BATCHES
        self._resumed_at = trainer.fit_loop.total_batch_idx
        hooks = writes.user_hooks(trainer, _BATCH_END).items()
        own = [label for label, owner in hooks if owner is trainer.lightning_module]
        if self._phase is Phase.BEFORE_MODEL_HOOK and own:
            if own[0] in self._left_out or reads_its_batch(trainer.lightning_module.on_train_batch_end):
                self.differences.append(f"{shown(own[0])} runs after the save, and is lost for that batch")
            else:
                with guarded(trainer, _BATCH_END, (), self.differences, self._backup):
                    loop_internals.call_model_hook(trainer, _BATCH_END, None, None, self._batches - 1)
        if self._phase in _UNFINISHED:
            needy = _named(self._left_out, *_VALIDATION) if loop_internals.validates_now(trainer) else []
            if needy:
                self.differences.append(f"the validation that was due is left out, since {self._needs(needy)}")
                loop_internals.count_logged_step(trainer)
            else:
                self._loop.on_advance_end(fetcher)
        elif self._phase is Phase.VALIDATED:
            loop_internals.finish_validated_step(trainer)

    def epoch_end(self, proceed: Callable[[], None]) -> None:
        """Ends the first epoch of the resumed run, which may have had no step in this process."""
        trainer = self._trainer
        self._forget_loader_states()
        self._skipper.probe.stop()
        if self._resumed_at != trainer.fit_loop.total_batch_idx:
            proceed()
            return
        needy = _named(self._left_out, _END) if self._phase in _UNFINISHED else []
        if needy:
            self.differences.append(f"the interrupted epoch ends without a hook, since {self._needs(needy)}")
        # A hook or a validation that is left out may be what logs a monitored value.
        is_whole = not needy and not (self._phase in _UNFINISHED and _named(self._left_out, *_VALIDATION))
        if is_whole or metric_internals.has_monitored_values(trainer):
            with guarded(trainer, _END, needy, self.differences, self._backup):
                proceed()
        else:
            loop_internals.end_epoch_without_hooks(trainer)
        for path in self._state["metrics"].keys() & self._recorder.metrics.keys() if needy else ():
            self._recorder.metrics[path].reset()

    def late_differences(self) -> None:
        """Adds those that show only as the run goes on."""
        self.differences += self._losses.differences()
        if self._has_lost_worker_state and self._skipper.probe.drew:
            self._has_lost_worker_state = False
            self.differences.append("the loader's workers start anew, so the random numbers that they draw differ")

    def close(self) -> None:
        self._losses.close()
        self._skipper.probe.stop()

    @functools.cached_property
    def _is_reload_due(self) -> bool:
        every = self._trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        return bool(every) and not self.is_mid_epoch and self._state["epoch"] - self._state["reloaded"] >= every

    def _reload(self) -> None:
        """Makes the loaders once, in the epoch and the random state in which the interrupted run makes them."""
        trainer, state, recorder = self._trainer, self._state, self._recorder
        recorder.search()
        self._reseeded = recorder.seeds.changed(state["seeds"])
        scripts, epoch = recorder.capture(), state["epoch"] if self._is_reload_due else state["reloaded"]
        if loop_internals.reload_epoch(trainer) == epoch:  # estimated_stepping_batches has made them.
            return
        loop_internals.set_reload_epoch(trainer, -math.inf)
        self._restore_random(state["random" if self._is_reload_due else "load"])
        with loop_internals.in_epoch(trainer, epoch):
            trainer.fit_loop.setup_data()
        if self._is_reload_due:
            state["random"], self._loader_states = recorder.capture(), []
            state["seeds"] = {"torch": state["seeds"]["torch"]} if "torch" in state["seeds"] else {}
        recorder.restore({name: scripts[name] for name in generators.global_generators() if name in scripts})

    def _compare_settings(self) -> None:
        trainer, state, differences = self._trainer, self._state, self.differences
        self._reseeded |= self._recorder.seeds.changed(state["seeds"])
        if self._reseeded:
            whose = "" if "torch" in self._reseeded else f" for {listed(sorted(self._reseeded), 3)}"
            differences.append(f"the script has another seed{whose} than the saved run had, and that seed is kept")
        if self._has_same_ranks and not self._is_reload_due:
            differences += settings.size_differences(state["sizes"], settings.sizes(trainer))
            if None not in (state["split"], self._recorder.split) and state["split"] != self._recorder.split:
                differences.append(
                    "the training set holds other samples than before. If its split has no seed, the validation "
                    "now sees samples that were trained on"
                )
        differences += settings.overruled_rates(state, self._configured_rates, settings.learning_rates(trainer))
        if state["stopped early"] and settings.has_stopped_early(trainer):
            differences.append("EarlyStopping had ended the saved run, and this one trains on")
        if settings.has_cudnn_dropout(trainer):
            differences.append("cuDNN keeps the state of an RNN's dropout to itself, so that draws other numbers")

    def _prepare_validation(self) -> None:
        """Starting persistent workers draws a random number, which the interrupted run has already drawn."""
        trainer, running = self._trainer, self._state["validation workers"]
        if running and trainer.enable_validation:
            trainer.validating = True
            self._loop.val_loop.setup_data()
            trainer.training = True
        for loader, was_running in zip(internals.validation_loaders(trainer), running, strict=False):
            if was_running and loaders.has_persistent_workers(loader):
                iter(loader)

    def _start_persistent_workers(self, training: list[Any]) -> None:
        """As for validation. A stream's would take batches that nobody trains on."""
        for loader in filter(loaders.has_persistent_workers, training):
            if not loaders.is_map_style(loader):
                self.differences.append("the persistent workers of a stream start anew, with other random numbers")
                continue
            self._has_lost_worker_state = True
            with self._skipper.probe.installed([loader]):
                iter(loader)

    def _start_between_epochs(self) -> None:
        if self._loader_states:  # This iterator takes up the old epoch, and Lightning's then starts the next.
            self._load_loader_states(fetch_ahead=False)
            self._forget_loader_states()
        self._restore_running_state()
        was_exhausted = self._had_last_batch or [self._batches] == self._state["sizes"]["number of batches"]
        if self._phase is Phase.EPOCH_END and self._batches and was_exhausted:
            # The save came before this, and before Lightning counted the epoch as complete.
            with loop_internals.in_epoch(self._trainer, self._state["epoch"] - 1):
                self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    @property
    def _needs_no_batch(self) -> bool:
        """Whether the epoch's data was used up. Persistent workers must still go through their first epoch."""
        training = loop_internals.training_loaders(self._trainer)
        replays = self._state["epoch"] == 0 and any(map(loaders.has_persistent_workers, training))
        return self._had_last_batch and self._phase is not Phase.IN_STEP and (bool(self._loader_states) or not replays)

    def _start_data(self) -> None:
        ahead = self._state.get("ahead")  # Format 1 kept that batch.
        if self._loader_states:
            self._load_loader_states(fetch_ahead=not ahead and not self._needs_no_batch)
            if ahead:
                internals.training_fetcher(self._trainer).batches = [(batch, self._batches, 0) for batch in ahead]
        elif not self._needs_no_batch:
            self._skipper.start_iterator()

    def _load_loader_states(self, fetch_ahead: bool) -> None:
        def start() -> None:
            self._losses.compare()
            self._skipper.start_iterator(fetch_ahead)

        moved = None if "format 1" in self._state else self._state["unsaved"]["digests"]
        changes = self._recorder.changes
        self._forget_loader_states = loader_states.load(self._trainer, self._loader_states, start, changes, moved)

    def _find_place(self) -> None:
        state, trainer, fetcher = self._state, self._trainer, internals.training_fetcher(self._trainer)
        training = loop_internals.training_loaders(trainer)
        is_unfinished = self._phase is Phase.IN_STEP or state["accumulating"]
        # Gradients are not saved, so an accumulation starts again.
        batches = self._batches - self._batches % trainer.accumulate_grad_batches if is_unfinished else self._batches
        if is_unfinished:
            what = "inside a step" if self._phase is Phase.IN_STEP else "while gradients were being accumulated"
            self.differences.append(f"it was saved {what}, and that work is lost or done again")
            self._phase, self._loop.batch_progress.is_last_batch = Phase.BETWEEN_BATCHES, False
        if self._loader_states:
            self._has_lost_worker_state |= not self._needs_no_batch
            if state["is ahead"]:
                self.differences.append(
                    "Lightning had fetched a batch ahead of the loader's state, and that is skipped"
                )
            if not all(map(loaders.is_stateful, training)) and not self._needs_no_batch:
                self.differences.append("only some of the loaders have a state, and the others start their epoch again")
        elif not self._needs_no_batch and (
            not batches or self._skipper.skip(state["fetched"] if batches == self._batches else batches)
        ):
            loop_internals.set_count(self._loop.batch_progress, batches)
            return
        fetcher.fetched += self._batches
        fetcher.done |= self._needs_no_batch

    def _restore_running_state(self) -> None:
        state, recorder = self._state, self._recorder
        recorder.search()  # Loading a batch may have made a generator.
        if not (self._phase in _UNFINISHED and self._had_last_batch and _named(self._left_out, *_VALIDATION, _END)):
            metric_internals.set_latest_values(self._trainer, state["latest"])
        for path, saved in state["metrics"].items() if self._has_same_ranks else ():
            if path in recorder.metrics and not metric_internals.set_state(recorder.metrics[path], saved):
                self.differences.append(f"the metric {path} has another shape now, and starts empty")
        self._restore_random(state["random"])
        self._losses.watch(
            {path: recorder.metrics[path] for path in state["metrics left out"] if path in recorder.metrics}
        )

    def _restore_random(self, snapshot: generators.Snapshot) -> None:
        """Another seed for torch stands for another seed for all. No two ranks may get one state."""
        if not snapshot or "torch" in self._reseeded or not self._has_same_ranks:
            return
        wanted = {name: value for name, value in snapshot.items() if name not in self._reseeded}
        if refused := generators.restore(wanted, self._recorder.generators):
            self.differences.append(f"the generator {listed(refused, 3)} is of another kind now, and starts anew")

    def _backup(self) -> Backup:
        return Backup(self._trainer, self._recorder.changes.attributes, self._losses.compare())

    def _say_left_out(self, hooks: list[str], why: str) -> None:
        if hooks:
            names = listed(list(map(shown, hooks)))
            self.differences.append(f"{names} is not run again for the interrupted epoch, {why}")

    def _needs(self, hooks: list[str]) -> str:
        return f"{listed(list(map(shown, hooks)))} uses what the steps before the save had gathered"


def _named(hooks: Any, *names: str) -> list[str]:
    return sorted(hook for hook in hooks if hook.rpartition(".")[2] in names)
