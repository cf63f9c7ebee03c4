"""Keeps what a replay needs of the last few batches, since a GPU reports its errors and its loss late.

Freeing pinned memory records a CUDA event. On a dead context that aborts the process, with no traceback.
"""

import ctypes
import shutil
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

from lightning_safe.batches.outline import COPIED_BYTES, LARGEST_COPY, batch_from, outline_of
from lightning_safe.batches.search import ArraySearch
from lightning_safe.batches.shapes import is_dense_on_cpu
from lightning_safe.check import Position
from lightning_safe.core.samples import Samples
from lightning_safe.findings import LightningSafeError

MOST_FINISHED, MOST_BATCHES = 4, 32
MOST_BYTES = 2**29
# A tensor from a loader's worker keeps a file open, and the usual limit is 1,024.
MOST_FILES = 16


class HeldBatch:
    """A batch from before its move, with copies of its small tensors and only the shapes of its large ones.

    Attributes:
        originals: The real tensors, by the id of what stands for them, until the GPU has finished the step.
        unread_losses: How many of its losses are not yet read. Until then it may be needed to find a NaN.
    """

    def __init__(self, batch: object, at: Position, samples: Samples | None, search: ArraySearch, files: int) -> None:
        self.at, self.samples = at, samples
        self.originals: dict[int, Tensor] = {}
        self.size = self.files = self.unread_losses = self._copied = 0
        self.finished: torch.cuda.Event | None = None
        self._shapes: list[int] = []
        self._most_files = files
        self._outline = outline_of(batch, search, self._stand_in)

    def batch(self) -> object:
        """Rebuilds the batch.

        A tensor that was let go is on the meta device, and any other lost part is a `NotKept`.
        """
        return batch_from(self._outline, lambda t: self.originals.get(id(t), t) if t.is_meta else t)

    def is_whole(self) -> bool:
        return all(key in self.originals for key in self._shapes)

    def let_go(self) -> None:
        self.size -= sum(self.originals[key].nbytes for key in self._shapes if key in self.originals)
        self.originals, self.files = {}, 0

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not is_dense_on_cpu(tensor := _plain(tensor)):
            return tensor
        size, is_shared = tensor.nbytes, tensor.is_shared()
        if size <= LARGEST_COPY and self._copied + size <= COPIED_BYTES:
            stand_in, self._copied = tensor.detach().clone(), self._copied + size
            is_kept = not is_shared  # If it is pinned, it must not be freed on a dead context.
        else:
            stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            self._shapes.append(id(stand_in))
            is_kept = not is_shared or (self.files < self._most_files and _has_spare_shared_memory())
            self.size += size * is_kept
        if is_kept:
            self.originals[id(stand_in)], self.files = tensor, self.files + is_shared
        return stand_in


class RecentBatches:
    """The batches whose steps the GPU has not finished, and the small tensors of a few before them."""

    def __init__(self, device: torch.device) -> None:
        self.held: deque[HeldBatch] = deque()
        self._device = device
        self._search = ArraySearch()

    def add(self, batch: object, at: Position, samples: Samples | None) -> None:
        self.end_step()
        self.let_go()
        # A batch on the GPU would cost its memory, and cannot be read once the context has died.
        if any(isinstance(array, Tensor) and not array.is_cpu for array in self._search.arrays(batch)):
            return
        with suppress(LightningSafeError):  # It is nested too deeply to copy.
            files = MOST_FILES - sum(held.files for held in self.held)
            self.held.append(HeldBatch(batch, at, samples, self._search, files))
        while self._holds_too_much() and can_be_freed(self._device):
            self.held.popleft()

    def end_step(self) -> None:
        """Notes that all the work on the latest batch has been queued."""
        if self.held and self.held[-1].finished is None:
            with suppress(RuntimeError):  # The context is dead, which the step is about to report.
                self.held[-1].finished = torch.cuda.current_stream(self._device).record_event()

    def let_go(self) -> None:
        """Drops the tensors of each step that the GPU has finished without an error. It does not wait."""
        with suppress(RuntimeError):
            for held in self.held:
                if held.originals and not held.unread_losses and held.finished and held.finished.query():
                    held.let_go()

    def close(self) -> None:
        if self.held and not can_be_freed(self._device):
            keep_for_ever([[*held.originals.values(), *self._search.arrays(held.batch())] for held in self.held])
        self.held.clear()

    def _holds_too_much(self) -> bool:
        most = MOST_BATCHES if self.held and self.held[0].originals else MOST_FINISHED
        return len(self.held) > most or sum(held.size for held in self.held) > MOST_BYTES


def _plain(tensor: Tensor) -> Tensor:
    """Takes off a subclass such as torchvision's, whose code a copy would run."""
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        with suppress(RuntimeError):  # It is sparse.
            return Tensor.as_subclass(tensor, Tensor)
    return tensor


def _has_spare_shared_memory() -> bool:
    """Tells whether shared memory has room to spare. A container often has only just enough for the loader."""
    with suppress(OSError):
        total, used, _ = shutil.disk_usage("/dev/shm")
        return used <= total // 4
    return False


def can_be_freed(device: torch.device) -> bool:
    """Tells whether the context is alive, so that pinned memory can be freed. It does not wait for the GPU."""
    try:
        torch.cuda.current_stream(device).query()
    except RuntimeError:
        return False
    return True


def keep_for_ever(value: object) -> None:
    """Keeps a value from ever being freed. The interpreter would clear a global variable when it exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
