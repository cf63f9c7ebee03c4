"""Holds the doctor's probes. Each runs in a process of its own, and writes its result to the file that it is given."""

import json
import os
import platform
import sys
from collections.abc import Iterable
from dataclasses import asdict
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from lightning_safe.cli import interfaces
from lightning_safe.cuda import environment_rules, facts
from lightning_safe.findings import Finding, in_units, summarise

Result = tuple[dict[str, Any], Iterable[Finding]]

_PACKAGES = ("lightning-safe", "torch", "pytorch-lightning", "lightning", "torchmetrics", "torch-xla")


def versions() -> dict[str, str]:
    """Returns the versions of Python, of the system and of the packages that matter, without importing them."""
    installed = {(found.name or "").lower().replace("_", "-"): found for found in reversed([*metadata.distributions()])}
    packages = {name: installed[name].version for name in _PACKAGES if name in installed}
    return {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}", **packages}


def environment() -> Result:
    """Imports torch and Lightning, and checks the driver, the libraries and the settings."""
    for name in ("torch", "pytorch_lightning"):
        try:
            import_module(name)
        except Exception as error:  # A broken install fails in any way at all.
            message = f"{name} cannot be imported: {summarise(error)}"
            return {}, [Finding("torch-import-failed", message, fix=_fresh_environment())]
    import torch

    from lightning_safe.xla import runtime

    found, usable = facts.collect(), torch.cuda.device_count()
    findings = list(environment_rules.mixed_libraries(found))
    findings += (lost := list(environment_rules.gpus_lost(found)))
    if found.nvml_error == facts.NVML_MISMATCH:  # NCCL needs NVML, even where CUDA itself still works.
        findings += environment_rules.driver_broken(found)
    # Libraries without a running driver are normal on a cluster's nodes that have no GPU.
    if not usable and (found.gpus or found.nvml_error == facts.NVML_UNKNOWN):
        findings += environment_rules.why_no_gpu(found)
    if usable and sys.platform == "linux":
        findings += interfaces.nccl_setting_problems(os.environ)
    if (xla := runtime.installation()).xla_version:
        findings += runtime.installation_problems(xla)
    return {
        "cuda": found.cuda_build,
        "driver": found.driver,
        "architectures": found.architectures,
        "usable_gpus": usable,
        "lost_gpus": len(lost),
        "mps": torch.backends.mps.is_available(),
        "gpus": [_describe(gpu) for gpu in found.gpus or ()],
        "libraries": [library.path for library in found.loaded or ()],
    }, findings


def _fresh_environment() -> str:
    if not (found := facts.hardware()).gpus:
        return "reinstall it in a fresh environment: python -m venv .venv && .venv/bin/pip install torch lightning"
    advice = environment_rules.reinstall(found, pip=".venv/bin/pip install")
    return f"make a fresh environment (python -m venv .venv), and install torch there before Lightning; {advice}"


def _describe(gpu: Any) -> dict[str, Any]:
    capability = gpu.capability and "{}.{}".format(*gpu.capability)
    memory = gpu.total and f"{in_units(gpu.free)} free of {in_units(gpu.total)}"
    return {"index": gpu.index, "name": gpu.name, "capability": capability, "memory": memory}


def gpu(index: str, *flags: str) -> Result:
    """Runs the warm-up on one GPU, in each dtype that it supports."""
    import torch

    from lightning_safe.cuda import warmup

    device = torch.device("cuda", int(index))
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        # CUDA leaves a lost GPU out of its count, or does not start at all.
        lost = list(environment_rules.gpus_lost(facts.hardware()))
        return {}, lost or warmup.explain(warmup.Fault("GEMM", "float32", f"failed with {summarise(error)}"), device)
    if findings := warmup.missing_kernels(device):
        return {}, findings
    card = facts.gpu_in_use(facts.collect(), device)
    dtypes = [
        name for name in ("float32", "float16", "bfloat16") if not any(environment_rules.dtype_unsupported(card, name))
    ]
    faults = (warmup.first_fault(device, [getattr(torch, name)], "cudnn" in flags) for name in dtypes)
    return {"dtypes": dtypes}, [finding for fault in faults if fault for finding in warmup.explain(fault, device)]


def mps() -> Result:
    """Runs the warm-up on Apple's GPU."""
    import torch

    from lightning_safe.cuda import warmup

    dtypes = ["float32", "float16"]  # bfloat16 depends on the version of macOS.
    if not (fault := warmup.first_fault(torch.device("mps"), [getattr(torch, name) for name in dtypes])):
        return {"dtypes": dtypes}, []
    finding = Finding(
        "warmup-wrong-result" if fault.wrong_numbers else "warmup-failed",
        f"a small {fault.route} in {fault.dtype} on mps {fault.problem}",
        evidence="confirmed by the warm-up.",
        fix='update macOS and torch. Meanwhile, and in a virtual machine, pass accelerator="cpu".',
    )
    return {"dtypes": dtypes}, [finding]


def all_reduce(backend: str, rank: str, folder: str, *gpus: str) -> Result:
    """Acts as one of two ranks, and checks their sum."""
    # Both ranks are on this machine, so even on the user's own interface nothing leaves it.
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = os.environ.get(name) or loopback
    if backend == "nccl" and any(interfaces.nccl_setting_problems(os.environ)):
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # That is a finding already, and the rest can still be tried.
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", int(gpus[int(rank)])) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, Path(folder, "store").as_uri(), rank=int(rank), world_size=2)
    dist.all_reduce(total := torch.tensor([int(rank) + 1.0]).to(device))
    wrong = (value := total.item()) != 3
    dist.destroy_process_group()
    return {}, [Finding("probe-failed", f"a {backend} all-reduce of 1 and 2 gave {value}.")] if wrong else []


def main() -> None:
    """Runs the probe that the command line names, and writes its result as JSON."""
    output, probe, *arguments = sys.argv[1:]
    probes: dict[str, Any] = {"environment": environment, "gpu": gpu, "mps": mps, "all_reduce": all_reduce}
    seen, problems = probes[probe](*arguments)
    Path(output).write_text(json.dumps({"facts": seen, "findings": [asdict(finding) for finding in problems]}))
