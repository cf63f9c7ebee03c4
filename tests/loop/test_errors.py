"""An error that ends a loop, in a script and in a notebook; a stall; and the record."""

import re
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_safe
from lightning_safe.cli import main
from tests.distributed.test_lone_stall import LIMIT, after_watching_for
from tests.loop.script import Loop, watched
from tests.loop.test_learning import LeavesOutALayer
from tests.support.models import Net, loader, one_cpu
from tests.support.programs import Outcome, run_commands, write_script


class BadLabel(Loop):
    def __init__(self):
        super().__init__()
        self.y[13] = 3


class TooWide(Loop):
    def loss(self, x, y):
        return super().loss(torch.ones(4, 5) if self.at[0] else x, y)


class Unreadable(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) if index != 9 else {}["mine"]


def test_an_error_gets_its_cause_line_step_and_sample(cpu):
    outcome = cpu.run(watched(BadLabel))
    text = outcome.stopped_with("label-out-of-range")
    assert "script.py" in text and "epoch 0, batch 3" in text and "sample 13" in text
    assert "IndexError: Target 3 is out of bounds." in outcome.output


def test_a_traceback_is_stocks(cpu, stock_cpu):
    def frames(outcome):
        return [line for line in outcome.output.splitlines() if line.startswith("  File")][2:]

    ours, stock = cpu.run(watched(TooWide)), stock_cpu.run(lambda: TooWide().run())
    assert "model.0 takes 4 features" in ours.stopped_with("linear-shape") and frames(ours) == frames(stock) != []


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_the_dataset_names_the_sample(cpu, workers):
    class Reads(Loop):
        def loader(self):
            return DataLoader(Unreadable(self.x, self.y), 4, num_workers=workers)

    outcome = cpu.run(watched(Reads))
    assert outcome.code == 1 and "dataset[9]" in outcome.finding(*outcome.ids)


def test_an_error_that_is_caught_or_has_nothing_to_do_with_the_loop_gets_no_note(cpu):
    def program():
        with pytest.raises(IndexError) as caught:
            watched(BadLabel)()
        assert not hasattr(caught.value, "__notes__")
        del caught
        (loop := Loop()).run()
        raise KeyError(loop.epochs)

    outcome = cpu.run(program)
    assert outcome.output.endswith("KeyError: 3\n") and outcome.ids == []


def test_each_cell_of_a_notebook_is_judged_at_its_end(cpu):
    def program():
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance(user_ns={cls.__name__: cls for cls in (Loop, BadLabel, LeavesOutALayer)})
        cells = ["import lightning_safe; lightning_safe.watch()"]
        cells += [f"loop = {name}(); weights = loop.run()" for name in ("Loop", "BadLabel", "Loop", "LeavesOutALayer")]
        return [shell.run_cell(cell).success for cell in [*cells, "1 / 0", "loop = Loop(); weights = loop.run()"]]

    outcome = cpu.run(program)
    assert outcome.value == [True, True, False, True, True, False, True]
    assert outcome.ids == ["label-out-of-range", "not-in-optimizer"] and "sample 13" in outcome.output


def test_a_trainer_in_the_same_program_is_watched_once(cpu):
    class LeavesOut(Net):
        def __init__(self):
            super().__init__()
            self.extra = nn.Linear(4, 4)

        def forward(self, x):
            return super().forward(self.extra(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.extra.parameters(), 0.1)

    def program():
        watched(Loop)()
        one_cpu(max_epochs=3).fit(LeavesOut(), loader())
        Loop().run()
        one_cpu().fit(Net(), loader(y=torch.full((32,), 7)))

    outcome = cpu.run(program)
    assert outcome.ids == ["not-in-optimizer", "label-out-of-range"] and "configure_optimizers" in outcome.output


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_long_wait_is_a_stall_only_inside_the_loop(cpu, is_inside):
    class Waits(Loop):
        def loss(self, x, y):
            if is_inside and self.at == (1, 2):
                after_watching_for(2).wait()
            return super().loss(x, y)

    def program():
        lightning_safe.watch()
        (loop := Waits()).run()
        is_inside or threading.Event().wait(2.5)
        return loop.at

    outcome = cpu.run(program, **LIMIT)
    assert " in loss" in outcome.warned_with("stall") if is_inside else outcome.healthy() == (2, 7)


@pytest.mark.parametrize(("loop", "code"), [(Loop, 0), (LeavesOutALayer, 1), (BadLabel, 1)])
def test_the_record_has_the_run_and_its_time(cpu, monkeypatch, tmp_path, capsys, loop, code):
    monkeypatch.setenv("LIGHTNING_SAFE_HOME", str(tmp_path))
    outcome = cpu.run(watched(loop), LIGHTNING_SAFE_HOME=tmp_path)
    assert main(["report"]) == code
    report = Outcome(code, capsys.readouterr().out)
    assert report.ids == outcome.ids and re.search(r"Run 1 of 1: fit took .*\n(.*\n)*  step ", report.output)


@pytest.mark.slow
def test_a_finding_at_the_end_of_a_script_can_fail_it():
    write_script("""
        from tests.loop.test_learning import NeverSteps
        (loop := NeverSteps()).run()
        open("result", "w").write("kept")
    """)
    [outcome] = run_commands(["-m", "lightning_safe", "run", "train.py"], LIGHTNING_SAFE_STOP_ON="all")
    assert (outcome.code, outcome.ids, Path("result").read_text()) == (1, ["no-weight-changed"], "kept")
