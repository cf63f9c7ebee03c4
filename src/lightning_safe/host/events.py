"""Turns what Lightning does in one run, in one process, into calls on checks and repairs."""

import functools
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

from lightning_safe.check import Check, Position
from lightning_safe.checkpoints import checkpoint_internals
from lightning_safe.checkpoints.folders import local_path
from lightning_safe.core import torch_internals
from lightning_safe.core.builtin import TrainingCheck
from lightning_safe.core.dispatch import Dispatcher
from lightning_safe.core.loader_internals import dying_workers
from lightning_safe.core.patches import Hooks, hide_from_compiler
from lightning_safe.core.tensors import is_capturing
from lightning_safe.distributed import process_group, store_shutdown, watchdog
from lightning_safe.distributed.store import MemoryStore, Peers
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, LightningSafeError
from lightning_safe.host import checkpoint_guard, failure_internals, internals, rank_failure
from lightning_safe.host.internals import reporter_for
from lightning_safe.host.run import TrainerRun
from lightning_safe.host.teardown import keep_first_error, quiet_sigterm
from lightning_safe.plugins import xla_hooks

log = logging.getLogger("lightning_safe")


class Host:
    def __init__(self, trainer: Trainer, checks: list[type[Check[Any]]]) -> None:
        self.trainer = trainer
        self.report = reporter_for(trainer)
        self.hooks = Hooks()
        self.checks = Dispatcher(checks, self._describe, self.report)
        self._peers = Peers(MemoryStore(), 0, 1)
        self._group: process_group.GroupState | None = None
        self._on_xla = internals.inherits(trainer.strategy, "XLAStrategy", "SingleDeviceXLAStrategy")
        self._connected = False
        self._started = False
        self._untold_step: tuple[Any, ...] | None = None
        self._loader = 0
        self._batches_of_earlier_loaders = 0

    def attach(self) -> None:
        strategy = self.trainer.strategy
        watchdog.stall_seconds(getattr(strategy, "stall_seconds", None))  # A bad value is refused before any work.
        checkpoint_guard.remove(strategy)
        xla_hooks.attach(self.trainer, self.hooks, self.report)
        with self.report.optional("every check"):
            if hasattr(strategy, "cluster_environment") and dist.is_available() and not self._on_xla:
                makes_group = "setup_distributed" if hasattr(strategy, "setup_distributed") else "setup_environment"
                self.hooks.around(strategy, makes_group, self._rendezvous)
            self.hooks.after(strategy.accelerator, "setup_device", functools.partial(self._prepare, "on_device"))
            self.hooks.after(strategy, "setup_environment", self._connect)
            self.hooks.before(strategy, "setup", self._before_setup)
            self.hooks.after(strategy, "setup", self._start)

    def handle(self, error: Exception) -> Exception:
        """Returns the error to raise. Whatever goes wrong in here, the user's own still arrives."""
        if internals.is_tuner_exit(error):
            return error
        try:
            dying_workers(error)  # Awaited now, or torch's SIGCHLD handler would raise somewhere in the diagnosis.
            run = self._describe()
            if run.group is not None:
                run.group.unwinding = True
                quiet_sigterm(self.trainer)
            self.checks.emit("on_failure")
            keep_first_error(run)
            if run.world_size > 1 and not self._on_xla and (run.peers.interrupted or not run.received_sigterm()):
                return rank_failure.handle(run, error, self._diagnose)
            if not isinstance(error, LightningSafeError):
                self.report.annotate(error, self._diagnose(error)[1])
        except Exception:
            log.debug("The diagnosis failed.", exc_info=True)
        return error

    def close(self, failed: bool) -> None:
        try:
            self.checks.close(failed)
            if self._group is not None and not failed:
                store_shutdown.finish_run(self._group, self._peers)
        finally:
            self.hooks.remove()
            if not failed:
                checkpoint_guard.remove(self.trainer.strategy)
            self._peers.close()
            if children := self._describe().children:
                children.running = False

    def _describe(self) -> TrainerRun:
        return TrainerRun(
            self.trainer, self.report, self._peers, self._group, self._position, self.hooks, self.checks.call
        )

    def _position(self) -> Position:
        at = internals.position(self.trainer)
        if not self._loader or at.loop == "training":
            return at
        return at._replace(batch=max(0, at.batch - self._batches_of_earlier_loaders), loader=self._loader)

    def _prepare(self, event: str) -> None:
        if not self._started:
            self.checks.build(event)
            self.checks.emit(event)

    def _rendezvous(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if process_group.is_initialised():
            return proceed(*args, **kwargs)
        with ExitStack() as stack:
            with self.report.optional("the watch over the rendezvous"):
                getattr(self.trainer.strategy, "set_world_ranks", lambda: None)()
                if children := self._describe().children:
                    stack.enter_context(children.during_rendezvous())
                stack.enter_context(process_group.creating_group())
                self._prepare("before_rendezvous")
            result = proceed(*args, **kwargs)
        self.checks.emit("after_rendezvous")
        return result

    def _connect(self, after_barrier: bool = False) -> None:
        if self._started or self._connected:
            return
        run = self._describe()
        self.report.leader = run.rank == 0
        if run.world_size != 1 and not self._on_xla:  # XLA has no store, as the manual says.
            with self.report.optional("every comparison of ranks"):
                if not self._share_store(run, after_barrier):
                    return
        self._connected = True
        self._prepare("on_connected")

    def _before_setup(self, *_: Any, **__: Any) -> None:
        self._connect(after_barrier=True)
        self._prepare("before_setup")

    def _share_store(self, run: TrainerRun, after_barrier: bool) -> bool:
        """False if rank 0 is late. Lightning's barrier waits for it, and this is tried again after that."""
        evidence = ""
        if not process_group.is_initialised() or (dist.get_rank(), dist.get_world_size()) != (run.rank, run.world_size):
            evidence = f"the {run.world_size} ranks of this strategy are not those of torch's default process group."
        elif not process_group.current().agree_on_name(after_barrier):
            if not after_barrier:
                return False
            evidence = "rank 0 runs without a safe plugin."
        if evidence:
            self.report.unavailable("every comparison of ranks", evidence, 'pass ignore="check-unavailable".')
            return True
        group = process_group.current()
        group.runs, group.unwinding = group.runs + 1, False
        spare, group.spare_connection = group.spare_connection, None
        self._peers, self._group = group.connect(spare=spare), group
        self.report.claim = self._peers.claim
        if run.children is not None:
            run.children.running, run.children.handling = True, False
        if group.uses_nccl and run.device.type == "cuda":
            checkpoint_guard.attach(run.strategy, group)
        return True

    def _start(self) -> None:
        """Only what some check listens to is hooked. The user's ``setup`` may have replaced parts until now."""
        if self._started:
            return
        self._started = True
        self.checks.build()
        self.checks.emit("start")
        trainer, hooks, emit = self.trainer, self.hooks, self.checks.emit
        strategy, epoch_loop = trainer.strategy, trainer.fit_loop.epoch_loop
        attachments: dict[str, Callable[[Callable[..., None]], None]] = {
            "on_batch": lambda _: hooks.before(strategy, "batch_to_device", self._on_batch),
            "before_backward": lambda tell: hooks.before(
                strategy, "backward", _with_argument(self._after_untold_step(tell), 0, "closure_loss")
            ),
            "before_optimizer_step": lambda tell: hooks.before(
                trainer.precision_plugin, internals.AFTER_CLOSURE, _with_argument(tell, 1, "optimizer")
            ),
            "before_training_step": self._hook_step,
            "before_update": lambda tell: hooks.after_with_arguments(
                trainer.precision_plugin,
                internals.AFTER_CLOSURE,
                _with_argument(self._outside_capture(tell), 1, "optimizer"),
            ),
            "on_batch_end": lambda tell: hooks.after(epoch_loop, "advance", tell),
            "on_epoch_start": lambda tell: hooks.before(epoch_loop, "run", lambda *_, **__: tell()),
            "on_epoch_end": lambda tell: hooks.after(epoch_loop, "run", tell),
            "before_epoch_metrics": lambda _: self._hook_metrics(),
            "after_save": self._hook_saves,
        }
        with self.report.optional("the hiding of our hooks from torch.compile"):
            hide_from_compiler()
        for event, attach in attachments.items():
            if self.checks.listeners(event):
                with self.report.optional(f"every check's {event}"):
                    attach(functools.partial(emit, event))
        if any(map(self.checks.listeners, ["before_training_step", "before_update", "on_batch_end"])):
            hooks.around(epoch_loop, "run", self._epoch)

    def _hook_step(self, tell: Callable[..., None]) -> None:
        """A compiled ``optimizer.step`` can have this call inside a graph, which a listener would split.

        The checks then hear of the step just before its backward pass, where every graph ends anyway.
        """
        tell_now = torch.compiler.disable(lambda args: tell(args))

        def listener(*args: Any, **_: Any) -> None:
            if torch.compiler.is_dynamo_compiling():
                self._untold_step = args
            else:
                tell_now(args)

        self.hooks.before(self.trainer.strategy, "training_step", listener)
        torch_internals.never_compile_alone(listener)

    def _after_untold_step(self, tell: Callable[[Any], None]) -> Callable[[Any], None]:
        def listener(loss: Any) -> None:
            if (args := self._untold_step) is not None:
                self._untold_step = None
                self.checks.emit("before_training_step", args)
            tell(loss)

        return listener

    def _epoch(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.checks.muting(TrainingCheck) if internals.is_tuning() else nullcontext():
            return proceed(*args, **kwargs)

    def _outside_capture(self, tell: Callable[[Any], None]) -> Callable[[Any], None]:
        device = self._describe().device
        return (lambda value: None if is_capturing(device) else tell(value)) if device.type == "cuda" else tell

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
            for listener in () if on_step else self.checks.listeners("before_epoch_metrics"):
                with self.report.optional("the comparison of metrics"):
                    self.checks.call(listener, internals.epoch_metrics(results))

        for results in internals.result_collections(self.trainer):
            self.hooks.before(results, "update_metrics", functools.partial(before_log, results))
            self.hooks.before(results, "metrics", functools.partial(before_compute, results))

    def _hook_saves(self, tell: Callable[..., None]) -> None:
        def save(proceed: Callable[..., Any], checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            result = proceed(checkpoint, path, *args, **kwargs)
            if (file := local_path(path)) and os.path.isfile(file):
                tell(checkpoint, file)
            return result

        if (io := checkpoint_internals.torch_io(self.trainer, "save_checkpoint")) is not None:
            self.hooks.around(io, "save_checkpoint", save)

    def _diagnose(self, error: Exception) -> tuple[Failure, list[Finding]]:
        failure = failure_internals.describe(self.trainer, error, self._position(), self._started)
        return failure, list(error.findings) if isinstance(error, LightningSafeError) else self.checks.explain(failure)


def _with_argument(tell: Callable[[Any], None], index: int, name: str) -> Callable[..., None]:
    """A step with manual optimisation calls these from compiled code, which must not take in the checks."""

    def listener(*args: Any, **kwargs: Any) -> None:
        tell(args[index] if len(args) > index else kwargs.get(name))

    return torch.compiler.disable(listener)  # type: ignore[no-any-return]
