"""Wraps ``Trainer.__init__``. No plugin hook can see ``gpus=1``, because Python raises first."""

import ast
import functools
import importlib
import inspect
import linecache
import operator
import os
import re
import sys
from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only
from pytorch_lightning import Trainer

from lightning_safe import host
from lightning_safe.core import scoped
from lightning_safe.core.frames import Line, stack, user_line
from lightning_safe.core.options import Options, for_everything
from lightning_safe.core.reporting import Reporter
from lightning_safe.cuda import facts
from lightning_safe.cuda.environment_rules import why_no_gpu
from lightning_safe.findings import ArgumentError, Finding, LightningSafeError, refusal
from lightning_safe.host import internals
from lightning_safe.host.namespaces import STANDALONE
from lightning_safe.migration import SAFE_PREFIX, Call, Context, device_kind, resolve
from lightning_safe.migration.terminate_on_nan import TerminateOnNaN
from lightning_safe.plugins import methods, mixed_packages, old_code_reads, upgrade
from lightning_safe.plugins.base import SafePlugin
from lightning_safe.plugins.builtin import misspelt_in_variables
from lightning_safe.plugins.ddp import SafeDDPStrategy
from lightning_safe.plugins.guard import Guard
from lightning_safe.plugins.xla import SafeXLAStrategy
from lightning_safe.timing.record_run import RecordRun
from lightning_safe.xla import runtime

_KINDS = {"XLAAccelerator": "tpu", "CUDAAccelerator": "gpu", "MPSAccelerator": "gpu", "CPUAccelerator": "cpu"}


def wrap(trainer_class: type[Trainer], namespace: str) -> Callable[..., None]:
    """Returns an ``__init__`` that builds a safe Trainer if one is asked for, and otherwise only explains errors."""
    stock_init = trainer_class.__init__

    @functools.wraps(stock_init)
    def __init__(self: Trainer, *args: Any, **kwargs: Any) -> None:
        if namespace == STANDALONE:
            host.standalone_package_is_used()
        positional = dict(zip(inspect.signature(type(self)).parameters, args, strict=False)) if args else {}
        # A subclass reads variables under its own name, but ours is to be a drop-in for the Trainer.
        reader = trainer_class if isinstance(self, SafePlugin) else type(self)
        arguments = {**internals.arguments_from_variables(reader), **kwargs, **positional}
        parts = [self, *upgrade.plugins_in(arguments)]
        if any(map(_is_safe, parts)) or for_everything():
            given = (part.safe_options | Options(part.ignore) for part in parts if isinstance(part, SafePlugin))
            options = functools.reduce(operator.or_, given, for_everything() or Options())
            _build_safely(self, stock_init, arguments, namespace, options)
            return
        try:
            stock_init(self, *args, **kwargs)
        except Exception as error:
            with suppress(Exception):  # The advice is a courtesy; Lightning's own error must arrive.
                mixed_packages.annotate(error, arguments.values(), namespace, Reporter())
                call = resolved(self, stock_init, arguments, namespace)
                Reporter().annotate(error, problems_of(call) or filter(None, [call.repair()]))
            raise

    return __init__


def _is_safe(part: object) -> bool:
    return isinstance(part, SafePlugin) or (isinstance(part, str) and part.strip().lower().startswith(SAFE_PREFIX))


def _build_safely(trainer: Trainer, stock_init: Any, given: dict[str, Any], namespace: str, options: Options) -> None:
    is_leader, journal = getattr(rank_zero_only, "rank", 0) == 0, internals.journal_of(trainer)
    journal.records = is_leader and options.is_enabled(RecordRun.name)
    reporter = Reporter(options.ignore, options.stop_on, is_leader, journal.keep)
    reporter.warn_from_leader(*misspelt_in_variables())
    call = resolved(trainer, stock_init, given, namespace)
    problems = reporter.wanted(problems_of(call))
    if any(problem.id == "xla-precision" for problem in problems) and call.chosen("precision") == "16-true":
        raise ArgumentError(*problems)  # Lightning accepts it, and trains in float32.
    if not problems:
        reporter.warn(*filter(None, [call.repair()]))
        reporter.warn_of_each(*call.doubts)
    kind = device_kind(call)
    on_xla = (kind == "tpu" and runtime.is_usable()) or (kind is call.chosen("strategy") is None and runtime.has_tpu())
    fallback = None
    with reporter.optional("the check of XLA's runtime"):
        fallback = _cpu_fallback(call) if on_xla else None
    # Before Lightning counts the devices, since it would blame `devices` for the chips that it cannot see.
    if fallback and fallback.stops and reporter.wants(fallback.finding.id) and not problems:
        raise ArgumentError(fallback.finding)
    bfloat16 = os.environ.get("XLA_USE_BF16")
    try:
        with scoped.variables(runtime.offline_variables_here()):
            # Where we object, Lightning decides, on the call as it was written.
            stock_init(trainer, **upgrade.for_lightning(given if problems else call.arguments, namespace, on_xla))
    except LightningSafeError as error:
        if not problems:
            raise
        raise ArgumentError(*problems, *error.findings) from None
    except Exception as error:
        if problems:
            raise refusal(type(error), str(error), *problems).with_traceback(error.__traceback__) from None
        with suppress(Exception):
            mixed_packages.annotate(error, given.values(), namespace, reporter)
        raise
    methods.wrap_entry_points(trainer, call.resume_path)
    if call.terminate_on_nan:
        options |= Options(checks=(TerminateOnNaN,))
    if reporter.finds("every check", internals.RUN_NAMES, namespace):
        internals.route_runs_through(trainer, Guard(trainer, options, journal))
        with reporter.optional("the care of checkpoints between runs"):
            methods.wrap_checkpoint_methods(trainer, options)
    with reporter.optional("the safe launcher"):
        upgrade.complete(trainer, namespace, reporter)
    if (call.is_old or call.has_old_value) and not problems:
        with reporter.optional("the watch over what old code reads from the Trainer"):
            old_code_reads.watch(trainer, importlib.import_module(namespace).Trainer, call)
    if call.finds_unused_parameters and not problems and isinstance(trainer.strategy, SafeDDPStrategy):
        trainer.strategy.has_old_default = True
    # Lightning's XLA precision sets its variable for good; our strategy sets it only where and while it trains.
    if isinstance(trainer.strategy, SafeXLAStrategy):
        scoped.assign({"XLA_USE_BF16": bfloat16})
    if fallback:
        (reporter.stop if fallback.stops else reporter.warn)(fallback.finding)


def _cpu_fallback(call: Call) -> runtime.Fallback | None:
    """Finds out whether XLA would run on the CPU when the call wants a TPU.

    Lightning's own names and classes for XLA all mean a TPU: it refuses them on a host without one.
    """
    accelerator, strategy = call.chosen("accelerator"), call.chosen("strategy")
    choice = accelerator or internals.own_accelerator(strategy) or strategy
    if isinstance(choice, str):
        wants_tpu = not choice.lower().startswith(f"{SAFE_PREFIX}xla")
    else:
        wants_tpu = type(choice).__module__.startswith(("pytorch_lightning.", "lightning.pytorch."))
    asked = call.quote("accelerator" if accelerator else "strategy") if choice else 'accelerator="auto"'
    return runtime.cpu_fallback(asked, wants_tpu, call.context.where)


def problems_of(call: Call) -> list[Finding]:
    """Returns the problems of a call, with those of this machine's GPU or XLA installation."""
    problems = list(call.problems)
    if any(problem.id == "gpu-unavailable" for problem in problems):
        problems += why_no_gpu(facts.collect())
    if device_kind(call) == "tpu":
        problems += runtime.installation_problems(runtime.installation())
    return problems


def resolved(trainer: object, stock_init: Any, arguments: dict[str, Any], namespace: str) -> Call:
    """Checks and translates the arguments of a Trainer or a Fabric."""
    lightning: Any = importlib.import_module(namespace)
    line = user_line(stack())
    kinds = (_KINDS.get(base.__name__) for part in upgrade.plugins_in(arguments) for base in type(part).__mro__)
    parameters = list(inspect.signature(stock_init).parameters.values())[1:]
    is_fabric = namespace.endswith("fabric")
    registries = (
        ("ACCELERATOR_REGISTRY", "STRATEGY_REGISTRY") if is_fabric else ("AcceleratorRegistry", "StrategyRegistry")
    )
    context = Context(
        parameters=[parameter.name for parameter in parameters],
        accelerators=list(getattr(lightning.accelerators, registries[0])),
        strategies=list(getattr(lightning.strategies, registries[1])),
        gpus=_visible_gpus(lightning.accelerators),
        object_kind=next(filter(None, kinds), _foreign_kind(arguments)),
        caller=type(trainer).__name__,
        where=str(line or ""),
        sources=_Sources(line),
        defaults={parameter.name: parameter.default for parameter in parameters},
        interactive=hasattr(sys, "ps1") or bool(sys.flags.interactive),
        unguarded=_is_unguarded(),
        is_fabric=is_fabric,
    )
    return resolve(arguments, context)


def _is_unguarded() -> bool:
    source = "".join(linecache.getlines(getattr(sys.modules.get("__main__"), "__file__", None) or ""))
    return bool(source) and "__main__" not in source


def _foreign_kind(arguments: dict[str, Any]) -> str | None:
    accelerator, strategy, held = upgrade.plugins_in(arguments)
    is_foreign = any(hasattr(part, "parse_devices") for part in (accelerator, held))
    if devices := getattr(strategy, "parallel_devices", None):
        return "tpu" if getattr(devices[0], "type", None) == "xla" else "other"
    return "other" if is_foreign else None


def _visible_gpus(accelerators: Any) -> int | None:
    count = accelerators.CUDAAccelerator.auto_device_count() or int(accelerators.MPSAccelerator.is_available())
    # Under torchrun Lightning lets each process see one GPU of many; beside a TPU, `devices` may count its cores.
    return None if (count == 1 and "TORCHELASTIC_RUN_ID" in os.environ) or runtime.has_tpu() else count


class _Sources(UserDict[str, str]):
    """Maps each argument to the user's source text, so that the modern call can name their variables.

    It parses only when asked, since few calls need it.
    """

    def __init__(self, line: Line | None) -> None:
        self._line = line

    @functools.cached_property
    def data(self) -> dict[str, str]:  # type: ignore[override]
        line = self._line
        calls = (node for node in (line.syntax() if line else ()) if isinstance(node, ast.Call))
        return {
            keyword.arg: ast.unparse(keyword.value)
            for call in calls
            if line and call.lineno == line.number and re.search("Trainer|Fabric", ast.unparse(call.func))
            for keyword in call.keywords
            if keyword.arg
        }
