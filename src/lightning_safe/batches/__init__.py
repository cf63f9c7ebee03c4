"""Moves, casts, searches and describes a batch of any shape."""

from lightning_safe.batches.shapes import fields
from lightning_safe.batches.traversal import cast_tensors, map_tensors, move_to_device

__all__ = ["cast_tensors", "fields", "map_tensors", "move_to_device"]
