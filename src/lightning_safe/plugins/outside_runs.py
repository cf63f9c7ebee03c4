"""Wraps the two methods that repairs need before and after a run. Unlike a hook, these stay, and are pickled."""

import functools
from types import MethodType
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints import atomic_save, checkpoint_internals, last_checkpoint
from lightning_safe.checkpoints.resume import exact_resume
from lightning_safe.core.hooks import Hooks
from lightning_safe.core.options import Options
from lightning_safe.host import internals
from lightning_safe.host.internals import options_of, reporter_for
from lightning_safe.plugins.method_wrapper import MethodWrapper


class SaveCheckpoint(MethodWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hooks, report = Hooks(), reporter_for(self.trainer)
        if options_of(self.trainer).is_enabled(atomic_save.AtomicSave.name):
            with report.optional("the repair atomic-save"):
                atomic_save.attach(self.trainer, hooks, report)
        if last_run := getattr(internals.guard_of(self.trainer), "last_run", None):

            def add(checkpoint: dict[str, Any]) -> None:
                with report.optional("the repair exact-resume"):
                    last_run.add_to(checkpoint, self.trainer)

            last_run.exchange.attach(self.trainer, hooks, add)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            hooks.remove()


class ParsePath:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def __call__(self, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, connector = self.trainer, checkpoint_internals.connector(self.trainer)
        parse = MethodType(getattr(type(connector), checkpoint_internals.PARSE_PATH), connector)
        if ckpt_path != "last":
            return parse(state_fn, ckpt_path, *args, **kwargs)
        optional = functools.partial(reporter_for(trainer).optional, "the repair last-checkpoint")
        chosen = fallback = None
        with optional():
            fallback = last_checkpoint.instead_of_dangling_link(trainer, state_fn == "fit")
        if fallback is None:
            hooks = Hooks()
            with optional():
                last_checkpoint.hide_stale_signal_files(trainer, hooks)
            try:
                chosen = parse(state_fn, ckpt_path, *args, **kwargs)
            finally:
                hooks.remove()
            with optional():
                fallback = last_checkpoint.instead_of_damaged_file(trainer, chosen, state_fn == "fit")
        with optional():
            internals.guard_of(trainer).fallback = fallback
        return fallback[0] if fallback else chosen


def attach(trainer: Trainer, options: Options) -> None:
    if options.is_enabled(atomic_save.AtomicSave.name) or options.is_enabled(exact_resume.ExactResume.name):
        vars(trainer).setdefault("save_checkpoint", SaveCheckpoint(trainer, "save_checkpoint"))
    if options.is_enabled(last_checkpoint.LastCheckpoint.name):
        vars(checkpoint_internals.connector(trainer))[checkpoint_internals.PARSE_PATH] = ParsePath(trainer)
