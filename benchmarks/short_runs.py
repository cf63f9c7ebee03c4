"""The CPU time of programs that pay our set-up again and again, against stock in a process that never imports us."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROUNDS = 7
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(pl.LightningModule):
    def __init__(self, transformers=0, metrics=0, vocabulary=None):
        super().__init__()
        self.save_hyperparameters()
        layers = [nn.TransformerEncoderLayer(16, 2, 16) for _ in range(transformers)]
        self.net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), *layers, nn.Linear(16, 3))

    def forward(self, batch):
        return self.net(batch[0])

    def training_step(self, batch, batch_idx):
        for number in range(self.hparams.metrics):
            self.log(f"metric_{number}", float(number), on_epoch=True)
        return nn.functional.cross_entropy(self(batch), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader(batches=1):
    return DataLoader(TensorDataset(torch.randn(32, 4), torch.randint(3, (32,))), 32 // batches)


def predictions(build):
    trainer, model, data = build(), Model(), loader()
    for _ in range(150):
        trainer.predict(model, data)


def sweep(build):
    for _ in range(20):
        build(max_epochs=2).fit(Model(), loader(4), loader())


def large_hyperparameter(build):
    vocabulary = {f"word {number}": number for number in range(100_000)}
    build(max_epochs=3).fit(Model(vocabulary=vocabulary), loader(), loader())


PROGRAMS = {
    "One batch an epoch, four transformer layers": lambda build: build(max_epochs=60, enable_checkpointing=False).fit(
        Model(transformers=4), loader()
    ),
    "One batch an epoch, two linear layers": lambda build: build(max_epochs=300, enable_checkpointing=False).fit(
        Model(), loader()
    ),
    "The same with a validation and a checkpoint in each epoch": lambda build: build(max_epochs=60).fit(
        Model(), loader(), loader()
    ),
    "150 `predict` calls of one batch": predictions,
    "20 Trainers, of eight steps and two checkpoints each": sweep,
    "A hyperparameter of 100,000 entries, three checkpoints": large_hyperparameter,
    "1,000 logged metrics": lambda build: build(max_epochs=2).fit(Model(metrics=1000), loader(2), loader()),
}


def serve(connection, safe):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    if safe:
        import lightning_safe  # noqa: F401

    def build(**flags):
        return pl.Trainer(accelerator="safe_cpu" if safe else "cpu", **QUIET, **flags)

    while True:
        program = PROGRAMS[connection.recv()]
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            started = time.process_time()
            program(build)
            connection.send(time.process_time() - started)


def start_up():
    """Prints what `lightning-safe run` adds to a script that only imports Lightning and builds a Trainer."""
    seconds = {"stock": [], "safe": []}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text("import pytorch_lightning as pl\npl.Trainer(accelerator='cpu', logger=False)\n")
        for _ in range(ROUNDS):
            for name, words in ("stock", []), ("safe", ["-m", "lightning_safe", "run"]):
                before = sum(os.times()[2:4])
                subprocess.run([sys.executable, *words, script], check=True, capture_output=True)
                seconds[name].append(sum(os.times()[2:4]) - before)
    print(f"Start-up: {min(seconds['stock']):.2f} s on stock, and {min(seconds['safe']):.2f} s under `run`")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-up", action="store_true", help="time the start of a script under `run` instead")
    if parser.parse_args().start_up:
        return start_up()
    context, connections = multiprocessing.get_context("fork"), []
    for safe in False, True:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, safe), daemon=True).start()
        connections.append(ours)
    print("| Program | Stock (s) | Safe (s) | Times stock |\n|---|---|---|---|")
    for name in PROGRAMS:
        rounds = [[one.send(name) or one.recv() for one in connections] for _ in range(ROUNDS)]
        stock, safe = map(min, zip(*rounds, strict=True))
        print(f"| {name} | {stock:.2f} | {safe:.2f} | {safe / stock:.2f} |")


if __name__ == "__main__":
    main()
