"""Pickles written by release 0.1.0 name this function here."""

from lightning_safe.host.namespaces import blank_unified as _blank_twin

__all__ = ["_blank_twin"]
