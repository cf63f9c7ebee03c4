"""The same job goes on from its newest valid checkpoint, and no other job does."""

import csv
import importlib
import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, LearningRateFinder, ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader, Subset, random_split

from lightning_safe import ArgumentError, SafeDDPStrategy, SafeTrainer
from lightning_safe.records import files, reader
from tests.support.models import QUIET, Net, loader, one_cpu, weights
from tests.support.programs import wait_for
from tests.support.recovery import attempt, fail, fault, note_of_failure
from tests.support.resumable import Learner, Noisy, assert_continues, fit
from tests.support.versions import BROADCASTS_EVERY_STEP

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")
SHORT = dict(max_epochs=2, validation=None, enable_progress_bar=False)


def steps_of_second(first=(), second=(), between=lambda: None, **both):
    """Fails a run at step 6 of 8, and returns how many steps the next attempt does."""
    note_of_failure(callbacks=fault(), **SHORT | both | dict(first))
    between()
    return len(attempt(**SHORT | both | dict(second))[0].steps)


def with_rate(rate):
    class Model(Learner):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), rate)

    return {"model": Model}


def with_setting(name, value):
    class Model(Learner):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({name: value})

    return {"model": Model}


def fold(first):
    return {"data": lambda: DataLoader(Subset(Noisy(32), list(range(first, first + 16))), 4)}


def with_files(count, order=iter):
    def data():
        (dataset := Noisy()).files = [f"{number}.png" for number in order(range(count))]
        return DataLoader(dataset, 4)

    return {"data": data}


def with_table(first):
    def data():
        (dataset := Noisy()).table = pytest.importorskip("pandas").DataFrame({"row": range(32)})[first::2]
        return DataLoader(dataset, 4)

    return {"data": data}


class Settings:
    def __init__(self, depth):
        self.depth = depth


def today(seconds):
    return time.strftime(f"runs/%Y-%m-%d_%H-%M-{seconds}")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (with_rate(0.1), with_rate(0.2)),
        (with_setting("activation", "relu"), with_setting("activation", "gelu")),
        (with_setting("until", "2020-01-01 12:00"), with_setting("until", "2020-01-02 12:00")),
        (with_setting("scale", 10**0.5), with_setting("scale", 10**1.5)),
        (with_setting("weights", {0: torch.ones(2)}), with_setting("weights", {0: torch.zeros(2)})),
        (fold(0), fold(16)),
        (with_files(40), with_files(41)),
        (with_table(0), with_table(1)),
        (with_setting("config", Settings(1)), with_setting("config", Settings(2))),
        ({"seed": 0}, {"seed": 1}),
        ({}, {"gradient_clip_val": 1.0}),
    ],
)
def test_another_job_starts_from_nothing(first, second):
    assert steps_of_second(first, second, resume=True, ignore="checkpoint-blocked") == 8


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"default_root_dir": "one"}, {"default_root_dir": "other", "logger": False}),
        (with_setting("output", today(10)), with_setting("output", today(20))),
        (with_setting("num_workers", 2), with_setting("num_workers", 8)),
        (fold(0), fold(0)),
        (with_files(40), with_files(40, reversed)),
    ],
)
def test_the_same_job_goes_on(first, second):
    assert steps_of_second(first, second, resume=True) == 2


@pytest.mark.filterwarnings("ignore::lightning_safe.LightningSafeWarning")
def test_a_split_with_no_seed_is_the_same_job():
    torch.seed()
    options = dict(data=lambda: DataLoader(random_split(Noisy(32), [16, 16])[0], 4), seed=None)
    assert steps_of_second(resume=True, **options) == 2


@pytest.mark.parametrize("change", [lambda: sys.argv.append("--fast"), lambda: Path("run.yaml").write_text("size: 2")])
def test_other_arguments_or_another_configuration_start_from_nothing(monkeypatch, change):
    monkeypatch.setattr(sys, "argv", ["train.py", "--config=run.yaml"])
    Path("run.yaml").write_text("size: 1")
    assert steps_of_second(between=change, resume=True) == 8


@pytest.mark.parametrize(
    ("first", "second", "steps"),
    [
        ({}, {}, 8),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_RESTART_COUNT": "1"}, 2),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"}, 8),
        ({"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}, {}, 8),
        ({"TORCHELASTIC_MAX_RESTARTS": "1", "TORCHELASTIC_ERROR_FILE": "a/attempt_0/0"}, {}, 2),
        ({"TORCHELASTIC_MAX_RESTARTS": "1"}, {"TORCHELASTIC_ERROR_FILE": "b/attempt_0/0"}, 8),
    ],
)
def test_unasked_only_a_launchers_restart_goes_on(first, second, steps):
    os.environ.update(first)
    assert steps_of_second(between=lambda: os.environ.update(second)) == steps


class Grows(Learner):
    def on_train_start(self):
        self.register_buffer("late", torch.ones(1))


class Pretrained(Learner):
    def __init__(self):
        super().__init__()
        self.net[0].weight.data += Path("struck").exists()


@pytest.mark.parametrize("model", [Grows, Pretrained])
def test_unasked_a_file_that_would_not_load_or_had_other_first_weights_is_not_taken(model):
    os.environ["SLURM_JOB_ID"] = "7"
    assert steps_of_second(model=model, between=lambda: os.environ.update(SLURM_RESTART_COUNT="1")) == 8


def test_a_requeued_job_skips_its_finished_fit_but_not_the_repeats_of_it():
    os.environ["SLURM_JOB_ID"] = "7"
    attempt(**SHORT)
    os.environ["SLURM_RESTART_COUNT"] = "1"
    assert [len(attempt(**SHORT)[0].steps) for _ in range(2)] == [0, 8]


def test_a_script_that_catches_its_error_and_goes_back_gets_its_own_last_file():
    os.environ["SLURM_JOB_ID"] = "7"
    assert note_of_failure(callbacks=[fault(), ModelCheckpoint("saved", save_last=True)], **SHORT)
    assert len(fit(True, path="last", callbacks=ModelCheckpoint("saved", save_last=True), **SHORT).steps) == 4


def test_the_search_for_a_learning_rate_does_not_undo_the_resume():
    class Model(Learner):
        lr = 0.05

    def run(safe):
        finder = LearningRateFinder(num_training_steps=2, update_attr=False)
        return fit(safe, model=Model, callbacks=[finder, fault()], resume=True, ignore="resume-inexact", **SHORT)

    note_of_failure(run)
    assert len(attempt(run)[0].steps) == 2 + 2


def test_lightning_cli_may_write_the_same_config_again_and_no_other(monkeypatch):
    def run(safe, epochs=1):
        defaults = dict(QUIET, enable_checkpointing=True, accelerator="safe_cpu", max_epochs=epochs)
        cli = LightningCLI(Configured, trainer_defaults=defaults, seed_everything_default=0, run=False, args=[])
        cli.trainer.fit(cli.model, loader())
        return cli.trainer.ckpt_path

    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("LIGHTNING_SAFE_RESUME", "1")
    assert [bool(attempt(run)[0]) for _ in range(2)] == [False, True]
    with pytest.raises(RuntimeError, match="to NOT exist"):
        attempt(run, epochs=2)


class Configured(Net):
    def __init__(self):
        super().__init__()


def test_a_trainer_that_has_guessed_the_other_lightning_package_goes_on():
    importlib.import_module("lightning.pytorch")
    assert steps_of_second(resume=True) == 2


def test_last_takes_an_unfinished_run_and_no_finished_one():
    assert steps_of_second(path="last") == 4
    assert len(attempt(path="last", **SHORT)[0].steps) == 8


@pytest.mark.compat
def test_without_the_record_the_sibling_versions_are_searched_for_a_valid_file(monkeypatch):
    def lose():
        monkeypatch.setenv("LIGHTNING_SAFE_HOME", "new container")
        os.truncate(next(Path().rglob("*failure*")), 1000)

    assert steps_of_second(between=lose, resume=True) == 4


def test_a_file_with_nan_is_passed_over():
    def spoil(trainer, model, *_):
        if trainer.global_step == 6 and not trainer.ckpt_path:
            model.net[0].bias.data[0] = torch.nan

    def callbacks():
        return [LambdaCallback(on_train_batch_end=spoil), ModelCheckpoint(every_n_train_steps=1), fault(step=7)]

    options = dict(SHORT, resume=True, ignore=["non-finite-checkpoint", "non-finite-loss"])
    note_of_failure(callbacks=callbacks(), **options)
    assert "at step 5" in attempt(callbacks=callbacks(), **options)[1]


def test_the_scripts_path_is_where_the_first_attempt_starts():
    fit(False, callbacks=ModelCheckpoint("start", "{step}", every_n_train_steps=1, save_top_k=-1), **SHORT)
    assert steps_of_second(path="start/step=2.ckpt", resume=True) == 2
    assert len(attempt(path="start/step=3.ckpt", resume=True, **SHORT)[0].steps) == 5


def test_folds_that_look_alike_keep_their_places_and_the_random_state():
    def folds(safe, **options):
        pl.seed_everything(0)
        faults = [[], [fault()] if safe else [], []]
        return [fit(safe, seed=None, callbacks=callbacks, **SHORT, **options) for callbacks in faults]

    note_of_failure(folds, resume=True)
    again, whole = attempt(folds, resume=True)[0], folds(False)
    assert [len(model.steps) for model in again] == [0, 2, 8] and list(map(weights, again)) == list(map(weights, whole))


class Averages(Learner):
    def on_train_end(self):
        if Path("fails").exists():
            Path("fails").unlink()
            fail()
        self.net[0].bias.data /= 2


@pytest.mark.parametrize(
    "options",
    [
        lambda: {
            "callbacks": [EarlyStopping("val_loss", 100, 1), ModelCheckpoint(monitor="val_loss")],
            "max_epochs": 5,
        },
        lambda: {"callbacks": ModelCheckpoint(save_weights_only=True), "max_steps": 6},
        lambda: {"model": Averages},
    ],
)
def test_a_finished_fit_returns_at_once_with_its_final_weights(options):
    whole, _ = attempt(resume=True, **options())
    again, said = attempt(resume=True, **options())
    assert not again.steps and weights(again) == weights(whole) and "had finished" in said


def test_a_fit_that_failed_in_its_last_hook_runs_that_again():
    Path("fails").touch()
    note_of_failure(model=Averages, resume=True)
    assert weights(attempt(model=Averages, resume=True)[0]) == weights(fit(False, model=Averages))


@pytest.mark.compat
def test_the_best_checkpoint_and_the_logged_history_last():
    def options(folder):
        saver = ModelCheckpoint(folder, monitor="epoch")
        return dict(
            callbacks=[fault(), saver], logger=CSVLogger(".", version="fixed"), log_every_n_steps=1, resume=True
        )

    note_of_failure(**options("first"))
    rest, _ = attempt(**(second := options("second")))
    assert_continues(rest, fit(False))
    assert second["callbacks"][1].best_model_path.endswith("first/epoch=0-step=4.ckpt")
    with open("lightning_logs/fixed/metrics.csv") as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["loss_step"]] == list(range(12))


class SavesAPath(Learner):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["data"] = Path("data")


def test_the_classes_of_the_scripts_own_hyperparameters_are_allowed_for_that_load():
    assert steps_of_second(resume=True, ignore="checkpoint-blocked", **with_setting("data", Path("data"))) == 2
    assert not any("Path" in str(allowed) for allowed in torch.serialization.get_safe_globals())


def test_after_a_finished_fit_the_script_finds_its_files_and_what_on_train_start_sets():
    class Model(Learner):
        def on_train_start(self):
            self.has_started = True

    first, again = (ModelCheckpoint(save_last=True) for _ in range(2))
    attempt(model=Model, callbacks=first, resume=True, **SHORT)
    model, _ = attempt(model=Model, callbacks=again, resume=True, **SHORT)
    assert model.has_started and not model.steps and again.dirpath == first.dirpath


def test_another_job_in_the_same_log_folder_replaces_the_log_as_on_stock():
    for seed in 0, 1:
        attempt(logger=CSVLogger(".", version="fixed"), log_every_n_steps=1, resume=True, seed=seed, **SHORT)
    with open("lightning_logs/fixed/metrics.csv") as file:
        assert sum(bool(row["loss_step"]) for row in csv.DictReader(file)) == 8


def test_a_file_that_weights_only_refuses_does_not_fail_a_job_that_has_not_asked():
    os.environ.update(SLURM_JOB_ID="7", LIGHTNING_SAFE_IGNORE="checkpoint-blocked")
    requeue = lambda: os.environ.update(SLURM_RESTART_COUNT="1")  # noqa: E731
    assert steps_of_second(between=requeue, model=SavesAPath) == 8
    del os.environ["LIGHTNING_SAFE_IGNORE"]


def test_a_copy_that_is_running_is_not_joined(cpu):
    def hold(trainer, *_):
        if trainer.global_step == 6 and not Path("held").exists():
            Path("held").touch()
            assert wait_for(Path("done").exists)

    def program():
        return len(fit(True, resume=True, callbacks=LambdaCallback(on_train_batch_start=hold), **SHORT).steps)

    (first := threading.Thread(target=cpu.run, args=[program])).start()
    assert wait_for(Path("held").exists)
    second = cpu.run(program)
    Path("done").touch()
    first.join()
    assert second.healthy() == 8 and "still running" in second.output


def test_a_job_on_another_machine_is_alive_only_if_its_heartbeat_comes(monkeypatch):
    monkeypatch.setenv("LIGHTNING_SAFE_HOME", ".")
    path = files.create(command=[], folders=[], versions={}, host="elsewhere", pid=1, started=time.time() - 60)
    os.utime(path, (0, time.time() - 30))
    assert not reader.is_alive(path)
    os.utime(path, (0, time.time() - 1))
    monkeypatch.setattr(reader, "sleep", lambda _: files.append(path, "heartbeat"))
    assert reader.is_alive(path)


def test_under_hydra_the_folder_changes_and_the_job_goes_on(cpu):
    pytest.importorskip("hydra")

    def program(*overrides):
        def main(config):
            model = fit(True, resume=True, callbacks=LambdaCallback(on_after_backward=strike), **SHORT)
            Path(root, "result").write_text(json.dumps([len(model.steps), os.getcwd()]))

        def strike(trainer, _):
            if trainer.global_step == 6 and not trainer.ckpt_path:
                fail()

        root, folder = os.getcwd(), "hydra.run.dir=outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}"
        sys.argv[:] = ["train.py", "hydra.job.chdir=True", folder, *overrides]
        importlib.import_module("hydra").main(config_path=None, version_base=None)(main)()

    assert cpu.run(program).code == 1 == cpu.run(lambda: program("+rate=2")).code
    cpu.run(program).healthy()
    assert json.loads(Path("result").read_text())[0] == 2 and len(list(Path("outputs").glob("*/*"))) == 3


@pytest.mark.skipif(not BROADCASTS_EVERY_STEP, reason="older Lightning has no ModelParallelStrategy on the CPU")
def test_a_sharded_run_saves_nothing_at_the_failure_and_goes_on_from_its_newest_folder(cpu):
    class Sharded(Net):
        def configure_model(self):
            shard = importlib.import_module("torch.distributed.fsdp").fully_shard
            shard(self.net, mesh=self.device_mesh["data_parallel"])

    def program():
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        ends = LambdaCallback(
            on_train_batch_end=lambda trainer, *_: trainer.global_step == 6 and not trainer.ckpt_path and fail()
        )
        trainer = one_cpu(devices=2, strategy=strategy, enable_checkpointing=True, callbacks=ends, resume=True)
        trainer.fit(Sharded(), loader())
        return Path(trainer.ckpt_path).name

    assert "sharded" in cpu.run_ranks(program)[0].findings("save-on-failure")[0]
    assert cpu.run_ranks(program)[0].healthy() == "epoch=0-step=4.ckpt"


def test_resume_takes_no_path():
    assert SafeDDPStrategy(resume=True).safe_options.resumes()
    with pytest.raises(ArgumentError, match="ckpt_path"):
        SafeTrainer(resume="last.ckpt")
