"""What makes a Trainer safe: it stays on the Trainer, is pickled with it, and starts a host for each run."""

import functools
import os
import sys
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints.resume.exchange import LastRun
from lightning_safe.core.frames import hide_our_frames
from lightning_safe.core.loader_internals import dying_workers
from lightning_safe.core.options import Options
from lightning_safe.core.reporting import Reporter
from lightning_safe.findings import ArgumentError, Finding, LightningSafeError
from lightning_safe.host import internals
from lightning_safe.host.events import Host
from lightning_safe.loop.internals import stepping_aside
from lightning_safe.plugins import mixed_packages, xla
from lightning_safe.plugins.builtin import enabled
from lightning_safe.records import crashes
from lightning_safe.records.journal import Journal, Report
from lightning_safe.timing.record_run import RecordRun


class Guard:
    # The file that ckpt_path="last" has fallen back to for the coming run, and why.
    fallback: tuple[str, Finding] | None = None
    last_run: LastRun | None = None
    # For the coming fit, a digest of the command, and whether the script has passed ckpt_path="last".
    call = "", False

    def __init__(self, trainer: Trainer, options: Options, journal: Journal) -> None:
        self.trainer = trainer
        self.options = options
        self.journal = journal

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the findings. Only a rank that is being spawned is told where to send its own."""
        return vars(self) | {"journal": self.journal.parent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads a pickle. Those of 66bbf58 have ``ignore`` in place of the options."""
        self.trainer = state["trainer"]
        self.options = state.get("options") or Options(ignore=state["ignore"])
        self.call, parent = state.get("call", self.call), state.get("journal")
        self.journal = Journal(records=False, parent=parent if parent and os.path.exists(parent[1] or "") else None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with stepping_aside(self.trainer.world_size > 1):
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer = self.trainer
        if internals.is_in_run(trainer):  # A run inside a run is watched as part of it.
            return internals.unguarded_run(trainer)(*args, **kwargs)
        self.journal.begin(records=self.options.is_enabled(RecordRun.name) and internals.is_leader(trainer))
        crashes.announce()
        host, failed = Host(trainer, enabled(self.options), kwargs), True
        try:
            with host.report.optional("the comparison of Lightning's packages"):
                host.report.warn_from_leader(*mixed_packages.unrecognised_checkpoints(trainer, host.package))
            xla.patch_run(trainer, host.patches, host.report)
            host.attach()
            if getattr(trainer.strategy, "has_old_default", False):
                host.patches.before(
                    trainer.strategy, "setup", functools.partial(_fit_old_default, host.report, trainer)
                )
            try:
                results = internals.unguarded_run(trainer)(*args, **kwargs)
            except (ConnectionError, EOFError) as error:
                dying_workers(error)  # torch's SIGCHLD handler raises at a worker's end, which must not be further on.
                raise
            host.checks.emit("on_success")
            failed = False
        except Exception as error:
            cause = host.handle(error)
            for finding in cause.findings if isinstance(cause, LightningSafeError) else ():
                self.journal.keep(finding, "")
            hide_our_frames(error)  # Here too, since a worker's error reaches its parent as text.
            if cause is error:
                raise
            raise cause.with_traceback(error.__traceback__) from None
        finally:
            crashes.note_error(sys.exception() if failed else None)
            host.close(failed)
        return results


def report(trainer: Trainer) -> Report:
    """Returns the findings of a Trainer's runs so far, and the record of its job."""
    if not isinstance(guard := internals.guard_of(trainer), Guard):
        message = f"report() was given a {type(trainer).__name__} that lightning-safe does not watch."
        raise ArgumentError(Finding("invalid-argument", message, fix="pass a SafeTrainer, or one with a safe plugin."))
    return guard.journal.report()


def _fit_old_default(report: Reporter, trainer: Any) -> None:
    with report.optional("the search for activation checkpointing"):
        trainer.strategy.fit_old_default_to_model()
