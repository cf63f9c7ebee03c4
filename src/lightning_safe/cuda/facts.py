"""Collects facts about the CUDA set-up without initialising CUDA. ``None`` means that a fact could not be read.

torch is imported late, because the doctor also needs the hardware's facts when torch is broken.
"""

import importlib.util
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_safe.findings import in_units

if TYPE_CHECKING:
    import torch

Fact = TypeVar("Fact")

_LIBRARY = re.compile(r"lib(cublasLt|cublas|cudnn\w*|nvJitLink)\.so\.(\d+)")
# What a context takes beside torch's allocator, for when NVML does not list this process.
_CONTEXT_BYTES = 2**30

NVML_NOT_LOADED, NVML_GPU_LOST, NVML_MISMATCH, NVML_UNKNOWN = 9, 15, 18, 999


@dataclass(frozen=True)
class GPU:
    index: int
    name: str | None = None
    uuid: str | None = None
    capability: tuple[int, int] | None = None
    total: int | None = None
    free: int | None = None
    held_by_others: int | None = None
    other_processes: tuple[int, ...] = ()
    lists_this_process: bool = False
    nvml_error: int | None = None


@dataclass(frozen=True)
class Library:
    """Names a shared library, such as ``Library("cublasLt", 13, "/usr/local/cuda/lib64/libcublasLt.so.13")``."""

    name: str
    major: int
    path: str


@dataclass(frozen=True)
class Environment:
    torch_version: str
    cuda_build: str | None = None
    cpu_only: bool = False
    architectures: tuple[str, ...] = ()
    driver: str | None = None
    driver_cuda: tuple[int, int] | None = None
    gpus: tuple[GPU, ...] | None = None
    loaded: tuple[Library, ...] | None = None
    shipped: tuple[Library, ...] = ()
    visible_devices: str | None = None
    search_paths: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    machine: str = "x86_64"
    nvml_error: int | None = None

    def describe(self, gpu: GPU) -> str:
        """Returns one line with a GPU's name and free memory, and the versions of torch, CUDA and the driver."""
        free = in_units(gpu.free) if gpu.free is not None else "unknown"
        versions = f"torch {self.torch_version}, CUDA {self.cuda_build or 'none'}, driver {self.driver or 'unknown'}"
        return f"{gpu.name or 'unknown GPU'}, free memory {free}; {versions}"

    def visible_gpus(self) -> tuple[GPU, ...] | None:
        """Returns the GPUs that ``CUDA_VISIBLE_DEVICES`` leaves. CUDA stops at the first entry that names none."""
        setting = self.visible_devices
        if self.gpus is None or setting is None:
            return self.gpus
        if "MIG" in setting or ("GPU-" in setting and not all(gpu.uuid for gpu in self.gpus)):
            return None
        visible: list[GPU] = []
        for entry in map(str.strip, setting.split(",")):
            by_uuid = [gpu for gpu in self.gpus if entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry)]
            named = by_uuid or [gpu for gpu in self.gpus if entry == str(gpu.index)]
            if not named:
                break
            visible.append(named[0])
        return tuple(visible)


def hardware() -> Environment:
    """Collects the facts that can be known without torch."""
    return Environment(
        torch_version="unknown",
        machine=platform.machine(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        **(_or_unknown(_ask_nvml) or {}),
    )


def collect() -> Environment:
    """Collects the facts about the hardware, torch's build and the loaded libraries."""
    import torch

    from lightning_safe.core import torch_internals

    return replace(
        hardware(),
        torch_version=str(torch.__version__),
        cuda_build=torch.version.cuda,
        cpu_only=not (torch.version.cuda or torch.version.hip or torch.backends.mps.is_built()),
        architectures=tuple(_or_unknown(torch_internals.compiled_architectures) or ()),
        loaded=_or_unknown(_loaded_libraries),
        shipped=tuple(_shipped_libraries(Path(torch.__file__).parent)),
        search_paths={name: _paths_in(name) for name in ("LD_PRELOAD", "LD_LIBRARY_PATH")},
    )


def gpu_in_use(environment: Environment, device: "torch.device") -> GPU:
    """Returns the GPU behind a device. CUDA may number them in another order than NVML, so torch is asked first."""
    import torch

    index = device.index or 0
    by_position = next(iter((environment.visible_gpus() or ())[index:]), GPU(index))
    if not torch.cuda.is_initialized() or not (own := _or_unknown(lambda: torch.cuda.get_device_properties(index))):
        return by_position
    gpu = next((gpu for gpu in environment.gpus or () if gpu.uuid == f"GPU-{own.uuid}"), by_position)
    free, total = _or_unknown(lambda: torch.cuda.mem_get_info(index)) or (gpu.free, gpu.total)
    if gpu.held_by_others and not gpu.lists_this_process:
        # In a container NVML gives the host's process ids, so this process looks like a stranger.
        usage = allocator_usage(device)
        others = max(0, gpu.held_by_others - usage[1] - _CONTEXT_BYTES) if usage else None
        gpu = replace(gpu, held_by_others=others, other_processes=())
    capability = (own.major, own.minor) if environment.cuda_build else None
    return replace(gpu, name=own.name, capability=capability, free=free, total=total)


def allocator_usage(device: "torch.device") -> tuple[int, int] | None:
    """Returns the bytes allocated and reserved, if known.

    A pluggable allocator keeps no statistics: it raises, or gives zeros.
    """
    import torch

    usage = _or_unknown(lambda: (torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)))
    return None if usage == (0, 0) and torch.cuda.get_allocator_backend() == "pluggable" else usage


def _or_unknown(read: Callable[[], Fact]) -> Fact | None:
    try:
        return read()
    except Exception:  # NVML, /proc and a dead context each fail in ways of their own.
        return None


def _ask_nvml() -> dict[str, Any]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return {"nvml_error": error.value}
    try:
        cuda = _or_unknown(pynvml.nvmlSystemGetCudaDriverVersion)
        return {
            "driver": _or_unknown(pynvml.nvmlSystemGetDriverVersion),
            "driver_cuda": cuda and (cuda // 1000, cuda % 1000 // 10),
            "gpus": tuple(_describe_gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())),
        }
    finally:
        pynvml.nvmlShutdown()


def _describe_gpu(nvml: Any, index: int) -> GPU:
    handle = memory = None
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        # One that only keeps its memory to itself, as under MIG or with unified memory, still tells the rest.
        if handle is None or error.value == NVML_GPU_LOST:
            return GPU(index, nvml_error=error.value)
    processes = _or_unknown(lambda: nvml.nvmlDeviceGetComputeRunningProcesses(handle)) or []
    own = sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())
    return GPU(
        index,
        name=_or_unknown(lambda: nvml.nvmlDeviceGetName(handle)),
        uuid=_or_unknown(lambda: nvml.nvmlDeviceGetUUID(handle)),
        capability=_or_unknown(lambda: tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle))),
        total=memory and memory.total,
        free=memory and memory.free,
        held_by_others=memory and memory.used - own,
        other_processes=tuple(process.pid for process in processes if process.pid != os.getpid()),
        lists_this_process=own > 0,
    )


def _paths_in(variable: str) -> tuple[str, ...]:
    """Returns a variable's paths with links followed, as the kernel reports them: /usr/local/cuda is usually a link."""
    separators = r"[:\s]" if variable == "LD_PRELOAD" else "[:;]"
    return tuple(os.path.realpath(path) for path in re.split(separators, os.environ.get(variable, "")) if path)


def _loaded_libraries() -> tuple[Library, ...]:
    """Finds the loaded libraries by path, because cuBLAS gives cuBLASLt's version when it is asked for its own."""
    mappings = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return tuple(_libraries(sorted({Path(columns[5]) for columns in mappings if len(columns) == 6})))


def _shipped_libraries(torch_folder: Path) -> Iterator[Library]:
    wheels = _or_unknown(lambda: importlib.util.find_spec("nvidia"))
    folders = [lib for root in (wheels and wheels.submodule_search_locations) or () for lib in Path(root).glob("*/lib")]
    for folder in [*folders, torch_folder / "lib"]:
        yield from _libraries([path.resolve() for path in folder.glob("lib*.so.*")])


def _libraries(paths: list[Path]) -> Iterator[Library]:
    return (Library(match[1], int(match[2]), str(path)) for path in paths if (match := _LIBRARY.match(path.name)))
