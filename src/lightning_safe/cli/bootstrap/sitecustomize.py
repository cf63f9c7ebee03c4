"""Imports us first in each Python that the script starts. `lightning-safe run` puts this folder on PYTHONPATH."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

# This file hides any other of its name, which still has to run.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
    try:
        from lightning_safe.records import crashes

        crashes.enable()
    except ImportError:  # The script may start a Python from another environment.
        pass
