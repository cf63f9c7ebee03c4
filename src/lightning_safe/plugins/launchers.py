"""Pickles written by release 0.1.0 name these classes here."""

from lightning_safe.launch.ddp import SafeProcessLauncher, SafeScriptLauncher

__all__ = ["SafeProcessLauncher", "SafeScriptLauncher"]
