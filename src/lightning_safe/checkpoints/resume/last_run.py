"""Where a fit ended, for a checkpoint that is saved after it: by the script, or by ``on_exception`` after a signal."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints.resume import stored
from lightning_safe.checkpoints.resume.exchange import Exchange
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.process_group import GroupState


@dataclass
class LastRun:
    counters: list[int]
    state: dict[str, Any]
    group: GroupState | None
    run: int
    exchange: Exchange = field(default_factory=lambda: Exchange("after"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def add_to(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        if stored.KEY not in checkpoint and self.counters == stored.counters(trainer):
            with suppress(StoreLost):
                peers = self.group.connect(self.run) if self.group else None
                self.exchange.add(checkpoint, self.state, trainer, peers)
