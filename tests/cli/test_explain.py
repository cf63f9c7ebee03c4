import gzip
import io
import json
import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest

from lightning_safe.cli import main
from lightning_safe.core import catalogue
from lightning_safe.core.signatures import recognise, signatures, squash
from lightning_safe.errors import logs

LOG = """\
Epoch 0:  40%|████      | 4/10
Traceback (most recent call last):
RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4242
Traceback (most recent call last):
  File "train.py", line 9, in <module>
AttributeError: 'numpy.ndarray' object has no attribute 'dim'
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
"""
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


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
    "UTF-32": LOG.encode("utf-32"),
    "Chinese Windows": f"\u8bad\u7ec3\u65f6\u62a5\u9519\n{LOG}".encode("gbk"),
    "a stray byte": b"\xff\n" + LOG.encode(),
    "a block of zeros": b"\0" * 4096 + LOG.encode(),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("shift", range(3))
def test_a_sample_that_ends_inside_a_character_does_not_change_the_encoding(explain, encoding, shift):
    log = " " * shift + "\x1b[1m" + "█" * 2**15 + "\nKeyError: 'größe'\n"
    assert explain(log.encode(encoding), code=0)["unrecognised"] == {"line": 2, "text": "KeyError: 'größe'"}


@pytest.mark.parametrize("start", [b"\xff\n", b"\0" * 4097 + b"\n"], ids=["a stray byte", "a hole"])
def test_damage_at_the_start_does_not_change_the_encoding(explain, start):
    log = start + "KeyError: 'größe'\n".encode()
    assert explain(log, code=0)["unrecognised"] == {"line": 2, "text": "KeyError: 'größe'"}


@pytest.mark.parametrize(
    ("first", "second"), [("utf-8", "utf-16"), ("utf-8", "utf-16-le"), ("utf-8", "utf-8-sig"), ("utf-16", "utf-16")]
)
def test_an_error_at_the_start_of_a_joined_part_is_the_root(explain, first, second):
    echo = "RuntimeError: Connection closed by peer [127.0.0.1]:1234\n"
    log = echo.encode(first) + "KeyError: 'lr0'\n".encode(second)
    assert explain(log, code=0)["unrecognised"] == {"line": 2, "text": "KeyError: 'lr0'"}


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
        size = " Tried to allocate more than 1EB" * bool(signature.garbage_size)
        assert signature.find(squash(text + size)) is not None
        assert signature.find(squash(text[: len(text) // 3] + size)) is None


FULL = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of {} of which"
POOL = "Allocation on device 0 would exceed allowed memory. (out of memory)\nRequested   : {}\nDevice limit   : 16 GiB"
HOST = "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate {} bytes. Error code 12"
EXABYTE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."


@pytest.mark.parametrize(
    ("text", "first_cause"),
    [
        (EXABYTE, "garbage-size"),
        (EXABYTE.replace("CUDA", "HIP"), "garbage-size"),
        (wrapped(EXABYTE, 30, "[rank1]: "), "garbage-size"),
        (FULL.format("131072.00 GiB", "139.81 GiB"), "garbage-size"),
        (FULL.format("3000.00 GiB", "8.00 GiB"), "garbage-size"),
        (FULL.format("3000.00 GiB", "79.15 GiB"), "out-of-memory"),
        (FULL.format("20.00 MiB", "79.15 GiB"), "out-of-memory"),
        ("CUDA out of memory. Tried to allocate 9000.00 GiB (GPU 0; 15.78 GiB total capacity;", "garbage-size"),
        (POOL.format("9000.00 GiB"), "garbage-size"),
        (POOL.format("2.00 GiB"), "out-of-memory"),
        (HOST.format(2**62), "garbage-size"),
        (HOST.format(2**37), "host-memory-full"),
    ],
)
def test_an_allocation_is_judged_by_its_size(explain, text, first_cause):
    report = explain(text)
    assert report["causes"][0]["id"] == first_cause and report["other_errors"] == []
    assert first_cause != "garbage-size" or len(report["causes"]) == 1


def test_a_real_shortage_that_came_first_is_the_root_of_a_garbage_size(explain):
    report = explain(f"[rank1]: {FULL.format('2.00 GiB', '79.15 GiB')}\n[rank0]: {EXABYTE}")
    assert report["causes"][0]["id"] == "out-of-memory" and [error["line"] for error in report["other_errors"]] == [2]


@pytest.mark.parametrize(
    ("rocm", "cuda"),
    [
        ("HIP out of memory. Tried to allocate 2.00 GiB", "CUDA out of memory"),
        ("HIP error: out of memory", "CUDA error: out of memory"),
        ("NCCL WARN HIP failure 'out of memory' at alloc.h:1", "NCCL WARN Cuda failure 'out of memory'"),
        ("CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`", "CUBLAS_STATUS_ALLOC_FAILED"),
        ("CUDA error: HIPBLAS_STATUS_NOT_SUPPORTED when calling", "CUBLAS_STATUS_NOT_SUPPORTED"),
        ("rocblas error: rocblas_status_internal_error when calling", "CUBLAS_STATUS_INTERNAL_ERROR"),
        ("rocBLAS error: Cannot read /lib/TensileLibrary.dat: Illegal seek for GPU arch : gfx906", NO_KERNEL),
        ("HIP error: invalid device function", NO_KERNEL),
        ("RuntimeError: miopenStatusAllocFailed", "CUDNN_STATUS_ALLOC_FAILED"),
        ("RuntimeError: miopenStatusBadParm", "cuDNN error: CUDNN_STATUS_BAD_PARAM"),
        ("aborting with error : HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation", "device-side assert triggered"),
        ("Memory access fault by GPU node-2 (Agent handle: 0x56)", "an illegal memory access was encountered"),
        ("RuntimeError: No HIP GPUs are available", "No CUDA GPUs are available"),
        ("HIP error: initialization error", "CUDA error: initialization error"),
        (
            "HIP error: driver version is insufficient for runtime version",
            "The NVIDIA driver on your system is too old",
        ),
        (
            "ImportError: libamdhip64.so.6: cannot open shared object file",
            "ImportError: libcuda.so: cannot open shared object file",
        ),
    ],
)
def test_rocms_errors_have_the_causes_of_cudas(rocm, cuda):
    [ours], [theirs] = recognise(rocm), recognise(cuda)
    assert (dict(ours.causes).keys(), ours.on_gpu) == (dict(theirs.causes).keys(), theirs.on_gpu)


MESH = "RuntimeError: Gloo connectFullMesh failed with [gloo/transport/tcp/pair.h:311] timed out connecting: SO_ERROR: "


@pytest.mark.parametrize(
    ("text", "is_loopback"),
    [
        (MESH + "Connection refused, remote=[127.0.1.1]:20901", True),
        (MESH + "Connection refused, remote=[127.0.0.1]:20901", True),
        ("[gloo/transport/tcp/pair.cc:761] connect [127.0.1.1]:60817: Connection refused", True),
        (MESH + "Connection refused, remote=[10.0.127.1]:20901", False),
        ("ERROR failed to connect, willRetry=1, retry=1, local=[127.0.0.1]:1, remote=[127.0.0.1]:2", False),
        ("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.1.1]:4242", False),
    ],
)
def test_gloo_connecting_to_loopback(text, is_loopback):
    assert [signature.causes[0][0] for signature in recognise(text)].count("gloo-loopback") == is_loopback


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Epoch 3: 100% loss=0.1\nGPU available: True (cuda), used: True",
        "KeyError: 'label'",
        "MIOpen(HIP): Warning [SQLiteBase] Unable to read system database file",
        b"\xff\x00\xfe" * 99,
    ],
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
    lines = 2**17 + offset // 16
    log = io.BytesIO(b"step 1 loss 0.5\n" * lines + b"RuntimeError: CUDA error: device-side assert triggered\n")
    logs.read_log(io.BytesIO(log.getvalue()))  # The tables are read and indexed once.
    tracemalloc.start()
    reading = logs.read_log(log)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert reading.known[reading.root].line == lines + 1 and peak < 2**20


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


@pytest.mark.parametrize("redirection", ["<&-", ">&-", "2>&-", ">&- 2>&-", ">/dev/full"])
@pytest.mark.parametrize("words", ["explain", "explain deadlock --json", "scan ."])
def test_a_closed_or_full_stream_gives_no_traceback(words, redirection):
    if "full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("no /dev/full")
    command = f'"{sys.executable}" -m lightning_safe {words} {redirection}'
    done = subprocess.run(command, shell=True, input=LOG, capture_output=True, text=True, timeout=60)
    assert done.returncode in (0, 1, 2) and "Traceback" not in done.stderr and "Exception ignored" not in done.stderr
    assert ("No space left" in done.stderr) == ("full" in redirection)


def test_a_reader_that_has_left_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "lightning_safe", "explain", "deadlock"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
