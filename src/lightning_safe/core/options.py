"""The options that every safe class takes, and their variables."""

import functools
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lightning_safe.check import Check
from lightning_safe.core.reporting import split_names

Names = str | Iterable[str]


VARIABLES = {
    "ignore": "LIGHTNING_SAFE_IGNORE",
    "stop_on": "LIGHTNING_SAFE_STOP_ON",
    "disable": "LIGHTNING_SAFE_DISABLE",
}


@dataclass(frozen=True)
class Options:
    ignore: frozenset[str] = frozenset()
    stop_on: frozenset[str] = frozenset()
    disable: frozenset[str] = frozenset()
    checks: tuple[type[Check[Any]], ...] = ()
    resume: bool = False

    def __or__(self, other: "Options") -> "Options":
        checks = tuple(dict.fromkeys(self.checks + other.checks))
        names = self.ignore | other.ignore, self.stop_on | other.stop_on, self.disable | other.disable
        return Options(*names, checks, self.resume or other.resume)

    def resumes(self) -> bool:
        """Tells whether the user has asked each fit to go on, by the option or by its variable."""
        return self.resume or os.environ.get("LIGHTNING_SAFE_RESUME", "").strip().lower() in ("1", "true", "yes", "on")

    def disabled(self) -> frozenset[str]:
        """Returns the names that are turned off, by the option or by its variable."""
        return self.disable | split_names(os.environ.get(VARIABLES["disable"], ""))

    def is_enabled(self, name: str) -> bool:
        return name not in self.disabled()


# What each call of `watch` has been given.
watched: list[Options] = []


def for_everything() -> Options | None:
    """Returns the options of every Trainer and Fabric, if `lightning-safe run` or `watch` makes all of them safe."""
    # The variable is inherited by DDP's child processes.
    is_asked = watched or os.environ.get("LIGHTNING_SAFE_ALL") == "1"
    return functools.reduce(operator.or_, watched, Options()) if is_asked else None
