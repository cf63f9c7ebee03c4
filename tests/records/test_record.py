"""The record of a job, and `lightning-safe report`."""

import json
import os
import resource
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_safe import Check, Finding, report
from lightning_safe.cli import main
from lightning_safe.records import files, privacy, reader
from lightning_safe.records.journal import Journal
from tests.support.models import AllStages, Net, loader, one_cpu, place_of, rows, with_value
from tests.support.programs import LIMIT, ROOT, Outcome, environment, run_commands, run_script, wait_for, write_script

FIXTURE = ROOT / "tests/fixtures/record-format-1.jsonl"


def under_run(source, **variables):
    """Reads the output to its end, which comes when the watcher has ended too."""
    command = [sys.executable, "-m", "lightning_safe", "run", write_script(source)]
    streams = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    done = subprocess.run(command, env=environment(**variables), timeout=LIMIT, **streams)
    return Outcome(done.returncode, done.stdout)


@pytest.fixture
def show(home, capsys):
    def show(*words):
        try:
            code = main(["report", *map(str, words)])
        except SystemExit as stop:
            code = stop.code
        text = "".join(capsys.readouterr())
        return code, json.loads(text) if "--json" in words and code != 2 else text

    return show


def test_a_healthy_job_is_recorded_apart_from_its_own_files(cpu, home, show):
    def program():
        (trainer := one_cpu(enable_checkpointing=True)).fit(model := AllStages(), loader(), loader())
        trainer.test(model, loader())
        trainer.save_checkpoint("final.ckpt")
        return report(trainer).job["ending"]

    assert cpu.run(program, **home).healthy() == {"state": "running"}
    code, job = show("--json")
    assert (code, job["format"], job["ending"]["state"], job["findings"]) == (0, 1, "finished", [])
    assert [(run["stage"], run["outcome"]) for run in job["runs"]] == [("fit", "finished"), ("test", "finished")]
    assert Path(job["runs"][0]["checkpoints"][-1]["path"]).name == "epoch=1-step=16.ckpt"
    assert job["checkpoint"]["path"] == os.path.abspath("final.ckpt") and job["versions"]["torch"] == torch.__version__
    assert sorted(os.listdir()) == ["checkpoints", "final.ckpt"]
    [path] = files.records()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    assert path.stat().st_size < 5000 and "final.ckpt (step 16)." in show()[1]


def test_nothing_is_recorded_if_the_check_is_off_or_the_trainer_is_stock(cpu, home, show):
    def program():
        one_cpu(disable="record", enable_checkpointing=True).fit(Net(), loader())
        pl.Trainer(max_epochs=1, accelerator="cpu").fit(Net(), loader())

    cpu.run(program, **home).healthy()
    code, text = show()
    assert code == 2 and "no record of a job run in this folder" in text and files.records() == []


def test_a_killed_job_has_its_last_step_and_its_growth(cpu, home, show):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            def has_beaten():
                return (report(self.trainer).job["last_heartbeat"] or {}).get("step") == self.global_step

            if self.global_step == 11:
                self.ballast = torch.ones(2**26)
            if self.global_step in (2, 12):
                assert wait_for(has_beaten)
            if self.global_step == 12:
                os.kill(os.getpid(), signal.SIGKILL)
            return self.loss(batch)

    assert cpu.run(lambda: one_cpu().fit(Model(), loader()), **home).code == -signal.SIGKILL
    (code, text), job = show(), show("--json")[1]
    assert code == 1 and "ended without a word" in text and "at step 12 (training, epoch 1, batch 4)" in text
    assert job["last_heartbeat"]["memory"] - job["first_heartbeat"]["memory"] > 200 * 2**20


def test_a_failed_run_has_the_type_and_place_of_its_error_but_not_the_text(cpu, home, show):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            raise ArithmeticError("Jane Doe")  # raises

    def program():
        try:
            one_cpu().fit(Model(), loader())
        except ArithmeticError as error:
            sys.last_value, sys.last_traceback = error, error.__traceback__  # As pytest and IPython do.

    cpu.run(program, **home)
    code, text = show()
    assert code == 1 and "stopped with ArithmeticError at" in text and place_of("raises") in text
    assert "The job has ended." in text and "Jane" not in files.records()[0].read_text()


@pytest.mark.slow
def test_an_error_after_the_last_run_fails_the_job(show):
    run_script("from tests.support.models import *\none_cpu().fit(Net(), loader())\n1 / 0")
    code, text = show()
    assert code == 1 and "The job failed with ZeroDivisionError at train.py:3." in text


def test_a_job_that_is_killed_after_a_run_inside_its_fit_has_not_finished(cpu, home, show):
    class Model(Net):
        def on_train_epoch_end(self):
            one_cpu().fit(Net(), loader())
            os.kill(os.getpid(), signal.SIGKILL)

    cpu.run(lambda: time.sleep(1) or one_cpu().fit(Model(), loader()), **home)
    code, job = show("--json")
    assert code == 1 and job["runs"][0]["seconds"]["start-up"] > 1 > job["runs"][1]["seconds"]["start-up"]


def test_a_checkpoints_path_has_no_secret_and_is_not_the_tuners(home, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "abcdef123")
    journal = Journal(records=True)
    for path in "ftp://me:a/b@host/abcdef123/last.ckpt?signature=1", ".lr_find_1.ckpt":
        journal.saved(path, 1)
    assert journal.report().job["checkpoint"]["path"] == "ftp://host/[hidden]/last.ckpt"


def test_a_mocked_clock_is_not_read(cpu, home):
    def program():
        with mock.patch("time.time", side_effect=AssertionError):
            return Journal(records=True).job().path.exists()

    assert cpu.run(program, **home).healthy()


@pytest.mark.parametrize("words", ["--pw 12345678", "wandb.key 1234", "--token --x1234", "key=1234"])
def test_a_number_or_an_option_may_be_a_secret_too(words):
    assert "1234" not in " ".join(privacy.public_words(["train.py", *words.split()]))


def test_no_secret_and_no_value_of_the_users_is_stored(cpu, home, show):
    class Quotes(Check):
        name = "quotes"

        def on_batch(self, batch):
            self.run.report.warn(Finding("quotes", "the text is Jane Doe."))
            raise KeyError("John Doe")

    def program():
        sys.argv = ["train.py", "--lr", "0.1", "--api-key", "123456", "--to=https://me:hunter2@host", "prompt=Doe"]
        one_cpu(checks=[Quotes]).fit(Net(), loader(y=with_value(rows()[1], 9, 48151623)))

    assert "48151623" in cpu.run(program, MY_TOKEN="abcdef123", **home).output
    stored = files.records()[0].read_text()
    assert [word for word in ("Doe", '123456"', "hunter2", "abcdef123", "48151623") if word in stored] == []
    text = show()[1]
    assert "train.py --lr 0.1 --api-key [hidden] --to=[hidden] prompt=[hidden]" in text
    assert "lightning-safe[label-out-of-range]: A" in text and "lightning-safe[quotes]" in text


@given(st.text("abcXYZ019_/+=", min_size=12), st.sampled_from(["{}", "--flag {}", "--flag={}", "-p{}", "--token -{}"]))
def test_a_word_that_may_be_a_secret_is_hidden_wherever_it_stands(secret, form):
    assert secret not in " ".join(
        privacy.public_words(["train.py", *form.format(f"{secret}").split()])
    ) or not secret.strip("/")


def test_the_keys_of_samples_are_hidden_and_their_indices_kept():
    def stored(text):
        return privacy.public_fields(Finding("non-finite-loss", text), is_warning=True)["message"]

    assert stored("NaN in samples 'Doe' and 'Roe' of Scans.") == "NaN in samples [hidden] of Scans."
    assert stored("NaN in sample (1, 'Doe') of Scans.") == "NaN in sample [hidden] of Scans."
    assert stored("NaN in sample 9 of Scans.") == "NaN in sample 9 of Scans."


@pytest.mark.parametrize("size", [0, 300, 900])
def test_a_full_home_harms_neither_the_run_nor_the_report(cpu, home, show, size):
    def program():
        with open(os.devnull, "w") as nowhere:
            sys.stdout = sys.stderr = nowhere
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            (trainer := one_cpu()).fit(Net(), loader())
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        return trainer.global_step, report(trainer).findings

    assert cpu.run(program, **home).healthy() == (16, [])
    code, text = show()
    assert "The job has ended" in text if size == 900 else code == 2


def test_a_record_that_is_cut_anywhere_is_read_up_to_there(show):
    whole = FIXTURE.read_bytes()
    for size in range(whole.index(b"\n"), len(whole), 23):
        Path("cut.jsonl").write_bytes(whole[:size])
        assert show("cut.jsonl")[0] in (0, 1)


def test_format_1_is_read_whole(show):
    code, job = show(FIXTURE, "--json")
    assert (code, job["ending"]["state"], [found["id"] for found in job["findings"]]) == (
        1,
        "finished",
        ["non-finite-loss", "non-finite-checkpoint"],
    )
    [run] = job["runs"]
    assert run["seconds"]["data"] > run["seconds"]["step"] and "num_workers" in run["causes"][0]["fix"]
    assert run["checkpoints"] and job["last_heartbeat"]["step"] > 0 and "█" in show(FIXTURE)[1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("loss,step\n", "is not the record of a job"),
        ('{"kind": "job", "format": 2}\n', "upgrade lightning-safe"),
        ('{"kind": "job", "format": 1}\n', "did not write"),
    ],
)
def test_another_file_is_refused(show, text, words):
    Path("other").write_text(text)
    code, said = show("other")
    assert code == 2 and words in said


def test_the_latest_job_of_this_folder_is_shown_and_any_other_by_its_name(cpu, home, show):
    def job_in(folder, script):
        def program():
            os.chdir(folder)
            sys.argv = [Path(script)]
            one_cpu().fit(Net(), loader())

        Path(folder).mkdir(exist_ok=True)
        cpu.run(program, **home).healthy()

    for arguments in (".", "old.py"), (".", "new.py"), ("other", "other.py"):
        job_in(*arguments)
    assert show("--json")[1]["command"] == ["new.py"]
    assert show(files.records()[-1].stem[:22], "--json")[1]["command"] == ["old.py"] and show("1999")[0] == 2


def test_old_records_are_pruned_and_no_other_file(home):
    folder, long_ago = files.create().parent, (time.time() - 3600,) * 2
    names = ["notes.jsonl", *(f"20200101-000000-{number:06}-1.jsonl" for number in range(700))]
    for name in names:
        (folder / name).touch()
        os.utime(folder / name, None if name == names[1] else long_ago)
    os.truncate(folder / names[-1], 32 * 2**20)
    files.create()
    left = set(os.listdir(folder))
    assert {names[0], names[1], names[-1]} <= left and names[2] not in left and 250 < len(left) < 260


def test_a_server_that_predicts_without_end_does_not_fill_its_record(cpu, home):
    def program():
        trainer, model = one_cpu(), AllStages()
        for _ in range(200):
            trainer.predict(model, loader(*rows(4)))
        return len(report(trainer).job["runs"])

    assert 100 <= cpu.run(program, **home).healthy() < 110


@pytest.mark.slow
def test_the_command_imports_no_torch():
    source = (
        f"import sys, lightning_safe.cli as c; c.main(['report', {str(FIXTURE)!r}]); sys.exit('torch' in sys.modules)"
    )
    [outcome] = run_commands(["-c", source])
    assert outcome.code == 0 and "waiting for data" in outcome.output


@pytest.mark.slow
def test_a_native_crash_under_run_gives_the_signal_and_the_line(home, show):
    source = """
        import ctypes
        from tests.support.models import *
        class Model(Net):
            def training_step(self, batch, batch_idx):
                ctypes.string_at(0)
        pl.Trainer(**QUIET, accelerator="cpu").fit(Model(), loader())
    """
    outcome = under_run(source)
    assert outcome.code == -signal.SIGSEGV and "nothing was watched" not in outcome.output
    assert "SIGSEGV" in (finding := outcome.finding("native-crash")) and "train.py:6 in training_step" in finding
    code, text = show()
    assert code == 1 and "killed by SIGSEGV at train.py:6" in text and reader.read(files.records()[0])["findings"]


@pytest.mark.parametrize(
    ("source", "code", "times"),
    [
        ("import subprocess, sys; subprocess.run([sys.executable, '-c', 'import os; os.abort()'])", 0, 1),
        ("import os\ntry: os.wait()\nexcept ChildProcessError: os._exit(3)", 3, 1),
        ("import os, sys\nos.wait() if os.fork() else os.abort()\nsys.stderr = None", 0, 1),
        ("1 / 0", 1, 0),
    ],
)
def test_a_program_without_a_trainer_is_told_so_once_and_a_crash_that_it_survives_is_its_own(source, code, times):
    Path("tmp").mkdir()
    outcome = under_run(source, TMPDIR=os.path.abspath("tmp"))
    assert (outcome.code, outcome.ids, outcome.output.count("nothing was watched")) == (code, [], times)
    assert os.listdir("tmp") == []


def test_a_crash_in_a_thread_of_a_library_gives_the_line_that_waits_for_it():
    source = """
        import ctypes
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        libc.pthread_create(ctypes.byref(thread), None, libc.strlen, None) or libc.pthread_join(thread, None)
    """
    finding = under_run(source).finding("native-crash")
    assert "where: train.py:4" in finding and "likely" in finding
