"""The table of changes against the installed Lightning, and the errors that it explains."""

import importlib
import inspect
import logging
import re
import sys

import pytest
import pytorch_lightning as pl

from lightning_safe.migration import changes
from lightning_safe.migration.changes import change_in
from lightning_safe.migration.uncaught import removed_api
from lightning_safe.plugins import old_code_reads
from tests.support.models import Net, loader, notes, one_cpu
from tests.support.programs import run_commands, write_script

pytestmark = pytest.mark.compat


def resolved(path):
    """What a dotted path in Lightning gives, if anything."""
    try:
        return importlib.import_module(path)
    except ImportError:
        parent, _, name = path.rpartition(".")
        return getattr(resolved(parent), name, None) if parent else None


def owner_of(change):
    name, _, method = change.owner.partition(".")
    [cls, *_] = (getattr(home, name) for home in (pl, pl.callbacks, pl.loggers, pl.profilers) if hasattr(home, name))
    return getattr(cls, method) if method else cls


def test_no_module_or_name_in_the_table_still_exists():
    gone = [change.name for change in changes.every("modules") + changes.every("names")]
    assert [name for name in gone if resolved(f"pytorch_lightning.{name}") not in (None, logging)] == []
    public = [module for name, module in sys.modules.items() if re.fullmatch(r"pytorch_lightning(\.\w+)?", name)]
    bare = [change.name for change in changes.every("names") if "." not in change.name]
    assert [name for name in bare for module in public if name in vars(module)] == []


def test_no_member_or_keyword_in_the_table_still_exists():
    instances = {"Trainer": pl.Trainer(logger=False), "LightningModule": Net()}
    for change in changes.every("attributes") + changes.every("hooks"):
        owner = instances.get(change.owner) or owner_of(change)
        is_watched = isinstance(
            inspect.getattr_static(owner, change.name, None), old_code_reads._Watched
        )  # By an earlier test.
        assert not hasattr(owner, change.name) if is_watched else change.name not in dir(owner), change
    for change in changes.every("keywords"):
        assert change.name not in inspect.signature(owner_of(change)).parameters, change
    for change in changes.every("assignments"):
        assert getattr(owner_of(change), change.name).fset is None, change


def test_each_replacement_exists():
    for change in changes.every("signatures"):
        parameters = inspect.signature(owner_of(change)).parameters.values()
        now = ", ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        assert f"({now})" in change.fix or change.owner.endswith(".training_step"), change  # That takes *args.
    for change in changes.every("modules") + changes.every("names"):
        for name, module in re.findall(r" (\w+)(?:\S*\))?,? from ((?:pytorch_)?lightning[\w.]*\w)", change.fix):
            assert resolved(module if name in ("import", "it", "helpers") else f"{module}.{name}"), change


@pytest.mark.parametrize(
    ("line", "replacement"),
    [
        ("from pytorch_lightning.plugins import DDPPlugin", "DDPStrategy, from pytorch_lightning.strategies"),
        ("from lightning.pytorch.plugins import DDPPlugin", "DDPStrategy, from lightning.pytorch.strategies"),
        ("from pytorch_lightning.core.lightning import LightningModule", "from pytorch_lightning."),
        ("from pytorch_lightning.utilities.seed import seed_everything", "seed_everything from pytorch_lightning"),
        ("pl.metrics.Accuracy()", "torchmetrics"),
        ("pl.callbacks.ModelCheckpoint(period=2)", "every_n_epochs"),
        ("pl.callbacks.EarlyStopping('loss', mode='auto')", 'mode="min"'),
        ("pl.callbacks.ProgressBar(refresh_rate=2)", "TQDMProgressBar"),
        ("pl.Trainer(logger=False).tune(Net())", "Tuner"),
        ("pl.Trainer.add_argparse_args(None)", "LightningCLI"),
        ("Net().summarize()", "ModelSummary"),
        ("Net().hparams = {}", "save_hyperparameters"),
    ],
)
def test_an_error_gets_its_own_replacement_and_line(line, replacement):
    with pytest.raises(Exception) as raised:
        exec(compile(f"\n{line}", "train.py", "exec"), {"pl": pl, "Net": Net})
    finding = removed_api(raised.value)
    assert replacement in finding.fix and finding.where == "train.py:2"
    assert change_in(f"{raised.typename}: {raised.value}") or "summarize" in line  # From the text alone.


class ModelCheckpoint:
    def __init__(self): ...


class Trainer: ...


@pytest.mark.parametrize(
    "line",
    ["ModelCheckpoint(period=2)", "Trainer().tune()", "Net().net.datamodule", "pl.no_such_name", "import metrics"],
)
def test_another_librarys_error_is_not_blamed_on_lightning(line):
    with pytest.raises(Exception) as raised:
        exec(line, globals())
    assert removed_api(raised.value) is None


def test_an_error_that_names_the_attribute_and_no_object_is_not_guessed_at():
    name = "get_progress_bar_dict"
    assert removed_api(AttributeError(f"'Settings' object has no attribute '{name}'", name=name)) is None


def test_an_old_keyword_of_fit():
    with pytest.raises(TypeError) as raised:
        one_cpu().fit(Net(), train_dataloader=loader())
    assert "rename it to train_dataloaders" in notes(raised.value) and "test_changes.py" in notes(raised.value)


def test_a_notebook_cell_that_fails(cpu):
    def program():
        from IPython.core.interactiveshell import InteractiveShell

        from lightning_safe.migration import uncaught

        shell = InteractiveShell.instance()
        importlib.reload(uncaught).watch()  # As when Lightning is first imported in a notebook.
        shell.run_cell("import pytorch_lightning.metrics")
        shell.run_cell("1 / 0")

    assert cpu.run(program).output.count("lightning-safe[removed-api]") == 1


def test_a_script_for_1x_under_run():
    """Its DDP finds the unused layer, `hasattr` sees Lightning 2, and its last line gets a replacement."""
    source = """
        import argparse
        from tests.support.models import *
        assert not hasattr(pl.Trainer, "add_argparse_args")
        options = pl.Trainer.add_argparse_args(argparse.ArgumentParser()).parse_args()
        trainer = pl.Trainer.from_argparse_args(options, **QUIET)
        model = Net()
        model.unused = nn.Linear(1, 1)
        trainer.fit(model, loader())
        print("ranks", trainer.world_size, "moved", weights(model)["net.bias"] != weights(Net())["net.bias"])
        trainer.lr_schedulers
    """
    script, options = write_script(source), ["--strategy", "ddp_fork", "--num_processes", "2", "--gpus", "0"]
    [outcome] = run_commands(["-m", "lightning_safe", "run", script, *options])
    assert "ranks 2 moved True" in outcome.output, outcome
    finding = outcome.output.rpartition("lightning-safe[removed-api]")[2]
    assert "lr_scheduler_configs" in finding and "train.py:11" in finding, outcome
