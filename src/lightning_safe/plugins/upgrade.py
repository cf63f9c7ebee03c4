"""Lets Lightning choose its own accelerator and strategy, and then upgrades each to its safe subclass."""

import importlib
from collections.abc import Iterable
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.core.private import Private
from lightning_safe.core.reporting import Reporter
from lightning_safe.core.usercode import inherits
from lightning_safe.host import internals
from lightning_safe.host.namespaces import adopt, class_for, counterpart, stock_base
from lightning_safe.migration import SAFE_PREFIX, NewCallback, strategy_in
from lightning_safe.plugins.accelerators import SafeCUDAAccelerator, SafeXLAAccelerator
from lightning_safe.plugins.ddp import SafeDDPStrategy
from lightning_safe.plugins.xla import SafeXLAStrategy
from lightning_safe.xla import runtime

SAFE_CLASSES = (SafeCUDAAccelerator, SafeXLAAccelerator, SafeDDPStrategy, SafeXLAStrategy)
LAUNCHER_NAMES = (
    Private(".strategies.launchers.subprocess_script", "_SubprocessScriptLauncher _call_children_scripts"),
    Private(".strategies.launchers.multiprocessing", "_MultiProcessingLauncher _strategy _start_method _already_fit"),
    Private(".strategies.launchers.multiprocessing", "_wrapping_function _recover_results_in_main_process"),
    Private("lightning_fabric.strategies.launchers.subprocess_script", "_ChildProcessObserver _run"),
    Private("lightning_fabric.utilities.distributed", "_set_num_threads_if_needed"),
    Private(".trainer.trainer", "_signal_connector"),
)


def safe_class_for(stock: type, namespace: str, among: Iterable[type] = SAFE_CLASSES) -> Any:
    """Returns the safe subclass of one of Lightning's classes. The user's own subclass has none, and is kept."""
    matches = (safe for safe in among if stock is counterpart(stock_base(safe), namespace))
    return next((class_for(safe, namespace) for safe in matches), None)


def make_safe(plugin: object, namespace: str, among: Iterable[type] = SAFE_CLASSES) -> bool:
    """Turns a stock object into its safe subclass in place, with all that it was given. False if it has none."""
    if safe := safe_class_for(type(plugin), namespace, among):
        plugin.__class__ = safe
    return safe is not None


def plugins_in(arguments: dict[str, Any]) -> list[Any]:
    """Returns the accelerator and the strategy, as names or objects, and an accelerator that the strategy holds."""
    accelerator, strategy = arguments.get("accelerator"), strategy_in(arguments)
    return [
        None if inherits(accelerator, "Strategy") else accelerator,
        strategy,
        internals.own_accelerator(strategy),
    ]


def for_lightning(arguments: dict[str, Any], namespace: str, on_xla: bool) -> dict[str, Any]:
    """Returns the arguments with Lightning's own names, and objects of its namespace.

    Its connector compares names with its own, and under any other would put one GPU's work on the CPU.
    """
    lightning: Any = importlib.import_module(namespace)
    arguments = dict(arguments)
    for name in ("accelerator", "strategy"):
        if isinstance(value := arguments.get(name), str) and value.lower().startswith(SAFE_PREFIX):
            arguments[name] = value[len(SAFE_PREFIX) :]
    for plugin in plugins_in(arguments):
        adopt(plugin, namespace)
    if isinstance(callbacks := arguments.get("callbacks"), list) and any(isinstance(c, NewCallback) for c in callbacks):
        arguments["callbacks"] = [
            getattr(lightning.callbacks, c.name)(**c.options) if isinstance(c, NewCallback) else c for c in callbacks
        ]
    return arguments | _xla_parts(arguments, namespace) if on_xla else arguments


def _xla_parts(arguments: dict[str, Any], namespace: str) -> dict[str, Any]:
    """Returns the safe XLA accelerator and strategy, which cannot wait until the Trainer is built.

    The stock accelerator refuses the CPU runtime, and the one-device strategy starts XLA.
    """
    accelerator, strategy, held = plugins_in(arguments)
    parts = {}
    for plugin in (accelerator, strategy, held):
        make_safe(plugin, namespace)
    if isinstance(accelerator or "auto", str) and held is None:
        parts["accelerator"] = class_for(SafeXLAAccelerator, namespace)()
    if (strategy or "auto") in ("auto", "single_xla", "xla", "xla_debug"):
        parts["strategy"] = class_for(SafeXLAStrategy, namespace)(debug=strategy == "xla_debug")
        parts["strategy"].prefetch_on_one_device = strategy in ("xla", "xla_debug")
    return parts


def complete(trainer: Trainer, namespace: str, report: Reporter) -> None:
    """Upgrades the accelerator, the strategy and the launcher that Lightning has built."""
    strategy = trainer.strategy
    # Ours need a torch-xla that we can use; if Lightning has accepted another, its own classes stay.
    among = SAFE_CLASSES if runtime.is_usable() else (SafeCUDAAccelerator, SafeDDPStrategy)
    make_safe(trainer.accelerator, namespace, among)
    if make_safe(strategy, namespace, among) and isinstance(strategy, SafeXLAStrategy):
        internals.configure_launcher(strategy)
    if strategy.launcher is not None and report.finds("the safe launcher", LAUNCHER_NAMES, namespace):
        from lightning_safe.launch.ddp import SafeProcessLauncher, SafeScriptLauncher

        # Whichever strategy it belongs to.
        make_safe(strategy.launcher, namespace, (SafeProcessLauncher, SafeScriptLauncher))
