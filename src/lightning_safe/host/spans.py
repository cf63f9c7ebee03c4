"""Times the parts of Lightning's loops, at the places where Lightning tells its profiler of them."""

import functools
import re
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pytorch_lightning import Trainer
from torch.compiler import is_dynamo_compiling

from lightning_safe.core import scoped, torch_internals
from lightning_safe.core.frames import definition, is_lightning
from lightning_safe.core.patches import Patches
from lightning_safe.core.usercode import inherits
from lightning_safe.host import internals
from lightning_safe.timing.account import describe_loaders
from lightning_safe.timing.clock import Clock, DeviceClock, Span

_UNTIMED = nullcontext()
# Hooks that are part of a step.
_IN_STEP = (".optimizer_step", ".optimizer_zero_grad", ".backward", "_clipping", "_to_device", "lr_scheduler_step")
_HOOK = re.compile(r"\[(Callback|LightningModule|LightningDataModule)\]([\w.<>]*).*\.(\w+)", re.DOTALL)
_LOOPS = {"train_dataloader_next": "training", "val_next": "validation", "test_next": "test", "predict_next": "predict"}


class Spans:
    """Stands in for ``profiler.profile``, and pickles as that method. It is quicker than the default profiler."""

    def __init__(self, trainer: Trainer, clock: Clock, patches: Patches) -> None:
        self._trainer, self._clock, self._profiler = trainer, clock, trainer.profiler  # type: ignore[attr-defined]
        self._thread, self._stock = threading.get_ident(), self._profiler.profile
        self._saving, self._logging = Span(clock, "checkpoints", "saving"), Span(clock, "logging", "the logger")
        self._evaluation, self._hooks = Span(clock, "evaluation", "validating"), dict[Span, str]()
        self._actions: dict[str, Any] = {"run_training_epoch": Span(clock, "step"), "run_training_batch": _UNTIMED}
        # For each loop: the span of its fetches, and that of starting its loaders and their first batch.
        self._loaders: dict[str, tuple[Span, Span]] = {}
        self._is_starting, self._open = False, dict[str, Span]()
        patches.before(self._profiler, "start", self._on_start, with_arguments=True)
        patches.after(self._profiler, "stop", self._on_stop, with_arguments=True)
        is_idle = type(self._profiler).__name__ == "PassThroughProfiler"
        self._is_replaced = is_idle and "profile" not in vars(self._profiler)
        if self._is_replaced:
            patches.enter(scoped.attribute(self._profiler, "profile", self))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._profiler, "profile")

    def __call__(self, action_name: str) -> AbstractContextManager[Any]:
        if is_dynamo_compiling() or threading.get_ident() != self._thread:
            return self._stock(action_name)  # type: ignore[no-any-return]
        return self._actions.get(action_name) or self._add(action_name) or self._stock(action_name)  # type: ignore[no-any-return]

    def attach(self, patches: Patches) -> None:
        """Hooks the parts of the loops that the profiler is not told of."""
        trainer, fit, loop = self._trainer, self._trainer.fit_loop, internals.evaluation_loop(self._trainer)
        for owner, method, span in (loop, "run", self._evaluation), (*internals.metric_logging(trainer), self._logging):
            patches.before(owner, method, span.__enter__)
            patches.after(owner, method, span.__exit__)
        starts = [(fit, "setup_data", "training"), (fit.epoch_loop, "on_run_start", "training")]
        name = next((name for name in _LOOPS.values() if trainer.state.fn == name), "validation")
        for owner, method, loaders in [(loop, "reset", name), *starts * (trainer.state.fn == "fit")]:
            patches.before(owner, method, functools.partial(self._before_start, loaders))
            patches.after(owner, method, functools.partial(self._after_start, loaders))
        patches.around(trainer, "save_checkpoint", self._save)  # Lightning 2.4 does not profile it.
        _hide_from_compiler()

    def _save(self, save: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._saving if threading.get_ident() == self._thread else _UNTIMED:
            return save(*args, **kwargs)

    def _add(self, action: str) -> Any:
        if not isinstance(action, str) or not action.startswith("["):  # The user's own.
            return None
        self._actions[action] = _UNTIMED
        if action.startswith(("[Callback]", "[Lightning")) and not action.endswith(_IN_STEP):
            self._actions[action] = span = Span(self._clock, "other")
            self._hooks[span] = action
        return self._actions[action]

    def _on_start(self, action_name: Any = "", *_: Any, **__: Any) -> None:
        if is_dynamo_compiling() or threading.get_ident() != self._thread or not isinstance(action_name, str):
            return
        if (loop := _LOOPS.get(action_name.rpartition("].")[2])) in self._loaders:
            span, self._is_starting = self._loaders[loop][self._is_starting], False
            span.facts["fetches"] = span.facts.get("fetches", 0) + 1
        elif self._is_replaced or type(span := self._actions.get(action_name) or self._add(action_name)) is not Span:
            return
        self._open[action_name] = span
        span.__enter__()

    def _on_stop(self, action_name: Any = "", *_: Any, **__: Any) -> None:
        if not is_dynamo_compiling() and threading.get_ident() == self._thread and action_name in self._open:
            self._open.pop(action_name).__exit__()

    def _before_start(self, loop: str) -> None:
        if loop not in self._loaders:
            self._loaders[loop] = Span(self._clock, "data", loop), Span(self._clock, "data", loop)
        self._loaders[loop][1].__enter__()

    def _after_start(self, loop: str) -> None:
        later, first = self._loaders[loop]
        first.__exit__()
        self._is_starting = True
        if "first" not in later.facts and (loaders := internals.active_loaders(self._trainer)):
            later.facts |= describe_loaders(loaders) | {"first": first}

    def identify(self, at_least: float = 0.0) -> None:
        """Gives the hooks that have taken so many seconds their phase and name. Those that do nothing are left out."""
        for span, action in list(self._hooks.items()):
            if span.total() >= at_least and self._hooks.pop(span, "") and (parts := _HOOK.fullmatch(action)):
                self._identify(span, action, *parts.groups())
        if self._trainer.state.fn == "fit":
            self._saving.facts, self._evaluation.facts = self._saving_facts(), self._validation_facts()
        fix = "raise the Trainer's log_every_n_steps, which is {}, or use a logger that does not wait for its writes."
        self._logging.facts["fix"] = fix.format(self._trainer.log_every_n_steps)  # type: ignore[attr-defined]

    def _identify(self, span: Span, action: str, kind: str, class_name: str, hook: str) -> None:
        trainer: Any = self._trainer
        owners = trainer.callbacks if kind == "Callback" else [trainer.lightning_module, trainer.datamodule]
        owners = [owner for owner in owners if class_name in (type(owner).__qualname__, type(owner).__name__)]
        methods = [vars(owner).get(hook) or getattr(type(owner), hook, None) for owner in owners]
        span.phase, span.name = "hooks", f"{class_name.rpartition('.')[2]}.{hook}"
        if line := next(filter(None, map(definition, methods)), None):
            span.facts["definition"] = str(line)
        if owners and inherits(owners[0], "Checkpoint"):
            span.phase = "checkpoints"
        elif owners and inherits(owners[0], "BatchSizeFinder", "LearningRateFinder"):
            span.phase = "start-up"
        elif owners and inherits(owners[0], "ProgressBar"):
            span.phase, span.name = "logging", "the progress bar"
            span.facts["fix"] = "pass callbacks=TQDMProgressBar(refresh_rate=50), or enable_progress_bar=False."
        elif owners and all(map(_does_nothing, methods)):
            span.phase, self._actions[action] = "other", _UNTIMED

    def _saving_facts(self) -> dict[str, Any]:
        steps = internals.steps_between_saves(self._trainer)
        setting = f"every_n_train_steps, which is {steps}" if steps else "every_n_epochs"
        return {"fix": f"save less often: raise ModelCheckpoint's {setting}.", "is_by_steps": bool(steps)}

    def _validation_facts(self) -> dict[str, Any]:
        interval = getattr(self._trainer, "val_check_interval", "a time")  # Lightning keeps no time under that name.
        is_by_steps = not (interval == 1 and isinstance(interval, float))
        setting = f"val_check_interval, which is {interval}" if is_by_steps else "check_val_every_n_epoch"
        return {"fix": f"raise the Trainer's {setting}, or lower limit_val_batches.", "is_by_steps": is_by_steps}


def _does_nothing(hook: object) -> bool:
    """Tells whether it is the method of one of Lightning's base classes."""
    return is_lightning(module := str(getattr(hook, "__module__", ""))) and module.endswith((".callback", ".hooks"))


@functools.cache
def _hide_from_compiler() -> None:
    functions = Spans.__call__, Spans._add, Spans._on_start, Spans._on_stop, Span.__enter__, Span.__exit__, Clock.switch  # noqa: SLF001
    torch_internals.never_compile_alone(*functions, Span.__init__, DeviceClock.switch)
