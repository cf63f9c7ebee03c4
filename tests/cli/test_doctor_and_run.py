import json
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning_safe.cli import main, probes
from lightning_safe.cuda import facts
from tests.support import cuda_standin
from tests.support.programs import ROOT, run_commands, write_script

NO_PERMISSION = 4  # NVML's answer about a GPU that the scheduler gave to another job.


def command(*words, **variables):
    return run_commands(["-m", "lightning_safe", *words], **variables)[0]


def report_of(outcome):
    return json.loads(outcome.output[outcome.output.index("{\n") :])


def with_torch(source):
    Path("broken/torch").mkdir(parents=True)
    Path("broken/torch/__init__.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(["broken", str(ROOT)])}


@pytest.mark.slow
def test_a_healthy_machine_exits_0():
    outcome = command("doctor")
    outcome.healthy()
    assert "ok     two-rank all-reduce" in outcome.output and "This machine can train" in outcome.output
    assert "on mps" not in outcome.output or sys.platform == "darwin"


@pytest.mark.slow
def test_each_dtype_is_tried_on_a_gpu(standin_variables):
    machine = {
        **standin_variables,
        "STANDIN_GPUS": 1,
        "STANDIN_CAPABILITY": 75,
        "FAIL_cublasGemmEx": cuda_standin.INVALID_VALUE,
    }
    outcome = command("doctor", "--json", "--cudnn", **machine)
    report = report_of(outcome)
    assert outcome.code == 1 and set(report) == {
        "format",
        "ok",
        "versions",
        "variables",
        "environment",
        "checks",
        "findings",
    }
    assert [(check["ok"], check["dtypes"]) for check in report["checks"]] == [
        (True, []),
        (False, ["float32", "float16"]),
        (True, []),
    ]
    [finding] = report["findings"]
    assert finding["id"] == "warmup-failed" and "float16 on cuda:0" in finding["message"]


class ForkedProbe(multiprocessing.get_context("fork").Process):
    """Stands for the doctor's ``Popen``, since a fresh interpreter takes seconds to import torch for each probe."""

    def __init__(self, words, **streams):
        super().__init__()
        self.words = words[words.index("-c") + 1 :]
        self.start()

    def run(self):
        sys.argv = list(map(str, self.words))
        probes.main()

    def poll(self):
        return self.exitcode


def doctor_with_forked_probes():
    with mock.patch("lightning_safe.cli.doctor.subprocess", Popen=ForkedProbe):
        sys.exit(main(["doctor", "--json"]))


def findings_and_checks(outcome):
    report = report_of(outcome)
    assert outcome.code == (not report["ok"]) == bool(report["findings"]), outcome
    return report["findings"], {check["name"]: check["ok"] for check in report["checks"]}


def found_by_the_first_probe(machine, **variables):
    return [finding.id for finding in machine.run(lambda: probes.environment()[1], **variables).healthy()]


@pytest.mark.parametrize(
    ("variables", "ids"),
    [
        (dict(STANDIN_NVML_ERROR=facts.NVML_MISMATCH), ["driver-broken"]),
        (dict(STANDIN_NVML_ERROR=facts.NVML_UNKNOWN, STANDIN_GPUS=0), ["driver-broken"]),
        (dict(STANDIN_NVML_ERROR=facts.NVML_UNKNOWN), []),
        (dict(STANDIN_NVML_ERROR=facts.NVML_NOT_LOADED, STANDIN_GPUS=0, NCCL_SOCKET_IFNAME="absent"), []),
        (dict(STANDIN_LOST_GPU=1, STANDIN_LOST_ERROR=facts.NVML_UNKNOWN), ["gpu-hardware-fault"]),
        (dict(STANDIN_LOST_GPU=1, CUDA_VISIBLE_DEVICES=0), []),
        (dict(STANDIN_LOST_GPU=1, STANDIN_LOST_ERROR=NO_PERMISSION), []),
        (dict(NCCL_SOCKET_IFNAME="absent,lo"), []),
        (dict(NCCL_SOCKET_IFNAME="=absent0"), ["nccl-setup"]),
    ],
    ids=str,
)
def test_what_the_first_probe_finds(standin, variables, ids):
    assert found_by_the_first_probe(standin, **variables) == ids


def test_a_driver_and_library_mismatch_fails(standin):
    outcome = standin.run(doctor_with_forked_probes, STANDIN_NVML_ERROR=facts.NVML_MISMATCH, STANDIN_GPUS=0)
    [finding], _ = findings_and_checks(outcome)
    assert finding["id"] == "driver-broken" and "version mismatch" in finding["evidence"]


def test_the_other_gpu_is_still_tried_when_one_is_lost(standin):
    [finding], checks = findings_and_checks(standin.run(doctor_with_forked_probes, STANDIN_LOST_GPU=1))
    assert finding["id"] == "gpu-hardware-fault" and "GPU 1" in finding["message"]
    assert finding["fix"].endswith("CUDA_VISIBLE_DEVICES=GPU-00000000-0000-0000-0000-000000000001")
    assert checks["warm-up on cuda:0"] and checks["two-rank all-reduce (gloo)"]


def test_a_lost_gpu_that_cuda_does_not_count_gives_the_same_finding(standin):
    [finding] = standin.run(lambda: probes.gpu("2")[1], STANDIN_LOST_GPU=1).healthy()
    assert finding.id == "gpu-hardware-fault"


def test_the_all_reduce_uses_the_users_interface(cpu):
    folder = os.getcwd()
    outcome = cpu.run(lambda: probes.all_reduce("gloo", "0", folder), GLOO_SOCKET_IFNAME="absent0")
    assert outcome.code == 1 and "absent0" in outcome.output


@pytest.mark.skipif(sys.platform == "darwin", reason="needs a torch whose MPS does not work")
def test_mps_is_tried_where_torch_offers_it(cpu):
    def program():
        torch.backends.mps.is_available = lambda: "environment" in sys.argv
        doctor_with_forked_probes()

    [finding], checks = findings_and_checks(cpu.run(program))
    assert finding["id"] == "warmup-failed" and "on mps" in finding["message"] and not checks["warm-up on mps"]


def test_a_broken_torch_is_replaced_by_one_that_fits_the_gpu(standin_variables):
    machine = {**standin_variables, **with_torch("raise ImportError"), "STANDIN_CAPABILITY": 61}
    [finding], _ = findings_and_checks(command("doctor", "--json", **machine))
    assert finding["id"] == "torch-import-failed" and finding["fix"].endswith("/cu126")


@pytest.mark.parametrize(
    ("source", "seconds", "finding_id", "words"),
    [
        ("raise ImportError('libcudnn.so.9: not there')", "60", "torch-import-failed", "libcudnn.so.9"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGSEGV)", "60", "probe-failed", "was killed by SIGSEGV"),
        ("import time; time.sleep(600)", "1", "probe-failed", "did not finish within 1 s"),
    ],
)
def test_a_torch_that_fails_crashes_or_hangs_is_a_finding(source, seconds, finding_id, words):
    outcome = command("doctor", "--timeout", seconds, **with_torch(source))
    assert words in outcome.stopped_with(finding_id) and outcome.code == 1


def test_the_report_holds_no_secrets():
    source = "import os; print(os.environ['HF_TOKEN'], os.environ['MIRROR'], flush=True); os._exit(3)"
    outcome = command("doctor", HF_TOKEN="hf_abcdefgh", MIRROR="https://me:hunter2@example.org", **with_torch(source))
    assert "[hidden] https://[hidden]@example.org" in outcome.output
    assert "hf_abcdefgh" not in outcome.output and "hunter2" not in outcome.output


@pytest.mark.slow
def test_run_trains_an_unchanged_script_with_safe_child_processes():
    source = """
        import sys
        assert "torch" not in sys.modules and sys.argv[1:] == ["--json", "--", "two words"]
        import lightning as L, torch

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                print(f"on {type(self.trainer.strategy).__name__}")  # One write, as two ranks print at once.
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = L.Trainer(gpus=0, num_processes=2, accelerator="ddp", max_steps=1)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1)))
    """
    outcome = command("run", write_script(source), "--json", "--", "two words")
    assert outcome.warned_with("legacy-argument") and outcome.output.count("on SafeDDPStrategy") == 2


def test_run_passes_on_the_exit_code_and_keeps_another_sitecustomize():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("CODE = 7")
    script = write_script("import sitecustomize, sys; sys.exit(sitecustomize.CODE)")
    assert command("run", script, PYTHONPATH="site").code == 7
    assert command("run", "absent.py").code == 2


def test_run_imports_no_other_command_before_it_starts_the_script():
    [outcome] = run_commands(["-X", "importtime", "-m", "lightning_safe", "run", write_script("")])
    imported = {line.rpartition(" ")[2] for line in outcome.output.splitlines()}
    assert outcome.code == 0 and "lightning_safe.cli" in imported
    assert imported.isdisjoint({"lightning_safe.cli.output", "lightning_safe.migration", "lightning_safe.cuda"})


def test_run_takes_torchrun_and_its_ranks_are_safe():
    source = """
        import os, sys
        print("rank", os.environ["RANK"], "lightning_safe" in sys.modules, os.environ["LIGHTNING_SAFE_ALL"])
    """
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    outcome = command("run", "torchrun", *meeting, "--nproc-per-node=2", write_script(source))
    assert outcome.code == 0 and outcome.output.count("True") == 2


def test_run_takes_a_shell_script_and_explains_a_missing_program():
    Path("train.sh").write_text(f'#!/bin/sh\n"{sys.executable}" -c "import sys; print(*sys.modules)"\nexit 7\n')
    Path("train.sh").chmod(0o755)
    outcome = command("run", "train.sh")
    assert outcome.code == 7 and "lightning_safe" in outcome.output.split()
    outcome = command("run", "torchrn")
    assert outcome.code == 2 and "no such program on PATH" in outcome.output
