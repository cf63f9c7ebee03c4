"""Wraps ``Fabric.__init__``. This runs while Lightning is being imported, so the rest is imported on first use."""

import functools
import importlib
from typing import Any

from lightning_safe.core.options import for_everything


def install(package: str) -> None:
    fabric: Any = importlib.import_module(package).Fabric
    stock_init = fabric.__init__

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        names = (kwargs.get(name) for name in ("accelerator", "strategy"))
        is_named = any(isinstance(name, str) and name.strip().lower().startswith("safe_") for name in names)
        if args or not (is_named or for_everything()):
            return stock_init(self, *args, **kwargs)  # type: ignore[no-any-return]
        from lightning_safe.plugins.fabric_internals import build

        return build(self, stock_init, kwargs, package)

    fabric.__init__ = __init__
