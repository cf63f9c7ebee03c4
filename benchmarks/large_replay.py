"""How long the replay takes to name the line of a NaN in a batch that is too large to replay whole.

Run ``python -m benchmarks.large_replay``. It needs no GPU: the run's own step gives its NaN at once, and only the
replay computes. One row is at fault. It is a row of zeros, or else it looks like the others and is tried last.
"""

import logging
import os
import time
import warnings

import torch
from torch.utils.data import DataLoader

from lightning_safe import SafeTrainer
from lightning_safe.training.nan import search
from tests.cuda.networks import LARGE, ScaledByRow


class ComputesInTheReplay(ScaledByRow):
    process, bad_row = os.getpid(), None

    def training_step(self, batch, batch_idx):
        if os.getpid() == self.process:
            return next(self.parameters()).sum() * torch.nan
        if self.bad_row is not None:
            batch[0][(batch[0] == self.bad_row).flatten(1).all(1)] = 0
        return super().training_step(batch, batch_idx)


def seconds_to_the_line(make, count, stands_out):
    torch.manual_seed(0)
    net, data = make(count)
    model = ComputesInTheReplay(net)
    if stands_out:
        data.tensors[0][7] = 0
    else:
        model.bad_row = data.tensors[0][search._parts(data.tensors)[-1][0]]  # noqa: SLF001
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    started = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        SafeTrainer(accelerator="cpu", max_steps=1, **quiet).fit(model, DataLoader(data, count))
    is_named = any("divided by 0" in str(warning.message) for warning in caught)
    return f"{time.perf_counter() - started:.0f} s" + ", and no line" * (not is_named)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    print("| Model | Batch | A row that stands out | The last row tried |\n|---|---|---|---|")
    for name, (make, count) in LARGE.items():
        times = [seconds_to_the_line(make, count, stands_out) for stands_out in (True, False)]
        print(f"| {name} | {count} | {' | '.join(times)} |", flush=True)
