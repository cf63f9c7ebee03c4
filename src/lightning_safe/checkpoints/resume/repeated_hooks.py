"""Runs hooks of the user's that a resume needs, although they have run before or their steps have not."""

import dis
import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints.resume.backup import Backup
from lightning_safe.checkpoints.resume.writes import user_hooks
from lightning_safe.core import usercode
from lightning_safe.core.frames import definition
from lightning_safe.core.patches import Patches
from lightning_safe.core.reporting import must_arrive
from lightning_safe.findings import listed, summarise


@contextmanager
def guarded(
    trainer: Trainer,
    name: str,
    left_out: Collection[str],
    differences: list[str],
    backup: Callable[[], Backup] | None = None,
    always_undone: bool = False,
) -> Iterator[None]:
    """Keeps the user's hooks of this name from ending the run in the block, since stock would not call them.

    Args:
        left_out: Those that are not called at all.
        backup: If given, a hook that fails is undone, and a weight that it leaves non-finite is put back.
        always_undone: One that succeeds is undone too.
    """

    def guard(label: str) -> Callable[..., None]:
        def call(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            if label in left_out:
                return
            before, problem = backup and backup(), ""
            try:
                hook(*args, **kwargs)
            except Exception as error:
                if must_arrive(error):
                    raise
                problem = summarise(error)
            if before and (problem or always_undone):
                before.restore()
            elif before and (spoiled := before.restore_non_finite()):
                problem = f"it made {listed(spoiled, 3)} non-finite"
            if problem:
                differences.append(f"{shown(label)} could not be done for the interrupted epoch: {problem}")

        return call

    with Patches() as patches:
        for label, owner in user_hooks(trainer, name).items():
            patches.around(owner, name, guard(label))
        yield


def shown(label: str) -> str:
    """Returns the class and the hook, from the profiler's name for it."""
    return label.partition("]")[2]


def needing(trainer: Trainer, name: str, lost: Collection[str]) -> set[str]:
    """Returns the user's hooks of this name that use something that the steps had gathered and the resume lacks.

    That is one of the ``lost`` attributes, or a list outside any object that is empty now.
    """
    hooks = user_hooks(trainer, name).items()
    owners = [trainer.lightning_module]
    return {label for label, owner in hooks if _names_any(getattr(owner, name), [owner, *owners], lost, set())}


def reads_its_batch(model: object) -> bool:
    """Tells whether the model's ``on_train_batch_end`` uses the step's outputs or batch, which no checkpoint holds."""
    name = "on_train_batch_end"
    hooks = [vars(base)[name] for base in type(model).__mro__ if name in vars(base)]
    return name in vars(model) or any(_uses_arguments(hook, name) for hook in hooks)


def _uses_arguments(function: Any, name: str) -> bool:
    """Tells whether it loads the two arguments after ``self``, other than to pass them on to a base class."""
    if not inspect.isfunction(function):
        return True
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    is_spread = parameters[0].kind is inspect.Parameter.VAR_POSITIONAL
    names, is_passing_on = {parameter.name for parameter in parameters[0 if is_spread else 1 : 3]}, False
    for step in dis.get_instructions(function):
        if step.opname == "PUSH_NULL":  # From Python 3.13 on, it comes between a function and its arguments.
            continue
        if "LOAD_FAST" not in step.opname:
            is_passing_on = step.argval == name
        elif not is_passing_on and names.intersection(step.argval if type(step.argval) is tuple else [step.argval]):
            return True
    return not names.isdisjoint(function.__code__.co_cellvars)


def _names_any(hook: Any, owners: list[object], lost: Collection[str], seen: set[CodeType]) -> bool:
    """Tells whether a hook names something lost, also through the user's functions and methods that it names."""
    if (line := definition(hook)) is None or line.frame.f_code in seen:
        return False
    seen.add(line.frame.f_code)
    function = inspect.unwrap(getattr(hook, "__func__", hook))
    names = usercode.names_in(function)
    outside = [function.__globals__[name] for name in names & function.__globals__.keys()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not assigned yet.
            outside.append(cell.cell_contents)
    if not names.isdisjoint(lost) or any(type(value) in (list, deque) and not value for value in outside):
        return True
    methods = [
        vars(base)[name] for owner in owners for base in type(owner).__mro__ for name in names & vars(base).keys()
    ]
    return any(_names_any(called, owners, lost, seen) for called in [*outside, *methods])
