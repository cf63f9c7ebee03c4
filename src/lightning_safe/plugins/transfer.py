"""A batch's way to the device: the cast, the move, and the few references that we keep for a replay."""

import functools
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch

from lightning_safe.batches import cast_tensors, move_to_device
from lightning_safe.plugins import internals
from lightning_safe.plugins.accelerators import SafePlugin

# CUDA queues about a thousand kernels before the host has to wait, which is seldom more than a few steps.
KEPT_ON_A_GPU = 4


class SafeStrategy(SafePlugin):
    """What our strategies share."""

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return transfer(self, batch, device, dataloader_idx)


def is_stock(method: object) -> bool:
    """Whether a bound method is still Lightning's own. The code is asked, since ``wraps`` copies the name."""
    return type(method) is MethodType and _is_from_lightning(method.__func__)


@functools.lru_cache(maxsize=64)
def _is_from_lightning(function: object) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(("pytorch_lightning.", "lightning."))


def user_hook(model: Any, datamodule: Any, name: str) -> Callable[..., Any] | None:
    """The user's version of a batch hook; as in Lightning, the data module's comes first."""
    if datamodule is not None and not is_stock(hook := getattr(datamodule, name)):
        return hook  # type: ignore[no-any-return]
    return None if is_stock(hook := getattr(model, name)) else hook


def transfer(strategy: Any, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
    """``Strategy.batch_to_device``, with our move wherever the user has not written one."""
    model, device = strategy.lightning_module, device or strategy.root_device
    if model is None:
        return move_to_device(batch, device)
    datamodule = internals.datamodule_of(model)
    if user_hook(model, datamodule, "transfer_batch_to_device"):
        batch = internals.call_batch_hook(model, "transfer_batch_to_device", batch, device, dataloader_idx)
    else:
        batch = move_to_device(batch, device)
    # Lightning's own does nothing, and not calling it pays for most of what we add to a step.
    if user_hook(model, datamodule, "on_after_batch_transfer"):
        batch = internals.call_batch_hook(model, "on_after_batch_transfer", batch, dataloader_idx)
    return batch


def tolerant_cast(precision: Any) -> Callable[[Any], Any] | None:
    """The plugin's own cast, applied through our traversal, which can rebuild a frozen dataclass."""
    cast = precision.convert_input
    # The base class casts nothing, and a user's version may want the whole batch.
    if not is_stock(cast) or cast.__func__.__qualname__ == "Precision.convert_input":
        return None
    return functools.partial(cast_tensors, convert=cast)


class HeldBatch(NamedTuple):
    batch: Any
    stage: Any
    epoch: int
    number: int
    loader: int


class BatchHistory:
    """References to the last few batches as they were before the move. `add` runs in every step."""

    def __init__(self, trainer: Any, length: int) -> None:
        self._entries: deque[tuple[Any, ...]] = deque(maxlen=length)
        self._trainer = trainer
        self._loader = 0
        self._begun_earlier = 0

    @property
    def held(self) -> list[HeldBatch]:
        return [HeldBatch(*entry) for entry in self._entries]

    def add(self, batch: Any, loader: int) -> None:
        stage, epoch, begun = internals.position(self._trainer)
        if loader != self._loader:
            self._loader, self._begun_earlier = loader, begun if loader else 0
        self._entries.append((batch, stage, epoch, begun - self._begun_earlier, loader))

    def clear(self) -> None:
        self._entries.clear()
