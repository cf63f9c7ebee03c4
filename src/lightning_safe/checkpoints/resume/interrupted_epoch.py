"""Runs the hooks that the interrupted epoch still needs, and leaves out those that would do harm."""

import dis
import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints.resume import metric_internals, writes
from lightning_safe.checkpoints.resume.backup import Backup
from lightning_safe.checkpoints.resume.recorder import Phase, Recorder
from lightning_safe.checkpoints.resume.saved_run import SavedRun
from lightning_safe.checkpoints.resume.writes import user_hooks
from lightning_safe.core import usercode
from lightning_safe.core.frames import definition
from lightning_safe.core.patches import Patches
from lightning_safe.core.reporting import must_arrive
from lightning_safe.core.usercode import inherits
from lightning_safe.findings import listed, summarise
from lightning_safe.host import internals, loop_internals

_START, _BATCH_END, _END = "on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end"
_VALIDATION = [f"on_validation_{name}" for name in ("start", "epoch_start", "epoch_end", "end")]
_COLLECTIVES = ("barrier", "broadcast", "reduce", "all_reduce", "all_gather", "all_gather_object", "gather")
# Lightning's callbacks that change weights or optimizers at an epoch's start.
_CHANGERS = ("StochasticWeightAveraging", "BaseFinetuning")


class InterruptedEpoch:
    """Decides which hooks the interrupted epoch gets, and runs them.

    The ranks agree on that when it is created, since a hook may contain a collective.

    Attributes:
        can_go_on: False if a hook of the epoch has written files, and stock Lightning would start the next epoch.
    """

    def __init__(self, recorder: Recorder, saved: SavedRun) -> None:
        self._recorder, self._saved, self._trainer = recorder, saved, recorder.trainer
        # Stock Lightning's own resume leaves out all that was still to do for the latest batch.
        self._is_unfinished = saved.phase in (Phase.BEFORE_MODEL_HOOK, Phase.BEFORE_VALIDATION)
        self._resumed_at: int | None = None
        lost = saved.losses.names_of_step_results() | {path.split(".")[-1] for path in saved["metrics left out"]}
        needy = {hook for name in (_BATCH_END, *_VALIDATION, _END) for hook in needing(self._trainer, name, lost)}
        # A rank on which this hook fails would leave the others waiting in its collective.
        needy |= needing(self._trainer, _BATCH_END, {"grad", *(_COLLECTIVES if recorder.peers.world_size > 1 else ())})
        ended = saved["ended"]
        has_ended = bool(ended and (ended["trained"] or saved.losses.intact.intersection(ended["changed"])))
        own = [has_ended, saved["writers"], sorted(needy)]
        answers = (recorder.peers.all_gather("resume", own) or {0: own}).values()
        self._writers = {hook for _, hooks, _ in answers for hook in hooks}
        self._needy = {hook for _, _, hooks in answers for hook in hooks if self._is_unfinished}
        self._has_ended = any(answer[0] for answer in answers)
        has_written = bool(ended and _named(self._writers, _END))
        self.can_go_on = saved.stock_goes_on or not (has_written or _named(self._writers, _START))
        if self._has_ended or has_written:
            saved.differences.append(f"the run stopped inside an epoch, and {_END} had its effect there, too early")
        elif not self.can_go_on:
            saved.differences.append(f"the run stopped inside an epoch, and {_START} cannot be run again for it")

    @property
    def may_lack_monitored_values(self) -> bool:
        """Tells whether the epoch is about to end without a hook or a validation that may log them."""
        return self._saved.had_last_batch and bool(_named(self._needy, *_VALIDATION, _END))

    def start_again(self, proceed: Callable[[], None]) -> None:
        """Reruns ``on_train_epoch_start`` to rebuild unsaved state, then undoes its changes to saved state."""
        trainer, differences = self._trainer, self._saved.differences
        writers = _named(self._writers, _START)
        if writers and loop_internals.starts_epoch_again(trainer):
            differences.append(f"{_shown(writers)} acts outside the process, and this Lightning runs it again")
            writers = []
        elif writers:
            differences.append(f"{_shown(writers)} is not run again for this epoch, as it acts outside the process")
        left_out = {*writers, *self._saved.state.get("restoring hooks", ())}
        changes = any(inherits(callback, *_CHANGERS) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        with ExitStack() as stack:
            if changes or writes.user_hooks(trainer, _START).keys() - left_out:
                stack.callback(self._backup().restore)
            stack.enter_context(guarded(trainer, _START, left_out, differences))
            proceed()
        if writers:
            self._saved.losses.set_up_without_hook(self._saved["set up"], trainer.lightning_module)
        self._recorder.writers.update(writers)

    def finish_step(self) -> None:
        """Does what the interrupted run had left to do for its latest batch."""
        trainer, saved, loop = self._trainer, self._saved, self._trainer.fit_loop.epoch_loop
        self._recorder.phase, self._resumed_at = Phase.BETWEEN_BATCHES, trainer.fit_loop.total_batch_idx
        self._recorder.writers |= {*_named(self._writers, _BATCH_END)}
        self._recorder.has_ended = self._has_ended
        if saved.has_lost_gradients:
            return
        if saved.phase is Phase.BEFORE_MODEL_HOOK:
            self._finish_batch()
        if saved.phase is Phase.VALIDATED:
            if saved["has other weights"]:  # The model's hook comes after the save, and puts the trained ones back.
                with guarded(trainer, _VALIDATION[-1], (), saved.differences):
                    loop_internals.call_model_hook(trainer, _VALIDATION[-1])
            loop_internals.finish_validated_step(trainer)
        elif (needy := _named(self._needy, *_VALIDATION)) and loop_internals.validates_now(trainer):
            saved.differences.append(f"the validation that was due is left out, since {_needs(needy)}")
            loop_internals.count_logged_step(trainer)
        elif self._is_unfinished:
            loop.on_advance_end(internals.training_fetcher(trainer))

    def end(self, proceed: Callable[[], None]) -> None:
        """Ends the epoch, which may have had no step in this process, or have been ended once before."""
        trainer, saved = self._trainer, self._saved
        has_steps = self._resumed_at != trainer.fit_loop.total_batch_idx
        # At the end of a run by steps, the hook may finish the model, as it would on stock Lightning.
        undoes = self._has_ended and not (saved.stock_goes_on and self._recorder.is_cut)
        needy = [] if has_steps else _named(self._needy, _END)
        if needy:
            saved.differences.append(f"this epoch ends without a hook, since {_needs(needy)}")
        if has_steps and not undoes:
            proceed()
        elif not self.may_lack_monitored_values or metric_internals.has_monitored_values(
            trainer, metric_internals.monitors(trainer)
        ):
            with guarded(trainer, _END, needy, saved.differences, self._backup, always_undone=undoes):
                proceed()
        else:
            loop_internals.end_epoch_without_hooks(trainer)
        for path in saved["metrics"].keys() & self._recorder.metrics.keys() if needy else ():
            self._recorder.metrics[path].reset()  # The hook may be what does so.

    def _finish_batch(self) -> None:
        """Calls the model's ``on_train_batch_end`` for the saved batch. Lightning calls it only after the save."""
        trainer, model = self._trainer, self._trainer.lightning_module
        for hook in (hook for hook, owner in writes.user_hooks(trainer, _BATCH_END).items() if owner is model):
            if hook in self._writers | self._needy or reads_its_batch(model):
                self._saved.differences.append(f"{shown(hook)} runs after the save, and is lost for that batch")
                return
            with guarded(trainer, _BATCH_END, (), self._saved.differences, self._backup):
                loop_internals.call_model_hook(trainer, _BATCH_END, None, None, self._saved["batches"] - 1)

    def _backup(self) -> Backup:
        return Backup(
            self._trainer, self._recorder.changes.attributes, self._saved.losses.compare() | self._recorder.loaded
        )


def _named(hooks: set[str], *names: str) -> list[str]:
    return sorted(hook for hook in hooks if hook.rpartition(".")[2] in names)


def _shown(hooks: list[str]) -> str:
    return listed(list(map(shown, hooks)))


def _needs(hooks: list[str]) -> str:
    return f"{_shown(hooks)} uses what the steps before the save had gathered"


@contextmanager
def guarded(
    trainer: Trainer,
    name: str,
    left_out: Collection[str],
    differences: list[str],
    backup: Callable[[], Backup] | None = None,
    always_undone: bool = False,
) -> Iterator[None]:
    """Keeps the user's hooks of this name from ending the run in the block, since stock would not call them.

    Args:
        left_out: Those that are not called at all.
        backup: If given, a hook that fails is undone, and a weight that it leaves non-finite is put back.
        always_undone: One that succeeds is undone too.
    """

    def guard(label: str) -> Callable[..., None]:
        def call(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            if label in left_out:
                return
            before, problem = backup and backup(), ""
            try:
                hook(*args, **kwargs)
            except Exception as error:
                if must_arrive(error):
                    raise
                problem = summarise(error)
            if before and (problem or always_undone):
                before.restore()
            elif before and (spoiled := before.restore_non_finite()):
                problem = f"it made {listed(spoiled, 3)} non-finite"
            if problem:
                differences.append(f"{shown(label)} could not be done for the interrupted epoch: {problem}")

        return call

    with Patches() as patches:
        for label, owner in user_hooks(trainer, name).items():
            patches.around(owner, name, guard(label))
        yield


def shown(label: str) -> str:
    """Returns the class and the hook, from the profiler's name for it."""
    return label.partition("]")[2]


def needing(trainer: Trainer, name: str, lost: Collection[str]) -> set[str]:
    """Returns the user's hooks of this name that use something that the steps had gathered and the resume lacks.

    That is one of the ``lost`` attributes, or a list outside any object that is empty now.
    """
    hooks = user_hooks(trainer, name).items()
    owners = [trainer.lightning_module]
    return {label for label, owner in hooks if _names_any(getattr(owner, name), [owner, *owners], lost, set())}


def reads_its_batch(model: object) -> bool:
    """Tells whether the model's ``on_train_batch_end`` uses the step's outputs or batch, which no checkpoint holds."""
    name = "on_train_batch_end"
    hooks = [vars(base)[name] for base in type(model).__mro__ if name in vars(base)]
    return name in vars(model) or any(_uses_arguments(hook, name) for hook in hooks)


def _uses_arguments(function: Any, name: str) -> bool:
    """Tells whether it loads the two arguments after ``self``, other than to pass them on to a base class."""
    if not inspect.isfunction(function):
        return True
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    is_spread = parameters[0].kind is inspect.Parameter.VAR_POSITIONAL
    names, is_passing_on = {parameter.name for parameter in parameters[0 if is_spread else 1 : 3]}, False
    for step in dis.get_instructions(function):
        if step.opname == "PUSH_NULL":  # From Python 3.13 on, it comes between a function and its arguments.
            continue
        if "LOAD_FAST" not in step.opname:
            is_passing_on = step.argval == name
        elif not is_passing_on and names.intersection(step.argval if type(step.argval) is tuple else [step.argval]):
            return True
    return not names.isdisjoint(function.__code__.co_cellvars)


def _names_any(hook: Any, owners: list[object], lost: Collection[str], seen: set[CodeType]) -> bool:
    """Tells whether a hook names something lost, also through the user's functions and methods that it names."""
    if (line := definition(hook)) is None or line.frame.f_code in seen:
        return False
    seen.add(line.frame.f_code)
    function = inspect.unwrap(getattr(hook, "__func__", hook))
    names = usercode.names_in(function)
    outside = [function.__globals__[name] for name in names & function.__globals__.keys()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not assigned yet.
            outside.append(cell.cell_contents)
    if not names.isdisjoint(lost) or any(type(value) in (list, deque) and not value for value in outside):
        return True
    methods = [
        vars(base)[name] for owner in owners for base in type(owner).__mro__ for name in names & vars(base).keys()
    ]
    return any(_names_any(called, owners, lost, seen) for called in [*outside, *methods])
