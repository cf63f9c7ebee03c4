"""The time from SIGTERM until a job has saved and ended, with 5 GB of state and 8 workers with pinned memory."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_safe import SafeTrainer

WIDTH, LAYERS = 4096, 25  # With AdamW's two moments, 12 bytes for each of 420 million weights.


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        if batch_idx == 20:
            print("training", flush=True)
        return self.layers(batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


def train(folder: str) -> None:
    data = DataLoader(TensorDataset(torch.randn(20_000, WIDTH)), 16, shuffle=True, num_workers=8, pin_memory=True)
    saver = pl.callbacks.ModelCheckpoint(folder)
    SafeTrainer(devices=1, callbacks=saver, logger=False, enable_progress_bar=False).fit(Model(), data)


def measure() -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        job = subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE, start_new_session=True)
        assert b"training\n" in job.stdout
        started = time.perf_counter()
        os.killpg(job.pid, signal.SIGTERM)
        code, seconds = job.wait(300), time.perf_counter() - started
        [file] = Path(folder).iterdir()
        step = torch.load(file, mmap=True, map_location="cpu")["global_step"]
        print(f"exit code {code} after {seconds:.1f} s; {file.name}, {file.stat().st_size / 1e9:.1f} GB, step {step}")


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else measure()
