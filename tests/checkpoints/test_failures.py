"""After an error or the death of a rank, the last whole step is saved, unless it cannot be trusted."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader

from lightning_safe.checkpoints.recovery import save_on_failure
from lightning_safe.checkpoints.resume import stored
from lightning_safe.core import torch_internals
from lightning_safe.distributed import flight_recorder, timeouts
from lightning_safe.distributed.store import Peers
from tests.support import cuda_standin
from tests.support.models import Net, loader, one_gpu, rank, weights
from tests.support.nccl import on_nccl
from tests.support.programs import wait_until_printed
from tests.support.recovery import TEXT, attempt, fail, failure_files, fault, note_of_failure
from tests.support.resumable import Learner, Noisy, assert_continues, fit, stateful, stream
from tests.support.spies import impatient, say, spy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")
TWO_RANKS = dict(devices=2, strategy="ddp", max_epochs=4)


def unsaved():
    return ModelCheckpoint(every_n_epochs=100)


@pytest.mark.compat
@pytest.mark.parametrize(
    ("hook", "step", "options"),
    [
        ("on_after_backward", 6, {}),
        ("on_train_batch_start", 4, {}),
        ("on_before_optimizer_step", 3, {"accumulate_grad_batches": 2}),
        ("on_before_backward", 6, {"data": stream}),
        ("on_validation_batch_end", 4, {}),
        ("on_train_epoch_end", 8, {}),
        ("on_train_epoch_start", 8, {}),
    ],
)
def test_the_same_command_ends_with_the_uninterrupted_weights_and_metrics(hook, step, options):
    whole = fit(False, **options)
    options = dict(options, resume=True)
    note = note_of_failure(callbacks=[fault(hook, step), unsaved()], **options)
    assert f"last-failure-{step}.ckpt" in note and failure_files() == [f"last-failure-{step}.ckpt"]
    rest, said = attempt(callbacks=[fault(hook, step), unsaved()], **options)
    assert_continues(rest, whole)
    assert len(rest.steps) == 12 - step * options.get("accumulate_grad_batches", 1)
    assert "\n" not in said and f"step {step}" in said and not failure_files()


def test_a_loader_fails():
    class Unreadable(Noisy):
        def __getitem__(self, index):
            if self.loaded == 22 and not Path("struck").exists():
                Path("struck").touch()
                fail()
            return super().__getitem__(index)

    options = dict(data=lambda: DataLoader(Unreadable(), 4, shuffle=True), resume=True)
    assert "last-failure-5" in note_of_failure(**options)
    assert_continues(attempt(**options)[0], fit(False))


def test_the_model_is_left_as_on_stock_and_stock_loads_the_file():
    def after_error(safe, **options):
        models = []
        Path("struck").unlink(missing_ok=True)
        with pytest.raises(OSError, match=TEXT):
            fit(safe, model=lambda: models.append(Learner()) or models[0], callbacks=fault(), **options)
        progress = models[0].trainer.fit_loop.epoch_loop.batch_progress.state_dict()
        return weights(models[0]), models[0].accuracy.tp.tolist(), progress, torch.rand(1).item()

    assert after_error(False) == after_error(True, resume=True)
    assert len(fit(False, path=next(Path().rglob("*failure*"))).steps) == 6


def test_without_a_restart_to_come_only_over_a_minute_of_work_is_saved(monkeypatch):
    assert not note_of_failure(callbacks=fault()) and not failure_files()
    Path("struck").unlink()
    monkeypatch.setattr(save_on_failure, "WORTH_SECONDS", 1e-9)
    assert "last-failure-6" in note_of_failure(callbacks=fault())


def test_a_minute_that_runs_out_after_the_last_mark_saves_nothing(monkeypatch):
    def strike():
        monkeypatch.setattr(save_on_failure, "monotonic", lambda: time.monotonic() + 61)
        fail()

    assert not note_of_failure(callbacks=fault("on_validation_batch_end", 4, 0, strike)) and not failure_files()


def test_a_best_checkpoint_whose_write_fails_is_written_after_the_resume():
    class FailsOnce(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["global_step"] == 4 and not Path("struck").exists():
                Path("struck").touch()
                fail()
            super().save_checkpoint(checkpoint, path)

    note_of_failure(plugins=FailsOnce(), callbacks=ModelCheckpoint("saved", monitor="epoch"), resume=True)
    attempt(callbacks=(saver := ModelCheckpoint("saved", monitor="epoch")), resume=True)
    assert torch.load(saver.best_model_path)["global_step"] == 4


def test_a_buffer_that_cannot_be_copied_does_no_harm():
    class Model(Learner):
        def on_train_start(self):
            self.register_buffer(
                "quantized",
                torch.quantize_per_channel(
                    torch.ones(2, 2), torch.ones(2), torch.zeros(2, dtype=torch.int), 0, torch.qint8
                ),
            )

        def on_train_batch_start(self, *_):
            self.spare.untyped_storage().resize_(16)

        def on_train_batch_end(self, *_):
            self.spare.untyped_storage().resize_(16 * self.trainer.is_last_batch)

    def model():
        (made := Model()).register_buffer("spare", torch.ones(4))
        return made

    assert len(attempt(model=model, resume=True, max_epochs=1)[0].steps) == 4


def test_a_step_that_a_checkpoint_has_is_not_saved_again():
    assert "epoch=0-step=4.ckpt" in note_of_failure(callbacks=fault(step=4), resume=True) and not failure_files()


class HalfUpdates(Learner):
    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        if self.global_step == 6:
            fail()


class Perturbs(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch[:2]))
        if self.global_step == 6:
            self.net.weight.data += 1
            fail()
        self.optimizers().step()


class PerturbsInAHook(Learner):
    def on_after_backward(self):
        if self.global_step == 6:
            self.net[0].weight.data = self.net[0].weight.data + 1
            fail()


class Diverges(Learner):
    def on_train_batch_end(self, *_):
        if self.global_step == 6:
            self.net[0].weight.data[0] = torch.nan
            fail()


class SwapsWeights(Learner):
    def on_validation_start(self):
        if self.global_step == 8:
            self.net[0].bias.data += 1
            fail()


@pytest.mark.parametrize(
    ("model", "why"),
    [
        *((model, "half updated") for model in (HalfUpdates, Perturbs, PerturbsInAHook, SwapsWeights)),
        (Diverges, "finite"),
    ],
)
def test_weights_that_cannot_be_trusted_are_not_saved(model, why):
    note = note_of_failure(model=model, resume=True)
    assert why in note and "epoch=0-step=4.ckpt" in note and not failure_files()


def test_a_pruned_trial_and_the_tuner_save_nothing():
    class TrialPruned(OSError):
        pass

    def prune():
        raise TrialPruned(TEXT)

    def tune(safe):
        (model := Net()).lr = 0.1
        model.on_after_backward = lambda: model.global_step == 6 and fail()
        trainer = pl.Trainer(accelerator="safe_cpu", max_epochs=2)
        pl.tuner.Tuner(trainer).lr_find(model, loader())

    assert not note_of_failure(callbacks=fault(strike=prune), resume=True)
    os.environ["SLURM_JOB_ID"] = "7"
    assert not note_of_failure(tune) and not failure_files()


def test_a_save_that_hangs_is_given_up(monkeypatch):
    released = threading.Event()

    class Model(Learner):
        def on_save_checkpoint(self, checkpoint):
            released.wait(60 * (self.global_step == 6))

    monkeypatch.setattr(timeouts, "SAVE", 0.5)
    assert "took over" in note_of_failure(model=Model, callbacks=fault(), resume=True)
    released.set()


class LargeAverage(Learner):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(20_000))
        self.register_buffer("constant", torch.zeros(20_000))

    def on_before_backward(self, loss):
        self.average.data += loss.detach()


@pytest.mark.parametrize(
    ("hook", "options", "words"),
    [
        ("on_after_backward", {"model": LargeAverage}, "may have changed average, which"),
        ("on_after_backward", {"data": lambda: stateful(Noisy)}, "the batches of the step that failed are left out"),
        ("on_train_batch_end", {}, "the error came in on_train_batch_end"),
    ],
)
def test_what_could_not_be_kept_is_named(hook, options, words):
    note_of_failure(callbacks=fault(hook), resume=True, **options)
    with pytest.warns(UserWarning, match=words):
        rest, _ = attempt(callbacks=fault(hook), resume=True, **options)
    assert len(rest.epochs) == 2 and rest.steps[-1][3] < 0.05


def test_an_epochs_hook_that_keeps_saved_state_is_named():
    class Model(Learner):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["epochs"] = len(self.epochs)

    note_of_failure(model=Model, callbacks=fault("on_train_epoch_end", 8), resume=True)
    with pytest.warns(UserWarning, match="Model.on_train_epoch_end may have changed saved state"):
        attempt(model=Model, resume=True)


def twice_on_ranks(cpu, make_fault, **options):
    """Returns rank 0's outcome of each attempt. The second has the steps that it did, and whether it was exact."""

    def program():
        impatient()
        timeouts.NEWS, timeouts.LINGER = 0.5, 0.6  # Both run out for a rank that was killed.
        rest = fit(True, callbacks=make_fault(), resume=True, **TWO_RANKS, **options)
        return len(rest.steps), weights(rest) == weights(fit(False, **TWO_RANKS, **options))

    return [cpu.run_ranks(program) for _ in range(2)]


@pytest.mark.parametrize(("hook", "step"), [("on_before_backward", 3), ("on_validation_start", 4)])
def test_an_error_on_rank_1(cpu, hook, step):
    first, second = twice_on_ranks(cpu, lambda: fault(hook, step, on_rank=1))
    assert f"last-failure-{step}" in first[0].findings("save-on-failure")[0] and TEXT in first[0].output, first[0]
    assert [outcome.healthy() for outcome in second] == [(8 - step, True)] * 2


class NoStatistics(Learner):
    def __init__(self):
        super().__init__()
        del self.net[2]


@pytest.mark.parametrize(("killed", "hook", "step"), [(0, "on_before_backward", 3), (1, "on_validation_start", 4)])
def test_the_survivor_of_a_kill_saves(cpu, killed, hook, step):
    """In a validation the survivor waits in the store, where no collective tells it of the death."""

    def make_fault():
        return fault(hook, step, killed, lambda: os.kill(os.getpid(), signal.SIGKILL))

    first, second = twice_on_ranks(cpu, make_fault, model=NoStatistics)
    assert f"last-failure-{step}" in first[0].finding("save-on-failure"), first[0]
    assert f"of rank {killed} were lost" in second[0].warned_with("resume-inexact") and second[0].value == (
        8 - step,
        True,
    )


def test_a_rank_that_goes_on_validating_gives_its_state_from_there(cpu):
    class Model(NoStatistics):
        def on_validation_batch_start(self, *_):
            if self.global_step == 2 and not rank():
                wait_until_printed("rank 1 has told")

    def program():
        timeouts.IDLE = 60
        spy(Peers, "end", lambda *_: say("rank 1 has told"))
        fit(True, model=Model, callbacks=fault("on_validation_start", 2, 1), resume=True, **TWO_RANKS)

    cpu.run_ranks(program)
    entry = torch.load(next(Path().rglob("*failure*")))["lightning_safe"]
    assert [stored.state_of(entry, rank)["notes"] for rank in (0, 1)] == [[], []]


def test_a_hook_that_needs_the_other_ranks_fails_the_save_and_starts_no_collective(cpu):
    class Model(Learner):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["sum"] = self.all_gather(torch.ones(1)).sum()

    first, second = twice_on_ranks(cpu, lambda: fault("on_before_backward", 3, on_rank=1), model=Model)
    assert "needs the other ranks" in first[0].findings("save-on-failure")[0], first[0]
    assert second[0].healthy() == (6, True)


class NoKernels(Net):
    def backward(self, loss):
        """The stand-in's kernels compute nothing."""


def test_a_dead_gpu_saves_nothing(standin):
    def program():
        def strike():
            cuda_standin.kill_context()
            fail()

        os.environ["SLURM_JOB_ID"] = "7"
        one_gpu(enable_checkpointing=True, callbacks=fault("on_before_backward", 3, 0, strike)).fit(
            NoKernels(), loader()
        )

    outcome = standin.run(program)
    assert "the save failed" in outcome.finding("save-on-failure") and TEXT in outcome.output and not failure_files()


def test_a_rank_whose_nccl_was_aborted_does_not_save(standin_nccl):
    class Model(NoKernels):
        def on_train_batch_start(self, *_):
            if self.global_step == 2 and not rank():
                torch.distributed.all_reduce(torch.empty(3, device="cuda"))
                torch.cuda.synchronize()
            elif self.global_step == 2:
                torch.distributed.broadcast(torch.empty(5, device="cuda"), 0)
                torch.cuda.synchronize()

    def program():
        impatient()
        on_nccl({"resume": True}, enable_checkpointing=True).fit(Model(), loader())

    outcome = standin_nccl.run_ranks(program)[0]
    assert "NCCL was aborted" in outcome.findings("save-on-failure")[0] and not failure_files(), outcome


def test_a_long_wait_in_the_store_does_not_take_a_living_rank_for_dead(cpu):
    class Model(NoStatistics):
        def on_validation_batch_end(self, *_):
            if rank() and self.global_step == 2:
                wait_until_printed("rank 0 has asked gloo")

    def program():
        impatient()
        spy(torch_internals, "not_counted", lambda _: say(f"rank {rank()} has asked gloo"))
        fit(True, model=Model, **TWO_RANKS | {"max_epochs": 2})
        return flight_recorder.operations_started()

    assert len({outcome.healthy() for outcome in cpu.run_ranks(program)}) == 1
