"""Programs that fail once, and what stands for starting them again."""

import contextlib
import io
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import LambdaCallback

from lightning_safe.checkpoints.recovery import attempt as attempts
from tests.support.models import rank
from tests.support.resumable import fit

TEXT = "the share is not mounted"


def fail(*_, **__):
    raise OSError(TEXT)


def fault(hook="on_after_backward", step=6, on_rank=0, strike=fail):
    """A callback that strikes once in a folder, however often the program is run there."""

    def maybe(trainer, *_, **__):
        if (trainer.global_step, rank()) == (step, on_rank) and not (
            trainer.sanity_checking or Path("struck").exists()
        ):
            Path("struck").touch()
            strike()

    return LambdaCallback(**{hook: maybe})


def attempt(run=fit, **options):
    """Runs a fit as the first of a new process, which it tells by counting. Returns the result, and our lines."""
    attempts._fits.clear()
    with contextlib.redirect_stderr(printed := io.StringIO()):
        result = run(True, **options)
    return result, "\n".join(line for line in printed.getvalue().splitlines() if line.startswith("lightning-safe"))


def note_of_failure(run=fit, **options):
    """Runs a fit that must end with its own error. Returns what `save-on-failure` has added to that."""
    with pytest.raises(OSError) as raised:
        attempt(run, **options)
    assert raised.value.args == (TEXT,)
    return "".join(note for note in getattr(raised.value, "__notes__", ()) if "[save-on-failure]" in note)


def failure_files():
    return sorted(path.name for path in Path().rglob("*failure*"))
