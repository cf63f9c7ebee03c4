"""Wraps the methods of a safe Trainer that are called outside a run. Unlike a hook, these stay, and are pickled."""

import functools
import inspect
import itertools
import os
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import MethodType
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints import atomic_save, checkpoint_internals, last_checkpoint
from lightning_safe.checkpoints.recovery import identity
from lightning_safe.checkpoints.resume import exact_resume
from lightning_safe.core.dispatch import lacking
from lightning_safe.core.frames import hide_our_frames, stack, user_place
from lightning_safe.core.options import Options
from lightning_safe.core.patches import Patches
from lightning_safe.findings import Finding, LightningSafeError
from lightning_safe.host import internals, loop_internals
from lightning_safe.host.internals import options_of, reporter_for
from lightning_safe.host.namespaces import home_of
from lightning_safe.host.run import Repair, TrainerRun
from lightning_safe.migration.uncaught import removed_api
from lightning_safe.plugins import mixed_packages
from lightning_safe.timing.record_run import RecordRun

_NAMES = ("fit", "validate", "test", "predict")
_launches = itertools.count()


class MethodWrapper:
    """``inspect`` takes it for the bound method. A real one would be pickled by its name, and lose the wrapper."""

    def __init__(self, trainer: Trainer, name: str) -> None:
        self.trainer, self.name = trainer, name

    def __init_subclass__(cls) -> None:
        cls.__doc__ = property(lambda self: self.__wrapped__.__doc__)  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    @property
    def __wrapped__(self) -> Any:
        method = next(vars(cls)[self.name] for cls in type(self.trainer).__mro__ if self.name in vars(cls))
        return method.__get__(self.trainer, type(self.trainer)) if hasattr(method, "__get__") else method

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__func__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.trainer, self.name), vars(self)


class EntryPoint(MethodWrapper):
    """Stands before ``fit``, ``validate``, ``test`` and ``predict``, for what happens before and after a run."""

    # From resume_from_checkpoint, on the one for `fit`, until a fit from it has succeeded.
    resume_path: str | os.PathLike[str] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        path = self._path_to_resume(args, kwargs)
        journal, is_outermost = internals.journal_of(self.trainer), not internals.is_in_run(self.trainer)
        launches = is_outermost and internals.has_process_launcher(self.trainer) and not journal.is_in_worker
        if self.name == "fit" and is_outermost:
            self._note_call(_path_in(self.name, args, kwargs), launches)
        try:
            with journal.launching() if launches else nullcontext():
                result = self.__wrapped__(*args, **kwargs | ({"ckpt_path": path} if path else {}))
        except BaseException as error:
            with suppress(Exception):  # The user's own error must arrive.
                if isinstance(error, Exception):
                    self._explain(error, [*args, *kwargs.values()])
            hide_our_frames(error)
            raise
        finally:
            if is_outermost and internals.is_leader(self.trainer):
                journal.list_warnings()
        if path:
            self.resume_path = None
        return result

    def _note_call(self, path: object, launches: bool) -> None:
        """Tells the guard which fit this is. A forked or spawned rank would not know of the earlier ones."""
        if hasattr(guard := internals.guard_of(self.trainer), "call"):
            with reporter_for(self.trainer).optional("the repair auto-resume"):
                guard.call = f"{identity.of_command()} {next(_launches) if launches else ''}", path == "last"

    def _path_to_resume(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | os.PathLike[str] | None:
        path = getattr(vars(self.trainer).get("fit"), "resume_path", None)
        if not path or _path_in(self.name, args, kwargs):
            return None
        lines = stack()
        if self.name == "fit":
            # The Tuner's trial is a fit too, and would use the path up.
            is_trial = any(line.in_framework and line.function in ("lr_find", "scale_batch_size") for line in lines)
            return None if is_trial else path
        message = f"{self.name} does not load resume_from_checkpoint, as from Lightning 1.5 on. Up to 1.4 it did."
        fix = f"to use those weights, write trainer.{self.name}(model, ckpt_path={os.fspath(path)!r})."
        reporter_for(self.trainer).warn(Finding("changed-meaning", message, where=user_place(lines), fix=fix))
        return None

    def _explain(self, error: Exception, given: list[object]) -> None:
        trainer, report = self.trainer, reporter_for(self.trainer)
        report.annotate(error, error.findings if isinstance(error, LightningSafeError) else ())
        if mixed_packages.annotate(error, [*given, *mixed_packages.parts_of(trainer)], home_of(trainer), report):
            return
        if isinstance(error, TypeError) and (finding := removed_api(error)):
            report.annotate(error, [replace(finding, where=finding.where or user_place(stack()))])


def _path_in(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Returns the ``ckpt_path`` of a call. One that is given by position counts even if it is ``None``."""
    position = _position_of_path(name)
    return (args[position] or True) if len(args) > position else kwargs.get("ckpt_path")


@functools.cache
def _position_of_path(name: str) -> int:
    return list(inspect.signature(getattr(Trainer, name)).parameters).index("ckpt_path") - 1


def wrap_entry_points(trainer: Trainer, resume_path: str | os.PathLike[str] | None) -> None:
    state = vars(trainer)
    for name in _NAMES:
        if inspect.isfunction(inspect.getattr_static(type(trainer), name, None)):
            state.setdefault(name, EntryPoint(trainer, name))
    if isinstance(fit := state.get("fit"), EntryPoint):
        fit.resume_path = resume_path


class SaveCheckpoint(MethodWrapper):
    """Makes a save atomic, adds the place at which a fit has ended, and notes the file in the job's record."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        with Patches() as patches:
            if _is_on(atomic_save.AtomicSave, trainer):
                with (report := reporter_for(trainer)).optional("the repair atomic-save"):
                    atomic_save.attach(trainer, patches, report)
            if last_run := getattr(internals.guard_of(trainer), "last_run", None):

                def add(checkpoint: dict[str, Any]) -> None:
                    with reporter_for(trainer).optional("the repair exact-resume"):
                        last_run.add_to(checkpoint, trainer)

                last_run.exchange.attach(trainer, patches, add)
            result = self.__wrapped__(*args, **kwargs)
        with suppress(TypeError):  # A subclass may take something other than a path.
            path = os.fsdecode(args[0] if args else kwargs.get("filepath"))  # type: ignore[arg-type]
            internals.journal_of(trainer).saved(path, trainer.global_step)
        return result


class ParsePath:
    """Has ``ckpt_path="last"`` choose a valid file."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def __call__(self, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, connector = self.trainer, loop_internals.checkpoint_connector(self.trainer)
        parse = MethodType(getattr(type(connector), checkpoint_internals.PARSE_PATH), connector)
        if ckpt_path != "last":
            return parse(state_fn, ckpt_path, *args, **kwargs)
        optional = functools.partial(reporter_for(trainer).optional, "the repair last-checkpoint")
        chosen = fallback = None
        with optional():
            fallback = last_checkpoint.instead_of_dangling_link(trainer, state_fn == "fit")
        if fallback is None:
            with Patches() as patches:
                with optional():
                    last_checkpoint.hide_stale_signal_files(trainer, patches)
                chosen = parse(state_fn, ckpt_path, *args, **kwargs)
            with optional():
                fallback = last_checkpoint.instead_of_damaged_file(trainer, chosen, state_fn == "fit")
        with optional():
            internals.guard_of(trainer).fallback = fallback
        return fallback[0] if fallback else chosen


def wrap_checkpoint_methods(trainer: Trainer, options: Options) -> None:
    if any(options.is_enabled(cls.name) for cls in (atomic_save.AtomicSave, exact_resume.ExactResume, RecordRun)):
        vars(trainer).setdefault("save_checkpoint", SaveCheckpoint(trainer, "save_checkpoint"))
    if _is_on(last_checkpoint.LastCheckpoint, trainer):
        vars(loop_internals.checkpoint_connector(trainer))[checkpoint_internals.PARSE_PATH] = ParsePath(trainer)


def _is_on(repair: type[Repair], trainer: Trainer) -> bool:
    """Tells whether a repair is enabled and has its private names. If one has gone, the run warns of that."""
    return options_of(trainer).is_enabled(repair.name) and lacking(repair, TrainerRun, home_of(trainer)) == ""
