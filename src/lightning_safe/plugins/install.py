"""Adds the registry names and the wrapper round ``Trainer.__init__`` to a Lightning namespace."""

import importlib
import os
from typing import Any

from lightning_safe.host.namespaces import UNIFIED, counterpart, stock_base
from lightning_safe.migration import SAFE_PREFIX, command_line, uncaught
from lightning_safe.plugins import moved
from lightning_safe.plugins.trainer_init import EVERY_TRAINER_VARIABLE, wrap
from lightning_safe.plugins.upgrade import SAFE_CLASSES, safe_class_for

_ALIASES = {"gpu": "cuda", "xla": "tpu"}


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
    if os.environ.get(EVERY_TRAINER_VARIABLE) == "1":
        command_line.add_to(lightning.Trainer)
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
