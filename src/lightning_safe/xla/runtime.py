"""Collects facts about torch-xla and its runtime, and judges them. Nothing here starts the runtime."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_safe.core import scoped
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.findings import Finding, summarise
from lightning_safe.xla import internals


@dataclass(frozen=True)
class Installation:
    torch_version: str
    xla_version: str | None
    import_error: str | None = None
    lacks_cuda_symbol: bool = False


def installation() -> Installation:
    """Tries to import torch-xla, and returns the versions and the error."""
    try:
        version = importlib.metadata.version("torch-xla")
    except importlib.metadata.PackageNotFoundError:
        version = None
    try:
        module = importlib.import_module("torch_xla")
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        return Installation(str(torch.__version__), version, summarise(error, limit=160), "_ZN3c104cuda" in str(error))
    return Installation(str(torch.__version__), version or getattr(module, "__version__", None))


def installation_problems(found: Installation) -> Iterator[Finding]:
    if found.xla_version is None:
        version = "2.8.0" if found.torch_version.startswith("2.8.") else "2.9.0"
        fix = f"run: pip install 'torch=={version}' 'torch-xla[tpu]=={version}' (leave out [tpu] to run on the CPU)."
        yield Finding("xla-missing", "XLA was asked for, but torch-xla is not installed.", fix=fix)
    elif found.import_error is not None:
        release = ".".join(found.xla_version.split(".")[:2])
        pair = f"'torch=={release}.*' 'torch-xla=={found.xla_version}'"
        if not found.torch_version.startswith(f"{release}."):
            verdict, fix = "confirmed: their versions differ", f"run: pip install {pair}"
        elif found.lacks_cuda_symbol:
            # Where torch sees a GPU, 2.8 leaves out its stand-ins for c10::cuda, one of which torch 2.8 does not have.
            verdict = "likely because torch sees a GPU, which this release does not survive"
            fix = "start Python with CUDA_VISIBLE_DEVICES='', or run: pip install 'torch==2.9.0' 'torch-xla==2.9.0'"
        else:
            verdict, fix = "likely a broken install", f"run: pip install --force-reinstall {pair}"
        yield Finding(
            "xla-version-mismatch",
            f"torch-xla {found.xla_version} cannot be imported beside torch {found.torch_version}.",
            evidence=f"{verdict}; {found.import_error}",
            fix=fix,
        )


def is_usable() -> bool:
    """Returns whether torch-xla is installed and can be imported."""
    if "torch_xla" not in sys.modules and importlib.util.find_spec("torch_xla") is None:
        return False
    return not any(installation_problems(installation()))


def on_cpu() -> bool:
    """Returns whether PJRT is set to its CPU runtime, as importing torch-xla does on a host with no TPU."""
    return is_usable() and os.environ.get("PJRT_DEVICE", "").partition("_")[0] == "CPU"


def cpu_devices() -> int:
    return int(os.environ.get("CPU_NUM_DEVICES", 1))


def offline_variables(variables: Mapping[str, str], chips: int) -> dict[str, str]:
    """Returns the variables that keep torch-xla from asking the cloud metadata service, on a host with no TPU."""
    if chips:
        return {}
    wanted = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}
    return {name: value for name, value in wanted.items() if not variables.get(name)}


def offline_variables_here() -> dict[str, str]:
    return offline_variables(scoped.users_variables(), internals.tpu_chips()) if is_usable() else {}


def device_count_problem(asked: object, available: int) -> Finding:
    return Finding(
        "xla-device-count",
        f"devices={asked!r} cannot be used: XLA runs on one device or on all of them, and this host has {available}.",
        fix=f"pass devices={available}, devices=1, or one index such as devices=[0]."
        + (" This is XLA's CPU runtime; CPU_NUM_DEVICES sets how many it has." if on_cpu() else ""),
    )


def runtime_started() -> Iterator[Finding]:
    """Reports an XLA runtime that has been started before the workers."""
    if internals.runtime_is_started():
        yield Finding(
            "xla-runtime-started",
            "this process has already started the XLA runtime, which cannot be handed on to workers.",
            evidence="confirmed by torch-xla.",
            fix="before fit, do not call torch_xla.device(), put a tensor on XLA or run on one XLA device; move that "
            "into setup. In a notebook, restart the kernel.",
        )


def has_tpu() -> bool:
    return is_usable() and internals.tpu_chips() > 0


def memory_statistics(device: object) -> dict[str, float]:
    """Returns the device's memory under the names that Lightning logs.

    Lightning still reads keys that torch-xla no longer returns.
    """
    from torch_xla.core import xla_model

    if on_cpu():  # That runtime keeps none.
        return {}
    memory = xla_model.get_memory_info(device)
    return {
        "avg. free memory (MB)": (memory["bytes_limit"] - memory["bytes_used"]) / 2**20,
        "avg. peak memory (MB)": memory.get("peak_bytes_used", memory["bytes_used"]) / 2**20,
    }


def wrong_precision(device: torch.device) -> Iterator[Finding]:
    """Reports a device that computes in another precision than the run asks for.

    torch-xla reads XLA_USE_BF16 once, so an earlier use in this process decides for every later Trainer.
    """
    wanted = "bfloat16" if os.environ.get("XLA_USE_BF16", "0") != "0" else "float32"
    # A copy there and back compiles nothing. A computation would make it too late for the user's xr.initialize_cache.
    rounded = torch.tensor([1.001], dtype=torch.float32, device="cpu").to(device).cpu()
    actual = "bfloat16" if rounded.item() == 1 else "float32"
    if wanted != actual and "XLA_DOWNCAST_BF16" not in os.environ:
        yield Finding(
            "xla-precision",
            f"this run asks for {wanted}, but XLA was first used in this process with {actual}, and cannot change.",
            evidence="confirmed by copying a number to the device and back.",
            fix="use one precision per process: restart it, or the notebook's kernel.",
        )


def worker_variables(precision: object) -> dict[str, str | None]:
    """Returns the variables that a process needs while it trains on XLA, and must not keep afterwards."""
    bfloat16 = {"XLA_USE_BF16": "1"} if precision == "bf16-true" else {}
    return {"CUDA_VISIBLE_DEVICES": "", **bfloat16, **offline_variables_here()}


class XLAPrecisionCheck(BuiltinCheck):
    """Stops a run that XLA would silently compute in another precision than it asks for."""

    name = "xla-precision"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type == "xla"

    def on_connected(self) -> None:
        if self.run.precision == "16-true":
            message = 'XLAPrecision("16-true") silently trains in float32.'
            self.run.report.stop(Finding("xla-precision", message, fix='use "bf16-true" or "32-true".'))
        if self.run.world_size == 1:  # Workers are new processes, which no earlier run has used.
            self.run.report.stop(*wrong_precision(self.run.device))


class Fallback(NamedTuple):
    finding: Finding
    stops: bool


def cpu_fallback(asked: str, wants_tpu: bool, where: str) -> Fallback | None:
    """Returns the finding for a run that fell back to XLA's CPU runtime. Whoever asks only for XLA may mean the CPU.

    On a host with no chip there is no other runtime, and beside libtpu torch-xla takes the CPU only when told to.
    """
    if not on_cpu() or not ((chips := internals.tpu_chips()) or wants_tpu):
        return None
    use_the_chips = "start Python with PJRT_DEVICE=TPU. If you mean the CPU, set LIGHTNING_SAFE_IGNORE=xla-on-cpu."
    if not chips:
        stops, seen = False, "no TPU chip on its PCI bus"
        fix = 'move to a host or a notebook runtime with a TPU. If you mean the CPU, pass accelerator="safe_xla".'
    elif internals.found_libtpu():
        stops, seen, fix = wants_tpu, f"{chips} TPU chip(s), but PJRT_DEVICE is set to CPU", use_the_chips
    else:
        stops, seen = True, f"{chips} TPU chip(s), but torch-xla finds no libtpu"
        release = str(installation().xla_version).partition("+")[0]
        fix = f"run: pip install 'torch-xla[tpu]=={release}', and {use_the_chips}"
    message = f"{asked} gets torch-xla's CPU runtime, and not a TPU."
    return Fallback(Finding("xla-on-cpu", message, where, f"confirmed: this host has {seen}.", fix), stops)
