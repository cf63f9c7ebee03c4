"""Lets pickles of earlier releases load, although the classes that they name have moved."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False  # Every process imports this file, so it imports as little as it can.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_PREFIX = "lightning_safe."
# For each module that has gone: the names that a pickle can ask of it, and where they are now.
MOVED: dict[str, dict[str, str]] = {
    # 66bbf58
    "plugins.launchers": {"SafeProcessLauncher": "launch.ddp", "SafeScriptLauncher": "launch.ddp"},
    "plugins.namespaces": {"_blank_twin": "host.namespaces:blank_unified"},
    "plugins.run": {"Guard": "plugins.guard"},
    "plugins.xla_launcher": {"SafeXLALauncher": "launch.xla"},
    # f6de0cf
    "host.entry_points": {"EntryPoint": "plugins.methods"},
    "host.guard": {"Guard": "plugins.guard"},
    "host.old_code": {},
    "host.old_code.terminate_on_nan": {"TerminateOnNaN": "migration.terminate_on_nan"},
    "host.options": {"Options": "core.options"},
    "host.outside_runs": {"ParsePath": "plugins.methods", "SaveCheckpoint": "plugins.methods"},
}


class _Finder:
    """Makes a module of `MOVED` when it is imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(name, self, is_package=True) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        for name, place in MOVED[module.__name__.removeprefix(_PREFIX)].items():
            home, _, new_name = place.partition(":")
            setattr(module, name, getattr(import_module(_PREFIX + home), new_name or name))


def install() -> None:
    sys.meta_path.append(_Finder())
