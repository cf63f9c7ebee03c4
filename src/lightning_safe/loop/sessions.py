"""Starts and ends the sessions that watch a program's own loops."""

import ast
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.util import Finalize
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.utils.data import get_worker_info

from lightning_safe.check import Check, Position
from lightning_safe.core import loader_internals, scoped, signatures, tensors
from lightning_safe.core.frames import Line, stack, unwound
from lightning_safe.distributed import process_group, rank_failure
from lightning_safe.findings import Finding, LightningSafeError
from lightning_safe.loop import checks, failures, internals
from lightning_safe.loop.feed import Feed
from lightning_safe.loop.parts import Parts
from lightning_safe.loop.spans import Spans
from lightning_safe.loop.training import Host, Training
from lightning_safe.loop.words import LoopReporter
from lightning_safe.records import crashes
from lightning_safe.records.journal import Journal
from lightning_safe.timing.record_run import RecordRun

# A program may make a model or an optimizer for each step. New ones are left alone while they have cost more than this.
_FREE_SECONDS, _SHARE = 2.0, 0.005
_OF_LAYERS = ("not-in-optimizer", "no-gradient")
_EXPLAINED = "_lightning_safe_explained"


class Sessions:
    """Has a session for the job, and one for the models that are being trained.

    Attributes:
        strategy: Gives the strategy of a Fabric that is about to make the process group.
        replica_steps: Counts the updates of models that DDP has wrapped.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts, self.feed, self.device = parts, Feed(), torch.device("cpu")
        self.training: Training | None = None
        self.strategy: Callable[[], Any] = lambda: None
        self.loaders: list[Any] = []
        self.has_process_launcher = self.is_sharded = False
        self.replica_steps = 0
        self._loop: tuple[str, range] | None = None
        self._trained_before = weakref.WeakValueDictionary[int, Module]()
        self._held: list[Finding] = []
        self._echo: tuple[int, Exception] | None = None  # The id of a collective's error, and ours in its place.
        self._born, self._spent = perf_counter(), 0.0
        self._new_job()

    def position(self) -> Position:
        """Returns where the loop is. Between steps, each batch from a loader counts as progress."""
        return self.training.at if self.training else Position("", 0, self.feed.count, 0, 0)

    def is_in_loop(self, lines: list[Line]) -> bool:
        """Tells whether these calls are in a loader, or in the loop that has had the latest first backward pass."""
        file, numbers = self._loop or ("", ())
        return any(line.function == "_next_data" or (line.file == file and line.number in numbers) for line in lines)

    def join(self, after_barrier: bool) -> None:
        if not self.journal.is_running:
            self.journal.records = self.job.describe().rank == 0 and bool(self._enabled([RecordRun]))
            self.job.prepare("before_run")
        is_fake = process_group.is_initialised() and dist.get_backend() == "fake"
        self.job.connect(has_store=not is_fake, after_barrier=after_barrier)
        internals.last_word()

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
        before = set(self._trained_before)
        return {before.isdisjoint(map(id, Module.modules(model))) for model in self.parts.models()} == {False}

    def _new_training(self) -> Training:
        classes = self._enabled(checks.OF_TRAINING) + self._enabled(internals.options.checks)
        # What stands still may have been trained before, or be an input that a fixed model judges.
        if self._is_later_stage() or (self.parts.roots and not self.parts.models()):
            classes = [cls for cls in classes if cls not in checks.OF_FIRST_STAGE]
        training = self.training = Training(self, classes, compute_dtype(self.parts.model()))
        training.start()
        return training

    def _end_stage(self, end: Callable[[], object]) -> None:
        """Ends a training whose model lives on. A later optimizer may yet train the layers that this one has not."""

        def warn(proceed: Callable[..., None], *findings: Finding) -> None:
            self._held += [finding for finding in findings if finding.id in _OF_LAYERS]
            proceed(*(finding for finding in findings if finding.id not in _OF_LAYERS))

        with scoped.wrapped(self.report, "warn", warn):
            end()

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

    def _timed(self, function: Callable[[], object]) -> None:
        started = perf_counter()
        function()
        self._spent += min(perf_counter() - started, _FREE_SECONDS / 10)

    def _can_afford(self) -> bool:
        return self._spent < _FREE_SECONDS + _SHARE * (perf_counter() - self._born)


def _is_explained(error: BaseException) -> bool:
    """Tells whether this has been done, or the error has come out of a Trainer or a rank, which explain their own."""
    lines, trainers = unwound(error), ("pytorch_lightning.trainer", "lightning.pytorch.trainer")
    is_from_rank = bool(lines) and lines[0].module in ("torch.multiprocessing.spawn", "torch.distributed.launcher.api")
    return is_from_rank or _EXPLAINED in vars(error) or any(line.module.startswith(trainers) for line in lines)


def compute_dtype(model: Module) -> torch.dtype:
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
