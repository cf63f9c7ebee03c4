"""Pays once, in a fork server, for the imports and caches that every run would otherwise pay for."""

import contextlib
import gc
import io
import logging
import tempfile
import warnings

import pytorch_lightning as pl
import torchdata.stateful_dataloader  # noqa: F401

from tests.generated import journal, one_run  # noqa: F401
from tests.generated.kinds import KINDS
from tests.generated.script import Script


def fit_on_stock():
    """Uses Lightning's own Trainer and sets no seed, so a forked run starts as a new process does."""
    script = Script()
    for name in "map-style", "given-to-fit", "validation", "metric-of-tensors", "adam":
        KINDS[name].apply(script)
    script.fit(*script.build(pl.Trainer))
    journal.steps.clear()
    journal.calls.clear()


logging.disable()
with (
    tempfile.TemporaryDirectory() as folder,
    contextlib.chdir(folder),
    contextlib.redirect_stdout(io.StringIO()),
    warnings.catch_warnings(action="ignore"),
):
    fit_on_stock()
logging.disable(logging.NOTSET)
# A collection in a forked process would touch, and so copy, every page of these objects.
gc.collect()
gc.freeze()
