import dis
import functools
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_safe.batches import cast_tensors, fields
from lightning_safe.batches.loans import Loans
from lightning_safe.batches.transfer import CANNOT_REBUILD, Transfer
from lightning_safe.core import signatures, torch_internals
from lightning_safe.core.frames import unwound, user_line
from lightning_safe.core.patches import unhooked
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed
from lightning_safe.host import internals
from lightning_safe.host.run import Repair, TrainerRun
from lightning_safe.repairs.first_attempt import FirstAttempt

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_AFTER_TRANSFER = "on_after_batch_transfer"
_TWO_DEVICES = re.compile(r"(?i)(same|different) device|\bcpu.*\b(cuda|mps|xla)|\b(cuda|mps|xla).*\bcpu")


class MoveObjects(Repair):
    """Moves and casts frozen dataclasses and other containers that Lightning cannot rebuild, and moves the tensors in
    plain objects once a step has failed without them."""

    name = "move-objects"
    needs = (TrainerRun, *internals.BATCH_NAMES, *torch_internals.VERSION_NAMES)
    _transfer: Transfer | None = None
    _loans: Loans | None = None

    def start(self) -> None:
        trainer, strategy = self.run.trainer, self.run.strategy
        self._attempted: set[str] = set()
        # Our strategies have a method below the public one, which serves a subclass that calls super() too.
        if hasattr(strategy, "lightnings_batch_to_device"):
            self.patches.around(strategy, "lightnings_batch_to_device", self._batch_to_device)
        elif _is_stock(strategy.batch_to_device, "Strategy.batch_to_device"):
            self.patches.around(strategy, "batch_to_device", self._batch_to_device)
        # The base class casts nothing, and a user's version may want the whole batch.
        cast = trainer.precision_plugin.convert_input
        if internals.is_stock(cast) and not _is_stock(cast, "Precision.convert_input"):
            self.patches.around(trainer.precision_plugin, "convert_input", _cast)
        if self.run.device.type != "cpu":
            for step in _STEPS:
                self.patches.around(strategy, step, functools.partial(self._attempt, step))
            for loop, method in internals.batch_methods(trainer):
                self.patches.after(loop, method, self._give_back)

    def close(self) -> None:
        self._give_back()

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if self._loans is None or signatures.is_from_gpu(failure.error):
            return
        device = self.run.device
        if not re.search(rf"(?i)\b({device.type}|cpu|device)", str(failure.error)):
            return
        moved = {path: item for path, item in failure.fields if self._loans.is_lent(item)}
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
                f"lightning-safe moved {listed(paths)} to {device}, as a step needed a plain object's tensors.",
                where=failure.where,
                evidence=f"likely: the error is about a device, and this {'line' if used else 'function'} uses it.",
                fix='call .cpu() on it, or move the others yourself and pass disable="move-objects".',
            )

    def _batch_to_device(
        self, proceed: Callable[..., Any], batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        trainer, model = self.run.trainer, self.run.strategy.lightning_module
        data, profiler = trainer.datamodule, trainer.profiler  # type: ignore[attr-defined]
        if internals.moves_batches_itself(model, data):
            return proceed(batch, device, dataloader_idx)
        device = device or self.run.strategy.root_device
        if self._transfer is None or self._transfer.device != device:
            self._transfer = Transfer(torch.device(device))
        # Lightning's own hook and default profiler do nothing, and are slow to call.
        if type(profiler).__name__ == "PassThroughProfiler" and not internals.user_hook(model, data, _AFTER_TRANSFER):
            return self._move(self._transfer, batch)
        with profiler.profile(f"[LightningModule]{type(model).__name__}.transfer_batch_to_device"):
            batch = self._move(self._transfer, batch)
        hook = functools.partial(internals.call_batch_hook, model, _AFTER_TRANSFER)
        if self._transfer.device.type == "cpu":
            return hook(batch, dataloader_idx)
        return self._attempt(_AFTER_TRANSFER, hook, batch, dataloader_idx)

    def _move(self, transfer: Transfer, batch: Any) -> Any:
        batch = transfer(batch)
        return batch if self._loans is None or transfer.device != self.run.device else self._loans.lend(batch)

    def _attempt(self, name: str, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a step or hook as Lightning would, and again if it failed on the tensors that Lightning left behind.

        Only that failure shows that a program needs the move. Any other may rely on those tensors staying on the CPU.
        """
        if self._loans is not None or self._transfer is None or not args:
            return proceed(*args, **kwargs)
        attempt = None
        if name not in self._attempted:
            self._attempted.add(name)
            with suppress(Exception):  # Without it, the user is told of the second run.
                attempt = FirstAttempt.of(args[0], self.run.model, self.run.device)
        try:
            return proceed(*args, **kwargs)
        except Exception as error:
            if not _wants_the_device(error):
                raise
            batch, is_undone = (args[0], False) if attempt is None else attempt.undo(args[0])
            loans = Loans(self.run.device)
            batch = loans.lend(batch)
            if not (paths := [path for path, item in fields(batch) if loans.is_lent(item)]):
                raise
            self._loans, where = loans, str(user_line(unwound(error)) or "")
            traceback.clear_frames((first := error).__traceback__)  # They hold the first attempt's activations.
        if isinstance(wrapper := self.run.strategy.model, DistributedDataParallel):
            wrapper.require_forward_param_sync = False  # The other ranks broadcast the buffers only once.
        try:
            result = proceed(batch, *args[1:], **kwargs)
        except Exception as error:
            error.__context__ = error.__context__ or first
            raise
        if not is_undone:
            self.run.report.warn(_ran_twice(name, paths, where))
        return result

    def _give_back(self) -> None:
        if self._loans is not None:
            self._loans.give_back()


def _wants_the_device(error: Exception) -> bool:
    if not signatures.suspects(error).isdisjoint({"tensor-on-cpu", "cpu-tensor-in-nccl"}):
        return True
    if isinstance(error, AssertionError):
        line = unwound(error)[0]
        steps = dis.get_instructions(line.frame.f_code)
        names = [step.argval for step in steps if step.positions and step.positions.lineno == line.number]
        return "is_cuda" in names or "device" in names
    return (
        isinstance(error, RuntimeError) and bool(_TWO_DEVICES.search(str(error))) and not signatures.is_from_gpu(error)
    )


def _ran_twice(name: str, paths: list[str], where: str) -> Finding:
    return Finding(
        "moved-by-us",
        f"{name} failed with {listed(paths)} on the CPU, where Lightning leaves a plain object's tensors. "
        f"lightning-safe moved them and called {name} again, so its earlier lines have run twice for one batch.",
        where=where,
        fix="give the object's class a .to(device) method, which Lightning calls before the step.",
    )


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
