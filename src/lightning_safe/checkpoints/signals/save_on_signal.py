import math
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any, NoReturn

from pytorch_lightning import Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from lightning_safe.checkpoints import checkpoint_internals, contents, last_checkpoint
from lightning_safe.checkpoints.signals import signal_internals, workers
from lightning_safe.checkpoints.signals.agreement import Agreement
from lightning_safe.checkpoints.signals.stream_place import StreamPlace
from lightning_safe.core import scoped, torch_internals
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.patches import Patches
from lightning_safe.core.tensors import held_by, own_values
from lightning_safe.core.usercode import inherits
from lightning_safe.distributed import echo
from lightning_safe.findings import Finding, LightningSafeError, summarise
from lightning_safe.host import internals, loop_internals
from lightning_safe.host.run import Repair, TrainerRun

# A validation that has less than this to go is finished first.
SHORT_SECONDS = 5.0
# How long gradients accumulated by hand are waited for, unless the run has shown that its steps are further apart.
MOST_BATCHES, MOST_SECONDS = 64, 15.0
# How long a rank that stops waits for the others: after a save, and if they may be blocked in a collective.
_SECONDS_TOGETHER, _SECONDS_ALONE = 60.0, 3.0
# The places of one batch, in order.
_TRAINED, _VALIDATING, _BATCH_END, _EPOCH_END, _RUN_END = range(5)
_RESUME_EARLIER = "resume from the newest checkpoint that you have."
_REQUEUED = "Lightning has asked SLURM to requeue the job. If it has logged that this failed, submit the job again."
_WORKERS = "the protection of loader workers from SIGTERM"
_RANK_GONE = "a rank has failed or left."
_NO_SAVER = "to have a signal save the run, give it a ModelCheckpoint. A trial run is never saved."


class SaveOnSignal(Repair):
    """After SIGTERM or SLURM's requeue signal, has the ranks agree on a step, save a checkpoint there and exit."""

    name = "save-on-signal"
    fit_only = True
    needs = (
        TrainerRun,
        *signal_internals.NAMES,
        *checkpoint_internals.NAMES,
        *loop_internals.EPOCH_NAMES,
        *internals.TUNER_NAMES,
    )

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        self._trainer, self._validation = run.trainer, run.trainer.fit_loop.epoch_loop.val_loop
        self._peers, self._files = run.peers, last_checkpoint.EmergencyFiles(run.trainer)
        self._gradients = _Gradients(run.trainer, self.patches)
        self._stream = StreamPlace(run.trainer, self.patches)
        self._keep_workers: Callable[[], None] = lambda: None
        self._shown = ExitStack()
        self._is_shown = self._has_told_batch_end = self._has_trained = False
        self._batches = self._validated = 0
        self._loader = self._batch_in_loader = 0
        self._validating_since, self._last_validation_seconds = 0.0, math.inf
        self._trained_weights: list[Tensor] | None = None
        self._agreement = Agreement(run.peers, self._on_news)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type != "xla" and (run.world_size == 1 or run.group is not None)

    def on_connected(self) -> None:
        """Covers the workers before the set-up, where ``estimated_stepping_batches`` may start them."""
        if self.run.report.finds(_WORKERS, torch_internals.WORKER_NAMES):
            with self.run.report.optional(_WORKERS):
                self._keep_workers = self.patches.enter(workers.surviving_sigterm())

    def start(self) -> None:
        trainer, patches, fit_loop = self._trainer, self.patches, self._trainer.fit_loop
        patches.around(fit_loop, "run", self._run)
        patches.after(fit_loop, "on_advance_end", self._after_epoch)
        patches.after(fit_loop.epoch_loop, "on_advance_end", self._after_batch)
        patches.before(self._validation, "on_run_start", self._before_validation)
        patches.after(self._validation, signal_internals.EVALUATION_STEP, self._after_validation_batch)
        if self.run.world_size > 1:
            patches.after(fit_loop.epoch_loop.batch_progress, "increment_processed", self._before_batch_end_hooks)
            patches.before(self._validation, signal_internals.EVALUATED_LOADER, self._after_validation_loader)
        patches.enter(self._shown)
        self._peers.leave = self._leave
        for handler in (signal_internals.SIGTERM_HANDLER, signal_internals.REQUEUE_HANDLER):
            patches.around(signal_internals.signal_connector(trainer), handler, self._note)

    def on_success(self) -> None:
        """Stops a script whose signal came after the last place at which the ranks could meet."""
        if self._has_trained:
            self._files.after_training()
        if self._peers.signal == signal.SIGTERM:
            self._end("SIGTERM came as the training ended. Nothing was saved for it.", _RESUME_EARLIER)

    def on_failure(self) -> None:
        self._shown.close()  # Or else the error would be taken for a consequence of the signal.
        self._agreement.close()  # Now, while the store is still there.

    def close(self) -> None:
        self._agreement.close()
        if self._peers.signal == signal.SIGTERM:  # Also if this repair is dropped, so that Lightning stops the run.
            signal_internals.signal_connector(self._trainer).received_sigterm = True

    def _note(self, lightnings_handler: object, number: int, frame: object) -> None:
        self._agreement.note(number)
        if self.run.world_size == 1:
            self._show_sigterm()

    def _on_news(self) -> None:
        self._keep_workers()
        if self._agreement.is_abandoned and self.run.children is not None:
            self.run.children.stopping = True

    def _show_sigterm(self) -> None:
        if self._peers.signal == signal.SIGTERM and not self._is_shown:
            self._is_shown = True
            self._shown.enter_context(signal_internals.sigterm_shown_to_hooks(self._trainer))

    def _run(self, proceed: Callable[[], None]) -> None:
        if self.run.rank == 0:
            self._files.watch(self.patches, self.run.report)
        try:
            proceed()
        except SystemExit:
            if self._peers.signal:
                self._depart(_SECONDS_ALONE)
            raise
        except Exception as error:
            lost_rank = self._agreement.is_abandoned and (isinstance(error, LightningSafeError) or echo.is_echo(error))
            if self._peers.signal and (lost_rank or signal_internals.is_from_loading(error)):
                if lost_rank:
                    self.run.checks.emit("after_failure", error)
                self._leave(summarise(error))
            raise
        self._agreement.place = (self._batches, _RUN_END)
        if self._peers.signal and self._meet(None) and self._peers.signal != signal.SIGTERM:
            self._save_and_stop()

    def _meet(self, opinion: object) -> list[Any]:
        """Returns every rank's opinion if all are here.

        Hooks learn of SIGTERM only then, so that all ranks take part in the collectives that they answer it with.
        """
        opinions = self._agreement.ask(opinion)
        if self._agreement.is_abandoned:
            self._leave()
        if opinions:
            self._show_sigterm()
        return opinions or []

    def _before_batch_end_hooks(self) -> None:
        self._batches += 1
        self._agreement.place = (self._batches, _TRAINED)
        if self._peers.signal and self._meet(None):
            self._has_told_batch_end = True

    def _before_validation(self) -> None:
        """Samples the weights, unless the run's validations are so short that none needs to be left."""
        self._trained_weights = None
        if self.run.layout != "sharded" and self._last_validation_seconds > SHORT_SECONDS / 10:
            with suppress(Exception):
                self._trained_weights = contents.sample_of(self.run.model)

    def _may_hold_other_weights(self) -> bool:
        """Tells whether the weights may have been swapped for validation.

        A moving average must not be saved as them.
        """
        if self.run.layout == "sharded":  # Its parameters come and go, so they cannot be compared.
            return any(inherits(c, "WeightAveraging") for c in self._trainer.callbacks)  # type: ignore[attr-defined]
        return self._trained_weights is None or contents.has_changed(self.run.model, self._trained_weights)

    def _after_validation_batch(self) -> None:
        if self._trainer.sanity_checking:
            return
        self._validating_since = self._validating_since or monotonic()
        self._validated += 1
        self._batch_in_loader += 1
        self._agreement.place = (self._batches, _VALIDATING, self._loader, self._batch_in_loader)
        if not self._peers.signal:
            return
        done = self._validated
        left = sum(self._validation.max_batches) - done
        seconds = (monotonic() - self._validating_since) / max(done - 1, 1) * left if left < math.inf else math.inf
        swaps = self._may_hold_other_weights()
        has_told = self._is_shown or self._peers.signal != signal.SIGTERM
        is_last = left <= 0 or self._validation.batch_progress.is_last_batch
        can_leave = (
            has_told and self._stream.has_its_place() and not (is_last or swaps or self._gradients.are_awaited())
        )
        opinions = self._meet([can_leave, seconds > SHORT_SECONDS])
        if all(can for can, _ in opinions) and any(is_long for _, is_long in opinions):
            self._save_and_stop()

    def _after_validation_loader(self) -> None:
        """Answers the ranks that have more validation batches, before this one waits for them in a collective."""
        if not self._trainer.sanity_checking:
            self._loader, self._batch_in_loader = self._loader + 1, 0
            self._agreement.place = (self._batches, _VALIDATING, self._loader)
            if self._peers.signal:
                self._meet(None)

    def _after_batch(self) -> None:
        """Stops after a signal, except at an epoch's last batch. The epoch's end may need what its steps have kept."""
        if self._validated:
            self._last_validation_seconds = monotonic() - self._validating_since
        self._validating_since, self._validated, self._has_trained = 0.0, 0, True
        self._agreement.place = (self._batches, _BATCH_END)
        if self._peers.signal:
            self._stop_if_all_can(self._is_ready() and not signal_internals.epoch_is_ending(self._trainer))

    def _after_epoch(self) -> None:
        self._agreement.place = (self._batches, _EPOCH_END)
        if self._peers.signal:
            self._stop_if_all_can(self._is_ready() or self._trainer.fit_loop.done)

    def _is_ready(self) -> bool:
        has_told = self._has_told_batch_end or self.run.world_size == 1 or self._peers.signal != signal.SIGTERM
        return self._stream.has_its_place() and not self._gradients.are_awaited() and has_told

    def _stop_if_all_can(self, can_stop: bool) -> None:
        if (opinions := self._meet(can_stop)) and all(opinions):
            self._save_and_stop()

    def _save_and_stop(self) -> NoReturn:
        requeues = self._peers.signal != signal.SIGTERM
        stopped = f"{self._name()} stopped the run after step {self._trainer.global_step}"
        path, evidence = self._choose_path(requeues)
        if not path:
            fix = _RESUME_EARLIER if evidence else _NO_SAVER
            self._end(f"{stopped}. Nothing was saved for it.", fix, evidence, _SECONDS_TOGETHER)
        if evidence := self._save(path, must_exist=not requeues):
            fix = _RESUME_EARLIER + " The job was not requeued." * requeues
            self._end(f"{stopped}, and the save of that step failed.", fix, evidence, _SECONDS_TOGETHER)
        fix = f'resume with trainer.fit(..., ckpt_path="{path}"); "last" finds it too, if the job is the same.'
        if requeues:
            signal_internals.requeue(self._trainer, self._peers.signal)
            fix = _REQUEUED
        if self._gradients.are_left_out():
            evidence = "the optimizers did not all step in time, and the file lacks the gradients that they held."
        self._end(f"{stopped}, which is saved in {path}.", fix, evidence, _SECONDS_TOGETHER)

    def _choose_path(self, requeues: bool) -> tuple[str | None, str]:
        """Returns rank 0's choice, or else what some rank has against a save. Both are empty without checkpointing."""
        trainer, path, objection = self._trainer, None, ""
        try:
            if self.run.rank == 0:
                path = signal_internals.requeue_path(trainer) if requeues else self._files.new_path("signal")
            if not requeues and any(own_values(weight).isnan().any() for weight in _optimized(*trainer.optimizers)):
                objection = 'the weights contain NaN, and ckpt_path="last" would prefer them to a good file.'
            objection = objection or ("" if requeues else self._peers.obstacle_to_saving() or "")
        except Exception as error:  # A remote folder may not answer.
            objection = summarise(error)
        paths, objections = zip(*self._agreement.ask([path, objection]) or [(None, _RANK_GONE)], strict=True)
        return (None, max(objections)) if any(objections) else (next(filter(None, paths), None), "")

    def _save(self, path: str, must_exist: bool) -> str:
        """Returns why the save failed, if it did on any rank."""
        trainer, failure = self._trainer, ""
        try:
            # The earlier files stay until every rank has written its part.
            with signal_internals.without_save_barrier(trainer), scoped.attribute(self._files, "earlier", {}):
                trainer.save_checkpoint(path, weights_only=False)
        except Exception as error:  # The script's own hooks run in there, and the run must still end as a signal's.
            failure = summarise(error)
        with suppress(Exception):
            if late_error := signal_internals.wait_for_writes(trainer, take_error=True):
                failure = summarise(late_error)
            if failure:
                trainer.strategy.remove_checkpoint(path)  # The name was new, so only a part of this save can be there.
            elif must_exist and self.run.rank == 0 and not last_checkpoint.exists(path):
                failure = f"it raised no error, but {path} does not exist."
        # The others may be waiting for a rank whose save has raised, in a collective of that save.
        failures = self._agreement.ask(failure, _SECONDS_TOGETHER / 2 if failure else math.inf)
        if not (failure := max(failures or [failure or _RANK_GONE])):
            with suppress(Exception):
                self._files.after_save(path, weights_only=False)
        return failure

    def _leave(self, evidence: str = "") -> NoReturn:
        """Stops at once, without a save and without a collective."""
        if requeues := self._peers.signal != signal.SIGTERM:
            signal_internals.requeue(self._trainer, self._peers.signal)
        message = f"{self._name()} stopped the run. Nothing was saved for it."
        self._end(message, _REQUEUED if requeues else _RESUME_EARLIER, evidence)

    def _end(self, message: str, fix: str, evidence: str = "", seconds: float = _SECONDS_ALONE) -> NoReturn:
        try:
            self.run.report.warn_from_leader(Finding("stopped-by-signal", message, evidence=evidence, fix=fix))
        finally:  # Also if warnings are errors.
            self._depart(seconds)
            raise loop_internals.stopped_by_sigterm(self._trainer) from None

    def _depart(self, seconds: float) -> None:
        if self.run.children is not None:
            self.run.children.stopping = True
        self._agreement.close(seconds)

    def _name(self) -> str:
        return signal.Signals(self._peers.signal).name


class _Gradients:
    """Tells whether a save would lose gradients that wait for an optimizer's step. It looks only after a signal."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._since: tuple[int, float] | None = None
        self._steps = Counter[Optimizer]()
        self._stepped_in: dict[Optimizer, int] = {}

    def are_awaited(self) -> bool:
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return loop_internals.is_accumulating(trainer)
        if self._since is None:
            self._since = self._batch(), monotonic()
            self._patches.enter(register_optimizer_step_post_hook(self._note_step))
        waited, usual = self._batch() - self._since[0], self._batch() / (trainer.global_step or math.inf)
        if waited > 2 * usual and (waited >= MOST_BATCHES or monotonic() - self._since[1] > MOST_SECONDS):
            return False
        # Optimizers that take turns, as a GAN's do, are never all done at once.
        return any(self._steps[optimizer] < 3 for optimizer in self._holders())

    def are_left_out(self) -> bool:
        return self._since is not None and self._batch() > self._since[0] and bool(self._holders())

    def _holders(self) -> list[Optimizer]:
        """Returns the optimizers that have gradients from a backward pass, and have not stepped in this batch."""
        return [
            optimizer
            for optimizer in self._trainer.optimizers
            if self._stepped_in.get(optimizer) != self._batch()
            and any(weight.grad is not None and own_values(weight.grad).any() for weight in _optimized(optimizer))
        ]

    def _note_step(self, stepped: Optimizer, *_: object) -> None:
        """Counts an inner optimizer's step for its wrapper, such as Lookahead or SAM, which may report none."""
        known, weights = self._trainer.optimizers, set(_optimized(stepped))
        for optimizer in [stepped] if stepped in known else [o for o in known if weights & set(_optimized(o))]:
            self._steps[optimizer] += self._stepped_in.get(optimizer) != self._batch()
            self._stepped_in[optimizer] = self._batch()

    def _batch(self) -> int:
        return self._trainer.fit_loop.epoch_loop.batch_progress.total.ready


def _optimized(*optimizers: Optimizer) -> list[Tensor]:
    return [weight for weight in held_by(optimizers) if weight.requires_grad and not is_lazy(weight)]
