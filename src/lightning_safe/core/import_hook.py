"""Runs a function once a module has been imported, without importing it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Every process imports this file, and `typing` is slow to import.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Callback = Callable[[str], object]


def when_imported(name: str, callback: Callback) -> None:
    """Calls ``callback(name)`` now if the module is loaded, and otherwise right after it has been."""
    if sys.modules.get(name) is not None:
        callback(name)
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    """Leaves the search to the other finders, and only wraps the loader that they choose."""

    def __init__(self, name: str, callback: Callback) -> None:
        self.name = name
        self.callback = callback
        self.searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Another hook of this kind may hand the search back to us.
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self.loader = loader
        self.finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        # A new list, since an import in another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self.finder]
        self.finder.callback(self.finder.name)
