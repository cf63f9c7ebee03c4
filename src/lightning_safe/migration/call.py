"""Holds a Trainer call while it is being checked and translated."""

import ast
import os
from collections.abc import Collection, Mapping, MutableSequence
from dataclasses import dataclass, field
from typing import Any

from lightning_safe.core.usercode import inherits, items_of
from lightning_safe.findings import Finding, listed
from lightning_safe.migration.old_reads import changed_meaning

SAFE_PREFIX = "safe_"


@dataclass(frozen=True)
class Context:
    """Holds what the arguments are judged against.

    Attributes:
        parameters: The arguments that this version of the Trainer takes.
        accelerators: Its accelerator names.
        strategies: Its strategy names.
        gpus: How many GPUs are visible, or ``None`` if the count says nothing about this job.
        object_kind: "cpu", "gpu" or "tpu", if an accelerator or strategy object in the call decides that.
        caller: The name of the class that was called.
        where: The user's line.
        sources: The source text of each argument, where it can be read.
        defaults: Today's, which the modern call leaves out unless the user has written them.
        interactive: This is a notebook or a prompt, which has no script to run again.
        unguarded: The script has no ``__main__`` guard, so spawned processes would fail on importing it.
        is_fabric: The call is to Fabric, which takes only the old arguments that choose the hardware.
    """

    parameters: Collection[str]
    accelerators: Collection[str]
    strategies: Collection[str]
    gpus: int | None
    object_kind: str | None = None
    caller: str = "Trainer"
    where: str = ""
    sources: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    interactive: bool = False
    unguarded: bool = False
    is_fabric: bool = False


@dataclass(frozen=True)
class NewCallback:
    """Names a callback of Lightning's that replaces an argument. The plugins build it in the right namespace."""

    name: str
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"


class Call:
    """Holds the arguments as given and as they will be passed on, with what was changed and what cannot be used.

    Attributes:
        is_old: Only 1.x took this call, so its other arguments have 1.x's meaning too.
        has_old_value: An argument that is still there has a value that only 1.x took.
        doubts: Where the translated run may differ from the one in 1.x.
        accumulation: The schedule that was given as ``accumulate_grad_batches``.
        finds_unused_parameters: We have added that to DDP, and the user has not asked for it.
        resume_path: What ``resume_from_checkpoint`` asks for. The host does that, and ``terminate_on_nan``, itself.
    """

    def __init__(self, given: Mapping[str, Any], context: Context) -> None:
        self.given = given
        self.context = context
        self.arguments = dict(given)
        self.problems: list[Finding] = []
        self.is_old = False
        self.has_old_value = False
        self.doubts: list[Finding] = []
        self.accumulation: dict[int, int] = {}
        self.finds_unused_parameters = False
        self.resume_path: str | os.PathLike[str] | None = None
        self.terminate_on_nan = False
        self._repairs: list[str] = []
        self._old_defaults: list[str] = []
        self._origins: dict[str, str] = {}
        self._added_callbacks: list[str] = []

    def chosen(self, name: str) -> Any:
        """Returns the argument's value, or ``None`` if the choice is left to Lightning."""
        value = self.arguments.get(name)
        return None if isinstance(value, str) and value.removeprefix(SAFE_PREFIX) == "auto" else value

    def quote(self, *names: str) -> str:
        """Returns the user's own words for these arguments, even after they have been translated."""
        origins = dict.fromkeys(map(self.origin, names))
        return ", ".join(f"{name}={self._show(name, self.given[name])}" for name in origins if name in self.given)

    def origin(self, name: str) -> str:
        """Returns the argument that this one was translated from."""
        return self._origins.get(name, name)

    def has_callback(self, base: str) -> bool:
        return any(inherits(callback, base) for callback in items_of(self.arguments.get("callbacks")))

    def translate(self, old: str, note: str = "", **modern: Any) -> None:
        """Replaces an argument by modern ones, or drops it if there are none."""
        self.arguments.pop(old, None)
        self.arguments.update(modern)
        said = ", ".join(f"{name}={self._show(name, value)}" for name, value in modern.items())
        change = f"is now {said}" if modern else "is no longer an argument"
        self._repairs.append(f"{self.quote(old)} {change}{'; ' if note else ''}{note}")
        self._origins.update(dict.fromkeys(modern, self.origin(old)))

    def drop_default(self, name: str, today: object = None) -> None:
        """Drops a value that asked for nothing. These share one line, as a parsed command line has dozens."""
        self.arguments.pop(name, None)
        if today is not None:
            self.arguments[name] = today
        self._old_defaults.append(name)

    def keep_meaning(self, name: str, value: object, why: str) -> None:
        """Sets an argument whose default has changed."""
        self.arguments[name] = value
        self._repairs.append(f"{name}={self._show(name, value)} keeps the meaning: {why}")

    def add_callback(self, old: str, callback: object) -> None:
        """Replaces an argument by an entry in ``callbacks``."""
        others = items_of(self.arguments.get("callbacks") or None)
        if any(other is callback for other in others):
            self.translate(old, "it is in callbacks= already")
            return
        self.arguments["callbacks"] = [*others, callback]
        self._added_callbacks.append(self._show(old, callback))
        del self.arguments[old]
        self._repairs.append(f"{self.quote(old)} is now {self._added_callbacks[-1]} in callbacks=")

    def doubt(self, message: str, fix: str) -> None:
        """Notes where the translated run may differ from the one in 1.x."""
        self.doubts.append(changed_meaning(message, self.context.where, fix))

    def refuse(self, finding_id: str, message: str, fix: str) -> None:
        self.problems.append(Finding(finding_id, message, where=self.context.where, fix=fix))

    def refuse_conflict(self, first: str, second: str, why: str = "ask for different things") -> None:
        one, other = self.quote(first), self.quote(second)
        self.refuse("conflicting-arguments", f"{one} and {other} {why}.", f"keep either {one} or {other}.")

    def repair(self) -> Finding | None:
        """Returns one finding for all that was translated, with the modern call."""
        details = list(self._repairs)
        if defaults := [self.quote(name) for name in self._old_defaults if self.origin(name) == name]:
            details.append(f"{listed(defaults, most=4)} asked for nothing, and can be left out")
        if not details:
            return None
        shown = {name: self._show(name, value) for name, value in self.arguments.items() if self._matters(name)}
        if self._added_callbacks:
            given = self.given.get("callbacks")
            kept = (
                [("*" if isinstance(given, MutableSequence | tuple) else "") + self._show("callbacks", given)]
                if given
                else []
            )
            shown["callbacks"] = f"[{', '.join(kept + self._added_callbacks)}]"
        return Finding(
            "legacy-argument",
            "this call is not written for Lightning 2, but has one clear meaning.",
            details=tuple(details),
            where=self.context.where,
            fix=f"write {self.context.caller}({', '.join(f'{name}={text}' for name, text in shown.items())})",
        )

    def _matters(self, name: str) -> bool:
        value, defaults = self.arguments[name], self.context.defaults
        is_default = name in defaults and type(value) is type(defaults[name]) and value == defaults[name]
        return not is_default or (name in self.context.sources and name not in self._old_defaults)

    def _show(self, name: str, value: object) -> str:
        text = repr(value)
        if isinstance(value, str) and not {'"', "'"} & set(value):
            return f'"{text[1:-1]}"'
        if isinstance(value, NewCallback) or _is_literal(text):
            return text
        if name in self.context.sources and value is self.given.get(name):
            return self.context.sources[name]
        return "[...]" if isinstance(value, list) else f"{type(value).__name__}(...)"


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return False
    return True
