"""Pickles written by release 0.1.0 name this class here."""

from lightning_safe.launch.xla import SafeXLALauncher

__all__ = ["SafeXLALauncher"]
