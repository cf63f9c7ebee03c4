"""Pure rules from facts about the CUDA set-up to findings. An unknown fact never raises an alarm."""

import os
import re
from collections.abc import Iterator

from lightning_safe.cuda.facts import GPU, Environment, Library
from lightning_safe.findings import Finding, in_units, listed

_FIRST_CAPABILITY = {"bfloat16": (8, 0), "float16": (5, 3)}
_WHEELS = "https://download.pytorch.org/whl"


def why_no_gpu(environment: Environment) -> list[Finding]:
    """For when a GPU was asked for and torch sees none."""
    return [*cpu_only_torch(environment), *gpus_hidden(environment), *driver_too_old(environment)]


def why_gpu_fails(environment: Environment, gpu: GPU, dtype: str | None = None) -> list[Finding]:
    """For when a GPU is there and something on it has failed."""
    return [
        *driver_too_old(environment),
        *no_kernels(environment, gpu),
        *dtype_unsupported(gpu, dtype),
        *mixed_libraries(environment),
        *memory_held(gpu),
    ]


def cpu_only_torch(environment: Environment) -> Iterator[Finding]:
    if environment.cpu_only:
        yield Finding(
            "cpu-only-torch",
            f"torch {environment.torch_version} is a build without CUDA.",
            evidence="confirmed: torch.version.cuda is None.",
            fix=_reinstall(environment.driver_cuda),
        )


def gpus_hidden(environment: Environment) -> Iterator[Finding]:
    setting = environment.visible_devices
    hides_any_gpu = setting is not None and setting.strip() in ("", "-1") and environment.gpus is None
    if (environment.gpus and environment.visible_gpus() == ()) or (hides_any_gpu and not environment.cpu_only):
        present = f" The machine has {len(environment.gpus)}, numbered from 0." if environment.gpus else ""
        yield Finding(
            "gpus-hidden",
            f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU.{present}",
            evidence="confirmed: it is set in this process.",
            fix="unset CUDA_VISIBLE_DEVICES, or under a scheduler ask for a GPU (srun --gpus=1).",
        )


def driver_too_old(environment: Environment) -> Iterator[Finding]:
    build, driver = environment.cuda_build, environment.driver_cuda
    # Within one major version, a newer runtime works on an older driver.
    if build and driver and driver[0] < int(build.partition(".")[0]):
        yield Finding(
            "driver-too-old",
            f"torch is built for CUDA {build}, but driver {environment.driver} supports up to {driver[0]}.{driver[1]}.",
            evidence="confirmed by the driver's own report.",
            fix=f"upgrade the NVIDIA driver, or {_reinstall(driver)}",
        )


def no_kernels(environment: Environment, gpu: GPU) -> Iterator[Finding]:
    built = [match for name in environment.architectures if (match := re.fullmatch(r"(\w+)_(\d+)(\d)([af]?)", name))]
    if gpu.capability is None or not built or any(_runs_on(gpu.capability, *match.groups()) for match in built):
        return
    major, minor = gpu.capability
    if gpu.capability < (5, 0):
        fix = 'no torch that Lightning 2 supports has kernels for it: use a newer GPU, or accelerator="cpu".'
    else:
        fix = _reinstall((12, 6) if gpu.capability < (7, 5) else environment.driver_cuda, upgrade=major >= 10)
    yield Finding(
        "no-kernels-for-gpu",
        f"torch {environment.torch_version} has no kernels for {gpu.name or 'this GPU'} (sm_{major}{minor}).",
        evidence=f"confirmed: it was compiled for {' '.join(environment.architectures)}.",
        fix=fix,
    )


def _runs_on(capability: tuple[int, int], form: str, major: str, minor: str, suffix: str) -> bool:
    """Machine code runs on later GPUs of its own generation; PTX is compiled for any later one."""
    target = (int(major), int(minor))
    if suffix == "a":
        return capability == target
    return capability >= target and (capability[0] == target[0] or (form == "compute" and not suffix))


def dtype_unsupported(gpu: GPU, dtype: str | None) -> Iterator[Finding]:
    first = _FIRST_CAPABILITY.get(dtype or "")
    if first and gpu.capability and gpu.capability < first:
        yield Finding(
            "dtype-unsupported",
            f"{gpu.name or 'this GPU'} has no {dtype} arithmetic, whatever is_bf16_supported() may say.",
            evidence="confirmed: its compute capability is {}.{}, and {}.{} is needed.".format(*gpu.capability, *first),
            fix=f'pass precision="{"16-mixed" if gpu.capability >= (7, 0) else "32-true"}".',
        )


def memory_held(gpu: GPU) -> Iterator[Finding]:
    if gpu.total and gpu.held_by_others and gpu.held_by_others >= gpu.total / 4:
        owners = f" (process {listed([str(pid) for pid in gpu.other_processes])})" if gpu.other_processes else ""
        yield Finding(
            "gpu-memory-held",
            f"other processes hold {in_units(gpu.held_by_others)} of GPU {gpu.index}'s {in_units(gpu.total)}{owners}.",
            evidence="confirmed by the driver's own report.",
            fix="run nvidia-smi to see them, and end those of yours (old notebook kernels); or choose another GPU.",
        )


def mixed_libraries(environment: Environment) -> Iterator[Finding]:
    loaded = environment.loaded or ()
    strays = [library for library in loaded if _is_stray(library, environment)]
    for library in loaded if not strays else ():
        # Without a wheel to compare with, only a family that comes from two folders is provably mixed.
        if len({os.path.dirname(other.path) for other in loaded if _family(other) == _family(library)}) > 1:
            strays.append(library)
    if not strays:
        return
    involved = [library for library in loaded if _family(library)[0] in {_family(stray)[0] for stray in strays}]
    variables = sorted({name for library in strays if (name := _brought_by(library, environment))})
    yield Finding(
        "mixed-cuda-libraries",
        f"{listed(sorted({library.name for library in strays}))}: not loaded from the one place that torch expects.",
        details=tuple(f"{library.path} ({_origin(library, environment)})" for library in involved),
        evidence="confirmed: these files are mapped into this process.",
        fix=f"take those entries out of {listed(variables)}, or run: env -u {' -u '.join(variables)} python ..."
        if variables
        else "import torch before the package that loads the other copy, or start afresh: python -m venv .venv",
    )


def _family(library: Library) -> tuple[str, int]:
    return re.sub(r"Lt$|_\w+$", "", library.name), library.major


def _is_stray(library: Library, environment: Environment) -> bool:
    """Another major version, such as one that TensorFlow loads for itself, has other symbols and does no harm."""
    counterparts = [shipped for shipped in environment.shipped if shipped.name == library.name]
    preloaded = _brought_by(library, environment) == "LD_PRELOAD"
    return library not in counterparts and any(preloaded or own.major == library.major for own in counterparts)


def _brought_by(library: Library, environment: Environment) -> str | None:
    for name, entries in environment.search_paths.items():
        if library not in environment.shipped and {library.path, os.path.dirname(library.path)} & set(entries):
            return name
    return None


def _origin(library: Library, environment: Environment) -> str:
    if library in environment.shipped:
        return "torch's own"
    return f"through {name}" if (name := _brought_by(library, environment)) else "from elsewhere"


def _reinstall(cuda: tuple[int, int] | None, upgrade: bool = False) -> str:
    if cuda is not None and cuda < (12, 0):
        return "install a driver for CUDA 12 or later: no torch that we support runs on this one."
    tag = "cu130" if cuda is None or cuda >= (13, 0) else "cu128" if upgrade else "cu126"
    return f"run: pip install --force-reinstall torch --index-url {_WHEELS}/{tag}"
