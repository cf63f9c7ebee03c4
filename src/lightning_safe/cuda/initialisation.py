"""Remembers the user's line that made torch initialise CUDA.

This runs at the end of ``import torch``, when any module of ours that imports torch may be only half loaded.
"""

from contextlib import suppress

from lightning_safe.core.frames import stack, user_line

lines: list[str] = []


def watch() -> None:
    """Has torch record the user's line when it initialises CUDA."""
    import torch

    from lightning_safe.core import torch_internals

    if not torch.cuda.is_initialized():
        with suppress(AttributeError):  # Without it, the warning lists the usual causes instead.
            torch_internals.on_cuda_initialisation(_record)


def _record() -> None:
    if line := user_line(stack()):
        lines.append(f"{line}: {line.source}" if line.source else str(line))
