"""Hears what a program does with torch, and hands it on to the sessions."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType, TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import DataParallel, Module, Parameter
from torch.optim import Optimizer

from lightning_safe.core import display, loader_internals, scoped, tensors, torch_internals
from lightning_safe.core.frames import hide_our_frames
from lightning_safe.cuda.warmup import Warmup
from lightning_safe.distributed import excepthook, process_group
from lightning_safe.errors.causes import SampleIndices
from lightning_safe.findings import LightningSafeError, LightningSafeWarning
from lightning_safe.loop import checks, failures, internals
from lightning_safe.loop.parts import Parts
from lightning_safe.loop.sessions import Sessions, compute_dtype
from lightning_safe.loop.training import Host
from lightning_safe.records import crashes

# The search for an optimizer's models ends after so many calls of layers.
_MOST_CALLS = 10_000


class Watcher(Sessions):
    """Has a method for each thing that the hooks tell."""

    def __init__(self, parts: Parts | None = None) -> None:
        super().__init__(parts or Parts())
        self._calls = 0
        self._unfound: set[int] = set()  # The ids of the optimizers' parameters that are in no known model.
        self._is_replicated: dict[int, bool] = {}
        self._warmed: set[tuple[torch.device, torch.dtype]] = set()
        self._scaled: tuple[int, Any] | None = None
        self._waiting: Callable[[], Optimizer | None] = lambda: None
        self._unstepped = weakref.WeakValueDictionary[int, Optimizer]()
        if parts is None:
            internals.keep(scoped.wrapped(sys, "excepthook", self._excepthook))
            if self._enabled([SampleIndices]) and self.report.finds("the check sample-indices", SampleIndices.needs):
                internals.keep(loader_internals.recording_indices())

    def for_fork(self) -> "Watcher":
        return Watcher(self.parts)

    def catch_up(self) -> None:
        for optimizer in tensors.all_optimizers():
            self.on_optimizer(optimizer)

    def on_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) not in self.parts.optimizers and self._can_afford():
            self.parts.optimizers[id(optimizer)] = optimizer
            weakref.finalize(optimizer, self.parts.changed).atexit = False
            internals.follow(optimizer)
        if id(optimizer) in self.parts.optimizers:
            self.parts.changed()
            self._is_replicated, self._calls = {}, 0
            self._unstepped[id(optimizer)] = optimizer
            internals.search(True)
            self._drop_if_untrained()

    def on_scheduler(self, scheduler: object, *_: object) -> None:
        self.parts.schedulers[id(scheduler)] = scheduler

    def on_wrapper(self, wrapper: torch.nn.parallel.DistributedDataParallel, *_: object) -> None:
        self._drop_if_untrained()
        self._add_root(torch_internals.uncompiled(wrapper.module))
        if wrapper.process_group is dist.group.WORLD and self.parts.wrapper() is None:
            self.parts.wrapper, self._is_replicated = weakref.ref(wrapper), {}

    def on_compile(self, compiled: object) -> None:
        if self.training is not None:
            self.training.end_step()
        if isinstance(compiled, Module):
            self._add_root(compiled)

    def on_any_call(self, module: Module, args: Any, kwargs: Any, frame: FrameType) -> None:
        """Takes the first module with weights for a model, and ends the search once each optimizer's is known."""
        self._calls += 1
        is_new = not internals.is_traced() and self._add_root(module)
        if self._calls == 1:
            self._timed(self.parts.trained)
            self._unfound = {id(weight) for weight in self.parts.loose.values() if type(weight) is Parameter}
        elif is_new:
            self._unfound.difference_update(map(id, Module.parameters(module)))
        if (self.parts.roots and not self._unfound) or self._calls > _MOST_CALLS:
            internals.search(False)
        if is_new:
            self.on_call(module, args, kwargs, frame)

    def on_call(self, module: Module, args: Any, kwargs: Any, frame: FrameType) -> None:
        if internals.is_traced() or tensors.is_capturing(self.device):
            return
        if self.training is None or not self.job.has_started:
            self._warm_up(module)
        if training := self._training():
            training.call(module, args, kwargs, frame)
            self.spans.switch("step" if training.is_open else "evaluation")

    def before_fetch(self, iterator: Any) -> None:
        if self.training is not None:
            self.training.end_step()
        self.feed.clear()
        self.spans.fetch(iterator)

    def after_fetch(self, iterator: Any, batch: object) -> None:
        if iterator is not None:
            self.feed.put(iterator, batch)
        else:
            self.feed.end()
            if self.training is not None:
                self.training.forget_samples()
        self.spans.switch("other")

    def on_scale(self, scaler: Any, scaled: object, loss: object = None) -> None:
        if scaled is not loss:
            self.parts.scaler, self._scaled = weakref.ref(scaler), (id(scaled), loss)

    def before_backward(self, loss: Any) -> None:
        scaled, self._scaled = self._scaled, None
        if self.training is not None and self.training.is_probing:
            return
        if type(loss) is not Tensor or tensors.is_capturing(loss.device) or (training := self._training(True)) is None:
            return
        self.spans.switch("step")
        training.backward(scaled[1] if scaled and scaled[0] == id(loss) else loss)

    def after_backward(self) -> None:
        optimizer, self._waiting = self._waiting(), lambda: None
        if optimizer is not None:
            self.before_step(optimizer, False)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure:  # Its gradients are yet to come.
            self._waiting = weakref.ref(optimizer)
        elif not tensors.is_capturing(self.device) and (training := self._training(True)):
            if self._unstepped:
                self._unstepped.pop(id(optimizer), None)
                if not self._unstepped:  # A step of each has shown their models.
                    internals.search(False)
            if (wrapper := self.parts.wrapper()) is not None:
                if id(optimizer) not in self._is_replicated:
                    self._is_replicated[id(optimizer)] = tensors.updates(optimizer, wrapper)
                self.replica_steps += self._is_replicated[id(optimizer)]
            training.update(optimizer)

    def on_scaler_step(self, scaler: object, _: object, optimizer: Any = None) -> None:
        """Counts an update that the scaler has skipped."""
        if self.training is not None and not self.training.has_update and id(optimizer) in self.parts.optimizers:
            self.before_step(optimizer, False)

    def before_free(self, part: object) -> None:
        """Judges the run while its model is still there. Nothing can be raised from here."""
        if id(part) in self.parts.optimizers:
            if self.training is not None:
                self._without_raising(partial(self._timed, partial(self._end_stage, self._end_training)))
        elif id(part) in self._trained_before:
            self._without_raising(partial(self._timed, self._end_training))

    def before_fabric(self, strategy: Callable[[], Any]) -> None:
        self.strategy = strategy if not process_group.is_initialised() else self.strategy

    def on_save(self, path: object) -> None:
        self.journal.saved(str(path), self.position().step)

    def before_group(self, make: Callable[[], Any]) -> Callable[[], Any]:
        self._end_stage(self.end)
        self._new_job(*checks.OF_FABRIC if self.strategy() is not None else ())
        self._open_job()

        def make_and_join() -> Any:
            result = self.job.make_group(make)
            with suppress(ValueError):  # There is no group.
                process_group.current().made_by_trainer = self.strategy() is not None
            self.strategy = lambda: None
            internals.tell("join", False)
            return result

        return make_and_join

    def before_parting(self, error: BaseException | None) -> None:
        """A ``finally`` block may destroy the group, and with it the way to tell the other ranks of an error."""
        if error is not None and failures.is_handled(error):
            self.close(failed=False)
        else:
            self.end(error)

    def on_rank_start(self) -> None:
        self.has_process_launcher = True

    def on_trainer(self, has_ranks: bool) -> None:
        self.end() if has_ranks or self.job.group is None else self._end_training()

    def on_cell_end(self, error: BaseException | None) -> None:
        self._without_raising(partial(self._end_and_print, error, keeps_job=self.job.group is not None))

    def on_exit(self) -> None:
        self._without_raising(partial(self._end_and_print, sys.exception() or crashes.uncaught_error()))

    def _add_root(self, module: Module) -> bool:
        if is_new := self.parts.add_root(module):
            internals.follow(module)
        return is_new

    def _warm_up(self, model: Module) -> None:
        """Tries cuBLAS on each GPU that this call is about to use, once for each dtype."""
        devices = {weight.device for weight in Module.parameters(model) if type(weight) is Parameter and weight.is_cuda}
        devices |= {torch.device("cuda", n) for n in model.device_ids} if isinstance(model, DataParallel) else set()
        for device in sorted(devices, key=str):
            if (key := (device, compute_dtype(model))) not in self._warmed and self._enabled([Warmup]):
                self._warmed.add(key)
                session = Host(self, [Warmup], device=device, compute_dtype=key[1])
                session.prepare("on_device")
                session.prepare("before_setup")

    def _excepthook(self, previous: Callable[..., Any], kind: Any, error: Any, trace: TracebackType | None) -> None:
        """Only the interpreter sets ``last_value``. A script may call the hook to log an error that it has caught."""
        if id(getattr(sys, "last_value", None)) != id(error) or hasattr(sys, "ps1"):
            return previous(kind, error, trace)  # type: ignore[no-any-return]
        hide_our_frames(error)
        had_plan, shown = excepthook.has_plan(error), internals.tell("end", error) or error
        if had_plan:  # It is being carried out.
            previous(kind, error, error.__traceback__)
        else:
            excepthook.show(shown.with_traceback(error.__traceback__), previous)

    def _end_and_print(self, error: BaseException | None, keeps_job: bool = False) -> None:
        """Ends the sessions after an error that has been printed already."""
        known = len(getattr(error, "__notes__", ()))
        shown = self.end(error, keeps_job)
        for text in getattr(error, "__notes__", [])[known:] if shown is error else [str(shown)]:
            display.write(text)

    def _without_raising(self, function: Callable[[], None]) -> None:
        """Prints a finding that is to stop the run, and has the process exit with 1 after all its clearing up."""
        try:
            function()
        except (LightningSafeError, LightningSafeWarning) as stop:
            display.write(str(stop))
            if not hasattr(sys, "ps1"):
                library = ctypes.CDLL(None)
                library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)
