import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from lightning_safe.checkpoints.resume import format1, metric_internals, settings, stored
from lightning_safe.checkpoints.resume.exchange import Exchange, LastRun
from lightning_safe.checkpoints.resume.recorder import Phase, Recorder
from lightning_safe.checkpoints.resume.restorer import Restorer
from lightning_safe.checkpoints.resume.saved_run import SavedRun
from lightning_safe.core import loader_internals, scoped, torch_internals
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.findings import Finding
from lightning_safe.host import internals, loop_internals
from lightning_safe.host.run import Repair, TrainerRun

_WHOLE_STEPS = (Phase.BEFORE_VALIDATION, Phase.BETWEEN_BATCHES, Phase.BETWEEN_EPOCHS)
_AS_STOCK = "only Lightning's own state is restored"


class ExactResume(Repair):
    """Saves the random state, the place in the data and the epoch's metrics, and resumes from exactly there."""

    name = "exact-resume"
    fit_only = True
    needs = (
        TrainerRun,
        *loop_internals.RESUME_NAMES,
        *metric_internals.NAMES,
        *internals.TUNER_NAMES,
        *loader_internals.NAMES,
        *torch_internals.MODULE_NAMES,
        *torch_internals.VERSION_NAMES,
    )

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        self._trainer = run.trainer
        self.recorder = Recorder(run.trainer, run.peers, self.guarded)
        self._exchange = Exchange("during")
        self._differences: list[str] = []
        self._said: set[str] = set()
        # The first is set until the resumed run's first epoch has begun, and the second until it has ended.
        self._starting: Restorer | None = None
        self._ending: Restorer | None = None
        self._restorer: Restorer | None = None
        self._is_tuners = self._has_begun = self._has_trained = self._is_starting_epoch = self._is_unread = False
        self._is_resuming = False
        self._unread = ExitStack()

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        shares_store = run.world_size == 1 or run.group is not None
        return run.layout != "sharded" and run.device.type != "xla" and shares_store

    def on_connected(self) -> None:
        """Hooks the loops before the set-up, since ``estimated_stepping_batches`` makes the first iterator there."""
        own, recorder = self.patches, self.recorder
        fit_loop, connector = self._trainer.fit_loop, loop_internals.checkpoint_connector(self._trainer)
        loop = fit_loop.epoch_loop
        internals.guard_of(self._trainer).last_run = None
        self.run.peers.obstacle_to_saving = functools.partial(self.guarded, recorder.obstacle)
        # A resume that has begun is finished even if this repair is dropped. Half of one would train on no batch.
        lasting = self.run.patches if any(map(self.run.arguments.get, ("ckpt_path", "may_resume"))) else own
        lasting.around(connector, "restore", self._restore_for_tuner)
        lasting.around(connector, "restore_model", self._restore_model)
        lasting.around(connector, "restore_callbacks", self._load_with)
        lasting.around(connector, "restore_training_state", self._restore_training_state)
        lasting.around(fit_loop, "run", self._run)
        lasting.around(fit_loop, "setup_data", self._setup_data)
        lasting.after(fit_loop, loop_internals.BEFORE_FIRST_ITER, self._before_first_iter)
        lasting.around(fit_loop, "on_advance_start", self._epoch_hooks)
        lasting.around(fit_loop, "on_advance_end", self._epoch_end)
        lasting.around(loop, "reset", lambda proceed: None if self._starting else proceed())
        lasting.around(loop, "on_run_start", self._epoch_start)
        own.before(loop, "advance", recorder.before_step)
        own.before(loop, "on_advance_end", recorder.after_step)
        own.after(loop, "on_advance_end", functools.partial(recorder.enter, Phase.BETWEEN_BATCHES))
        own.before(loop.val_loop, "run", recorder.before_validation)
        own.before(loop.val_loop, loop_internals.EVALUATION_END, functools.partial(recorder.enter, Phase.VALIDATED))

    def start(self) -> None:
        self._exchange.attach(self._trainer, self.patches, self._add_state)

    def close(self) -> None:
        """Remembers the place after a signal, since ``on_exception`` may save it again once the hooks are off."""
        if self._restorer is not None:
            self._restorer.close()
        self.recorder.close()
        if self._trainer.received_sigterm and self.recorder.phase in _WHOLE_STEPS:
            self._remember_place()

    def restore_random(self) -> None:
        """Gives the generators their saved states, for a script that goes on after a fit with nothing left to do."""
        if self._restorer is not None:
            self._restorer.saved.restore_random(self._restorer.saved["random"])

    def _add_state(self, checkpoint: dict[str, Any]) -> None:
        if self.recorder.phase is not None:
            self._exchange.add(checkpoint, self.recorder.state(), self._trainer, self.run.peers)
        elif self._has_trained and self._trainer.global_step:
            checkpoint[stored.KEY] = stored.entry(self._trainer, [], "it was saved before an epoch's first batch")

    def _remember_place(self) -> None:
        if self.recorder.phase is not None:
            state = self.recorder.state(is_after_fit=True)
            last_run = LastRun(stored.counters(self._trainer), state, self.run.group, self.run.peers.run)
            internals.guard_of(self._trainer).last_run = last_run

    def _entry(self) -> dict[str, Any] | None:
        """Returns our part of the checkpoint that ``fit`` was given, while that is being loaded."""
        entry = None if self._is_tuners else loop_internals.loaded_checkpoint(self._trainer).get(stored.KEY)
        return entry if isinstance(entry, dict) else None

    def _restore_for_tuner(self, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with scoped.attribute(self, "_is_tuners", True):
            proceed(*args, **kwargs)

    def _restore_model(self, proceed: Callable[[], None]) -> None:
        if self._entry() is None:
            return proceed()
        model, in_file = self.run.model, loop_internals.loaded_checkpoint(self._trainer)
        if self.run.precision == "64-true":  # Lightning converts the model only after the load, which rounds.
            self._trainer.precision_plugin.convert_module(model)
        before = self.guarded(settings.versions, model) if not model.strict_loading else None
        self._load_with(proceed)
        if before:
            self._differences += settings.unloaded(before, settings.versions(model), in_file["state_dict"])

    def _load_with(self, proceed: Callable[[], None]) -> None:
        stack = ExitStack()
        if self._entry() is not None:
            self.guarded(stack.enter_context, self.recorder.loading())
        proceed()
        self.guarded(stack.close)

    def _restore_training_state(self, proceed: Callable[[], None]) -> None:
        if not self._is_tuners:
            self.recorder.configured_rates = self.guarded(settings.learning_rates, self._trainer, "initial_lr")
        proceed()
        if (entry := self._entry()) is not None:
            self._is_resuming = True
            self._restorer = self._starting = self._ending = self.guarded(self._read, entry)

    def _read(self, entry: dict[str, Any]) -> Restorer | None:
        trainer, is_old = self._trainer, entry.get("format") == 1
        if entry.get("format") not in (1, stored.FORMAT):
            message = (
                f"the checkpoint's resume state has format {entry.get('format')!r}, which this release cannot read."
            )
            fix = "upgrade lightning-safe for an exact resume. Everything of Lightning's own has been restored."
            self.run.report.warn_from_leader(Finding("resume-format", message, fix=fix))
            return None
        if entry["counters"] != stored.counters(trainer):
            self._differences.clear()
            return None
        if not (ranks := format1.world_size(entry) if is_old else len(entry["sizes"])):
            problem = entry.get("problem", "its ranks were not all at the same batch")
            self._differences.append(f"{problem}, so {_AS_STOCK}")
            return None
        rank = trainer.global_rank if ranks == trainer.world_size else 0
        state = format1.state_of(entry, rank, trainer) if is_old else stored.state_of(entry, rank)
        restorer = Restorer(self.recorder, SavedRun(self.recorder, state, ranks, self._differences))
        if restorer.takes_over:
            return restorer
        self._differences[-1] += f", so {_AS_STOCK}"
        return None

    def _run(self, proceed: Callable[[], None]) -> None:
        is_trial = self._has_begun or internals.is_tuning()
        restorer = None if is_trial else self._starting
        if restorer is None and self._is_unread and loop_internals.training_loaders(self._trainer):
            self._is_unread = False
            iter(internals.training_fetcher(self._trainer))
        if is_trial:  # The Tuner's, which is no part of a resume.
            with scoped.attribute(self, "_starting", None), scoped.attribute(self, "_ending", None):
                return proceed()
        self._has_begun = True
        if restorer is not None:
            restorer.before_fit()
        proceed()
        self._report()
        self.guarded(self._remember_place)

    def _setup_data(self, proceed: Callable[[], None]) -> None:
        if loop_internals.is_reloading(self._trainer):
            self.guarded(self.recorder.before_load)
        with self._unread:
            proceed()
        if self._is_starting_epoch:
            self.guarded(self.recorder.before_epoch_hooks)

    def _before_first_iter(self) -> None:
        """Keeps an iterator that a resume will replace from reading. What it took from a queue would be lost."""
        self.guarded(self.recorder.before_first_iter)
        is_coming = not self._has_begun and self._entry() is not None and not internals.is_tuning()
        self._is_unread = not self._starting.is_reload_due if self._starting else is_coming
        if self._is_unread:
            self._unread.enter_context(loop_internals.loaders_unread(self._trainer))

    def _epoch_hooks(self, proceed: Callable[[], None]) -> None:
        restorer, recorder = self._starting, self.recorder
        if not self._has_trained:
            self._has_trained = True
            recorder.seeds.note_start()
        if restorer is not None:
            self._is_unread = False
            restorer.before_epoch_hooks()
            self._starting = restorer if restorer.is_mid_epoch else None
        with ExitStack() as stack:
            stack.enter_context(scoped.attribute(self, "_is_starting_epoch", True))
            self.guarded(stack.enter_context, recorder.observing("on_train_epoch_start"))
            proceed() if restorer is None else restorer.epoch_hooks(proceed)
        self.guarded(recorder.after_epoch_hooks)
        if self._starting is None:
            self._report_start()

    def _epoch_start(self, proceed: Callable[[Any], None], fetcher: Any) -> None:
        recorder, restorer = self.recorder, self._starting
        self._starting = None
        self.guarded(recorder.before_epoch)
        if restorer is None:
            if self._trainer.current_epoch > 0:  # The first epoch's iterator is made with the loader.
                self.guarded(recorder.before_iter)
            proceed(fetcher)
        else:
            restorer.in_place_of_epoch_start()
            if recorder.waiting_sums:
                results = metric_internals.training_results(self._trainer)
                self.patches.before(results, "update_metrics", self._continue_sum, with_arguments=True)
            restorer.finish_step()
            self._report_start()
        if self._ending is not None:
            self.run.patches.after(self._trainer.fit_loop.epoch_loop, "advance", self._report)

    def _continue_sum(self, key: str, *_: Any) -> None:
        if key in self.recorder.waiting_sums:
            metric_internals.continue_sum(self._trainer, key, self.recorder.waiting_sums.pop(key))

    def _epoch_end(self, proceed: Callable[[], None]) -> None:
        recorder, restorer = self.recorder, self._ending
        results, sums = metric_internals.training_results(self._trainer), recorder.waiting_sums
        added = [key for key in sums if key not in results]
        for key in added:
            self.guarded(metric_internals.add_logged_value, self._trainer, key, sums[key])
        recorder.waiting_sums, self._ending = {}, None
        with recorder.observing("on_train_epoch_end") if self.guarded(recorder.before_epoch_end) else nullcontext():
            proceed() if restorer is None else restorer.epoch_end(proceed)
        self.guarded(recorder.after_epoch_end)
        for key in added:  # Lightning insists on the same arguments whenever a name is logged again.
            results.pop(key, None)
        self._report()

    def _report_start(self) -> None:
        """Joins what the ranks have found before the first step."""
        if self._is_resuming:
            self._is_resuming = False
            found = self.guarded(self.run.peers.all_gather, "resume differences", self._differences) or {}
            self._differences[:0] = [text for texts in found.values() for text in texts]
        self._report()

    def _report(self) -> None:
        """Says each difference once. Most are known before the first step, and so come in one finding."""
        if self._restorer is not None:
            self.guarded(self._restorer.note_differences)
        if not self._differences:
            return
        new = [text for text in dict.fromkeys(self._differences) if text not in self._said]
        self._said.update(new)
        self._differences.clear()
        # An epoch that is left to Lightning may be the run's last, whose rest is then never trained.
        is_left = self._restorer is None and not 0 <= self._trainer.max_steps <= self._trainer.global_step
        if new and (self._has_trained or is_left):
            finding = Finding(
                "resume-inexact",
                f"this run resumes from {self._trainer.ckpt_path}, but will not repeat the interrupted one exactly.",
                details=tuple(new),
                fix='nothing, if that is what you meant; ignore="resume-inexact" silences this.',
            )
            self.run.report.warn_of_each(finding)
