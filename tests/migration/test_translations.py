"""Calls written for Lightning 1.x, on real Trainers."""

import argparse
import json
import pickle
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, ModelSummary, TQDMProgressBar
from pytorch_lightning.plugins import DoublePrecision
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.tuner import Tuner

from lightning_safe import ArgumentError, SafeDDPStrategy, SafeTrainer
from lightning_safe.migration.command_line import OPTIONS
from tests.support.models import QUIET, AllStages, Net, findings_warned, loader, one_cpu, rows, weights, with_value

pytestmark = pytest.mark.compat

# Read from the signature of Trainer.__init__ in the last release of each version.
DEFAULTS = json.loads((Path(__file__).parents[1] / "fixtures/trainer-defaults.json").read_text())


def old(**flags):
    return one_cpu(ignore="legacy-argument", **flags)


@pytest.mark.parametrize("version", DEFAULTS)
def test_each_versions_defaults_train_with_one_short_warning(version):
    with findings_warned() as said:
        trainer = SafeTrainer(**DEFAULTS[version] | {"max_epochs": 1, "logger": False})
    trainer.fit(AllStages(), loader(), loader())
    [finding] = said
    assert trainer.global_step == 8 and trainer.strategy.root_device.type == "cpu"
    assert version < "1" or len(finding.details) <= 3


@pytest.mark.parametrize("version", [version for version in DEFAULTS if version > "1"])
def test_each_versions_defaults_yield_to_new_arguments(version):
    new = dict(
        QUIET, accelerator="cpu", devices=2, strategy="ddp_find_unused_parameters_false", plugins=DoublePrecision()
    )
    new |= dict(use_distributed_sampler=False, reload_dataloaders_every_n_epochs=3, ignore="legacy-argument")
    trainer = SafeTrainer(**DEFAULTS[version] | new)
    assert (trainer.num_devices, trainer.precision, trainer.callbacks) == (2, "64-true", [])
    assert trainer.reload_dataloaders_every_n_epochs == 3 and not trainer.strategy.finds_unused_parameters


def test_a_schedule_of_accumulation():
    (trainer := old(accumulate_grad_batches={0: 2, 1: 4})).fit(Net(), loader())
    assert trainer.global_step == 4 + 2
    with pytest.raises(ArgumentError, match="both hold a schedule"):
        old(accumulate_grad_batches={0: 2}, callbacks=trainer.callbacks, gpus=0)


def test_the_users_own_callbacks_come_before_old_arguments():
    own = [TQDMProgressBar(refresh_rate=3), ModelSummary(2), ModelCheckpoint()]
    for rate in 0, 20:
        flags = dict(progress_bar_refresh_rate=rate, weights_summary="full", checkpoint_callback=own[2])
        assert SafeTrainer(**flags, callbacks=own.copy(), ignore="legacy-argument").callbacks == own


def test_early_stopping_and_the_profiler_from_true():
    trainer = old(early_stop_callback=True, profiler=True)
    assert (trainer.early_stopping_callback.monitor, trainer.early_stopping_callback.patience) == ("val_loss", 3)
    assert type(trainer.profiler).__name__ == "SimpleProfiler"


def test_a_strategy_among_the_plugins():
    strategy, cluster = DDPStrategy(find_unused_parameters=False), LightningEnvironment()
    trainer = old(accelerator="ddp", num_processes=2, plugins=[cluster, strategy])
    assert trainer.strategy is strategy and strategy.cluster_environment is cluster
    assert not strategy.finds_unused_parameters
    strategy, safe = DDPStrategy(), SafeDDPStrategy()
    assert old(accelerator=strategy, gpus=0).strategy is strategy
    with findings_warned() as said:
        assert pl.Trainer(plugins=safe).strategy is safe
    assert said[0].fix == "write Trainer(strategy=SafeDDPStrategy(...))"


class Resumed(AllStages):
    learning_rate = 0.1

    def on_train_start(self):
        self.first_step = self.global_step


class TestResume:
    @pytest.fixture(autouse=True)
    def saved(self):
        (trainer := one_cpu(max_epochs=1)).fit(Net(), loader())
        trainer.save_checkpoint("one.ckpt")

    def test_only_the_first_fit_resumes(self):
        trainer = pickle.loads(pickle.dumps(old(resume_from_checkpoint=Path("one.ckpt"))))
        trainer.fit(model := Resumed(), loader())
        one_cpu().fit(uninterrupted := Net(), loader())
        assert model.first_step == 8 and weights(model) == weights(uninterrupted)
        trainer.fit_loop.max_epochs = 3
        trainer.fit(model, loader())
        assert model.first_step == 16

    def test_a_path_given_to_fit_wins(self):
        old(resume_from_checkpoint="missing.ckpt").fit(model := Resumed(), loader(), ckpt_path="one.ckpt")
        assert model.first_step == 8

    def test_the_tuner_does_not_use_it_up(self):
        trainer, model = old(resume_from_checkpoint="one.ckpt"), Resumed()
        Tuner(trainer).lr_find(model, loader(), num_training=2, update_attr=False)
        trainer.fit(model, loader())
        assert model.first_step == 8

    def test_testing_gives_both_readings_and_loads_nothing(self):
        with findings_warned() as said:
            one_cpu(resume_from_checkpoint="one.ckpt").test(model := Resumed(), loader(), verbose=False)
        assert "trainer.test(model, ckpt_path='one.ckpt')" in said[1].fix and weights(model) == weights(Net())


class SpoiltGradient(Net):
    def on_after_backward(self):
        self.net.bias.grad[0] = torch.inf


@pytest.mark.filterwarnings("ignore::lightning_safe.LightningSafeWarning")
def test_terminate_on_nan_raises_a_value_error_in_the_same_step():
    with pytest.raises(ValueError, match=r"\[non-finite-loss\]: the loss"):
        (trainer := old(terminate_on_nan=True)).fit(model := Net(), loader(with_value(rows()[0], 9, torch.nan)))
    assert trainer.global_step == 2 and model.net.weight.isfinite().all()
    with pytest.raises(ValueError, match=r"the parameter net\.bias"):
        old(terminate_on_nan=True, max_steps=1).fit(SpoiltGradient(), loader())
    old(terminate_on_nan=False, max_steps=1).fit(SpoiltGradient(), loader())
    (trainer := old(terminate_on_nan=True)).fit(Net(), loader())
    assert trainer.global_step == 16


class TestArgparse:
    def test_every_option_of_every_version_is_there(self):
        names = {name for version in DEFAULTS if version > "1" for name in DEFAULTS[version]}
        assert set(OPTIONS) == names - {"callbacks"}
        last = {name: value for defaults in DEFAULTS.values() for name, value in defaults.items()}
        assert {name for name in OPTIONS if OPTIONS[name]["default"] != last[name]} == {"accumulate_grad_batches"}

    @pytest.mark.parametrize(
        ("words", "value"),
        [
            ("--gpus 3", 3),
            ("--gpus 3,", "3,"),
            ("--limit_train_batches 1", 1),
            ("--limit_train_batches 1.0", 1.0),
            ("--fast_dev_run", True),
            ("--fast_dev_run 5", 5),
            ("--logger false", False),
            ("--precision 16", 16),
            ("--precision bf16", "bf16"),
            ("--deterministic warn", "warn"),
        ],
    )
    def test_values_have_1x_types(self, words, value):
        parsed = SafeTrainer.add_argparse_args(argparse.ArgumentParser()).parse_args(words.split())
        assert repr(getattr(parsed, words.split()[0][2:])) == repr(value)

    def test_a_bad_value_is_argparses_error(self, capsys):
        with pytest.raises(SystemExit):
            SafeTrainer.add_argparse_args(argparse.ArgumentParser()).parse_args(["--logger", "maybe"])
        assert "invalid boolean value: 'maybe'" in capsys.readouterr().err

    def test_the_scripts_own_options_win_and_stay_its_own(self):
        parser = argparse.ArgumentParser()
        parser.add_argument("--max_epochs", type=int, default=7)
        assert SafeTrainer.add_argparse_args(parser) is parser
        parser.add_argument("--max_time", default="00:01:00:00")
        parser.add_argument("--ignore", default="label 0")
        parser.add_argument("--gradient_clip", default=5)
        with findings_warned() as said:
            trainer = SafeTrainer.from_argparse_args(parser.parse_args(["--min_epochs", "1"]), min_epochs=2)
        assert (trainer.max_epochs, trainer.min_epochs, trainer.gradient_clip_val) == (7, 2, None)
        assert "Timer" in [type(callback).__name__ for callback in trainer.callbacks] and len(said) == 1

    def test_a_subclass_gets_what_it_takes(self):
        class Mine(SafeTrainer):
            def __init__(self, name, max_epochs):
                super().__init__(max_epochs=max_epochs + len(name))

        assert Mine.from_argparse_args(argparse.Namespace(name="ab", max_epochs=1, gpus=9)).max_epochs == 3
