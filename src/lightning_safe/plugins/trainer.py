"""Defines `SafeTrainer`, which works with the modules of either Lightning namespace."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from pytorch_lightning import Trainer
from torch.nn import Module
from typing_extensions import override

from lightning_safe.check import Check
from lightning_safe.core import scoped, torch_internals
from lightning_safe.core.options import Names
from lightning_safe.core.usercode import items_of
from lightning_safe.host.internals import guard_of
from lightning_safe.host.namespaces import STANDALONE, UNIFIED, class_for, home_of, namespace_among, namespace_of
from lightning_safe.migration import command_line, strategy_in
from lightning_safe.plugins.base import SafePlugin
from lightning_safe.plugins.builtin import checked_options


class SafeTrainer(SafePlugin, Trainer):
    """A ``Trainer`` with every check on, whatever the device, for modules of either Lightning namespace.

    It takes every argument of ``Trainer``, those of Lightning 1.x that have one meaning today, and also:

    Args:
        ignore: Ids of findings to silence.
        stop_on: Ids of warnings that are to stop the run.
        disable: Names of checks and repairs to turn off.
        checks: Your own subclasses of `Check`.
        resume: Each `fit` goes on from the newest valid checkpoint of the same job.
    """

    callbacks: list[Any]

    add_argparse_args: ClassVar[Any] = classmethod(command_line.add_argparse_args)
    from_argparse_args: ClassVar[Any] = classmethod(command_line.from_argparse_args)
    parse_argparser: ClassVar[Any] = classmethod(command_line.parse_argparser)

    def __init__(
        self,
        *,
        ignore: Names = (),
        stop_on: Names = (),
        disable: Names = (),
        checks: Sequence[type[Check]] = (),
        resume: bool = False,
        **kwargs: Any,
    ) -> None:
        self._accept(checked_options(ignore, stop_on, disable, checks, resume))
        # Lightning refuses these from the other package, while callbacks and loggers from there mostly work.
        named = namespace_among(kwargs.get(name) for name in ("strategy", "accelerator", "plugins"))
        guess = namespace_among([kwargs.get("callbacks"), *kwargs.values()]) or _likely_namespace()
        self.__class__ = class_for(type(self), named or guess)
        strategy = strategy_in(kwargs)
        unfilled = vars(strategy).copy() if isinstance(strategy, SafePlugin) else None
        # Lightning adds its own to the list that it is given.
        arguments = kwargs | {"callbacks": items_of(kwargs["callbacks"])} if kwargs.get("callbacks") else kwargs.copy()
        super().__init__(**kwargs)
        # Until the first run, only a guess may have chosen the namespace.
        self._as_built = None if named else _AsBuilt(arguments, vars(self).copy(), list(self.callbacks), unfilled)

    @override
    def fit(self, model: Any, *args: Any, **kwargs: Any) -> None:
        self._follow(model)
        super().fit(model, *args, **kwargs)

    @override
    def validate(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._follow(model)
        return super().validate(model, *args, **kwargs)

    @override
    def test(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._follow(model)
        return super().test(model, *args, **kwargs)

    @override
    def predict(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._follow(model)
        return super().predict(model, *args, **kwargs)

    def _follow(self, model: Any) -> None:
        as_built, self._as_built = self._as_built, None
        wanted = namespace_of(torch_internals.uncompiled(model)) if isinstance(model, Module) else None
        if as_built is not None and wanted is not None and wanted != home_of(self):
            self._rebuild(wanted, as_built)

    def _rebuild(self, namespace: str, as_built: "_AsBuilt") -> None:
        """Builds the Trainer again in the model's namespace, after a wrong guess. What the user has set is kept."""
        changed = {name: value for name, value in vars(self).items() if as_built.state.get(name, self) is not value}
        changed.pop("callbacks", None)
        own = [callback for callback in self.callbacks if callback not in as_built.callbacks]
        removed = {type(callback).__name__ for callback in as_built.callbacks if callback not in self.callbacks}
        limits = self.max_epochs, self.min_epochs, self.max_steps, self.min_steps, self.ckpt_path
        guard = guard_of(self)
        if as_built.strategy is not None:
            self.strategy.__dict__ = as_built.strategy
        self.__class__ = class_for(type(self), namespace)
        self.loggers = []  # If Lightning refuses the rest, its default logger must not pass for the user's.
        with scoped.silenced_warnings():  # They have all been given once.
            super().__init__(**as_built.arguments)
        self.__dict__.update(changed)
        if hasattr(guard, "call"):  # The old guard has been told which fit is beginning.
            guard_of(self).call = guard.call
        self.callbacks = own + [callback for callback in self.callbacks if type(callback).__name__ not in removed]
        loop = self.fit_loop
        loop.max_epochs, loop.min_epochs, loop.epoch_loop.max_steps, loop.epoch_loop.min_steps, self.ckpt_path = limits


class _AsBuilt(NamedTuple):
    arguments: dict[str, Any]
    state: dict[str, Any]
    callbacks: list[Any]
    # A strategy object's state before a Trainer filled it in; Lightning refuses one that is already filled.
    strategy: dict[str, Any] | None


def _likely_namespace() -> str:
    """Guesses the user's Lightning. We never import ``lightning`` ourselves, so if it is loaded, the user has."""
    return UNIFIED if UNIFIED in sys.modules else STANDALONE
