"""Stands before a safe Trainer's ``fit``, ``validate``, ``test`` and ``predict``, for what happens before a run."""

import inspect
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.core.frames import stack, user_place
from lightning_safe.findings import Finding
from lightning_safe.host.internals import reporter_for
from lightning_safe.host.namespaces import home_of
from lightning_safe.migration.uncaught import removed_api
from lightning_safe.plugins import mixed_packages
from lightning_safe.plugins.method_wrapper import MethodWrapper

_NAMES = ("fit", "validate", "test", "predict")


class EntryPoint(MethodWrapper):
    # From resume_from_checkpoint, on the one for `fit`, until a fit from it has succeeded.
    resume_path: str | os.PathLike[str] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        path = self._path_to_resume(args, kwargs)
        try:
            result = self.__wrapped__(*args, **kwargs | ({"ckpt_path": path} if path else {}))
        except Exception as error:
            with suppress(Exception):  # The user's own error must arrive.
                self._explain(error, [*args, *kwargs.values()])
            raise
        if path:
            self.resume_path = None
        return result

    def _path_to_resume(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | os.PathLike[str] | None:
        path = getattr(vars(self.trainer).get("fit"), "resume_path", None)
        if not path or _is_given(self.name, args, kwargs):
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
        if mixed_packages.annotate(error, [*given, *mixed_packages.parts_of(trainer)], home_of(trainer), report):
            return
        if isinstance(error, TypeError) and (finding := removed_api(error)):
            report.annotate(error, [replace(finding, where=finding.where or user_place(stack()))])


def _is_given(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    position = list(inspect.signature(getattr(Trainer, name)).parameters).index("ckpt_path") - 1
    return len(args) > position or bool(kwargs.get("ckpt_path"))


def attach(trainer: Trainer, resume_path: str | os.PathLike[str] | None) -> None:
    state = vars(trainer)
    for name in _NAMES:
        if inspect.isfunction(inspect.getattr_static(type(trainer), name, None)):
            state.setdefault(name, EntryPoint(trainer, name))
    if isinstance(fit := state.get("fit"), EntryPoint):
        fit.resume_path = resume_path
