"""Turns what Lightning does in one run, in one process, into the events of a session."""

import functools
import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

from lightning_safe.check import Check, Position
from lightning_safe.core import torch_internals
from lightning_safe.core.patches import hide_from_compiler
from lightning_safe.core.private import missing
from lightning_safe.core.tensors import is_capturing
from lightning_safe.core.usercode import inherits
from lightning_safe.distributed import process_group, rank_failure, watchdog
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, LightningSafeError
from lightning_safe.host import checkpoint_guard, failure_internals, internals, teardown
from lightning_safe.host.namespaces import home_of
from lightning_safe.host.run import TrainerRun
from lightning_safe.session import Session

log = logging.getLogger("lightning_safe")


class Host(Session[TrainerRun]):
    """Hooks a Trainer's objects for one run.

    Args:
        arguments: The keywords of the call that has started the run, such as ``ckpt_path``.
    """

    def __init__(self, trainer: Trainer, checks: Iterable[type[Check[Any]]], arguments: dict[str, Any]) -> None:
        super().__init__(checks, internals.reporter_for(trainer), is_fit=trainer.state.fn == "fit")
        self.trainer, self.package, self._arguments = trainer, home_of(trainer), arguments
        self._on_xla = inherits(trainer.strategy, "XLAStrategy", "SingleDeviceXLAStrategy")
        self._untold_step: tuple[Any, ...] | None = None
        self._loader = self._batches_of_earlier_loaders = 0

    def new_facts(self) -> TrainerRun:
        return TrainerRun(self.trainer, self.package, self._position, self._arguments)

    def attach(self) -> None:
        """Hooks the set-up of the run."""
        strategy, patches = self.trainer.strategy, self.patches
        watchdog.stall_seconds(getattr(strategy, "stall_seconds", None))  # A bad value is refused before any work.
        checkpoint_guard.remove(strategy)
        with self.report.optional("every check"):
            if hasattr(strategy, "cluster_environment") and dist.is_available() and not self._on_xla:
                makes_group = "setup_distributed" if hasattr(strategy, "setup_distributed") else "setup_environment"
                patches.around(strategy, makes_group, self._rendezvous)
            patches.after(strategy.accelerator, "setup_device", functools.partial(self.prepare, "on_device"))
            patches.after(strategy, "setup_environment", self._connect)
            patches.before(strategy, "setup", self._before_setup)
            patches.after(strategy, "setup", self._start)
        self.prepare("before_run")

    def handle(self, error: Exception) -> Exception:
        """Returns the error to raise. Whatever goes wrong in here, the user's own still arrives."""
        if internals.is_tuner_exit(error):
            return error
        try:
            run = self.describe()
            can_guard = not missing(teardown.NAMES, self.package)
            if run.group is not None:
                run.group.unwinding = True
                if can_guard:
                    teardown.quiet_sigterm(self.trainer)
            self.checks.emit("on_failure")
            if can_guard:
                teardown.keep_first_error(run)
            if run.world_size > 1 and not self._on_xla and (run.peers.interrupted or not run.received_sigterm()):
                return rank_failure.handle(run, error, self._diagnose)
            if not isinstance(error, LightningSafeError):
                self.report.annotate(error, self._diagnose(error)[1])
            self.checks.emit("after_failure", error)
        except Exception:
            log.debug("The diagnosis failed.", exc_info=True)
        return error

    def close(self, failed: bool) -> None:
        try:
            super().close(failed)
        finally:
            if not failed:
                checkpoint_guard.remove(self.trainer.strategy)

    def _position(self) -> Position:
        at = internals.position(self.trainer)
        if not self._loader or at.loop == "training":
            return at
        return at._replace(batch=max(0, at.batch - self._batches_of_earlier_loaders), loader=self._loader)

    def _rendezvous(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if process_group.is_initialised():
            return proceed(*args, **kwargs)
        with self.report.optional("the watch over the rendezvous"):
            getattr(self.trainer.strategy, "set_world_ranks", lambda: None)()
        return self.make_group(functools.partial(proceed, *args, **kwargs))

    def _connect(self, after_barrier: bool = False) -> None:
        had_group, strategy = self.group is not None, self.trainer.strategy
        self.connect(has_store=not self._on_xla, after_barrier=after_barrier)  # XLA has no store, as the manual says.
        if self.group is not None and not had_group and self.group.uses_nccl and strategy.root_device.type == "cuda":
            checkpoint_guard.attach(strategy, self.group)

    def _before_setup(self) -> None:
        self._connect(after_barrier=True)
        self.prepare("before_setup")

    def _start(self) -> None:
        """Hooks what some check listens to. Until now, the user's ``setup`` may have replaced parts."""
        if self.has_started:
            return
        self.start()
        with self.report.optional("the hiding of our hooks from torch.compile"):
            hide_from_compiler()
        with self.report.optional("every check of a step"):
            events = self.checks.events()
            if "on_batch" in events:
                self.patches.before(self.trainer.strategy, "batch_to_device", self._on_batch, with_arguments=True)
            if "before_epoch_metrics" in events:
                self._hook_metrics()
            if self.trainer.state.fn == "fit" and events:
                self._hook_epochs(events)
            if not events.isdisjoint(
                ["before_training_step", "before_backward", "before_optimizer_step", "before_update"]
            ):
                self._hook_step(events)

    def _hook_epochs(self, events: set[Any]) -> None:
        patches, checks, fit_loop = self.patches, self.checks, self.trainer.fit_loop
        patches.around(fit_loop, "run", self._fit)
        patches.before(fit_loop.epoch_loop, "run", checks.begin_epoch)
        patches.after(fit_loop.epoch_loop, "advance", checks.end_batch, with_arguments=True)
        if "on_epoch_end" in events:
            patches.after(fit_loop.epoch_loop, "run", functools.partial(checks.emit, "on_epoch_end"))

    def _hook_step(self, events: set[Any]) -> None:
        """Hooks the calls inside a step. They may come from compiled code, which must not take in the checks.

        A compiled ``optimizer.step`` can have ``training_step`` inside a graph, which a listener would split. The
        checks then hear of the step just before its backward pass, where every graph ends anyway.
        """
        strategy, precision, checks = self.trainer.strategy, self.trainer.precision_plugin, self.checks
        device, outside_graphs, emit = self.describe().device, torch.compiler.disable, checks.emit
        may_capture, tell = device.type == "cuda", outside_graphs(lambda args: emit("before_training_step", args))

        def step(*args: Any, **_: Any) -> None:
            if torch.compiler.is_dynamo_compiling():
                self._untold_step = args
            else:
                tell(args)

        def backward(closure_loss: Any = None, *_: Any, **__: Any) -> None:
            if (args := self._untold_step) is not None:
                self._untold_step = None
                emit("before_training_step", args)
            emit("before_backward", closure_loss)

        def optimizer_step(model: Any = None, optimizer: Any = None, *_: Any, **__: Any) -> None:
            emit("before_optimizer_step", optimizer)

        def update(model: Any = None, optimizer: Any = None, *_: Any, **__: Any) -> None:
            if not (may_capture and is_capturing(device)):
                checks.begin_update(optimizer)

        if "before_training_step" in events:
            self.patches.before(strategy, "training_step", step, with_arguments=True)
            torch_internals.never_compile_alone(step)
        if "before_backward" in events:
            self.patches.before(strategy, "backward", outside_graphs(backward), with_arguments=True)
        if "before_optimizer_step" in events:
            self.patches.before(precision, internals.AFTER_CLOSURE, outside_graphs(optimizer_step), with_arguments=True)
        if "before_update" in events:
            self.patches.after(precision, internals.AFTER_CLOSURE, outside_graphs(update), with_arguments=True)

    def _fit(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.checks.trial() if internals.is_tuning() else nullcontext():
            return proceed(*args, **kwargs)

    def _on_batch(self, batch: Any = None, device: Any = None, dataloader_idx: int = 0, *_: Any, **__: Any) -> None:
        if dataloader_idx != self._loader:
            self._loader = dataloader_idx
            with self.report.optional("the count of batches"):
                self._batches_of_earlier_loaders = internals.position(self.trainer).batch
        self.checks.emit("on_batch", batch)

    def _hook_metrics(self) -> None:
        def before_log(results: Any, key: str, *_: Any, **__: Any) -> None:
            with self.report.optional("the comparison of metrics"):
                if metric := internals.step_metric(results, key):
                    self.checks.emit("before_step_metric", metric)

        def before_compute(results: Any, on_step: bool) -> None:
            # Read anew for each listener, since a repair may have changed their order.
            for check, listener in () if on_step else self.checks.listeners("before_epoch_metrics"):
                with self.report.optional("the comparison of metrics"):
                    self.checks.call(check, listener, internals.epoch_metrics(results))

        for results in internals.result_collections(self.trainer):
            self.patches.before(results, "update_metrics", functools.partial(before_log, results), with_arguments=True)
            self.patches.before(results, "metrics", functools.partial(before_compute, results), with_arguments=True)

    def _diagnose(self, error: Exception) -> tuple[Failure, list[Finding]]:
        failure = failure_internals.describe(self.trainer, error, self._position(), self.has_started)
        return failure, list(error.findings) if isinstance(error, LightningSafeError) else self.checks.explain(failure)
