"""Keeps Lightning's clean-up after an error from replacing that error."""

import functools
import logging
import signal
import threading
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.core.patches import Patches
from lightning_safe.core.private import Private
from lightning_safe.core.signatures import Role, recognise, text_of
from lightning_safe.distributed.hang_findings import NCCL_ABORTED
from lightning_safe.host import internals
from lightning_safe.host.run import TrainerRun

log = logging.getLogger("lightning_safe")
NAMES = (
    Private(".trainer.trainer", f"{internals.TEARDOWN} _signal_connector"),
    Private(".trainer.connectors.signal_connector", "_original_handlers"),
)


def quiet_sigterm(trainer: Trainer) -> None:
    """Takes Lightning's SIGTERM handler off after a failure.

    A launcher answers one rank's failure with SIGTERM for all, and that handler starts a collective. That would hang or
    raise in the middle of our report. The user's own handler still runs.
    """
    handler = internals.sigterm_handler_before_run(trainer)
    if handler is not None and threading.current_thread() is threading.main_thread():
        own = handler if callable(handler) else lambda *_: None
        # Installed as it is, the one that a forked rank inherits from our launcher ends the process. Rank 0 must stay
        # for a moment, with the store.
        signal.signal(signal.SIGTERM, own if trainer.global_rank else functools.partial(own))


def keep_first_error(run: TrainerRun) -> None:
    """Keeps errors in Lightning's clean-up from replacing the first one.

    Lightning next calls ``on_exception``, which may save a checkpoint, and then moves the model to the CPU. Both fail
    on a dead context or without the other ranks. These hooks come off at that teardown, or when an error keeps
    Lightning from reaching it.
    """
    trainer, patches = run.trainer, Patches()
    # A worker of the process launcher ends without a clean-up.
    if (run.device.type == "cpu" and run.world_size == 1) or internals.has_process_launcher(trainer):
        return

    def on_exception(proceed: Callable[..., None], *args: Any) -> None:
        try:
            proceed(*args)
        except BaseException as error:
            if not _is_a_consequence(error):  # It is the user's code, so an error of its own still arrives.
                patches.remove()
                raise
            log.debug("The clean-up failed on what the first error had broken.", exc_info=True)

    def teardown(proceed: Callable[[], None]) -> None:
        patches.remove()
        try:
            proceed()
        except RuntimeError:  # Whatever its text: a device that has failed once fails again in many ways.
            log.debug("The teardown after an error failed too.", exc_info=True)
        if run.group is not None:
            run.group.unwinding = False
        internals.restore_signal_handlers(trainer)  # The teardown's last act, which it may not have reached.

    patches.around(trainer, internals.TEARDOWN, teardown)
    for owner in filter(None, [*trainer.callbacks, trainer.datamodule]):  # type: ignore[attr-defined]
        patches.around(owner, "on_exception", on_exception)


def _is_a_consequence(error: BaseException) -> bool:
    known = recognise(text_of(error)) if isinstance(error, RuntimeError) else []
    return NCCL_ABORTED in str(error) or any(signature.on_gpu or signature.role is Role.ECHO for signature in known)
