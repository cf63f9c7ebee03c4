"""The Lightning host: the Trainer wrapper, the guard, the hooks, and Lightning's private names."""

import importlib
import sys
import warnings
from typing import Any

from lightning_utilities.core import rank_zero

# Both Lightning packages set these when they are imported, so the later one takes over the other's messages.
_SHARED = [(rank_zero, "log"), (rank_zero, "rank_zero_deprecation_category"), (warnings, "formatwarning")]
_displaced: list[tuple[Any, str, Any]] = []


def _import_standalone_package() -> None:
    """Imports ``pytorch_lightning`` first. That installs our modules, and none of them may be half loaded by then."""
    is_unasked = "pytorch_lightning" not in sys.modules and {"lightning.pytorch", "lightning_fabric"} & {*sys.modules}
    before = [(owner, name, getattr(owner, name)) for owner, name in _SHARED if is_unasked and hasattr(owner, name)]
    importlib.import_module("pytorch_lightning")
    for owner, name, value in before:
        _displaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)


def standalone_package_is_used() -> None:
    """Lets ``pytorch_lightning`` take over the messages, as it would have without us, once the user uses it."""
    while _displaced:
        setattr(*_displaced.pop())


_import_standalone_package()
