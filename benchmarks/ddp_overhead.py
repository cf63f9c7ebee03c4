"""What SafeDDPStrategy costs on two CPU ranks with a Linear(4, 3), where there is no real work to hide behind.

Whole runs differ from each other by several per cent on a small machine, which would drown the answer. So one long run
takes turns, step by step: stock, safe, stock again. The two stock series show the noise.
"""

import argparse
import functools
import logging
import statistics
import time
import warnings

import numpy as np
import psutil
import pytorch_lightning as pl
import torch

import lightning_safe

BATCH = (torch.ones(4, 4), torch.zeros(4, dtype=torch.int64))
STRETCHES = 20
TURNS = ("stock", "safe", "stock again")


class Timed(pl.LightningModule):
    def __init__(self, steps):
        super().__init__()
        self.net = torch.nn.Linear(4, 3)
        self.steps = steps

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(self.steps), batch_size=None, collate_fn=lambda _: BATCH)

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.first_step = time.perf_counter()
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class WatchingMemory(Timed):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 10_000 == 9_999:
            self.print(f"step {batch_idx + 1}: {psutil.Process().memory_info().rss / 2**20:.1f} MiB resident")


def clocks():
    return np.array([time.perf_counter(), time.thread_time()])


class TakingTurns(Timed):
    """For a stock step, the strategy becomes a DDPStrategy and our hooks are taken off. The watchdog stays on."""

    def on_train_start(self):
        owners = [self.trainer.strategy, self.trainer.fit_loop.epoch_loop._results]  # noqa: SLF001
        self.hooks = [(vars(o), k, v) for o in owners for k, v in vars(o).items() if isinstance(v, functools.partial)]
        self.seconds, self.began = np.full((self.steps, 2), np.nan), np.nan

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seconds[batch_idx] = clocks() - self.began
        self.make_safe(TURNS[(batch_idx + 1) % 3] == "safe" or self.trainer.is_last_batch)
        self.began = clocks()

    def make_safe(self, safe):
        self.trainer.strategy.__class__ = lightning_safe.SafeDDPStrategy if safe else pl.strategies.DDPStrategy
        for state, name, hook in self.hooks:
            state.update({name: hook}) if safe else state.pop(name, None)


def fit(strategy, model):
    """Returns the milliseconds from building the Trainer to the first step."""
    started = time.perf_counter()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    pl.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, use_distributed_sampler=False, **quiet
    ).fit(model)
    return (model.first_step - started) * 1e3


def compare(times, turn):
    """The mean over the stretches, and the mean change against stock with two standard errors."""
    change = 100 * (times[:, turn] / times[:, 0] - 1)
    return f"{times[:, turn].mean():.0f} | {change.mean():+.1f}% ± {2 * change.std(ddof=1) / STRETCHES**0.5:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="watch the memory over 100,000 safe steps instead")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    if options.memory:
        fit("safe_ddp", WatchingMemory(100_000))
        return
    fit("ddp", Timed(1))
    stock, safe = zip(*[(fit("ddp", Timed(1)), fit("safe_ddp", Timed(1))) for _ in range(10)], strict=True)
    fit("safe_ddp", model := TakingTurns(STRETCHES * 900))
    if not model.trainer.is_global_zero:
        return
    # Two ranks and gloo's threads wait for each other's cores, so the elapsed time is taken from undisturbed steps.
    stretches = model.seconds.reshape(STRETCHES, -1, len(TURNS), 2) * 1e6
    elapsed, cpu = np.nanpercentile(stretches[..., 0], 10, axis=1), np.nanmedian(stretches[..., 1], axis=1)
    print("| | Elapsed (µs) | Against stock | Main thread's CPU (µs) | Against stock |\n|---|---|---|---|---|")
    for turn, name in enumerate(TURNS):
        print(f"| {name} | {compare(elapsed, turn)} | {compare(cpu, turn)} |")
    print(
        f"Before the first step: stock {statistics.median(stock):.0f} ms, safe {statistics.median(safe):.0f} ms", end=""
    )
    print(f" ({safe[0]:.0f} ms the first time).")


if __name__ == "__main__":
    main()
