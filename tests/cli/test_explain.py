import gzip
import io
import json
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest

from lightning_safe import catalogue
from lightning_safe.cli import main
from lightning_safe.diagnosis import logs
from lightning_safe.diagnosis.signatures import recognise, signatures

LOG = """\
Epoch 0:  40%|████      | 4/10
Traceback (most recent call last):
RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4242
Traceback (most recent call last):
  File "train.py", line 9, in <module>
AttributeError: 'numpy.ndarray' object has no attribute 'dim'
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
"""


@pytest.fixture
def explain(capsys):
    def run(content, code=1):
        Path("job.log").write_bytes(content if isinstance(content, bytes) else content.encode())
        assert main(["explain", "job.log", "--json"]) == code
        return json.loads(capsys.readouterr().out)

    return run


def wrapped(text, width, prefix=""):
    return "".join(
        f"{prefix}{line[at : at + width]}\n" for line in text.splitlines() for at in range(0, len(line), width)
    )


FORMS = {
    "plain": LOG,
    "CRLF": LOG.replace("\n", "\r\n"),
    "CR": LOG.replace("\n", "\r"),
    "colour": LOG.replace("object", "\x1b[1;31mobject\x1b[0m"),
    "UTF-8 with a mark": LOG.encode("utf-8-sig"),
    "UTF-16": LOG.encode("utf-16"),
    "UTF-16 without a mark": LOG.encode("utf-16-be"),
    "Windows-1252": LOG.replace("'", "\u2019").encode("cp1252", "replace"),
    "curly quotes": LOG.replace(" '", " \u2018").replace("'", "\u2019"),
    "HTML": LOG.replace("'", "&#39;"),
    "gzip": gzip.compress(LOG.encode()),
    "notebook": json.dumps({"traceback": LOG.replace("object", "\x1b[0mobject").splitlines()}, indent=1),
    "ranks": wrapped(LOG, 200, "[rank1]: "),
    "wrapped with ranks": wrapped(LOG, 37, "[rank1]: "),
    "wrapped under srun": wrapped(LOG, 37, " 3: "),
    "wrapped with times": wrapped(LOG, 37, "2026-01-02T03:04:05.678Z "),
    "quoted in a forum": "\n".join(
        textwrap.fill(line, 34, initial_indent="> ", subsequent_indent="> ") for line in LOG.splitlines()
    ),
    "in a box": "".join(f"│ {line} │\n" for line in wrapped(LOG, 37).splitlines()),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_root_is_found_in_a_log_of_any_form(explain, form):
    assert [cause["id"] for cause in explain(FORMS[form])["causes"]] == ["numpy-batch"]


def test_the_stable_form(explain):
    entry = catalogue.entries()["numpy-batch"]
    report = explain(LOG.replace("\n", "\r\n"))
    assert [error["line"] for error in report.pop("other_errors")] == [3, 7]
    assert report == {
        "format": 1,
        "recognised": True,
        "findings": [],
        "root": {"name": "a numpy array where a tensor is needed", "line": 6, "text": LOG.splitlines()[5]},
        "causes": [
            {
                "id": entry.id,
                "cause": entry.cause,
                "how_to_tell": "the collate function returns arrays",
                "fix": entry.fix,
            }
        ],
        "unrecognised": None,
    }


@pytest.mark.parametrize(
    ("text", "first_cause"),
    [
        (
            "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED\nAssertion `t >= 0 && t < n_classes` failed.",
            "label-out-of-range",
        ),
        (
            "RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm(...)`",
            "mixed-cuda-libraries",
        ),
        (
            "ncclInvalidUsage: This usually reflects invalid usage\nDuplicate GPU detected : rank 1 and rank 0",
            "too-many-devices",
        ),
        ("TypeError: Trainer.__init__() got an unexpected keyword argument 'gpus'", "legacy-argument"),
        ("NotImplementedError: Support for `training_epoch_end` has been removed in v2.0.0.", "removed-api"),
        (
            "ImportError: /lib/_XLAC.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN5torch",
            "xla-version-mismatch",
        ),
        ("TPU initialization failed: Expected 4 worker addresses, got 1.", "tpu-addresses"),
        (
            "DataLoader worker (pid 7) is killed by signal: Bus error. Workers may be out of shared memory.",
            "shared-memory-full",
        ),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)", "deadlock"),
    ],
)
def test_reported_errors(explain, text, first_cause):
    assert explain(text)["causes"][0]["id"] == first_cause


@pytest.mark.parametrize("signature", signatures(), ids=lambda signature: signature.name)
def test_a_signature_needs_the_whole_of_one_of_its_texts(signature):
    for phrases in signature.texts:
        text = " some words ".join(phrase.decode() for phrase in phrases)
        assert signature in recognise(text) and signature not in recognise(text[: len(text) // 3])


@pytest.mark.parametrize(
    "text",
    ["", "Epoch 3: 100% loss=0.1\nGPU available: True (cuda), used: True", "KeyError: 'label'", b"\xff\x00\xfe" * 99],
)
def test_unknown_text_is_not_recognised(explain, text):
    report = explain(text, code=0)
    assert not report["recognised"] and report["causes"] == []


def test_an_unknown_error_beats_its_echo(explain):
    report = explain(LOG.replace("AttributeError: 'numpy.ndarray' object has no attribute", "KeyError:"), code=0)
    assert report["root"] is None and report["unrecognised"] == {"line": 6, "text": "KeyError: 'dim'"}


def test_a_finding_of_ours_is_pointed_out(explain):
    assert explain("[rank0]: lightning-safe[deadlock]: the ranks are")["findings"][0]["id"] == "deadlock"


@pytest.mark.parametrize("offset", [-30, 0, 7])
def test_a_long_log_is_read_in_bounded_memory_and_across_pieces(monkeypatch, offset):
    monkeypatch.setattr(logs, "CHUNK", 2**14)
    lines = 2**16 + offset // 16
    log = io.BytesIO(b"step 1 loss 0.5\n" * lines + b"RuntimeError: CUDA error: device-side assert triggered\n")
    signatures()
    tracemalloc.start()
    reading = logs.read_log(log)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reading.known[reading.root].line == lines + 1 and peak < 2**19


def test_an_entry(capsys):
    assert main(["explain", "lightning-safe[deadlock]"]) == 0
    assert catalogue.entries()["deadlock"].fix in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["explain", "deadlok"], "did you mean deadlock"), (["explain", "."], "cannot read"), ([], "COMMAND")],
)
def test_wrong_usage(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert words in capsys.readouterr().err


def test_a_pipe_gets_plain_text_and_torch_is_never_imported():
    command = [sys.executable, "-X", "importtime", "-m", "lightning_safe", "explain"]
    done = subprocess.run(
        command, input=LOG.replace("dim", "\x1b]0;title\x07"), capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1 and "numpy-batch" in done.stdout and "\x1b" not in done.stdout
    assert " torch\n" not in done.stderr and " lightning_safe.cli\n" in done.stderr
