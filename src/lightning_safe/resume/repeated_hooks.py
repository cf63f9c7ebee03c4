"""Runs hooks of the user's that a resume needs, although they have run before or their steps have not."""

import copy
import dis
import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_safe import torch_internals
from lightning_safe.batches import map_tensors
from lightning_safe.batches.shapes import is_array
from lightning_safe.checkpoints.contents import non_finite
from lightning_safe.findings import summarise
from lightning_safe.frames import definition
from lightning_safe.host.hooks import Hooks
from lightning_safe.reporting import must_arrive
from lightning_safe.resume.attributes import MISSING, Attributes, storage_of
from lightning_safe.resume.writes import user_hooks


class Backup:
    """A copy of what a checkpoint restores: weights, optimizers, schedulers and some attributes.

    Weights go back by name and optimizers by position, since a hook may put new objects in their places.
    """

    def __init__(self, trainer: Trainer, attributes: Attributes, paths: Collection[str]) -> None:
        self._trainer = trainer
        self._weights = {name: _on_cpu(tensor) for name, tensor in self._tensors().items()}
        self._optimizers = [(o, map_tensors(_optimizer_state(o), _on_cpu)) for o in trainer.optimizers]
        self._schedules = [(c.scheduler, copy.copy(c.scheduler.state_dict())) for c in trainer.lr_scheduler_configs]
        self._values = [(*attributes.locate(path), attributes.value(path)) for path in paths]
        self._contents = [(part, _shallow_copy(part)) for _, _, value in self._values for part in _mutable(value)]

    def is_spoiled(self) -> bool:
        return bool(non_finite(self._tensors()) - non_finite(self._weights))

    @torch.no_grad()
    def restore(self) -> None:
        for name, tensor in self._tensors().items():
            if name in self._weights:
                _fill(tensor, self._weights[name])
        for optimizer, (_, (groups, states)) in zip(self._trainer.optimizers, self._optimizers, strict=False):
            _set_optimizer_state(optimizer, groups, states)
        for config, (scheduler, schedule) in zip(self._trainer.lr_scheduler_configs, self._schedules, strict=False):
            if type(config.scheduler) is type(scheduler):
                config.scheduler.load_state_dict(schedule)
        for holder, name, value in self._values:
            if value is not MISSING:
                storage_of(holder, name)[name] = value
        for part, content in self._contents:
            _fill(part, content)

    def _tensors(self) -> dict[str, Tensor]:
        return torch_internals.saved_tensors_of(self._trainer.lightning_module)


@contextmanager
def guarded(
    trainer: Trainer,
    name: str,
    left_out: Collection[str],
    differences: list[str],
    backup: Callable[[], Backup] | None = None,
) -> Iterator[None]:
    """During the block, the user's hooks of this name cannot end the run, since stock would not have called them.

    Args:
        left_out: Those that are not called at all.
        backup: If given, a hook that fails or leaves a weight non-finite is undone.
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
            if problem := problem or ("it made weights non-finite" if before and before.is_spoiled() else ""):
                differences.append(f"{shown(label)} could not be done for the interrupted epoch: {problem}")
                if before:
                    before.restore()

        return call

    hooks = Hooks()
    for label, owner in user_hooks(trainer, name).items():
        hooks.around(owner, name, guard(label))
    try:
        yield
    finally:
        hooks.remove()


def shown(label: str) -> str:
    """The class and the hook, from the profiler's name for it."""
    return label.partition("]")[2]


def needing(trainer: Trainer, name: str, lost: Collection[str]) -> set[str]:
    """The user's hooks of this name whose code names something that the steps had gathered and the resume lacks.

    That is one of the ``lost`` attributes, or a list outside any object that is empty now.
    """
    hooks = user_hooks(trainer, name).items()
    owners = [trainer.lightning_module]
    return {label for label, owner in hooks if _names_any(getattr(owner, name), [owner, *owners], lost, set())}


def reads_its_batch(hook: Callable[..., Any]) -> bool:
    """Whether a hook names its first two arguments, the step's outputs and batch, which a checkpoint does not hold."""
    code = getattr(hook, "__code__", None)
    if code is None:
        return True
    names = set(list(inspect.signature(hook, follow_wrapped=False).parameters)[:2])
    loads = (instruction for instruction in dis.get_instructions(code) if "LOAD_FAST" in instruction.opname)
    loaded = {name for load in loads for name in (load.argval if isinstance(load.argval, tuple) else [load.argval])}
    return not names.isdisjoint(loaded | set(code.co_cellvars))


def _names_any(hook: Any, owners: list[object], lost: Collection[str], seen: set[CodeType]) -> bool:
    """Follows the user's own functions and the owners' methods that the hook names."""
    if (line := definition(hook)) is None or line.frame.f_code in seen:
        return False
    seen.add(line.frame.f_code)
    function, codes = inspect.unwrap(getattr(hook, "__func__", hook)), [line.frame.f_code]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    names = {name for code in codes for name in code.co_names}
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


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _optimizer_state(optimizer: Any) -> tuple[list[dict[str, Any]], list[Any]]:
    """The settings of each group, and each parameter's state with its devices. ``state_dict`` may be a collective."""
    groups = [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]
    states = [optimizer.state.get(parameter, {}) for group in optimizer.param_groups for parameter in group["params"]]
    return groups, [{name: (value, str(getattr(value, "device", ""))) for name, value in s.items()} for s in states]


def _set_optimizer_state(optimizer: Any, groups: list[dict[str, Any]], states: list[Any]) -> None:
    del optimizer.param_groups[len(groups) :]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(parameters) != len(states):
        return
    for group, settings in zip(optimizer.param_groups, groups, strict=False):
        _put_back(group, settings.items())
    for parameter, state in zip(parameters, states, strict=True):
        if state:
            values = ((name, v.to(device) if isinstance(v, Tensor) else v) for name, (v, device) in state.items())
            _put_back(optimizer.state[parameter], values)


def _put_back(target: dict[str, Any], values: Any) -> None:
    """Tensors are written in place, and so stay on their devices. Containers of tensors stay as they are."""
    for name, value in values:
        if isinstance(value, Tensor) and isinstance(target.get(name), Tensor):
            _fill(target[name], value)
        elif name not in target or not any(isinstance(part, Tensor) for part in _mutable(value)):
            target[name] = value


def _mutable(value: object, depth: int = 0) -> Iterator[Any]:
    """The tensors, arrays and containers in a value, and the value itself."""
    if isinstance(value, Tensor | list | dict | deque | set) or is_array(value):
        yield value
    if isinstance(value, list | tuple | dict | deque) and depth < 3:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _mutable(item, depth + 1)


def _shallow_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _on_cpu(value)
    return value.copy() if is_array(value) else dict(value) if isinstance(value, dict) else list(value)


def _fill(target: Any, content: Any) -> None:
    if isinstance(target, Tensor):
        if target.shape != content.shape:
            target.data = content.to(target.device)
        elif not torch.equal(target.cpu(), content.cpu()):  # An unchanged one may be a view that takes no write.
            target.data.copy_(content)
    elif is_array(target):
        if target.flags.writeable:
            target[...] = content
    else:
        target.clear()
        target.update(content) if isinstance(target, dict | set) else target.extend(content)
