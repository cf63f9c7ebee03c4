"""A finding reaches the terminal, the log files and the caller, unless the program has asked for silence."""

import logging
import pickle
import re
import sys
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import lightning_safe
from lightning_safe import Check, Finding, LightningSafeError, LightningSafeWarning, report
from tests.support.models import QUIET, Net, ddp, findings_warned, loader, one_cpu, rank, rows, with_value

pytestmark = pytest.mark.compat
NAN = "non-finite-loss"


def with_a_nan():
    return loader(with_value(rows()[0], (9, 2), torch.nan))


def ids(trainer):
    return [finding.id for finding in report(trainer).findings]


def under_filters(*filters):
    def program():
        logging.basicConfig(filename="train.log")
        for arguments in filters:
            warnings.filterwarnings(*arguments)
        (trainer := one_cpu()).fit(Net(), with_a_nan())
        return ids(trainer), Path("train.log").read_text().count(f"lightning-safe[{NAN}]")

    return program


@pytest.mark.parametrize(
    "filters",
    [
        [],
        [("ignore",)],
        [("ignore", ".*", UserWarning)],
        [("ignore", ".*does not have many workers")],
        [("error",), ("ignore",)],
        [("ignore", "", LightningSafeWarning), ("always", "", LightningSafeWarning), ("ignore",)],
    ],
)
def test_a_filter_that_does_not_name_us_hides_nothing(cpu, filters):
    outcome = cpu.run(under_filters(*filters))
    assert outcome.warned_with(NAN) and outcome.value == ([NAN], 1)
    assert outcome.output.splitlines()[-1].startswith(f"lightning-safe: the findings of this run: {NAN}.")


@pytest.mark.parametrize(
    "filters",
    [
        [("ignore", "", LightningSafeWarning)],
        [("ignore", "", LightningSafeWarning), ("ignore",)],
        [("ignore", ".*non-finite-loss")],
        [("ignore", "lightning-safe", UserWarning)],
    ],
)
def test_a_filter_that_names_us_silences_all_but_the_report(cpu, filters):
    outcome = cpu.run(under_filters(*filters))
    assert outcome.healthy() == ([NAN], 0) and "lightning-safe" not in outcome.output


def test_a_warning_can_still_be_an_error_or_be_recorded(capfd):
    with pytest.raises(LightningSafeWarning):
        one_cpu().fit(Net(), with_a_nan())
    with findings_warned() as said:
        (trainer := one_cpu()).fit(Net(), with_a_nan())
    assert report(trainer).findings == said and len(said) == 1 and "lightning-safe" not in capfd.readouterr().err


@pytest.mark.parametrize("captures", [False, True])
def test_it_is_printed_once_on_lines_of_its_own_beside_a_progress_bar_and_a_console_handler(cpu, captures):
    def program():
        logging.basicConfig(handlers=[logging.StreamHandler(), logging.StreamHandler(sys.stdout)])
        logging.captureWarnings(captures)
        logging.getLogger("py.warnings" if captures else "").addHandler(logging.FileHandler("train.log"))
        one_cpu(enable_progress_bar=True).fit(Net(), with_a_nan())

    outcome = cpu.run(program)
    finding = outcome.warned_with(NAN)
    assert f"\n{finding}\n" in outcome.output and finding.splitlines()[-1].startswith("  fix: ")
    assert Path("train.log").read_text().count(finding) == 1


def test_lightnings_log_file_gets_it_and_a_handler_for_tqdm_does_not(cpu):
    class TqdmHandler(logging.Handler):
        def emit(self, record):
            print(self.format(record))

    def program():
        logging.getLogger().addHandler(TqdmHandler())
        logging.getLogger("pytorch_lightning").addHandler(logging.FileHandler("train.log"))
        one_cpu().fit(Net(), with_a_nan())

    assert cpu.run(program).warned_with(NAN) in Path("train.log").read_text()


@pytest.mark.parametrize("disable", ["", "record"])
def test_a_second_run_has_its_own_findings(disable):
    trainer = one_cpu(disable=disable, max_epochs=1)
    for trainer.fit_loop.max_epochs in 1, 2:
        with findings_warned():
            trainer.fit(Net(), with_a_nan())
    assert ids(trainer) == [NAN] * 2


def test_a_healthy_run_prints_and_logs_nothing(cpu):
    def program():
        logging.basicConfig(filename="train.log")
        (trainer := one_cpu()).fit(Net(), loader())
        return ids(trainer)

    outcome = cpu.run(program)
    assert outcome.healthy() == [] and "lightning-safe" not in outcome.output + Path("train.log").read_text()


def test_stop_on_all_stops_for_any_warning_that_is_not_ignored(monkeypatch):
    with pytest.raises(LightningSafeError, match=NAN):
        (trainer := one_cpu(stop_on="all")).fit(Net(), with_a_nan())
    assert ids(trainer) == [NAN]
    one_cpu(stop_on="all", ignore=NAN).fit(Net(), with_a_nan())
    monkeypatch.setenv("LIGHTNING_SAFE_STOP_ON", "all")
    one_cpu().fit(Net(), loader())
    with pytest.raises(LightningSafeError, match="legacy-argument"):
        lightning_safe.SafeTrainer(gpus=0)
    with pytest.raises(lightning_safe.ArgumentError, match="all"):
        one_cpu(ignore="all")


def test_the_cause_of_an_error_is_reported_and_logged(caplog):
    with pytest.raises(IndexError):
        (trainer := one_cpu()).fit(Net(), loader(y=with_value(rows()[1], 9, 7)))
    assert ids(trainer) == ["label-out-of-range"]
    assert [record.levelname for record in caplog.records if "label-out-of-range" in record.message] == ["ERROR"]


def test_a_stock_trainer_is_refused_and_a_pickle_holds_no_finding():
    with pytest.raises(lightning_safe.ArgumentError, match="does not watch"):
        report(pl.Trainer(**QUIET))
    with findings_warned():
        (trainer := one_cpu()).fit(Net(), with_a_nan())
    assert ids(pickle.loads(pickle.dumps(trainer))) == [] and b"records" not in pickle.dumps(
        trainer._run.__getstate__()["journal"]
    )


class OnRankOne(Check):
    name = "mine"

    def on_batch(self, batch):
        if self.run.rank == 1:
            self.run.report.warn(Finding("mine", "seen on rank 1."))


def test_rank_0_logs_and_records_what_another_rank_has_found(cpu, home):
    def program():
        logging.basicConfig(filename="train.log")
        (trainer := ddp({"checks": [OnRankOne]})).fit(Net(), loader())
        return rank() or (ids(trainer), [finding["id"] for finding in report(trainer).job["runs"][0]["findings"]])

    first, _ = cpu.run_ranks(program, **home)
    assert first.warned_with("mine") and first.value == (["mine"], ["mine"])
    assert Path("train.log").read_text().count("[mine]") == 1
    assert len(list(Path(home["LIGHTNING_SAFE_HOME"], "jobs").iterdir())) == 1


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_home", [True, False])
def test_the_parent_of_ranks_gets_their_findings_once(cpu, home, method, has_home):
    def program():
        logging.basicConfig(filename="train.log")
        (trainer := ddp({"checks": [OnRankOne], "start_method": method})).fit(Net(), loader())
        return ids(trainer), report(trainer).job

    outcome = cpu.run(program, **home if has_home else {"LIGHTNING_SAFE_HOME": "/dev/null/home"})
    said, job = outcome.value
    assert outcome.warned_with("mine") and said == ["mine"] and Path("train.log").read_text().count("[mine]") == 1
    assert outcome.output.count("the findings of this run: mine.") == 1
    assert [len(job["findings"]), job["runs"][0]["outcome"]] == [1, "finished"] if has_home else job is None


def test_a_notebook_has_the_cell_named(cpu):
    def program():
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance(user_ns={"Net": Net, "one_cpu": one_cpu, "loader": loader})
        shell.run_cell(
            "class Model(Net):\n    def loss(self, batch):\n        return (-super().loss(batch)).log()", True
        )
        shell.run_cell("one_cpu().fit(Model(), loader())", True)

    assert re.search(r"where: Cell In\[1\]:3 in loss", cpu.run(program, IPYTHONDIR=Path.cwd()).warned_with(NAN))
