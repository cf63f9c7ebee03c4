"""Defines `watch`."""

import threading
from collections.abc import Sequence
from importlib import import_module

from lightning_safe.check import Check
from lightning_safe.core import options, valid_options
from lightning_safe.core.options import Names
from lightning_safe.core.reporting import Reporter, split_names
from lightning_safe.loop import internals
from lightning_safe.loop.checks import OF_ANY_LOOP, OF_FABRIC


def watch(
    *,
    ignore: Names = (),
    stop_on: Names = (),
    disable: Names = (),
    checks: Sequence[type[Check]] = (),
    resume: bool = False,
) -> None:
    """Does what ``lightning-safe run`` does: watches this thread's own loops, and makes every Trainer and Fabric safe.

    Call it at the top of the script. The arguments are those of `SafeTrainer`, and ``resume`` is for Trainers only.
    """
    disable, own = split_names(disable or ()), [cls.name for cls in OF_ANY_LOOP + OF_FABRIC]

    def names() -> list[str]:
        """Imports Lightning only for a name that a plain loop does not have."""
        is_enough = options.Options(disable=frozenset(disable)).disabled() <= {*own}
        return own if is_enough else import_module("lightning_safe.plugins.builtin").names()

    given = valid_options.checked_options(names, ignore, stop_on, disable, checks, resume)
    Reporter(given.ignore).warn_of_each(*valid_options.misspelt_in_variables(names))
    options.watched.append(given)
    internals.start(given, threading.get_ident())
