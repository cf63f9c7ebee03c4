"""What every check together adds to a step, against stock Lightning in processes that never import us.

Whole runs differ by several per cent on a small machine, which would drown the answer. So three runs take turns, a
stretch of steps each: stock, safe, and stock again, which shows the noise.
"""

import argparse
import logging
import multiprocessing
import os
import socket
import tempfile
import time
import warnings
from typing import NamedTuple

import numpy as np
import psutil
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from torch import nn

BATCH = (torch.ones(4, 4), torch.zeros(4, dtype=torch.int64))
TURNS = ("stock", "safe", "stock again")


class Case(NamedTuple):
    ranks: int
    seconds: float  # Of arithmetic in a step.
    stretch: int
    sized: bool = True
    network: str = "linear"
    stretches: int = 200
    loop: str = "trainer"


CASES = {
    "One device, `Linear(4, 3)`": Case(1, 0, 30),
    "One device, 20 ms": Case(1, 0.02, 4),
    "Two ranks, `Linear(4, 3)`": Case(2, 0, 15),
    "Two ranks, 20 ms": Case(2, 0.02, 4),
    "Two ranks, 20 ms, a stream": Case(2, 0.02, 4, sized=False),
    "One device, 10,000 parameter tensors": Case(1, 0, 3, network="many", stretches=60),
    "One device, a transformer of 100 million parameters": Case(1, 0, 3, network="transformer", stretches=30),
    "A plain loop, `Linear(4, 3)`": Case(1, 0, 30, loop="plain"),
    "A plain loop, 20 ms": Case(1, 0.02, 4, loop="plain"),
    "A plain loop, 10,000 parameter tensors": Case(1, 0, 3, network="many", stretches=60, loop="plain"),
    "Fabric, `Linear(4, 3)`": Case(1, 0, 30, loop="fabric"),
    "Fabric, 20 ms": Case(1, 0.02, 4, loop="fabric"),
    "Fabric on two ranks, 20 ms": Case(2, 0.02, 4, loop="fabric"),
}


class Many(nn.ModuleList):
    def forward(self, x):
        return sum(layer(x) for layer in self)


def transformer():
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    return nn.Sequential(nn.Linear(4, 768), nn.TransformerEncoder(layer, 14), nn.Linear(768, 3))


NETWORKS = {
    "linear": lambda: nn.Linear(4, 3),
    "many": lambda: Many(nn.Linear(4, 3) for _ in range(5000)),
    "transformer": transformer,
}


class Model(pl.LightningModule):
    def __init__(self, seconds=0, network="linear"):
        super().__init__()
        self.net, self.seconds, self.matrix = NETWORKS[network](), seconds, torch.ones(64, 64)

    def training_step(self, batch, batch_idx):
        until = time.perf_counter() + self.seconds
        while time.perf_counter() < until:
            self.matrix @ self.matrix
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5)


class TakingTurns(Model):
    def __init__(self, case, my_turn, next_turn):
        super().__init__(case.seconds, case.network)
        self.stretch, self.my_turn, self.next_turn = case.stretch, my_turn, next_turn
        self.clock = []

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % self.stretch == 0 and os.environ["LOCAL_RANK"] == "0":
            self.my_turn.acquire()
        self.clock.append(time.perf_counter())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (batch_idx + 1) % self.stretch == 0 and os.environ["LOCAL_RANK"] == "0":
            self.next_turn.release()


class WatchingMemory(Model):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 10_000 == 9_999:
            self.print(f"step {batch_idx + 1}: {psutil.Process().memory_info().rss / 2**20:.1f} MiB resident")


def own_loop(model, loader, ranks, on_fabric):
    optimizer, backward = model.configure_optimizers(), torch.Tensor.backward
    if on_fabric:
        (fabric := Fabric(accelerator="cpu", devices=ranks)).launch()
        model.net, optimizer = fabric.setup(model.net, optimizer)
        loader, backward = fabric.setup_dataloaders(loader, use_distributed_sampler=False), fabric.backward
    for index, batch in enumerate(loader):
        model.on_train_batch_start(batch, index)
        optimizer.zero_grad()
        backward(model.training_step(batch, index))
        optimizer.step()
        model.on_train_batch_end(None, batch, index)


def fit(model, ranks, steps, safe, sized=True, loop="trainer"):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    os.environ["LIGHTNING_SAFE_IGNORE"] = "slow-run"  # Each run waits for its turn in a hook.
    if safe:
        import lightning_safe
    loader = torch.utils.data.DataLoader(range(steps), batch_size=None, collate_fn=lambda _: BATCH)
    if loop != "trainer":
        if safe:
            lightning_safe.watch()
        return own_loop(model, loader, ranks, loop == "fabric")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    if folder := os.environ.get("BENCHMARK_CHECKPOINTS"):
        quiet |= {"enable_checkpointing": True, "default_root_dir": folder}
    trainer = pl.Trainer(
        accelerator="safe_cpu" if safe else "cpu", devices=ranks, max_epochs=1, use_distributed_sampler=False, **quiet
    )
    trainer.fit(model, loader if sized else (batch for batch in loader))


def rank_main(case, turn, rank, port, semaphores, results):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    model = TakingTurns(case, semaphores[turn], semaphores[(turn + 1) % len(TURNS)])
    fit(model, case.ranks, case.stretches * case.stretch, TURNS[turn] == "safe", case.sized, case.loop)
    if rank == 0:
        results.put((turn, np.median(np.diff(np.reshape(model.clock, (case.stretches, case.stretch))), axis=1) * 1e6))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def measure(case):
    """Each run's median step in each stretch but the first, in microseconds."""
    context = multiprocessing.get_context("fork")
    semaphores, results = [context.Semaphore(turn == 0) for turn in range(len(TURNS))], context.Queue()
    processes = [
        context.Process(target=rank_main, args=(case, turn, rank, port, semaphores, results), daemon=True)
        for turn, port in enumerate(free_port() for _ in TURNS)
        for rank in range(case.ranks)
    ]
    for process in processes:
        process.start()
    times = dict(results.get(timeout=600) for _ in TURNS)
    for process in processes:
        process.join(60)
    return [times[turn][1:] for turn in range(len(TURNS))]


def against(stock, other):
    change = 100 * (other - stock) / stock.mean()
    return f"{change.mean():+.1f}% ± {2 * change.std(ddof=1) / len(change) ** 0.5:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="watch the memory over 100,000 safe steps instead")
    parser.add_argument("--resume", action="store_true", help="with checkpoints, and ready to save on a failure")
    parser.add_argument("only", nargs="?", default="", help="words in the names of the cases to run")
    arguments = parser.parse_args()
    folder = tempfile.TemporaryDirectory()
    if arguments.resume:
        os.environ.update(BENCHMARK_CHECKPOINTS=folder.name, SLURM_JOB_ID="1")
    if arguments.memory:
        fit(WatchingMemory(), 2, 100_000, safe=True)
        return
    print("| Step | Stock (µs) | Safe (µs) | Safe against stock | Stock against stock |\n|---|---|---|---|---|")
    for name, case in (item for item in CASES.items() if arguments.only in item[0]):
        stock, safe, again = measure(case)
        print(f"| {name} | {stock.mean():.0f} | {safe.mean():.0f} | {against(stock, safe)} | {against(stock, again)} |")


if __name__ == "__main__":
    main()
