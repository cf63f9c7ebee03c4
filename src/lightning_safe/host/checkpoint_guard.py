"""Writes no checkpoint after we have aborted NCCL.

The abort releases the kernels that were queued behind a collective, so the optimizer may step on unreduced gradients.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from pytorch_lightning.strategies import Strategy

from lightning_safe.core.patches import Hook
from lightning_safe.distributed import hang_findings
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.findings import LightningSafeError


def attach(strategy: Strategy, group: GroupState) -> None:
    """Hooks the save. The hook stays after a run that fails, since that is when scripts save."""

    def save(proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if group.aborted is None and group.is_current:
            # The save would wait here too, while it copies the weights, and it is this wait that an abort ends.
            with suppress(RuntimeError):
                torch.cuda.current_stream(strategy.root_device).synchronize()
        if group.aborted is not None:
            raise LightningSafeError(*hang_findings.after_nccl_abort(group.aborted.findings))
        proceed(*args, **kwargs)

    Hook.on(strategy, "save_checkpoint").add(("around", save))


def remove(strategy: Strategy) -> None:
    if isinstance(hook := vars(strategy).get("save_checkpoint"), Hook):
        hook.clear()
