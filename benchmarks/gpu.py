"""What the warm-up and every check together cost on a GPU. Run it alone on that GPU: ``python -m benchmarks.gpu``.

As in ``step_overhead.py``, three runs take turns: stock, safe, and stock again, which shows the noise.
"""

import argparse
import logging
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from benchmarks.step_overhead import TURNS, against
from tests.cuda.networks import Classifier, gpt, images, resnet, texts

STRETCH, STRETCHES, UNTIMED = 10, 14, 2
# The last stretch is profiled, and not timed.
STEPS = STRETCH * (STRETCHES + 1)
FORK = multiprocessing.get_context("fork")


def ready_batches(dataset):
    """Pinned batches that cost the host nothing, as from enough workers."""
    return DataLoader([[part.pin_memory() for part in dataset.tensors]] * STEPS, batch_size=None)


def whole_resnet():
    return resnet(50), ready_batches(images(128))


def frozen_resnet():
    net = resnet(50)
    net[:-1].requires_grad_(False)
    return net, DataLoader(images(128), 128, sampler=list(range(128)) * STEPS)


def graphed_gpt():
    net = gpt(6, 384)
    net.compile(mode="reduce-overhead")
    return net, ready_batches(texts(32, 256))


CASES = {
    "ResNet-50, batch 128": whole_resnet,
    "The same with a frozen backbone, and no workers": frozen_resnet,
    "A GPT of 11 million parameters under `reduce-overhead`": graphed_gpt,
}


class TakingTurns(Classifier):
    def __init__(self, net, my_turn, next_turn):
        super().__init__(net)
        self.my_turn, self.next_turn, self.steps = my_turn, next_turn, []

    def on_train_start(self):
        self.begin_stretch()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (batch_idx + 1) % STRETCH:
            return
        is_profiled = len(self.steps) == STRETCHES
        torch.cuda.synchronize()
        if is_profiled:
            self.profile.stop()
            self.waits = sum(
                "Synchronize" in event.name and "Device" not in event.name for event in self.profile.events()
            )
        else:
            self.steps.append((time.perf_counter() - self.began) / STRETCH * 1000)
        self.next_turn.release()
        if not is_profiled:
            self.begin_stretch()

    def begin_stretch(self):
        self.my_turn.acquire()
        if len(self.steps) == STRETCHES:
            self.profile = torch.profiler.profile()
            self.profile.start()
        self.began = time.perf_counter()


def take_turns(case, turn, semaphores, results):
    if is_safe := TURNS[turn] == "safe":
        import lightning_safe  # noqa: F401
    net, data = case()
    model = TakingTurns(net, semaphores[turn], semaphores[(turn + 1) % len(TURNS)])
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    accelerator = "safe_cuda" if is_safe else "cuda"
    pl.Trainer(accelerator=accelerator, devices=1, precision="bf16-mixed", max_epochs=1, **quiet).fit(model, data)
    results.put((turn, (np.array(model.steps[UNTIMED:]), model.waits / STRETCH)))


def time_steps(case):
    """For each run, its mean step in each stretch in milliseconds, and its waits for the GPU in a step."""
    semaphores, results = [FORK.Semaphore(turn == 0) for turn in range(len(TURNS))], FORK.Queue()
    arguments = [(case, turn, semaphores, results) for turn in range(len(TURNS))]
    for process in (processes := [FORK.Process(target=take_turns, args=own, daemon=True) for own in arguments]):
        process.start()
    measured = dict(results.get(timeout=300) for _ in TURNS)
    for process in processes:
        process.join(60)
    return [measured[turn] for turn in range(len(TURNS))]


def time_warmup():
    """The seconds of a first warm-up and of a second, and the MiB of GPU memory that stay in use."""
    from lightning_safe.cuda import warmup

    free, _ = torch.cuda.mem_get_info()
    clock = [time.perf_counter()]
    for _ in range(2):
        assert warmup.first_fault(torch.device("cuda", 0), [torch.float32, torch.bfloat16], convolution=True) is None
        clock.append(time.perf_counter())
    return *np.diff(clock), (free - torch.cuda.mem_get_info()[0]) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="words in the names of the cases to run")
    only = parser.parse_args().only
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    with ProcessPoolExecutor(1, FORK) as process:
        print(
            "Warm-up: {:.2f} s, then {:.3f} s; {:.0f} MiB stay in use\n".format(*process.submit(time_warmup).result())
        )
    print("| Step | Stock (ms) | Safe (ms) | Safe against stock | Stock against stock | Waits, stock | Waits, safe |")
    print("|---|---|---|---|---|---|---|")
    for name, case in (item for item in CASES.items() if only in item[0]):
        (stock, stock_waits), (safe, safe_waits), (again, _) = time_steps(case)
        times = f"{stock.mean():.2f} | {safe.mean():.2f} | {against(stock, safe)} | {against(stock, again)}"
        print(f"| {name} | {times} | {stock_waits:g} | {safe_waits:g} |", flush=True)


if __name__ == "__main__":
    main()
