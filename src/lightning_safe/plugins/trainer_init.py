"""The wrapper round ``Trainer.__init__``. No plugin hook can see ``gpus=1``, because Python raises first."""

import ast
import functools
import importlib
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_safe import scoped
from lightning_safe.arguments import SAFE_PREFIX, Call, Context, device_kind, resolve
from lightning_safe.cuda import facts
from lightning_safe.cuda.rules import why_no_gpu
from lightning_safe.findings import ArgumentError, Finding
from lightning_safe.frames import Line, stack, user_line
from lightning_safe.plugins import assembly, internals
from lightning_safe.plugins.accelerators import SafePlugin
from lightning_safe.plugins.run import Guard
from lightning_safe.reporting import Reporter
from lightning_safe.xla import runtime

# Set by `lightning-safe run`, and inherited by DDP's child processes.
EVERY_TRAINER_VARIABLE = "LIGHTNING_SAFE_ALL"
_KINDS = {"XLAAccelerator": "tpu", "CUDAAccelerator": "gpu", "MPSAccelerator": "gpu", "CPUAccelerator": "cpu"}


def wrap(trainer_class: Any, namespace: str) -> Callable[..., None]:
    stock_init = trainer_class.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        positional = dict(zip(inspect.signature(type(self)).parameters, args, strict=False)) if args else {}
        # A subclass reads variables under its own name, but ours is to be a drop-in for the Trainer.
        reader = trainer_class if isinstance(self, SafePlugin) else type(self)
        arguments = {**internals.arguments_from_variables(reader), **kwargs, **positional}
        parts = [self, *assembly.plugins_in(arguments)]
        if any(map(_is_safe, parts)) or os.environ.get(EVERY_TRAINER_VARIABLE) == "1":
            ignore = frozenset[str]().union(*(part.ignore for part in parts if isinstance(part, SafePlugin)))
            _build_safely(self, stock_init, arguments, namespace, ignore)
            return
        try:
            stock_init(self, *args, **kwargs)
        except Exception as error:
            with suppress(Exception):  # The advice is a courtesy; Lightning's own error must arrive.
                call = _resolve(self, stock_init, arguments, namespace)
                Reporter().annotate(error, _problems(call) or filter(None, [call.repair()]))
            raise

    return __init__


def _is_safe(part: object) -> bool:
    return isinstance(part, SafePlugin) or (isinstance(part, str) and part.strip().lower().startswith(SAFE_PREFIX))


def _build_safely(trainer: Any, stock_init: Any, given: dict[str, Any], namespace: str, ignore: frozenset[str]) -> None:
    reporter = Reporter(ignore, leader=getattr(rank_zero_only, "rank", 0) == 0)
    call = _resolve(trainer, stock_init, given, namespace)
    if problems := reporter.wanted(_problems(call)):
        raise ArgumentError(*problems)
    reporter.warn(*filter(None, [call.repair()]))
    kind = device_kind(call)
    on_xla = kind == "tpu" or (kind is None and call.chosen("strategy") is None and runtime.has_tpu())
    # Lightning's XLA precision sets its variable for good; we set it only where and while XLA trains.
    with scoped.variables(runtime.offline_variables_here()), scoped.variables_kept("XLA_USE_BF16"):
        stock_init(trainer, **assembly.for_lightning(call.arguments, namespace, on_xla))
    with reporter.optional("Every check during a run"):
        assembly.complete(trainer, namespace)
        internals.route_runs_through(trainer, Guard(trainer, ignore))


def _problems(call: Call) -> list[Finding]:
    """With what the machine has to add."""
    problems = list(call.problems)
    if any(problem.id == "gpu-unavailable" for problem in problems):
        problems += why_no_gpu(facts.collect())
    if device_kind(call) == "tpu":
        problems += runtime.installation_problems(runtime.installation())
    return problems


def _resolve(trainer: Any, stock_init: Any, arguments: dict[str, Any], namespace: str) -> Call:
    lightning: Any = importlib.import_module(namespace)
    line = user_line(stack())
    kinds = (_KINDS.get(base.__name__) for part in assembly.plugins_in(arguments) for base in type(part).__mro__)
    context = Context(
        parameters=list(inspect.signature(stock_init).parameters)[1:],
        accelerators=list(lightning.accelerators.AcceleratorRegistry),
        strategies=list(lightning.strategies.StrategyRegistry),
        gpus=_visible_gpus(),
        object_kind=next(filter(None, kinds), _foreign_kind(arguments)),
        caller=type(trainer).__name__,
        where=str(line or ""),
        sources=_sources(line),
    )
    return resolve(arguments, context)


def _foreign_kind(arguments: dict[str, Any]) -> str | None:
    accelerator, strategy, held = assembly.plugins_in(arguments)
    is_foreign = any(hasattr(part, "parse_devices") for part in (accelerator, held))
    if devices := getattr(strategy, "parallel_devices", None):
        return "tpu" if getattr(devices[0], "type", None) == "xla" else "other"
    return "other" if is_foreign else None


def _visible_gpus() -> int | None:
    count = torch.cuda.device_count() or int(torch.backends.mps.is_available())
    # Under torchrun Lightning lets each process see one GPU of many; beside a TPU, `devices` may count its cores.
    return None if (count == 1 and "TORCHELASTIC_RUN_ID" in os.environ) or runtime.has_tpu() else count


def _sources(line: Line | None) -> dict[str, str]:
    """How the user wrote each argument, so that the modern call can name their variables."""
    calls = (node for node in (line.syntax() if line else ()) if isinstance(node, ast.Call))
    return {
        keyword.arg: ast.unparse(keyword.value)
        for call in calls
        if line and call.lineno == line.number and "Trainer" in ast.unparse(call.func)
        for keyword in call.keywords
        if keyword.arg
    }
