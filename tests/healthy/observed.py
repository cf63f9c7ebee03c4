"""Runs a program in this process and notes all that its user could see. On stock, it never imports us."""

import os
import pickle
import re
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist

from tests.support.models import Net, loader, rank, weights

# A progress bar is drawn by the clock. What it shows is compared through progress_bar_metrics.
_BY_THE_CLOCK = re.compile(r"it/s|s/it|\d+%\||━")
# With us, a test on several ranks is exact. Its sums are in another order, which changes a number's last digits.
_ADVICE, _LAST_DIGITS = "recommended to use `Trainer(devices=1", re.compile(r"(?<=\d\.\d{5})\d{5,}")


# Colours, names that are drawn, and the time in a line that torch logs.
_NEVER_THE_SAME = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|_[0-9a-f-]{36}|\d\d:\d\d:\d\d\.\d+")


def collectives():
    """Every collective of this process so far, with its group and sizes. It needs TORCH_FR_BUFFER_SIZE on torch 2.9."""
    if not dist.is_initialized():
        return []
    c10d = torch._C._distributed_c10d
    dump = c10d._dump_nccl_trace if dist.get_backend() == "nccl" else c10d._dump_fr_trace
    entries = pickle.loads(dump(includeStackTraces=False)).get("entries", [])
    return [(entry["process_group"][0], entry["profiling_name"], entry["input_sizes"]) for entry in entries]


def run(program, ranks, safe, hardware):
    trainer_class, looked, log = pl.Trainer, set(), Path(f"output{rank()}")
    if safe:
        from lightning_safe import SafeTrainer
        from tests.support import spies

        trainer_class, looked = SafeTrainer, spies.checks_that_look()

    def build(ddp="ddp", **flags):
        defaults = {"max_epochs": 2, "accelerator": "cpu", "devices": ranks, "strategy": ddp if ranks > 1 else "auto"}
        return trainer_class(**{**defaults, **hardware, **flags})

    with log.open("w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    pl.seed_everything(1)
    trainer, *results = program(build)
    trainer.strategy.barrier()
    assert ("lightning_safe" in sys.modules) == safe
    text = _NEVER_THE_SAME.sub("", log.read_text()).replace("SafeDDP", "DDP")
    text = re.sub(" +", " ", _LAST_DIGITS.sub("", text)) if ranks > 1 else text
    lines = [line for line in text.splitlines() if line.strip() and _ADVICE not in line]
    metrics = repr([trainer.callback_metrics, trainer.progress_bar_metrics, trainer.logged_metrics, results])
    return looked, {
        "weights": weights(trainer.lightning_module),
        "metrics": _LAST_DIGITS.sub("", metrics) if ranks > 1 else metrics,
        "random state": torch.get_rng_state().tolist(),
        "collectives": collectives(),
        "output": [line for line in lines if not _BY_THE_CLOCK.search(line)],
    }


def plain_fit(build):
    (trainer := build()).fit(Net(), loader())
    return (trainer,)
