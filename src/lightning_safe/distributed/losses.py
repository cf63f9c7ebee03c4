"""Notices the first loss that is not finite, without making the host wait for the device."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.distributed import DistError

from lightning_safe.distributed.board import Board
from lightning_safe.findings import Finding

STEPS_PER_COPY = 50


class LossWatch:
    """Reads a CPU loss at once. GPU losses are copied back in groups, and read when the next group is full."""

    def __init__(self, board: Board, current_step: Callable[[], int], warn: Callable[[Finding], None]) -> None:
        self.current_step = current_step
        self.board = board
        self.warn = warn
        self._collected: list[tuple[int, Tensor]] = []
        self._in_flight: tuple[list[int], Tensor, torch.cuda.Event] | None = None
        self._found = False
        self._announced = False

    def observe(self, loss: Tensor) -> None:
        if self._announced or loss.numel() != 1:
            return
        if loss.is_cpu:
            if not math.isfinite(value := loss.item()):
                self._post(self.current_step(), value)
                self._announce()
        elif loss.is_cuda:
            self._collected.append((self.current_step(), loss.detach().reshape(())))
            if len(self._collected) >= STEPS_PER_COPY and (self._in_flight is None or self._in_flight[2].query()):
                # One group later than it was found, so that a rank with an earlier step has had time to post it.
                self._announce()
                self._turn_over()

    def finish(self) -> None:
        with suppress(DistError):  # Rank 0 may have finished, and taken the store with it.
            self._turn_over()
            self._turn_over()
            self._announce()

    def _turn_over(self) -> None:
        if self._in_flight is not None:
            steps, values, arrived = self._in_flight
            arrived.synchronize()
            for step, value in zip(steps, values.tolist(), strict=True):
                if not math.isfinite(value):
                    self._post(step, value)
        self._in_flight = None
        if self._collected:
            values = torch.stack([loss for _, loss in self._collected]).to("cpu", non_blocking=True)
            (arrived := torch.cuda.Event()).record()
            self._in_flight, self._collected = ([step for step, _ in self._collected], values, arrived), []

    def _post(self, step: int, value: float) -> None:
        if not self._found:
            self._found = True
            self.board.add_to(f"losses/{self.board.run}", f"{step} {self.board.rank} {value}")

    def _announce(self) -> None:
        is_news, self._announced = self._found and not self._announced, self._found
        if is_news and self.board.claim("non-finite-loss"):
            reports = map(str.split, self.board.items_of(f"losses/{self.board.run}"))
            step, rank, value = min((int(step), int(rank), value) for step, rank, value in reports)
            self.warn(
                Finding(
                    "non-finite-loss",
                    f"the loss first became {value} on rank {rank} at step {step}. Averaged gradients carry that to "
                    "every rank.",
                    fix="look at that rank's batch; Trainer(detect_anomaly=True) names the operation. A lower learning "
                    "rate or gradient_clip_val often helps.",
                )
            )
