"""Marks our own waits for the GPU as meant."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def reading() -> Iterator[None]:
    """A user who has asked torch to report waits for the GPU is looking for their own."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
