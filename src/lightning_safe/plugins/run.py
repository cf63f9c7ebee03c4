"""Pickles written by release 0.1.0 name this class here."""

from lightning_safe.host.guard import Guard

__all__ = ["Guard"]
