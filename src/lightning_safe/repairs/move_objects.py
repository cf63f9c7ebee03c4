import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_safe.batches import cast_tensors
from lightning_safe.batches.transfer import CANNOT_REBUILD, Transfer
from lightning_safe.diagnosis import signatures
from lightning_safe.diagnosis.failure import Failure
from lightning_safe.findings import Finding, listed
from lightning_safe.host import internals
from lightning_safe.host.hooks import unhooked
from lightning_safe.repairs.base import Repair


class MoveObjects(Repair):
    """Moves the tensors in plain objects, and moves and casts frozen dataclasses and other containers that Lightning
    cannot rebuild."""

    name = "move-objects"
    _transfer: Transfer | None = None

    def start(self) -> None:
        trainer, strategy = self.run.trainer, self.run.strategy
        internals.moves_batches_itself(self.run.model, None)  # Raises now, if a name that each step needs has gone.
        # Our strategies have a method below the public one, which serves a subclass that calls super() too.
        if hasattr(strategy, "lightnings_batch_to_device"):
            self.run.hooks.around(strategy, "lightnings_batch_to_device", self._batch_to_device)
        elif _is_stock(strategy.batch_to_device, "Strategy.batch_to_device"):
            self.run.hooks.around(strategy, "batch_to_device", self._batch_to_device)
        # The base class casts nothing, and a user's version may want the whole batch.
        cast = trainer.precision_plugin.convert_input
        if internals.is_stock(cast) and not _is_stock(cast, "Precision.convert_input"):
            self.run.hooks.around(trainer.precision_plugin, "convert_input", _cast)

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if self._transfer is None or signatures.is_from_gpu(failure.error):
            return
        device = self._transfer.device
        if not re.search(rf"(?i)\b({device.type}|cpu|device)", str(failure.error)):
            return
        moved = {path: item for path, item in failure.fields if id(item) in self._transfer.extra}
        own_lines = [line for line in failure.lines if not line.in_framework][:1]
        callees = failure.lines[: failure.lines.index(own_lines[0])] if own_lines else []
        passed = {id(value) for line in callees for value in line.frame.f_locals.values()}
        words = {word for line in own_lines for word in re.findall(r"\w+", line.source)}
        passed |= {id(value) for line in own_lines for name, value in line.frame.f_locals.items() if name in words}
        named = {name for line in own_lines for name in line.frame.f_code.co_names}
        used = [path for path, item in moved.items() if id(item) in passed or _attribute_in(path, words)]
        if paths := used or [path for path in moved if _attribute_in(path, named)]:
            yield Finding(
                "moved-by-us",
                f"lightning-safe moved {listed(paths)} to {device}. Lightning leaves a plain object's tensors alone.",
                where=failure.where,
                evidence=f"likely: the error is about a device, and this {'line' if used else 'function'} uses it.",
                fix='to leave it on the CPU, pass disable="move-objects" or set LIGHTNING_SAFE_DISABLE=move-objects.',
            )

    def _batch_to_device(
        self, proceed: Callable[..., Any], batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        trainer, model = self.run.trainer, self.run.strategy.lightning_module
        if internals.moves_batches_itself(model, trainer.datamodule):  # type: ignore[attr-defined]
            return proceed(batch, device, dataloader_idx)
        device = device or self.run.strategy.root_device
        if self._transfer is None or self._transfer.device != device:
            self._transfer = Transfer(torch.device(device))
        with trainer.profiler.profile(f"[LightningModule]{type(model).__name__}.transfer_batch_to_device"):  # type: ignore[attr-defined]
            batch = self._transfer(batch)
        return internals.call_batch_hook(model, "on_after_batch_transfer", batch, dataloader_idx)


def _is_stock(method: Any, qualified_name: str) -> bool:
    return internals.is_stock(method) and unhooked(method).__qualname__ == qualified_name


def _cast(proceed: Callable[[Any], Any], data: Any) -> Any:
    try:
        return proceed(data)
    except CANNOT_REBUILD:
        pass
    return cast_tensors(data, proceed)


def _attribute_in(path: str, names: set[str]) -> bool:
    return not names.isdisjoint(re.findall(r"\.(\w+)", path)[-1:])
