import json
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from lightning_safe.cli import main
from tests.support.programs import ROOT

PL = "import pytorch_lightning as pl\n"
OLD = f"{PL}pl.Trainer(gpus=1)\n"
OLD_PROJECT = """\
import lightning as L
import pytorch_lightning as pl
import pytorch_lightning.metrics  # torchmetrics
from pytorch_lightning import Trainer as T
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins import DDPPlugin  # DDPStrategy

class Model(pl.LightningModule):
    def __init__(self, hparams):
        self.hparams = hparams  # save_hyperparameters
    def training_step(self, batch, batch_idx, optimizer_idx):  # automatic_optimization
        self.log("loss", 1, sync_dist_op="sum")  # reduce_fx
        return self.trainer.lr_schedulers  # lr_scheduler_configs
    def validation_epoch_end(self, outputs): ...  # on_validation_epoch_end

class Watch(L.Callback):
    def on_batch_end(self, trainer, pl_module):  # on_train_batch_end
        print(trainer.num_gpus)  # num_devices

options = dict(
    max_epochs=1,
    resume_from_checkpoint="a.ckpt",  # ckpt_path
)
trainer = T(**options)
trainer.fit(Model({}), train_dataloader=None)  # train_dataloaders
L.Trainer(accelerator="ddp")  # strategy
ModelCheckpoint(period=2)  # every_n_epochs
pl.Trainer.add_argparse_args(None)  # LightningCLI
"""
NEW_CODE = {
    "today's names": "pl.Trainer(devices=2, strategy='ddp').fit(None, train_dataloaders=None)",
    "another library's Trainer": "from transformers import Trainer\nTrainer(gpus=1).lr_schedulers",
    "a name that was bound again": "trainer = pl.Trainer()\ntrainer = other()\ntrainer.gpus",
    "a class that is not Lightning's": "class Keras(Base):\n  def on_epoch_end(self): ...",
    "comments and strings": "# pl.Trainer(gpus=1)\n'pl.Trainer(gpus=1)'",
    "a helper with an old name": """
        class Model(pl.LightningModule):
            def validation_epoch_end_(self): ...
            def on_epoch_end(self): ...
            def on_train_epoch_end(self): self.on_epoch_end()
    """,
    "an attribute of its own": """
        class Model(pl.LightningModule):
            def __init__(self): self.precision = Precision()
            def training_step(self, batch): self.precision(batch)
    """,
    "a Trainer that takes the argument": """
        class Mine(pl.Trainer):
            def __init__(self, gpus): super().__init__(devices=gpus)
        Mine(gpus=1)
    """,
    "a hook for both versions": """
        class Watch(pl.Callback):
            def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, unused=0): ...
    """,
    "a buffer of its own": """
        class Model(pl.LightningModule):
            def __init__(self): self.register_buffer("precision", eye(3))
            def forward(self, x): return x @ self.precision
    """,
    "a method that a subclass defines": """
        class Base(pl.LightningModule):
            def validation_step(self, batch): self.summarize(batch)
        class Model(Base):
            def summarize(self, batch): ...
        class Show(pl.Callback):
            def on_fit_end(self, trainer, pl_module): pl_module.summarize("a")
    """,
    "hooks that a base class, a callback and a function call": """
        class Base(pl.LightningModule):
            def on_fit_end(self): self.on_epoch_end()
        class Model(Base):
            def on_epoch_end(self): ...
            def on_batch_end(self): ...
            def test_end(self): ...
        class Show(pl.Callback):
            def on_fit_end(self, trainer, pl_module): pl_module.on_batch_end()
        def finish(model): model.test_end()
    """,
    "a hook beside its replacement, and an old parameter among keywords": """
        class Model(pl.LightningModule):
            def on_epoch_end(self): ...
            def on_train_epoch_end(self): ...
            def configure_gradient_clipping(self, optimizer, optimizer_idx=0, value=None, algorithm=None): ...
    """,
    "a fallback": """
        try:
            from pytorch_lightning.strategies import DDPStrategy
        except ImportError:
            from pytorch_lightning.plugins import DDPPlugin
    """,
    "a test of the version": "if pl.__version__ < '2':\n  pl.Trainer(gpus=1)",
    "our own Trainer's options": "from lightning_safe import SafeTrainer\nSafeTrainer(ignore=['stall'])",
}


@pytest.fixture
def scan(capsys):
    def run(files, *paths):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        code = main(["scan", *(paths or ["."]), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert code == (not report["ok"]) == bool(report["uses"] or report["unread"])
        return report

    return run


def places(notes):
    return [(note["file"], note["cell"], note["line"]) for note in notes]


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": kind, "source": text.splitlines(True)} for kind, text in cells]})


def test_every_old_use_has_its_line_and_replacement(scan):
    lines = enumerate(OLD_PROJECT.splitlines(), start=1)
    expected = {number: match[1] for number, line in lines if (match := re.search(r"# (\w+)$", line))}
    uses = scan({"train.py": OLD_PROJECT})["uses"]
    assert [use["line"] for use in uses] == list(expected)
    assert [use for use in uses if expected[use["line"]] not in use["fix"]] == []


@pytest.mark.parametrize("name", NEW_CODE)
def test_lightning_2_code_is_left_alone(scan, name):
    assert scan({"train.py": PL + textwrap.dedent(NEW_CODE[name])}) == {
        "format": 1,
        "ok": True,
        "files": 1,
        "uses": [],
        "unread": [],
    }


def test_another_class_and_super_excuse_nothing(scan):
    source = """\
        class Other(pl.LightningModule):
            def summarize(self): self.on_epoch_end()
        class Model(pl.LightningModule):
            def on_epoch_end(self): super().on_epoch_end()
            def forward(self): self.summarize()
    """
    assert [use["line"] for use in scan({"train.py": PL + textwrap.dedent(source)})["uses"]] == [5, 6]


def test_our_own_source_is_left_alone(scan):
    report = scan({}, str(ROOT / "src/lightning_safe/plugins"))
    assert report["ok"] and report["files"] > 5


@pytest.mark.parametrize(
    "line", ["from .base import Base", "from pkg import Base", "from pkg.base import *", "from ..pkg.base import Base"]
)
def test_a_base_class_is_followed_to_another_file(scan, line):
    files = {
        "src/pkg/__init__.py": "from .base import Base",
        "src/pkg/base.py": f"{PL}class Base(pl.LightningModule): ...",
        "src/pkg/model.py": f"{line}\nclass Model(Base):\n  def on_epoch_end(self): ...",
        "keras/base.py": "class Base: ...",
        "keras/model.py": "from base import Base\nclass Model(Base):\n  def on_epoch_end(self): ...",
    }
    assert places(scan(files)["uses"]) == [("src/pkg/model.py", None, 3)]


def test_files_that_import_each_other_end(scan):
    files = {"a.py": "from b import B\nclass A(B):\n  def on_epoch_end(self): ...", "b.py": "from a import A as B"}
    assert scan(files)["ok"]


def test_a_notebook_is_read_by_cell(scan):
    cells = [
        ("markdown", OLD),
        ("code", f"!pip install \\\n  lightning\n%matplotlib inline\n{PL}"),
        ("code", "%%bash\nls | wc"),
        ("code", "def broken(:"),
        ("code", "%%time\nfiles = !ls\npl.Trainer(gpus=1)"),
    ]
    report = scan({"train.ipynb": notebook(*cells)})
    assert places(report["uses"]) == [("train.ipynb", 5, 3)] and places(report["unread"]) == [("train.ipynb", 4, 1)]


def test_the_case_of_an_extension_makes_no_difference(scan):
    uses = scan({"A.PY": OLD, "B.IPYNB": notebook(("code", OLD)), "c.txt": OLD})["uses"]
    assert places(uses) == [("A.PY", None, 2), ("B.IPYNB", 1, 2)]


def test_environments_are_skipped_unless_named(scan):
    folders = ["any-name", "conda", ".git", ".ipynb_checkpoints", "lib/site-packages", "env"]
    files = {f"{folder}/old.py": OLD for folder in folders} | {"any-name/pyvenv.cfg": "", "conda/conda-meta/x": ""}
    assert places(scan(files)["uses"]) == [("env/old.py", None, 2)]
    assert places(scan({}, "any-name")["uses"]) == [("any-name/old.py", None, 2)]


def test_a_file_that_cannot_be_parsed_is_reported_and_the_rest_are_read(scan):
    files = {"a.py": "\nprint 'old'", "b.ipynb": "[", "c.py": "x = " + "-" * 10**5 + "1", "z.py": OLD}
    report = scan(files)
    assert [note["file"] for note in report["unread"]] == ["a.py", "b.ipynb", "c.py"]
    assert report["unread"][0]["line"] == 2 and places(report["uses"]) == [("z.py", None, 2)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_usual_encoding_is_read(scan, encoding, ending):
    source = f"# Entraîne le modèle\n{OLD}".replace("\n", ending).encode(encoding)
    assert places(scan({"train.py": source})["uses"]) == [("train.py", None, 3)]


@pytest.mark.parametrize(("encoding", "line"), [("shift_jis", 'title = "結果表"'), ("gbk", "模型 = 1")])
def test_a_coding_line_is_followed(scan, encoding, line):
    source = f"# -*- coding: {encoding} -*-\n{line}\n{OLD}".encode(encoding)
    assert places(scan({"train.py": source})["uses"]) == [("train.py", None, 4)]


def test_the_time_grows_with_the_number_of_files(scan):
    def seconds(count):
        model = f"{PL}class Base(pl.LightningModule): ..."
        train = "from model import Base\nclass Model(Base):\n  def on_epoch_end(self): ..."
        files = {
            f"{count}/{n}/{name}.py": it for n in range(count) for name, it in [("model", model), ("train", train)]
        }
        scan(files, f"{count}/0")
        started = time.process_time()
        assert len(scan({}, str(count))["uses"]) == count
        return time.process_time() - started

    assert seconds(500) < 30 * seconds(50)


def test_a_missing_path_is_wrong_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["scan", "absent"])
    assert "no file or folder 'absent'" in capsys.readouterr().err


def test_nothing_is_run_and_torch_is_never_imported():
    Path("train.py").write_text(f"open('ran', 'w')\n{OLD}")
    command = [sys.executable, "-X", "importtime", "-m", "lightning_safe", "scan", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and done.stdout.startswith("train.py:3: Trainer has no argument gpus")
    assert " torch\n" not in done.stderr and " lightning_safe.cli\n" in done.stderr and not Path("ran").exists()
