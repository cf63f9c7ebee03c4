"""`lightning-safe run` puts this folder on PYTHONPATH, so each Python that the script starts imports us first."""

import contextlib
import importlib
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

# This file hides any other of its name, which still has to run.
_this = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
    with contextlib.suppress(ImportError):  # The script may start a Python from another environment.
        import lightning_safe  # noqa: F401
