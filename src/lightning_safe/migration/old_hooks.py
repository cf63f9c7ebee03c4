"""Finds the methods of a module, data module or callback that Lightning 2 no longer calls, or calls in another way."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from types import FunctionType
from typing import TYPE_CHECKING, Any

from lightning_safe.core import usercode
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import HookFacts
from lightning_safe.core.frames import definition, is_framework, place_in_file, stack, user_line
from lightning_safe.findings import Finding
from lightning_safe.migration import changes
from lightning_safe.migration.changes import Change

if TYPE_CHECKING:
    from lightning_safe.errors.failure import Failure

_BASES = ("LightningModule", "LightningDataModule", "Callback")
# Under manual optimisation Lightning leaves these to the user, who may pass anything.
_AUTOMATIC = ("backward", "configure_gradient_clipping", "lr_scheduler_step", "optimizer_step", "optimizer_zero_grad")
# A container may be a whole dataset.
_MOST_ITEMS = 50


def old_hooks(objects: Iterable[object]) -> dict[Finding, str]:
    """Returns each finding with the name of its method. ``objects`` holds all that might call one another's methods."""
    objects = list(objects)
    if not any(map(_may_have_old_hook, objects)):
        return {}
    found = [(owner, *hook) for owner in objects for hook in _candidates(owner)]
    uncalled = {(function, change.name) for _, function, change in found if change.kind == "hooks"}
    # One that the user's code calls is a helper, and so is any that it calls in turn.
    while uncalled and (helpers := _in_use(objects, uncalled)):
        uncalled -= helpers
    return {
        _finding(owner, function, change): _method(change)
        for owner, function, change in found
        if change.kind != "hooks" or (function, change.name) in uncalled
    }


def unfit_hook(objects: Iterable[object], text: str) -> Finding | None:
    """Explains a TypeError of Lightning's own call: the hook fits other runs, or lacks a new parameter."""
    if not (match := re.match(r"(\S+\.(\w+))\(\) (?:missing|takes|got an unexpected|got multiple)", text)):
        return None
    qualified, name = match.groups()
    for owner in objects:
        line = definition(function := inspect.getattr_static(owner, name, None))
        bases = (vars(cls).get(name) for cls in type(owner).__mro__ if _is_framework(cls.__module__))
        base = next(filter(None, bases), None)
        if not (line and base and getattr(function, "__qualname__", "") == qualified):
            continue
        today = inspect.signature(base).parameters.values()
        if all(p.kind is p.POSITIONAL_OR_KEYWORD for p in today):
            written = ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in today)
            message = f"Lightning 2 calls {type(owner).__name__}.{name} with other arguments than it takes."
            where = place_in_file(line.file, line.number)
            return Finding("removed-api", message, where=where, fix=f"define it as {name}({written}).")
    return None


def _method(change: Change) -> str:
    return change.name if change.kind == "hooks" else change.owner.partition(".")[2]


@functools.cache
def _old_methods() -> tuple[frozenset[str], dict[str, set[str]]]:
    """Returns the names of the removed hooks, and the removed parameters of each hook that is still there."""
    parameters: dict[str, set[str]] = {}
    for change in changes.every("signatures"):
        parameters.setdefault(_method(change), set()).add(change.name)
    return frozenset(change.name for change in changes.every("hooks")), parameters


def _may_have_old_hook(owner: object) -> bool:
    """Rules out most objects by names alone, since every call of ``fit`` or ``predict`` asks.

    The answer is not cached, because a class may gain a method between two calls.
    """
    removed, parameters = _old_methods()
    for cls in type(owner).__mro__:
        if _is_framework(cls.__module__):
            continue
        for name, member in vars(cls).items():
            if name in removed:
                return True
            if name in parameters and type(member) is FunctionType:
                names = member.__code__.co_varnames[: member.__code__.co_argcount]
                if not parameters[name].isdisjoint(names) or hasattr(member, "__signature__"):
                    return True
    return False


def _is_framework(module: object) -> bool:
    return module == "builtins" or is_framework(str(module))


def _members(owner: object) -> Iterator[tuple[str, object]]:
    """Yields the members of the user's classes, the most derived first."""
    return (item for cls in type(owner).__mro__ if not _is_framework(cls.__module__) for item in vars(cls).items())


def _candidates(owner: object) -> Iterator[tuple[FunctionType, Change]]:
    bases = (cls.__name__ for cls in type(owner).__mro__ if _is_framework(cls.__module__))
    if (base := next((name for name in bases if name in _BASES), None)) is None:
        return
    members = dict(reversed(list(_members(owner))))
    removed, changed = _old_methods()
    for name in sorted(members.keys() & {*removed, *changed}):
        # A class of Lightning's may come earlier in the order of resolution.
        if not isinstance(function := members[name], FunctionType) or getattr(type(owner), name) is not function:
            continue
        if change := changes.find("hooks", base, name):
            aliases = (other for other, member in members.items() if member is function)
            is_alias = not all(changes.find("hooks", base, other) for other in aliases)
            if not (is_alias or _supports_both(function, change, members)):
                yield function, change
        elif name not in _AUTOMATIC or getattr(owner, "automatic_optimization", True):
            # A decorator may supply arguments, so it is the outer function that counts.
            parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())[1:]
            names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
            optional = [p.name for p in parameters if p.default is not p.empty]
            if change := changes.old_parameter(base, name, names, optional):
                yield function, change


def _supports_both(function: FunctionType, change: Change, members: dict[str, object]) -> bool:
    """Tells whether an old hook is kept beside its replacement, for 1.x. In a library, any advised name counts."""
    is_installed = (line := definition(function)) is not None and line.installed
    names = re.findall(r"\w+", change.fix) if is_installed else change.successors
    return any(name in members for name in names if name != change.name)


def _in_use(objects: list[object], hooks: set[tuple[FunctionType, str]]) -> set[tuple[FunctionType, str]]:
    """Returns the hooks that the user's other code names as an attribute, or in a string for ``getattr``."""
    names, pending = _used_by_the_script()
    pending += [member for owner in objects for _, member in _members(owner)]
    pending += [value for owner in objects for value in getattr(owner, "__dict__", {}).values()]
    seen: set[object] = {function for function, _ in hooks}
    while pending:
        member = usercode.plain_function(pending.pop())
        if type(member) is not FunctionType:
            pending += _helpers_in(member, seen)
            continue
        if member in seen:
            continue
        seen.add(member)
        pending.append(vars(member).get("__wrapped__"))
        if _is_framework(member.__module__):
            continue
        # A call of super() is no reason to think that anything calls this method.
        inherited = member.__name__ if "super" in member.__code__.co_names else None
        names |= usercode.attributes_and_strings_in(member) - {inherited}
        pending += usercode.globals_read_by(member)
    return {(function, name) for function, name in hooks if _is_used(name, names)}


def _helpers_in(value: Any, seen: set[object]) -> list[object]:
    """Returns the methods of a class that the user wrote, or of its instance, or the first items of a container."""
    if type(value) in (list, tuple, dict):
        items = islice(value.values() if type(value) is dict else value, _MOST_ITEMS)
        return [item if type(item) is FunctionType else type(item) for item in items]
    classes = (value if issubclass(type(value), type) else type(value)).__mro__
    unread = [cls for cls in classes if cls not in seen and not _is_framework(cls.__module__)]
    seen.update(unread)
    members = (member for cls in unread for member in vars(cls).values())
    functions = (member for member in members if type(member) in (FunctionType, staticmethod, classmethod))
    return [function for function in functions if (line := definition(function)) and not line.installed]


def _used_by_the_script() -> tuple[set[str], list[Any]]:
    """Returns the methods that are called, and the functions that are named, by the code that started this run."""
    uses = [usercode.used_in_frame(line.frame) for line in stack() if not (line.in_framework or line.installed)]
    return {name for called, _ in uses for name in called}, [each for _, functions in uses for each in functions]


def _is_used(name: str, used: set[str]) -> bool:
    """Tells whether the name is used, also by its ending, as in ``getattr(self, f"{stage}_step_end")``."""
    return name in used or any(name[at:] in used for at, char in enumerate(name) if char == "_")


def _finding(owner: object, function: FunctionType, change: Change) -> Finding:
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    named = type(owner).__name__ + "".join(change.owner.partition(".")[1:])
    return replace(change, owner=named).finding(place_in_file(code.co_filename, code.co_firstlineno))


class OldHooks(BuiltinCheck):
    """Warns of a hook that Lightning 2 never calls, or calls with other arguments."""

    name = "old-hooks"
    needs = (HookFacts,)

    def before_setup(self) -> None:
        self.run.report.warn_from_leader(*old_hooks(self.run.hook_owners()))

    def explain(self, failure: "Failure") -> Iterable[Finding]:
        """Names a hook that Lightning refuses or fails to call, where the traceback has no line of the user's."""
        if not isinstance(failure.error, NotImplementedError | TypeError | RuntimeError) or user_line(failure.lines):
            return ()
        text, found = str(failure.error), old_hooks(self.run.hook_owners())
        refused = [finding for finding, name in found.items() if f"`{name}`" in text or f".{name}() missing" in text]
        if refused and isinstance(failure.error, NotImplementedError):  # This comes before the warnings.
            return dict.fromkeys([*refused, *found])
        if not refused and isinstance(failure.error, TypeError):
            return filter(None, [unfit_hook(self.run.hook_owners(), text)])
        return refused
