"""Warnings on the stand-in for a GPU, and on torch-xla's CPU runtime."""

import ctypes
import importlib
import os
import shutil
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

from lightning_safe import SafeTrainer, SafeXLAStrategy
from lightning_safe.cuda import environment_rules, facts, warmup
from tests.advice.learning import model_with
from tests.advice.table import row
from tests.support import cuda_standin, xla_cpu
from tests.support.models import QUIET, Net, ddp, loader, one_gpu, rows

DTYPES = {"32-true": torch.float32, "16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
ON_XLA = dict(on="cpu", marks=["xla"])
FOUR_GPUS = dict(on="standin", STANDIN_GPUS=4, CUDA_VISIBLE_DEVICES="0,1,2,3")
WITH_FALLBACK = dict(on="standin", beside=["cublaslt-fallback"])


class Episode:
    def __init__(self, x):
        self.x = x


class MovableEpisode(Episode):
    def to(self, device):
        return MovableEpisode(self.x.to(device))


@row("moved-by-us", {"a .to(device) method": dict(kind=MovableEpisode)}, on="standin")
def plain_object_in_batch(kind=Episode):
    def validation_step(self, batch):
        self.seen = getattr(self, "seen", 0) + 1
        self(batch.x)

    one_gpu().validate(model_with(validation_step=validation_step), iter([kind(rows(4)[0])]), verbose=False)


@row("changed-meaning", {"devices=1": dict(devices=1), 'devices="auto"': dict(devices="auto")}, on="standin")
def old_call_with_no_device(**devices):
    SafeTrainer(progress_bar_refresh_rate=0, ignore="legacy-argument", **devices)


@row("changed-meaning", {"devices=2": dict(devices=2), "devices=[2]": dict(devices=[2])}, **FOUR_GPUS)
def number_of_gpus_as_a_string(**devices):
    SafeTrainer(ignore="legacy-argument", **devices or {"gpus": "2"})


@row(
    "cuda-before-fork",
    {"move that line after fit": dict(is_early=False), "restart the kernel": None},
    on="standin",
    marks=["slow"],
)
def gpu_used_before_a_fork(is_early=True):
    if is_early:
        torch.ones(1).cuda()
    ddp({"start_method": "fork"}, devices=1).fit(Net(), loader())
    torch.ones(1).cuda()


@row("cublaslt-fallback", {"lightning-safe doctor": None, "another GPU": dict(is_broken=False)}, on="standin")
def broken_cublaslt(is_broken=True, precision="32-true"):
    """cuBLASLt fails in the run's dtype. With no bias to copy, torch's fallback is right on the stand-in too."""
    pattern = warmup._pattern
    warmup._pattern = lambda shape, seed: pattern(shape, seed) * (len(shape) > 1)
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

    def results(route, device, dtype, warned, real=warmup._results):
        if is_broken and device.type == "cuda" and dtype == DTYPES[precision]:
            cuda_standin.fail("cublasLtMatmul", cuda_standin.INVALID_VALUE)
        return real(route, device, dtype, warned)

    warmup._results = results
    one_gpu(precision=precision).validate(model_with(validation_step=lambda *_: None), loader(), verbose=False)


@row(
    "gpu-memory-held",
    {"end those of yours": dict(STANDIN_OTHERS_MIB=0), "choose another GPU": None},
    STANDIN_OTHERS_MIB=12288,
    **WITH_FALLBACK,
)
@row(
    "driver-too-old",
    {"upgrade the NVIDIA driver": dict(STANDIN_DRIVER_CUDA=None)},
    {"install the build of torch": None},
    STANDIN_DRIVER_CUDA=11080,
    **WITH_FALLBACK,
)
@row("no-kernels-for-gpu", {"install": None}, STANDIN_CAPABILITY=101, **WITH_FALLBACK)
def faulty_machine(precision="32-true"):
    """These causes are warned of beside a fallback. On this machine, cuBLASLt fails as long as one of them is there."""
    environment = facts.collect()
    dtype = str(DTYPES[precision]).removeprefix("torch.")
    broken_cublaslt(bool(environment_rules.why_gpu_fails(environment, environment.gpus[0], dtype)), precision)


@row(
    "dtype-unsupported",
    {'precision="16-mixed"': dict(precision="16-mixed")},
    {'"32-true"': dict(precision="32-true")},
    STANDIN_CAPABILITY=75,
    **WITH_FALLBACK,
)
def bfloat16_on_an_old_gpu(precision="bf16-mixed"):
    faulty_machine(precision)


@row(
    "mixed-cuda-libraries",
    {"take those entries out of LD_LIBRARY_PATH": dict(has_entry=False)},
    **WITH_FALLBACK,
)
def other_cudnn_on_the_path(has_entry=True):
    """A process reads the variable only when it starts, so this loads what it would have found."""
    if has_entry:
        own = next(library for library in facts.collect().shipped if library.name == "cudnn")
        os.environ["LD_LIBRARY_PATH"] += f":{Path.cwd()}"
        ctypes.CDLL(shutil.copy(own.path, Path.cwd()))
    faulty_machine()


@row("xla-on-cpu", {"with a TPU": None, 'accelerator="safe_xla"': dict(accelerator="safe_xla")}, **ON_XLA)
def no_chip(accelerator="safe_tpu"):
    xla_cpu.plug_in_chips(0)
    importlib.import_module("torch_xla")._found_libtpu = False
    pl.Trainer(**QUIET, accelerator=accelerator, max_steps=2).fit(Net(), loader())


@row(
    "tpu-addresses",
    {
        "one for each process": dict(TPU_PROCESS_ADDRESSES="localhost:8476,localhost:8477"),
        "os.environ.pop": dict(TPU_PROCESS_ADDRESSES=None),
    },
    TPU_PROCESS_ADDRESSES="localhost:8476",
    TPU_HOST_BOUNDS="1,1,1",
    TPU_CHIPS_PER_HOST_BOUNDS="2,1,1",
    TPU_WORKER_ID=0,
    **ON_XLA,
)
def one_address_for_two_processes():
    chips = xla_cpu.use_two_processes()
    trainer = pl.Trainer(**QUIET, accelerator=chips, devices=2, strategy=SafeXLAStrategy(), max_steps=1)
    xla_cpu.plug_in_chips(2)
    trainer.fit(Net(), loader())


@row("xla-recompiles", {"pad to one length": dict(multiple=32), "pad_to_multiple_of": dict(multiple=8)}, **ON_XLA)
def every_length(multiple=1):
    x, y = rows()
    batches = [(functional.pad(x[:n], (0, 0, 0, -n % multiple)), y[:1]) for n in range(2, 30)]
    model = model_with(forward=lambda self, x: self.net(x).mean(0, keepdim=True))
    pl.Trainer(**QUIET | {"max_epochs": 1}, accelerator="safe_xla", devices=1).fit(model, DataLoader(batches, None))
