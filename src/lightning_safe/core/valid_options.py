"""Refuses options that name no check or finding."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning_safe.check import Check
from lightning_safe.core import catalogue
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.options import VARIABLES, Names, Options
from lightning_safe.core.reporting import split_names
from lightning_safe.findings import ArgumentError, Finding, did_you_mean, listed

# Gives the names of our checks and repairs. It is called only if some are turned off.
Builtin = Callable[[], list[str]]


def checked_options(
    builtin: Builtin, ignore: Names, stop_on: Names, disable: Names, checks: Iterable[type[Check]], resume: bool
) -> Options:
    """Builds the options from a plugin's arguments. It refuses a misspelt name, which would do nothing."""
    given: Any = tuple(checks) if isinstance(checks, Iterable) else (checks,) if checks else ()
    options = Options(
        split_names(ignore or ()), split_names(stop_on or ()), split_names(disable or ()), given, bool(resume)
    )
    problems = [
        problem for name in VARIABLES for problem in _misspelt(builtin, name, f"{name}=", getattr(options, name))
    ]
    if resume not in (None, False, True):
        fix = "pass resume=True. To start from a file, give it to fit as ckpt_path."
        problems.append(Finding("invalid-argument", f"resume={resume!r} is neither True nor False.", fix=fix))
    if problems := [*problems, *_unusable(given)]:
        raise ArgumentError(*problems)
    return options


def misspelt_in_variables(builtin: Builtin) -> Iterator[Finding]:
    """Yields warnings, not errors: a variable may have been set for another program, with checks of its own."""
    for option, variable in VARIABLES.items():
        yield from _misspelt(builtin, option, variable, split_names(os.environ.get(variable, "")))


def _misspelt(builtin: Builtin, option: str, source: str, words: frozenset[str]) -> Iterator[Finding]:
    if not words:
        return
    # Every check that has been defined counts, since `checks=` may be given to another plugin of the same Trainer.
    own = list(_users_checks(Check))
    if option == "disable":
        kind, known = "the name of a check or a repair", [*builtin(), *(cls.name for cls in own)]
        advice = f"choose from {listed(known, most=len(known))}."
    else:
        kind, known = "a finding id", [*catalogue.entries(), *(name for cls in own for name in (cls.name, *cls.ids))]
        known += ["all"] * (option == "stop_on")
        advice = "use the id in square brackets at the start of a finding; a check of your own lists its ids in `ids`."
    for word in sorted(words.difference(known)):
        fix = did_you_mean(word, known) or advice
        yield Finding("unknown-argument", f"{source} names {word!r}, which is not {kind}.", fix=fix)


def _users_checks(base: type[Check]) -> Iterator[type[Check]]:
    for cls in base.__subclasses__():
        if cls is not BuiltinCheck:
            yield from [cls] if isinstance(getattr(cls, "name", None), str) else []
            yield from _users_checks(cls)


def _unusable(checks: Iterable[object]) -> Iterator[Finding]:
    for check in checks:
        if not (isinstance(check, type) and issubclass(check, Check)):
            fix = "pass the class itself, as in checks=[MyCheck]. It is built anew for each run and rank."
            yield Finding("invalid-argument", f"checks= holds {check!r}, which is not a subclass of Check.", fix=fix)
        elif not isinstance(getattr(check, "name", None), str):
            fix = 'give the class one, such as name = "my-check".'
            yield Finding("invalid-argument", f"the check {check.__name__} has no name.", fix=fix)
