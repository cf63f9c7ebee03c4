"""One run (fit, validate, test or predict) of a safe Trainer, in the process that does the work."""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lightning_safe import scoped
from lightning_safe.cuda import facts, rules, warmup
from lightning_safe.diagnosis.model import inspect_model
from lightning_safe.diagnosis.scene import Scene
from lightning_safe.findings import Finding, LightningSafeError, summarise
from lightning_safe.plugins import crash, internals
from lightning_safe.plugins.accelerators import wants_warmup
from lightning_safe.plugins.aftermath import shield_from_clean_up
from lightning_safe.plugins.transfer import KEPT_ON_A_GPU, BatchHistory, is_stock, tolerant_cast, transfer
from lightning_safe.reporting import Reporter

log = logging.getLogger("lightning_safe")

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Guard:
    """Stays on a safe Trainer, and is pickled with it; each run then gets a `Run` of its own."""

    def __init__(self, trainer: Any, ignore: frozenset[str]) -> None:
        self.trainer = trainer
        self.ignore = ignore

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        run: Run = getattr(trainer.strategy, "run_class", Run)(trainer, reporter_for(trainer))
        with run.cleanup:
            try:
                run.begin()
                results = internals.run_unguarded(trainer, *args, **kwargs)
                run.finish()
            except Exception as error:
                if (cause := run.handle(error)) is error:
                    raise
                raise cause.with_traceback(error.__traceback__) from None
        return results


def reporter_for(trainer: Any) -> Reporter:
    ignore = getattr(internals.guard_of(trainer), "ignore", ())
    # The global rank is not known until the ranks have met.
    return Reporter(ignore, leader=trainer is None or not (trainer.local_rank or trainer.node_rank))


class Run:
    """Attaches our checks to the objects inside a Trainer, whichever strategy it has, until the run ends."""

    def __init__(self, trainer: Any, reporter: Reporter) -> None:
        self.trainer = trainer
        self.strategy = trainer.strategy
        self.reporter = reporter
        self.cleanup = ExitStack()
        self.history = BatchHistory(trainer, length=0)
        self.fitting = trainer.state.fn == "fit"

    def shadow(self, owner: object, name: str, value: object) -> None:
        self.cleanup.enter_context(scoped.attribute(owner, name, value))

    def around(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Routes calls of a method through ``wrapper(method, ...)``."""
        self.shadow(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def begin(self) -> None:
        with self.reporter.optional("The check of the device and the model"):
            self.around(self.strategy, "setup_environment", self.setup_environment)
            self.around(self.strategy, "setup", self.setup)
        with self.reporter.optional("The batch move"):
            internals.check_batch_hooks(self.trainer)
            move = self.strategy.batch_to_device
            if is_stock(move) and move.__qualname__ == "Strategy.batch_to_device":
                move = functools.partial(transfer, self.strategy)
            self.shadow(self.strategy, "batch_to_device", functools.partial(self.batch_to_device, move))
        with self.reporter.optional("The cast of frozen dataclasses"):
            if cast := tolerant_cast(self.trainer.precision_plugin):
                self.shadow(self.trainer.precision_plugin, "convert_input", cast)

    def finish(self) -> None:
        """Called after a run that raised nothing."""

    def setup_environment(self, proceed: Callable[[], None]) -> None:
        """A GPU without kernels is named before the first one is launched, which NCCL does at once."""
        accelerator = self.strategy.accelerator

        def setup_device(proceed: Callable[[torch.device], None], device: torch.device) -> None:
            proceed(device)
            if device.type == "cuda" and wants_warmup(accelerator):
                environment = facts.collect()
                self.reporter.stop(*rules.no_kernels(environment, facts.gpu_in_use(environment, device)))

        self.around(accelerator, "setup_device", setup_device)
        proceed()

    def setup(self, proceed: Callable[[Any], None], trainer: Any) -> None:
        device, model = self.strategy.root_device, trainer.lightning_module
        self.history = BatchHistory(trainer, KEPT_ON_A_GPU if device.type == "cuda" else 1)
        self.cleanup.callback(self.history.clear)
        if self.fitting and self.reporter.leader:
            with self.reporter.optional("The search for unregistered layers"):
                self.reporter.warn(*inspect_model(model))
        if device.type == "cuda" and wants_warmup(self.strategy.accelerator):
            with self.reporter.optional("The warm-up"):
                self._warm_up(device, any(isinstance(layer, _CONVOLUTIONS) for layer in model.modules()))
        proceed(trainer)

    def batch_to_device(self, move: Callable[..., Any], batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        self.history.add(batch, dataloader_idx)
        return move(batch, device, dataloader_idx)

    def handle(self, error: Exception) -> Exception:
        """Returns the error to raise. Whatever goes wrong in here, the user's own still arrives."""
        if internals.is_tuner_exit(error):
            return error
        try:
            shield_from_clean_up(self.trainer)
            return self.explain(error)
        except Exception:
            log.debug("The diagnosis failed.", exc_info=True)
            return error

    def explain(self, error: Exception) -> Exception:
        scene, findings = self.diagnose(error)
        in_a_step = any(True for _ in internals.batch_in_progress(scene.lines))
        if not findings and in_a_step:
            findings = [Finding("step-failed", f"a step raised {summarise(error)}", where=scene.where)]
        self.reporter.annotate(error, findings)
        return error

    def diagnose(self, error: Exception) -> tuple[Scene, list[Finding]]:
        scene = crash.scene_of(self.trainer, error, self.history.held)
        if isinstance(error, LightningSafeError):
            return scene, list(error.findings)
        return scene, self.reporter.wanted(crash.causes(self.trainer, scene, self.history.held))

    def _warm_up(self, device: torch.device, convolution: bool) -> None:
        dtypes = dict.fromkeys([torch.float32, crash.compute_dtype(self.trainer)])
        if fault := warmup.first_fault(device, dtypes, convolution):
            findings = warmup.explain(fault, device)
            if fault.falls_back:
                self.reporter.warn(*findings)
            elif self.reporter.wants(findings[0].id):
                self.reporter.stop(*findings)
