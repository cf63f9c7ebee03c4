import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchmetrics
from pytorch_lightning.tuner import Tuner

from lightning_safe import SafeDDPStrategy, SafeTrainer, move_to_device
from tests.support.models import QUIET, Net, Steps, ddp, loader, notes, one_cpu, rows, weights
from tests.support.programs import ROOT

STRATEGIES = {
    "name": "safe_ddp_fork",
    "class path": "{class_path: lightning_safe.SafeDDPStrategy, init_args: {start_method: fork, stall_seconds: 30}}",
}


@pytest.mark.parametrize("namespace", ["pytorch_lightning", "lightning.pytorch"])
@pytest.mark.parametrize("by", STRATEGIES)
def test_lightning_cli_with_a_yaml_file(cpu, namespace, by):
    Path("config.yaml").write_text(
        f"trainer: {{accelerator: cpu, devices: 2, max_epochs: 1, strategy: {STRATEGIES[by]}}}"
    )

    def program():
        class Model(Steps, importlib.import_module(namespace).LightningModule):
            def __init__(self):
                super().__init__()

            def train_dataloader(self):
                return loader()

        cli = importlib.import_module(f"{namespace}.cli").LightningCLI(Model, args=["fit", "--config", "config.yaml"])
        assert weights(cli.model) != weights(Model())
        return isinstance(cli.trainer.strategy, SafeDDPStrategy), cli.trainer.strategy.stall_seconds

    assert cpu.run(program).healthy() == (True, 30 if by == "class path" else None)


def test_lightning_cli_with_safe_trainer(cpu):
    def program():
        from pytorch_lightning.cli import LightningCLI

        class Model(Net):
            def __init__(self):
                super().__init__()

        cli = LightningCLI(Model, trainer_class=SafeTrainer, run=False, args=["--trainer.max_epochs=3"])
        cli.trainer.fit(cli.model, loader())
        return cli.trainer.global_step

    assert cpu.run(program).healthy() == 24


def test_torch_compile_trains_as_eager_does_and_is_still_diagnosed(cpu):
    def program():
        one_cpu().fit(eager := Net(), loader())
        one_cpu().fit(torch.compile(compiled := Net(), backend="eager"), loader())
        assert weights(eager) == weights(compiled)
        with pytest.raises(Exception) as raised:
            one_cpu().fit(torch.compile(Net(), backend="eager"), loader(rows()[0].double()))
        return notes(raised.value)

    assert "float64-batch" in cpu.run(program).healthy()


def test_torch_compile_under_ddp(cpu):
    def program():
        ddp().fit(torch.compile(model := Net(), backend="eager"), loader())
        return weights(model)

    first, second = cpu.run_ranks(program)
    assert first.healthy() == second.healthy() != weights(Net())


def test_torchmetrics_logged_in_different_orders_are_each_right(cpu):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.low, self.high = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

        def validation_step(self, batch, batch_idx):
            self.low(1.0 + self.global_rank), self.high(100.0)
            for name in ["low", "high"][:: 1 if self.global_rank else -1]:
                self.log(name, getattr(self, name))

    outcome = cpu.run_ranks(lambda: ddp().validate(Model(), loader(), verbose=False))[0]
    outcome.warned_with("metric-order")
    assert outcome.value == [{"low": 1.5, "high": 100.0}]


def test_hugging_face_batches_move_without_changing_the_original():
    transformers = pytest.importorskip("transformers")
    ids = torch.ones(2, 3, dtype=torch.int64)
    encoding = transformers.BatchEncoding({"input_ids": ids})
    output = transformers.modeling_outputs.SequenceClassifierOutput(logits=ids)
    moved_encoding, moved_output = move_to_device((encoding, output), "meta")
    assert type(moved_encoding) is type(encoding) and moved_encoding.input_ids.is_meta and encoding.input_ids is ids
    assert moved_output.logits.is_meta and moved_output["logits"] is moved_output.logits and output.logits is ids


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch-geometric cannot be imported without this function")
def test_pytorch_geometric_batches(cpu):
    pytest.importorskip("torch_geometric")

    def program():
        from torch_geometric.data import Data
        from torch_geometric.loader import DataLoader

        class Model(Net):
            def training_step(self, batch, batch_idx):
                assert batch.num_graphs == 2
                return self.loss((batch.x, batch.y))

        x, y = rows(3)
        graphs = DataLoader([Data(x=x, y=y, edge_index=torch.tensor([[0], [1]]))] * 4, batch_size=2)
        batch = next(iter(graphs))
        moved = move_to_device(batch, "meta")
        assert type(moved) is type(batch) and moved.x.is_meta and batch.x.is_cpu
        (trainer := one_cpu(precision="bf16-mixed")).fit(Model(), graphs)
        return trainer.global_step

    assert cpu.run(program).healthy() == 4


@pytest.mark.compat
def test_the_tuner_finds_a_batch_size_and_a_learning_rate():
    class Model(Net):
        batch_size, lr = 2, 0.1

        def train_dataloader(self):
            return loader(batch_size=self.batch_size)

        def training_step(self, batch, batch_idx):
            if len(batch[0]) > 8:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")
            return self.loss(batch)

    import pytorch_lightning as pl

    sizes = []
    for trainer in one_cpu(), pl.Trainer(**QUIET, accelerator="cpu"):
        sizes.append(Tuner(trainer).scale_batch_size(model := Model()))
        assert Tuner(trainer).lr_find(model, num_training=12).results["lr"]
        trainer.fit(model)
    assert sizes[0] == sizes[1] <= 8


@pytest.mark.slow
def test_a_type_checker_accepts_the_readmes_snippets_in_both_namespaces():
    pytest.importorskip("mypy")
    snippets = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    assert "SafeDDPStrategy()" in snippets and "import pytorch_lightning as pl" in snippets
    Path("standalone.py").write_text(snippets)
    Path("unified.py").write_text(snippets.replace("import pytorch_lightning as pl", "import lightning.pytorch as pl"))
    Path("wrong.py").write_text("import lightning_safe\nlightning_safe.SafeDDPStrategy(stall_seconds='long')")
    # torch's own types take minutes to read, and play no part here.
    Path("mypy.ini").write_text("[mypy]\n[mypy-torch.*,numpy.*,torchmetrics.*,transformers.*]\nfollow_imports = skip")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "standalone.py", "unified.py", "wrong.py"]
    report = subprocess.run(command, capture_output=True, text=True, timeout=200).stdout
    assert re.findall(r"(\w+)\.py:\d+: error", report) == ["wrong"], report
