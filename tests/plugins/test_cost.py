"""What we add to a quiet step and to a traceback. Calls are counted, since a clock would be noise."""

import collections
import itertools
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch

import lightning_safe
from tests.support.models import QUIET, AllStages, Net, loader, rows

pytestmark = pytest.mark.compat
OURS = str(Path(lightning_safe.__file__).parent)


def calls_in_a_quiet_step(trainer_class):
    """Python's calls from one step to the next, by file. No check has anything due at this count."""
    calls = collections.Counter()

    def count(frame, event, _):
        calls[frame.f_code.co_filename] += event == "call"

    class Model(Net):
        def training_step(self, batch, batch_idx):
            sys.setprofile(count if batch_idx == 100 else None)
            return self.loss(batch)

    trainer_class(**QUIET | {"max_epochs": 1}, accelerator="cpu").fit(Model(), loader(*rows(110), batch_size=1))
    return +calls


def test_a_quiet_step_makes_few_calls_of_ours(cpu):
    """In a process of its own, since a test of 1.x code leaves its descriptors on the Trainer class."""
    stock, safe = cpu.run(lambda: list(map(calls_in_a_quiet_step, [pl.Trainer, lightning_safe.SafeTrainer]))).healthy()
    ours = {file: count for file, count in safe.items() if file.startswith(OURS)}
    assert 0 < sum(ours.values()) <= 100, ours
    assert safe.total() <= stock.total()


def fail(*_):
    raise KeyError("mine")


class Unreadable(torch.utils.data.Dataset):
    __getitem__ = fail

    def __len__(self):
        return 4


@pytest.mark.parametrize(
    "place", ["training_step", "validation_step", "on_train_epoch_start", "on_save_checkpoint", "setup", "dataset"]
)
def test_a_traceback_has_at_most_two_frames_of_ours_and_all_of_the_users(place):
    def frames(trainer_class):
        model = type("Model", (AllStages,), {place: lambda *_, **__: fail()})()
        data = torch.utils.data.DataLoader(Unreadable()) if place == "dataset" else loader()
        with pytest.raises(KeyError) as raised:
            trainer_class(**QUIET | {"enable_checkpointing": True}, accelerator="cpu").fit(model, data, loader())
        return [(frame.filename, frame.lineno) for frame in traceback.extract_tb(raised.tb)]

    stock, safe = frames(pl.Trainer), frames(lightning_safe.SafeTrainer)
    assert [frame for frame in safe if not frame[0].startswith(OURS)] == stock and len(safe) <= len(stock) + 2


def test_an_error_that_we_raise_keeps_the_frame_that_raised_it():
    class Model(Net):
        def loss(self, batch):
            return super().loss(batch) * torch.nan

    with pytest.raises(lightning_safe.LightningSafeError) as raised:
        lightning_safe.SafeTrainer(**QUIET, accelerator="cpu", stop_on="non-finite-loss").fit(Model(), loader())
    ours = [frame.name for frame in traceback.extract_tb(raised.tb) if frame.filename.startswith(OURS)]
    assert ours == ["_warn", "stop"]


def test_an_alarm_at_a_jump_that_has_no_line_number_arrives_as_it_is(cpu):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            for number in itertools.count():
                if number < 0:
                    print(number)

    def program():
        signal.signal(signal.SIGALRM, fail)
        with pytest.raises(KeyError, match="mine"):
            lightning_safe.SafeTrainer(**QUIET, accelerator="cpu").fit(Model(), loader())

    cpu.run(program).healthy()


def test_a_clock_that_the_program_has_mocked_is_read_as_often_as_on_stock():
    def reads(trainer_class):
        with mock.patch("time.monotonic", side_effect=itertools.count().__next__) as clock:
            trainer_class(**QUIET | {"enable_checkpointing": True}, accelerator="cpu").fit(
                AllStages(), loader(), loader()
            )
        return clock.call_count

    assert reads(lightning_safe.SafeTrainer) == reads(pl.Trainer)
