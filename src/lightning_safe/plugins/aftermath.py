"""Keeps Lightning's clean-up after an error from replacing that error."""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_safe import scoped
from lightning_safe.diagnosis.signatures import Role, recognise, text_of
from lightning_safe.plugins import internals

log = logging.getLogger("lightning_safe")


def shield_from_clean_up(trainer: Any) -> None:
    """Lightning next calls ``on_exception``, which may save a checkpoint, and then moves the model to the CPU.

    Both fail on a dead context or without the other ranks.
    """
    shields = ExitStack()
    for callback in trainer.callbacks:
        tolerant = functools.partial(_unless_a_consequence, callback.on_exception)
        shields.enter_context(scoped.attribute(callback, "on_exception", tolerant))

    def teardown(proceed: Callable[[], None]) -> None:
        shields.close()
        try:
            proceed()
        except RuntimeError:  # Whatever its text: a device that has failed once fails again in many ways.
            log.debug("The teardown after an error failed too.", exc_info=True)
        internals.restore_signal_handlers(trainer)  # The teardown's last act, which it may not have reached.

    internals.replace_next_teardown(trainer, teardown)


def _unless_a_consequence(hook: Callable[..., None], *args: Any) -> None:
    """A callback is the user's code, so an error of its own still arrives."""
    try:
        hook(*args)
    except RuntimeError as error:
        if not any(signature.on_gpu or signature.role is Role.ECHO for signature in recognise(text_of(error))):
            raise
        log.debug("A callback failed on what the first error had broken.", exc_info=True)
