"""Microseconds to move a batch to the meta device (or the one given), which leaves only the traversal's own cost."""

import sys
import timeit
import types

import torch
from accelerate.utils import send_to_device
from pytorch_lightning.utilities import move_data_to_device

from lightning_safe import move_to_device
from lightning_safe.batches import fields
from lightning_safe.batches.transfer import Transfer

ROUNDS, CALLS = 40, 200


def tensor():
    return torch.zeros(4)


BATCHES = {
    "pair": (tensor(), tensor()),
    "10-key dict": {f"key{number}": tensor() for number in range(10)},
    "16-image detection": ([tensor() for _ in range(16)], [{"boxes": tensor(), "labels": tensor()} for _ in range(16)]),
    "text with 256 strings": {"ids": tensor(), "mask": tensor(), "texts": [f"text {n}" for n in range(256)]},
}


def contenders(batch, device):
    tensors, transfer = [item for _, item in fields(batch)], Transfer(device)
    return {
        "Lightning": lambda: move_data_to_device(batch, device),
        "accelerate": lambda: send_to_device(batch, device, non_blocking=True),
        "In a safe Trainer": lambda: transfer(batch),
        "`move_to_device`": lambda: move_to_device(batch, device),
        "bare `.to`": lambda: [item.to(device, non_blocking=True) for item in tensors],
    }


def main():
    device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "meta")
    print("| Batch |", " | ".join(contenders((), device)), "|\n|---|---|---|---|---|---|")
    for name, batch in BATCHES.items():
        moves = contenders(batch, device).values()
        # Taking turns spreads any other load on the machine evenly.
        rounds = [[timeit.timeit(move, number=CALLS) for move in moves] for _ in range(ROUNDS)]
        print(f"| {name} |", " | ".join(f"{min(times) / CALLS * 1e6:.1f}" for times in zip(*rounds, strict=True)), "|")
    vocabulary = types.SimpleNamespace(words={f"word {n}": types.SimpleNamespace(index=n) for n in range(100_000)})
    move = contenders((tensor(), vocabulary), device)["In a safe Trainer"]
    seconds = min(timeit.repeat(move, number=CALLS)) / CALLS
    print(f"A tensor beside a vocabulary of 100,000 entries: {seconds * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
