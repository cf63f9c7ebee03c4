"""Lets pickles of earlier releases load, although the classes that they name have moved."""

import functools
import sys
from importlib import import_module
from types import ModuleType

_PREFIX = "lightning_safe."
# For each module that has gone: the names that a pickle can ask of it, and where they are now.
_MOVED: dict[str, dict[str, str]] = {
    # 66bbf58
    "plugins.launchers": {"SafeProcessLauncher": "launch.ddp", "SafeScriptLauncher": "launch.ddp"},
    "plugins.namespaces": {"_blank_twin": "host.namespaces:blank_unified"},
    "plugins.run": {"Guard": "plugins.guard"},
    "plugins.xla_launcher": {"SafeXLALauncher": "launch.xla"},
    # f6de0cf
    "host.entry_points": {"EntryPoint": "plugins.methods"},
    "host.guard": {"Guard": "plugins.guard"},
    "host.old_code": {},
    "host.old_code.reads": {"Reads": "plugins.old_code_reads"},
    "host.old_code.terminate_on_nan": {"TerminateOnNaN": "migration.terminate_on_nan"},
    "host.options": {"Options": "core.options"},
    "host.outside_runs": {"ParsePath": "plugins.methods", "SaveCheckpoint": "plugins.methods"},
}


def register() -> None:
    """Adds a stand-in for each of those modules. Python imports their package first, which leads to this call."""
    for path, homes in _MOVED.items():
        module = sys.modules.setdefault(_PREFIX + path, ModuleType(_PREFIX + path))
        vars(module)["__getattr__"] = functools.partial(_find, homes)


def _find(homes: dict[str, str], name: str) -> object:
    if name not in homes:
        raise AttributeError(name)
    home, _, new_name = homes[name].partition(":")
    return getattr(import_module(_PREFIX + home), new_name or name)
