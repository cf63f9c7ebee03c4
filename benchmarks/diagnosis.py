"""Seconds for `explain` and `scan`, for a cause in a large batch, and for the replay of a RoBERTa-sized model."""

import importlib.util
import itertools
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

ERROR = b"RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`\n"
LINE = b"[rank3]: Epoch 12:  41%|####      | 410/1000 [01:02<01:29,  6.61it/s, v_num=3, train_loss=0.412]\n"


def explain():
    logs = {
        "a traceback": [LINE] * 30,
        "100 MB of progress bars": itertools.repeat(LINE, 10**8 // len(LINE)),
        "10 MB of lines that all differ": (f"Loaded the sample {uuid.uuid4()}.jpeg\n".encode() for _ in range(166_667)),
    }
    for name, lines in logs.items():
        with tempfile.NamedTemporaryFile() as log:
            log.writelines(lines)
            log.write(ERROR)
            log.flush()
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "lightning_safe", "explain", log.name], capture_output=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(f"explain, {name}: {time.perf_counter() - started:.2f} s, {peak:.0f} MiB")


def scan():
    """The files are those of Lightning itself, over again until there are 1,000."""
    package = Path(importlib.util.find_spec("pytorch_lightning").origin).parent
    files = list(itertools.islice(itertools.cycle(sorted(package.rglob("*.py"))), 1000))
    with tempfile.TemporaryDirectory() as project:
        for number, file in enumerate(files):
            shutil.copy(file, Path(project, f"{file.stem}_{number}.py"))
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lightning_safe", "scan", project], capture_output=True)
        seconds = time.perf_counter() - started
    lines = sum(file.read_bytes().count(b"\n") for file in files)
    print(f"scan, 1,000 files of {lines:,} lines in all: {seconds:.1f} s")


def replay():
    import torch
    import transformers

    from lightning_safe.cuda.cpu_replay import Step, find_fault

    config = transformers.RobertaConfig(vocab_size=50265, max_position_embeddings=514)
    model = transformers.RobertaForSequenceClassification(config)
    for name, label in {"a bad label in the last": 7, "no fault in any": 1}.items():
        batches = [{"input_ids": torch.full((32, 512), 5), "labels": torch.full((32,), n)} for n in (0, 0, 0, label)]
        started = time.perf_counter()
        outcome = find_fault(model, [Step(batch, "", lambda cpu_model, batch: cpu_model(**batch)) for batch in batches])
        print(f"replay, {name} of four 32 x 512 batches: {time.perf_counter() - started:.1f} s")
        print("   ", getattr(outcome, "message", outcome))


def large_batch():
    import torch

    from lightning_safe.errors.causes import find_cause
    from lightning_safe.errors.failure import Failure

    model = torch.nn.Linear(4, 3)
    for count in 10_000, 100_000:
        batch = [*(torch.ones(4) for _ in range(count)), torch.ones(4).double()]
        try:
            model(batch[-1] * 2)
        except RuntimeError as error:
            started = time.perf_counter()
            finding = find_cause(Failure(error, model, batch), [], [])
            print(f"{finding.id} among {count:,} tensors: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    explain()  # First, while this process is small: a child's peak memory starts from its parent's.
    scan()
    large_batch()
    replay()
