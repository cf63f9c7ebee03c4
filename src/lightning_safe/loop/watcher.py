"""Hears what a program does with torch, and starts and ends the sessions that watch it."""

import ast
import ctypes
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.util import Finalize
from time import perf_counter
from types import FrameType, TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing import ProcessRaisedException
from torch.nn import DataParallel, Module, Parameter
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from lightning_safe.check import Check, Position
from lightning_safe.core import display, loader_internals, scoped, signatures, tensors, torch_internals
from lightning_safe.core.frames import Line, hide_our_frames, stack, unwound
from lightning_safe.cuda.warmup import Warmup
from lightning_safe.distributed import excepthook, process_group, rank_failure
from lightning_safe.errors.causes import SampleIndices
from lightning_safe.findings import Finding, LightningSafeError, LightningSafeWarning
from lightning_safe.loop import checks, failures, internals
from lightning_safe.loop.feed import Feed
from lightning_safe.loop.parts import Parts
from lightning_safe.loop.spans import Spans
from lightning_safe.loop.training import Host, Training
from lightning_safe.loop.words import LoopReporter
from lightning_safe.records import crashes
from lightning_safe.records.journal import Journal
from lightning_safe.timing.record_run import RecordRun

# The search for an optimizer's models ends after so many calls of layers.
_MOST_CALLS = 10_000
_OF_LAYERS = ("not-in-optimizer", "no-gradient")
# A program may make a model or an optimizer for each step. New ones are left alone while they have cost more than this.
_FREE_SECONDS, _SHARE = 2.0, 0.005
_CPU, _nothing = torch.device("cpu"), type(None)


class Watcher:
    """Has a session for the job, and one for the models that are being trained.

    Attributes:
        strategy: Gives the strategy of a Fabric that is about to make the process group.
        replica_steps: Counts the updates of models that DDP has wrapped.
    """

    def __init__(self, parts: Parts | None = None) -> None:
        self.parts, self.feed, self.device = parts or Parts(), Feed(), _CPU
        self.training: Training | None = None
        self.strategy: Callable[[], Any] = _nothing
        self.loaders: list[Any] = []
        self.has_process_launcher = self.is_sharded = False
        self.replica_steps = self._calls = 0
        self._is_replicated: dict[int, bool] = {}
        self._warmed: set[tuple[torch.device, torch.dtype]] = set()
        self._loop: tuple[str, range] | None = None
        self._scaled: tuple[int, Any] | None = None
        self._waiting: Callable[[], Optimizer | None] = _nothing
        self._unstepped = weakref.WeakValueDictionary[int, Optimizer]()
        self._trained_before = weakref.WeakValueDictionary[int, Module]()
        self._held: list[Finding] = []
        self._echo: tuple[int, Exception] | None = None  # The id of a collective's error, and ours in its place.
        self._born, self._spent = perf_counter(), 0.0
        self._new_job()
        if parts is None:
            internals.keep(scoped.wrapped(sys, "excepthook", self._excepthook))
            if self._enabled([SampleIndices]) and self.report.finds("the check sample-indices", SampleIndices.needs):
                internals.keep(loader_internals.recording_indices())

    def for_fork(self) -> "Watcher":
        return Watcher(self.parts)

    def position(self) -> Position:
        """Returns where the loop is. Between steps, each batch from a loader counts as progress."""
        return self.training.at if self.training else Position("", 0, self.feed.count, 0, 0)

    def is_in_loop(self, lines: list[Line]) -> bool:
        """Tells whether these calls are in a loader, or in the loop that has had the latest first backward pass."""
        file, numbers = self._loop or ("", ())
        return any(line.function == "_next_data" or (line.file == file and line.number in numbers) for line in lines)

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
        if is_new or self._calls == 1:
            self._timed(self.parts.trained)
        has_all = bool(self.parts.roots) and Parameter not in map(type, self.parts.loose.values())
        if has_all or self._calls > _MOST_CALLS:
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
        optimizer, self._waiting = self._waiting(), _nothing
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
                    held = set(map(id, tensors.held_by([optimizer])))
                    self._is_replicated[id(optimizer)] = not held.isdisjoint(map(id, Module.parameters(wrapper)))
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
                self._without_raising(partial(self._timed, self._end_stage))
        elif id(part) in self._trained_before:
            self._without_raising(partial(self._timed, self._end_training))

    def before_fabric(self, strategy: Callable[[], Any]) -> None:
        self.strategy = strategy if not process_group.is_initialised() else self.strategy

    def on_save(self, path: object) -> None:
        self.journal.saved(str(path), self.position().step)

    def before_group(self, make: Callable[[], Any]) -> Callable[[], Any]:
        self.end()
        self._new_job(*checks.OF_FABRIC if self.strategy() is not None else ())
        self._open_job()

        def make_and_join() -> Any:
            result = self.job.make_group(make)
            with suppress(ValueError):  # There is no group.
                process_group.current().made_by_trainer = self.strategy() is not None
            self.strategy = _nothing
            internals.tell("join", False)
            return result

        return make_and_join

    def join(self, after_barrier: bool) -> None:
        if not self.journal.is_running:
            self.journal.records = self.job.describe().rank == 0 and bool(self._enabled([RecordRun]))
            self.job.prepare("before_run")
        is_fake = process_group.is_initialised() and dist.get_backend() == "fake"
        self.job.connect(has_store=not is_fake, after_barrier=after_barrier)
        internals.last_word()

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

    def end(self, error: BaseException | None = None, keeps_job: bool = False) -> BaseException | None:
        """Ends the sessions. Returns the error to show: the program's own with notes, or ours in place of an echo."""
        try:
            if error is None:
                self._end_training()
                if not keeps_job:
                    self.job.checks.emit("on_success")
            elif self._echo and self._echo[0] == id(error) and _is_explained(error):
                error = self._echo[1]
            elif isinstance(error, Exception) and not _is_explained(error):
                with suppress(Exception):  # Whatever goes wrong in here, the program's own error still arrives.
                    error = self._explain(error)
        finally:
            self.close(error is not None, keeps_job, error)
        return error

    def close(self, failed: bool, keeps_job: bool = False, error: BaseException | None = None) -> None:
        training, self.training = self.training, None
        if training is not None:
            training.close(failed=True)
        if self._is_open and not keeps_job:
            self.job.error = error
            try:
                self.job.close(failed)
            finally:
                if self.report.leader and not failed:
                    self.journal.list_warnings()
        if not keeps_job:
            self._new_job()

    def _new_job(self, *more: type[Check[Any]]) -> None:
        options = internals.options
        self.journal, self.spans, self._is_open = Journal(records=False), Spans(), False
        self.report = LoopReporter({*options.ignore, "data-parallel-inside"}, options.stop_on, keep=self.journal.keep)
        self.job = Host(self, self._enabled([*checks.OF_JOB, *more]))

    def _enabled(self, classes: Iterable[type[Check[Any]]]) -> list[type[Check[Any]]]:
        return [cls for cls in classes if internals.options.is_enabled(cls.name)]

    def _open_job(self) -> None:
        self._is_open = True
        crashes.announce()
        internals.last_word()
        if sys.modules["multiprocessing"].parent_process():  # It may run no exit handler.
            Finalize(None, internals.tell, ("on_exit",), exitpriority=1)

    def _training(self, trains: bool = False) -> Training | None:
        """Returns the session of the models, after starting it if need be."""
        if self.training is None or (trains and not self.training.has_trained):
            self._timed(partial(self._start, trains))
        return self.training

    def _start(self, trains: bool) -> None:
        if self.training is not None and self.parts.device() != self.device:
            self._drop_if_untrained()
        if self.training is None:
            if not self._can_afford() or get_worker_info():
                return
            self.device, self.is_sharded = self.parts.device(), self.parts.is_sharded()
        if self.device.type in ("xla", "meta"):
            return
        if trains or (process_group.is_initialised() and not self._is_open):
            if not self._is_open:
                self._open_job()
            self.join(after_barrier=trains)
        if trains and not self.job.has_started:
            self.job.start()
        self._new_training() if self.training is None else None
        if trains and self.training is not None:
            self.training.has_trained, self._loop = True, _innermost_loop(stack())
            if self._is_later_stage():
                self._held = []
            self._trained_before.update({id(model): model for model in self.parts.models()})

    def _is_later_stage(self) -> bool:
        return {id(model) in self._trained_before for model in self.parts.models()} == {True}

    def _new_training(self) -> Training:
        classes = self._enabled(checks.OF_TRAINING) + self._enabled(internals.options.checks)
        # What stands still may have been trained before, or be an input that a fixed model judges.
        if self._is_later_stage() or (self.parts.roots and not self.parts.models()):
            classes = [cls for cls in classes if cls not in checks.OF_FIRST_STAGE]
        training = self.training = Training(self, classes, _compute_dtype(self.parts.model()))
        training.start()
        return training

    def _end_stage(self) -> None:
        """Ends a training whose model lives on. A later optimizer may yet train the layers that this one has not."""

        def warn(proceed: Callable[..., None], *findings: Finding) -> None:
            self._held += [finding for finding in findings if finding.id in _OF_LAYERS]
            proceed(*(finding for finding in findings if finding.id not in _OF_LAYERS))

        with scoped.wrapped(self.report, "warn", warn):
            self._end_training()

    def _end_training(self) -> None:
        if (training := self.training) is not None:
            try:
                training.finish()
            finally:
                self.training = None
                self.spans.switch("other")
                training.close(failed=True)
        held, self._held = self._held, []
        self.report.warn(*held)

    def _drop_if_untrained(self) -> None:
        """Has the session begin again, if the program has only tried its model out so far."""
        if self.training is not None and not self.training.has_trained:
            self.close(failed=False, keeps_job=True)

    def _add_root(self, module: Module) -> bool:
        if is_new := self.parts.add_root(module):
            internals.follow(module)
        return is_new

    def _warm_up(self, model: Module) -> None:
        """Tries cuBLAS on each GPU that this call is about to use, once for each dtype."""
        devices = {weight.device for weight in Module.parameters(model) if type(weight) is Parameter and weight.is_cuda}
        devices |= {torch.device("cuda", n) for n in model.device_ids} if isinstance(model, DataParallel) else set()
        for device in sorted(devices, key=str):
            if (key := (device, _compute_dtype(model))) not in self._warmed and self._enabled([Warmup]):
                self._warmed.add(key)
                session = Host(self, [Warmup], device=device, compute_dtype=key[1])
                session.prepare("on_device")
                session.prepare("before_setup")

    def _explain(self, error: Exception) -> Exception:
        lines = unwound(error)
        loader_internals.dying_workers(error)
        self.loaders = [loader_internals.settings_of(it) for it in [loader_internals.awaited_iterator(lines)] if it]
        if self.training is None and signatures.is_from_gpu(error):
            self.device = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
        training = self.training or self._new_training()
        for session in (training, self.job):
            session.checks.emit("on_failure")
        vars(error)[_EXPLAINED] = True
        if (run := self.job.describe()).group is not None:
            run.group.unwinding = True
            if (ours := rank_failure.handle(run, error, partial(failures.diagnose, training))) is not error:
                self._echo, error = (id(error), ours), ours
        elif not isinstance(error, LightningSafeError):
            self.report.annotate(error, failures.diagnose(training, error)[1])
        for finding in error.findings if isinstance(error, LightningSafeError) else ():
            self.journal.keep(finding, "")
        return error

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

    def _timed(self, function: Callable[[], object]) -> None:
        started = perf_counter()
        function()
        self._spent += min(perf_counter() - started, _FREE_SECONDS / 10)

    def _can_afford(self) -> bool:
        return self._spent < _FREE_SECONDS + _SHARE * (perf_counter() - self._born)


_EXPLAINED = "_lightning_safe_explained"


def _is_explained(error: BaseException) -> bool:
    """Tells whether this has been done, or the error has come out of a Trainer or a rank, which explain their own."""
    modules = ("pytorch_lightning.trainer", "lightning.pytorch.trainer")
    is_from_rank = isinstance(error, ProcessRaisedException)
    return is_from_rank or _EXPLAINED in vars(error) or any(line.module.startswith(modules) for line in unwound(error))


def _compute_dtype(model: Module) -> torch.dtype:
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    dtypes = (weight.dtype for weight in Module.parameters(model) if tensors.is_plain(weight))
    return next(dtypes, torch.float32)


def _innermost_loop(lines: list[Line]) -> tuple[str, range] | None:
    """Returns the file and the lines of the innermost ``for`` or ``while`` around these calls."""
    for line in (line for line in lines if not line.in_framework):
        loops = (node for node in line.syntax() if isinstance(node, ast.For | ast.While))
        if around := [span for n in loops if line.number in (span := range(n.lineno, (n.end_lineno or 0) + 1))]:
            return line.file, min(around, key=len)
    return None
