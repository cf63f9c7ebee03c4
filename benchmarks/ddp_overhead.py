"""What SafeDDPStrategy costs on two CPU ranks with a Linear(4, 3), where there is no real work to hide behind.

Stock, safe and stock again take turns in one pair of processes. The two stock series show the noise.
"""

import argparse
import logging
import statistics
import time
import warnings

import psutil
import pytorch_lightning as pl
import torch

import lightning_safe  # noqa: F401

BATCH = (torch.ones(4, 4), torch.zeros(4, dtype=torch.int64))


class Timed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 3)
        self.memory = []

    def training_step(self, batch):
        if self.global_step == 0:
            self.first_step = time.perf_counter()
        if self.global_step % 10_000 == 9_999:
            self.memory.append(psutil.Process().memory_info().rss / 2**20)
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_end(self):
        self.last_step = time.perf_counter()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Repeated:
    def __init__(self, steps):
        self.steps = steps

    def __len__(self):
        return self.steps

    def __iter__(self):
        return (BATCH for _ in range(self.steps))


def fit(strategy, steps):
    """Returns the model, the seconds before its first step, and the microseconds per step."""
    started, model = time.perf_counter(), Timed()
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet).fit(model, Repeated(steps))
    return model, model.first_step - started, (model.last_step - model.first_step) / steps * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--memory-steps", type=int, default=100_000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    fit("ddp", 100)
    first_safe = fit("safe_ddp", 100)[1]
    names = {"stock": "ddp", "safe": "safe_ddp", "stock again": "ddp"}
    runs = {name: [] for name in names}
    for number in range(options.rounds):
        for name in [*names, *names][number % 3 :][:3]:
            runs[name].append(fit(names[name], options.steps)[1:])
    model = fit("safe_ddp", options.memory_steps)[0]
    if not model.trainer.is_global_zero:
        return
    print("| | Step (µs, median) | Against stock (mean ± 2 s.e.) | Before the first step (ms) |\n|---|---|---|---|")
    for name, own in runs.items():
        changes = [100 * (mine[1] / stock[1] - 1) for mine, stock in zip(own, runs["stock"], strict=True)]
        spread = 2 * statistics.stdev(changes) / len(changes) ** 0.5
        start, step = (statistics.median(column) for column in zip(*own, strict=True))
        print(f"| {name} | {step:.0f} | {statistics.mean(changes):+.1f}% ± {spread:.1f} | {start * 1e3:.0f} |")
    print(f"The first safe run of a process: {first_safe * 1e3:.0f} ms before its first step.")
    print("Resident memory (MiB) every 10,000 steps:", *(f"{size:.1f}" for size in model.memory))


if __name__ == "__main__":
    main()
