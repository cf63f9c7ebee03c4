"""Adds the registry names and the wrapper round ``Trainer.__init__`` to a Lightning namespace."""

import importlib
from contextlib import ExitStack, suppress
from typing import Any

from lightning_safe.checkpoints.recovery import internals, launchers
from lightning_safe.checkpoints.recovery.auto_resume import AutoResume
from lightning_safe.core.options import Options, for_everything
from lightning_safe.host.namespaces import UNIFIED, counterpart, stock_base
from lightning_safe.migration import SAFE_PREFIX, command_line, uncaught
from lightning_safe.plugins import moved
from lightning_safe.plugins.trainer_init import wrap
from lightning_safe.plugins.upgrade import SAFE_CLASSES, safe_class_for

_ALIASES = {"gpu": "cuda", "xla": "tpu"}
_for_good = ExitStack()


def install(namespace: str) -> None:
    moved.register()
    lightning: Any = importlib.import_module(namespace)
    accelerators, strategies = lightning.accelerators.AcceleratorRegistry, lightning.strategies.StrategyRegistry
    if f"{SAFE_PREFIX}cuda" in accelerators:
        return
    _register(accelerators, "accelerator", {**{name: name for name in accelerators}, **_ALIASES}, namespace)
    _register(strategies, "strategy", {name: name for name in strategies}, namespace)
    lightning.Trainer.__init__ = wrap(lightning.Trainer, namespace)
    uncaught.watch()
    if for_everything():
        command_line.add_to(lightning.Trainer)
    if (any(launchers.launches().values()) or Options().resumes()) and Options().is_enabled(AutoResume.name):
        with suppress(AttributeError):  # The script may open its logger before there is a Trainer.
            _for_good.enter_context(internals.keeping_csv_logs(namespace))
    if namespace == UNIFIED:
        # LightningCLI checks a class path against the Trainer's annotations before any instance exists.
        for safe in SAFE_CLASSES:
            counterpart(stock_base(safe)).register(safe)


def _register(registry: Any, kind: str, names: dict[str, str], namespace: str) -> None:
    for name, stock_name in names.items():
        entry = registry[stock_name]
        cls = safe_class_for(entry[kind], namespace) or entry[kind]
        description = f"{entry['description']}, with lightning-safe's checks"
        registry.register(SAFE_PREFIX + name, cls, description=description, **entry["init_params"])
