"""Turns facts about the CUDA set-up into findings, by pure rules. An unknown fact never raises an alarm."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lightning_safe.cuda import facts
from lightning_safe.cuda.facts import GPU, Environment, Library
from lightning_safe.findings import Finding, in_units, listed

Version = tuple[int, int]


class _Build(NamedTuple):
    cuda: Version
    driver: Version
    x86: str
    arm: str


_FIRST_CAPABILITY = {"bfloat16": (8, 0), "float16": (5, 3)}
_WHEELS = "https://download.pytorch.org/whl"
# The published builds, best first, each with the oldest driver that it needs. The last torch for CUDA 12.8 is 2.11.
_BUILDS = (
    _Build((13, 0), (13, 0), "sm_75 sm_80 sm_90 sm_100 compute_120", "sm_80 sm_90 sm_100 sm_110 compute_120"),
    _Build((12, 6), (12, 0), "sm_50 sm_60 sm_70 sm_80 sm_90", "sm_80 sm_90"),
    _Build((12, 8), (12, 0), "sm_75 sm_80 sm_90 sm_100 sm_120", "sm_90 sm_100 sm_120"),
    _Build((13, 2), (13, 2), "sm_75 sm_80 sm_90 sm_100 compute_120", "sm_80 sm_90 sm_100 sm_110 compute_120"),
)
_ARCHITECTURE = re.compile(r"(\w+)_(\d+)(\d)([af]?)")
_THOR = {(10, 1), (11, 0)}  # One GPU, which CUDA 13 renumbered.
_JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7), *_THOR}
_DRIVER_FAULTS = {
    facts.NVML_MISMATCH: (
        "the NVIDIA driver's kernel module and its libraries are of different versions.",
        "Driver/library version mismatch",
        "reboot, which loads the upgraded module. In a container, remove the image's own copy of the driver.",
    ),
    facts.NVML_NOT_LOADED: (
        "NVIDIA's libraries are installed, but no driver is running.",
        "Driver Not Loaded",
        "check that this machine has a GPU; if so, reboot, and reinstall the driver if nvidia-smi still fails.",
    ),
    facts.NVML_UNKNOWN: (
        "the NVIDIA driver cannot be reached.",
        "Unknown Error",
        "restart the container if this is one, as it may have lost its GPUs; otherwise reboot.",
    ),
}
_GPU_FAULTS = {
    facts.NVML_GPU_LOST: 'confirmed: NVML answers "GPU is lost".',
    facts.NVML_UNKNOWN: 'likely: NVML counts it, but answers "Unknown Error" when asked for it.',
}


def why_no_gpu(environment: Environment) -> list[Finding]:
    """Explains why torch sees no GPU, when one was asked for."""
    rules = (cpu_only_torch, gpus_hidden, driver_too_old, driver_broken, gpus_lost)
    return [finding for rule in rules for finding in rule(environment)]


def why_gpu_fails(environment: Environment, gpu: GPU, dtype: str | None = None) -> list[Finding]:
    """Explains from the set-up why something has failed on a GPU that is there."""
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
            fix=reinstall(environment),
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
    if build and driver and driver[0] < _version(build)[0]:
        fix = reinstall(environment)
        # A newer driver is a cure by itself only if this torch has kernels for the GPUs.
        if not any(any(no_kernels(environment, gpu)) for gpu in environment.visible_gpus() or ()):
            other_build = f", or {fix}" if fix.startswith("run") else "."
            fix = f"upgrade the NVIDIA driver to one for CUDA {build} or later{other_build}"
        yield Finding(
            "driver-too-old",
            f"torch is built for CUDA {build}, but driver {environment.driver} supports up to {driver[0]}.{driver[1]}.",
            evidence="confirmed by the driver's own report.",
            fix=fix,
        )


def driver_broken(environment: Environment) -> Iterator[Finding]:
    if environment.nvml_error in _DRIVER_FAULTS and (environment.cuda_build or environment.cpu_only):
        message, words, fix = _DRIVER_FAULTS[environment.nvml_error]
        yield Finding("driver-broken", message, evidence=f'confirmed: NVML fails to start with "{words}".', fix=fix)


def gpus_lost(environment: Environment) -> Iterator[Finding]:
    """Reports lost GPUs among the visible ones only, since hiding a lost GPU is the way to work without it."""
    visible = environment.visible_gpus() or ()
    others = ",".join(gpu.uuid for gpu in visible if gpu.uuid)
    meanwhile = f" Meanwhile try the others alone: CUDA_VISIBLE_DEVICES={others}" if others else ""
    for gpu in visible:
        if gpu.nvml_error in _GPU_FAULTS:
            yield Finding(
                "gpu-hardware-fault",
                f"the driver cannot reach GPU {gpu.index}, as nvidia-smi numbers them.",
                evidence=_GPU_FAULTS[gpu.nvml_error],
                fix=f"look for an Xid in dmesg, and reboot; if it returns, check its power and seating.{meanwhile}",
            )


def no_kernels(environment: Environment, gpu: GPU) -> Iterator[Finding]:
    built, cuda = environment.architectures, _version(environment.cuda_build or "0.0")
    if gpu.capability is None or not any(map(_ARCHITECTURE.fullmatch, built)) or _covers(built, cuda, gpu.capability):
        return
    # Between Jetsons and other GPUs of one generation, NVIDIA only withholds its promise.
    doubt = any(_runs_on(gpu.capability, name) for name in built)
    major, minor = gpu.capability
    yield Finding(
        "no-kernels-for-gpu",
        f"torch {environment.torch_version} has no kernels for {gpu.name or 'this GPU'} (sm_{major}{minor}).",
        evidence=f"{'likely' if doubt else 'confirmed'}: it was compiled for {' '.join(built)}.",
        fix=reinstall(environment, gpu),
    )


def _covers(architectures: Iterable[str], cuda: Version, capability: Version) -> bool:
    """Returns whether a build has code for this GPU.

    As in torch's DEVICE_REQUIREMENT: Jetsons share machine code with no other GPU, until CUDA 13.2 lets some.
    """
    for name in architectures:
        if not (match := _ARCHITECTURE.fullmatch(name)):
            continue
        pair = {(int(match[2]), int(match[3])), capability}
        unified = cuda >= (13, 2) and pair & _JETSONS == {capability} and capability in ((7, 2), (8, 7))
        apart = match[1] == "sm" and len(pair) == 2 and pair & _JETSONS and not unified
        if pair == _THOR or (_runs_on(capability, name) and not apart):
            return True
    return False


def _runs_on(capability: Version, architecture: str) -> bool:
    """Returns whether code for an architecture runs on this GPU.

    Machine code runs on later GPUs of its own generation; PTX is compiled for any later one.
    """
    if not (match := _ARCHITECTURE.fullmatch(architecture)):
        return False
    form, target, suffix = match[1], (int(match[2]), int(match[3])), match[4]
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
    """Returns whether a loaded library takes the place of one that torch ships.

    Another major version, such as one that TensorFlow loads for itself, has other symbols and does no harm.
    """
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


def reinstall(environment: Environment, gpu: GPU | None = None, pip: str = "pip install --force-reinstall") -> str:
    """Says how to get a torch that suits the driver and every visible GPU, or failing that ``gpu`` alone."""
    own = {gpu.capability} if gpu and gpu.capability else set()
    every = own | {card.capability for card in environment.visible_gpus() or environment.gpus or () if card.capability}
    builds = _builds_for(environment, every) or (_builds_for(environment, own) if own else [])
    driver = environment.driver_cuda
    usable = [build for build in builds if driver is None or driver >= build.driver]
    if every & _JETSONS and not (usable and driver):
        return "install NVIDIA's build of torch for this Jetson's JetPack; we need torch 2.9 or later."
    if not builds:
        if any(_builds_for(environment, {capability}) for capability in own or every):
            return "no one build of torch covers all these GPUs: choose those of one kind with CUDA_VISIBLE_DEVICES."
        return 'no published torch that we support has kernels for it: use a newer GPU, or accelerator="cpu".'
    build = usable[0] if usable else min(builds, key=lambda build: build.driver)
    first = "" if usable else "upgrade the NVIDIA driver to one for CUDA {}.{} or later, then ".format(*build.cuda)
    return f"{first}run: {pip} torch --index-url {_WHEELS}/cu{build.cuda[0]}{build.cuda[1]}"


def _builds_for(environment: Environment, capabilities: set[Version]) -> list[_Build]:
    def suits(build: _Build) -> bool:
        architectures = (build.arm if environment.machine == "aarch64" else build.x86).split()
        return all(_covers(architectures, build.cuda, capability) for capability in capabilities)

    return list(filter(suits, _BUILDS))


def _version(text: str) -> Version:
    major, minor, *_ = [*text.split("."), "0"]
    return int(major), int(minor)
