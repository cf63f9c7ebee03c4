"""Draws a failure for a generated program: where it strikes, on which rank, and after how many batches."""

import os
import random
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytorch_lightning as pl

from tests.generated import journal

TEXT = "the share is not mounted"
_IN_A_STEP = "on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step"
_ELSEWHERE = "dataset", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end"
_IN_VALIDATION = "on_validation_start", "on_validation_batch_end", "on_validation_epoch_end"
_UNMOUNTED = Path("..", "unmounted")


@dataclass(frozen=True)
class Failure:
    """Strikes once, at the first call of `place` from the batch of this number on. `batch` is None in a rerun."""

    place: str
    rank: int
    kills: bool
    batch: int | None

    def apply(self, script):
        def is_due():
            return self.batch is not None and len(journal.steps) >= self.batch and _rank() == self.rank

        def strike(*_):
            if is_due():
                print(f"struck after {len(journal.steps)} batches", flush=True)
                if self.kills:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(TEXT)

        class Unreadable(script.rows):
            def __getitem__(rows, index):
                if self.batch is not None and _UNMOUNTED.exists() and _rank() == self.rank:
                    raise OSError(TEXT)
                return super().__getitem__(index)

        hooks = {self.place: strike}
        if self.place == "dataset":  # A worker has no count of the batches.
            script.rows, hooks = Unreadable, {"on_after_backward": lambda *_: is_due() and _UNMOUNTED.touch()}
        script.callbacks.append(type("Fault", (pl.Callback,), hooks)())
        if "lightning_safe" in sys.modules:
            os.environ["LIGHTNING_SAFE_RESUME"] = "1"
            sys.modules["lightning_safe.distributed.timeouts"].IDLE = 0.5


def _rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def draw_failure(program, batches):
    draw, ranks = random.Random(f"failure {program.seed}"), 1 + ("two-ranks" in program.traits)
    place = draw.choice(_IN_A_STEP + _ELSEWHERE + _IN_VALIDATION * ("validation" in program.traits))
    kills = ranks > 1 and place != "dataset" and draw.random() < 0.3
    return Failure(place, draw.randrange(ranks), kills, 1 + int(program.moment * (batches - 1)))
