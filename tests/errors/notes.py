"""Gets the note that a failed run leaves on its error."""

import inspect
from pathlib import Path

import pytest
import pytorch_lightning as pl

from tests.support.models import QUIET, notes, one_cpu


def note_on(model, data, stage="fit", **flags):
    """Our note, after checking that the error itself is the one that stock Lightning raises.

    A model or a loader that a failed run spoils is given as a function that makes it.
    """
    errors = []
    for trainer in one_cpu(**flags), pl.Trainer(**QUIET, accelerator="cpu", **flags):
        parts = [part() if inspect.isfunction(part) or inspect.isclass(part) else part for part in (model, data)]
        with pytest.raises(Exception) as raised:
            getattr(trainer, stage)(*parts)
        errors.append(raised.value)
    assert (type(errors[0]), errors[0].args) == (type(errors[1]), errors[1].args)
    return notes(errors[0])


def line_of(marker, file):
    """The file and the number of the line that ends in this comment."""
    [number] = [n for n, line in enumerate(Path(file).read_text().splitlines(), 1) if line.endswith(f"# {marker}")]
    return f"{file}:{number}"
