"""Makes a Fabric safe: checks its arguments, watches its launch, and repairs its move of a batch and its saves."""

import functools
import importlib
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch

from lightning_safe.batches.transfer import Transfer
from lightning_safe.checkpoints import atomic_save
from lightning_safe.core import scoped
from lightning_safe.core.options import Options, for_everything
from lightning_safe.core.private import Private
from lightning_safe.core.usercode import inherits
from lightning_safe.cuda.fork import fork_hazard
from lightning_safe.findings import refusal
from lightning_safe.launch import spawn
from lightning_safe.launch.ddp import check_cluster
from lightning_safe.loop import internals
from lightning_safe.loop.words import LoopReporter
from lightning_safe.migration import SAFE_PREFIX
from lightning_safe.plugins.trainer_init import problems_of, resolved
from lightning_safe.repairs.move_objects import MoveObjects

NAMES = (
    Private("lightning_fabric.fabric", "_wrap_and_launch _wrap_with_setup move_data_to_device"),
    Private("lightning_fabric.wrappers", "move_data_to_device _FabricModule"),
    Private("lightning_fabric.strategies.launchers.multiprocessing", "_start_method _wrapping_function"),
)
_for_good = ExitStack()


def build(fabric: Any, stock_init: Callable[..., None], given: dict[str, Any], package: str) -> None:
    """Builds a Fabric from checked arguments. Where we object, Lightning decides, on the call as it was written."""
    given = given | {name: _stock_name(given[name]) for name in ("accelerator", "strategy") if name in given}
    call, report = resolved(fabric, stock_init, given, package), _reporter()
    if not (problems := report.wanted(problems_of(call))):
        report.warn_from_leader(*filter(None, [call.repair()]), *call.doubts)
    watch(package)
    try:
        stock_init(fabric, **(given if problems else call.arguments))
    except Exception as error:
        if problems:
            raise refusal(type(error), str(error), *problems).with_traceback(error.__traceback__) from None
        raise
    vars(fabric)["_lightning_safe"] = _Mark(package)


class _Mark:
    """Has a spawned rank watched, when it unpickles this. In any other pickle it is 0, which loads without us."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __reduce__(self) -> tuple[Any, ...]:
        return (watch, (self._package, internals.options)) if get_spawning_popen() else (int, ())


def watch(package: str, options: Options | None = None) -> None:
    internals.start(options or for_everything() or Options(), threading.get_ident())
    _hook(package)


@functools.cache
def _hook(package: str) -> None:
    if not _reporter().finds("the care of Fabric's launch, batches and saves", NAMES):
        return
    main, wrappers, io = (importlib.import_module(f"{package}.{name}") for name in ("fabric", "wrappers", "plugins"))
    table = [(main.Fabric, "_wrap_and_launch", _launch), (main.Fabric, "_wrap_with_setup", _set_up)]
    table += [(module, "move_data_to_device", _move) for module in (main, wrappers)]
    for owner, name, wrapper in [*table, (io.TorchCheckpointIO, "save_checkpoint", _save)]:
        _for_good.enter_context(scoped.wrapped(owner, name, wrapper))


def _stock_name(value: object) -> object:
    is_ours = isinstance(value, str) and value.strip().lower().startswith(SAFE_PREFIX)
    return str(value).strip()[len(SAFE_PREFIX) :] if is_ours else value


def _reporter() -> LoopReporter:
    options = internals.options | (for_everything() or Options())
    leader = getattr(importlib.import_module("lightning_utilities.core.rank_zero").rank_zero_only, "rank", 0) == 0
    return LoopReporter(options.ignore, options.stop_on, leader)


def _launch(proceed: Callable[..., Any], fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Checks the cluster, and has the ranks spawned where a fork would fail."""
    strategy, launcher, report = fabric.strategy, fabric.strategy.launcher, _reporter()
    is_forked = getattr(launcher, "_start_method", None) == "fork" and inherits(launcher, "_MultiProcessingLauncher")
    if inherits(launcher, "_SubprocessScriptLauncher", "_MultiProcessingLauncher"):
        cluster, devices = strategy.cluster_environment, len(strategy.parallel_devices)
        starts_ranks = inherits(launcher, "_MultiProcessingLauncher") or not cluster.creates_processes_externally
        check_cluster(internals.options, report, cluster, devices, strategy.num_nodes, starts_ranks)
    if not (is_forked and (hazard := fork_hazard())):
        return proceed(fabric, *args, **kwargs)

    def launch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        del vars(launcher)["launch"]
        with tempfile.TemporaryDirectory() as folder:
            spawn.pack(spawn.Job(launcher, None, function, args, kwargs), Path(folder))
            report.warn(hazard)
            spawn.run(launcher, functools.partial(_work, vars(fabric).get("_lightning_safe")), Path(folder), strategy)
            return spawn.Results(Path(folder)).get()

    with scoped.attribute(launcher, "launch", launch):
        return proceed(fabric, *args, **kwargs)


def _work(_: object, index: int, folder: Path) -> None:
    job = spawn.unpack(folder)
    with internals.as_rank():
        job.launcher._wrapping_function(index, job.function, job.args, job.kwargs, spawn.Results(folder))


def _set_up(proceed: Callable[..., Any], fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
    internals.tell("before_fabric", weakref.ref(fabric.strategy))
    return proceed(fabric, *args, **kwargs)


def _move(proceed: Callable[..., Any], batch: Any, device: Any) -> Any:
    is_on = internals.options.is_enabled(MoveObjects.name) and not torch.compiler.is_compiling()
    return _transfer(device)(batch) if is_on else proceed(batch, device)


@functools.cache
def _transfer(device: Any) -> Transfer:
    return Transfer(torch.device(device))


def _save(proceed: Callable[..., Any], io: Any, checkpoint: Any, path: Any, storage_options: Any = None) -> Any:
    stock = functools.partial(proceed, io)
    if not (atomic_save.IS_SUPPORTED and internals.is_listening() and internals.options.is_enabled("atomic-save")):
        return stock(checkpoint, path, storage_options=storage_options)
    result = atomic_save.save(_reporter(), stock, checkpoint, path, storage_options)
    internals.tell("on_save", path)
    return result
