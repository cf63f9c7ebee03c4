"""A script whose loaders' workers come from a fork server, as they do by default from Python 3.14 on."""

import multiprocessing
import os
import random
import signal
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from tests.support.models import findings_warned, notes
from tests.support.resumable import Noisy, assert_continues, fit, resumes_exactly, shuffled, stream

GENERATOR = random.Random(0)


class DrawsSometimes(Noisy):
    def __getitem__(self, index):
        return self.x[index] + (GENERATOR.random() if index in (40, 41, 72) else 0), self.y[index], index


class Corrupt(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index + 0 // (index - 9))


def a_shuffled_dataset():
    resumes_exactly([4, 6], data=lambda: shuffled(num_workers=2), max_epochs=2)


def a_stream():
    resumes_exactly([6], data=lambda: stream(num_workers=1), max_epochs=2)


def a_generator_of_the_scripts_own():
    resumes_exactly([14], data=lambda: DataLoader(DrawsSometimes(80), 4, num_workers=1), max_epochs=1)


def a_sample_that_fails():
    with pytest.raises(ZeroDivisionError) as raised:
        fit(True, lambda: DataLoader(Corrupt(), 4, num_workers=1))
    assert "[sample-failed]" in notes(raised.value) and "9" in notes(raised.value).splitlines()[0]


def a_signal_to_all():
    def send(trainer, _, batch, batch_idx):
        if batch_idx == 0:
            os.killpg(0, signal.SIGTERM)

    options = dict(data=lambda: shuffled(64, num_workers=1), accumulate_grad_batches=8, max_epochs=1)
    whole = fit(False, **options)
    with findings_warned(), pytest.raises(SIGTERMException):
        fit(True, callbacks=[LambdaCallback(on_train_batch_start=send), ModelCheckpoint("stopped")], **options)
    [path] = Path("stopped").iterdir()
    assert_continues(rest := fit(True, path=path, callbacks=[ModelCheckpoint("stopped")], **options), whole)
    assert len(rest.steps) == 8


if __name__ == "__main__":
    if multiprocessing.get_all_start_methods()[0] != "forkserver":
        multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["tests.support.resumable"])  # Each worker would import torch otherwise.
    for case in a_shuffled_dataset, a_stream, a_generator_of_the_scripts_own, a_sample_that_fails, a_signal_to_all:
        os.mkdir(case.__name__), os.chdir(case.__name__)
        case()
