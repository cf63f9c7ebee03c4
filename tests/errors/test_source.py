"""The user's source is read once and silently, and the rules that read it are imported only after an error."""

import ast
import runpy
import warnings

import pytest

from lightning_safe.errors import source
from tests.support.programs import run_script

MODELS = r"""
import torch

PATTERN = "\d"


class First(torch.nn.Module):
    def training_step(self, batch):
        return "first"


class Second(torch.nn.Module):
    @torch.enable_grad()
    def training_step(self, batch):
        def training_step():
            return "inner"

        return "second"
"""


@pytest.fixture
def models(tmp_path):
    (file := tmp_path / "models.py").write_text(MODELS)
    with warnings.catch_warnings(action="ignore"):
        return runpy.run_path(str(file))


@pytest.mark.parametrize("action", ["error", "always"])
def test_finds_each_step_among_its_namesakes_without_a_warning(models, tmp_path, action):
    with (tmp_path / "models.py").open("a") as file:
        file.write(f"# {action}\n")  # So that it is parsed anew.
    with warnings.catch_warnings(record=True, action=action) as shown:
        steps = [source.training_step(models[name]()) for name in ("First", "Second")]
    assert [ast.unparse(step.tree.body[-1]) for step in steps] == ["return 'first'", "return 'second'"] and not shown


def test_a_file_is_parsed_once(models):
    step = source.training_step(models["First"]())
    assert step.tree in step.start.syntax()


@pytest.mark.slow
def test_a_healthy_fit_imports_no_rule_for_errors():
    run_script("""
        import sys
        from pytorch_lightning.demos.boring_classes import BoringModel
        from lightning_safe import SafeTrainer

        SafeTrainer(accelerator="cpu", max_steps=2, logger=False, enable_checkpointing=False).fit(BoringModel())
        late = "errors.backward errors.devices errors.inputs errors.ranges training.nan.rows replay.cpu_model".split()
        assert not [name for name in late if f"lightning_safe.{name}" in sys.modules]
    """).healthy()
