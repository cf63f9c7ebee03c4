"""Tries each of torch's routes into cuBLAS and cuDNN on small inputs, and compares the results with the CPU's."""

import functools
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_safe.core import scoped, tensors, torch_internals
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.cuda import environment_rules, facts
from lightning_safe.findings import Finding, summarise

# The inputs are -1, 0 and 1, so every true result is a small whole number that each dtype holds exactly.
_TOLERANCE = 0.5
# In deterministic mode, torch 2.8 and 2.9 refuse cuBLAS without this. They look for it once, at the first GEMM.
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_one_at_a_time = threading.Lock()
_has_multiplied = False

# As the allocators, and the libraries, of CUDA and ROCm spell it.
OUT_OF_MEMORY = re.compile("out.?of.?memory", re.IGNORECASE)
ALLOCATION_FAILED = re.compile("ALLOC_FAILED|AllocFailed|status_memory_error")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Route:
    name: str
    operation: Callable[..., Tensor]
    shapes: tuple[tuple[int, ...], ...]


GEMMS = (
    Route("plain GEMM", torch.mm, ((16, 32), (32, 24))),
    Route("GEMM with bias", functional.linear, ((16, 32), (24, 32), (24,))),
    Route("batched GEMM", torch.bmm, ((2, 16, 32), (2, 32, 24))),
)
# The stride rules out Winograd's algorithm and the FFT, which round even whole numbers.
CONVOLUTION = Route("cuDNN convolution", functools.partial(functional.conv2d, stride=2), ((2, 8, 8, 8), (8, 8, 2, 2)))


@dataclass(frozen=True)
class Fault:
    """Says what went wrong on one route. One that ``falls_back`` gave the right result in another way."""

    route: str
    dtype: str
    problem: str
    wrong_numbers: bool = False
    falls_back: bool = False


def first_fault(device: torch.device, dtypes: Iterable[torch.dtype], convolution: bool = False) -> Fault | None:
    """Returns the first route that fails, or else the first that only fell back."""
    global _has_multiplied
    lacks_variable = _lacks_workspace_variable(device)
    gemms = () if lacks_variable and torch.are_deterministic_algorithms_enabled() else GEMMS
    routes = [*gemms, CONVOLUTION] if convolution and torch.backends.cudnn.enabled else gemms
    fallback = None
    with (
        _one_at_a_time,
        _peak_memory_kept(device),
        tensors.reading(),
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
    ):
        # Later, a run in another thread could make its workspace by the value that this sets.
        if lacks_variable and gemms and not _has_multiplied:
            _leave_determinism_open(device)
        _has_multiplied |= bool(gemms)
        for dtype in dtypes:
            for route in routes:
                if (fault := _try(route, device, dtype)) and not fault.falls_back:
                    return fault
                fallback = fallback or fault
    return fallback


def _lacks_workspace_variable(device: torch.device) -> bool:
    is_asked_for = device.type == "cuda" and torch.version.cuda is not None and torch.__version__ < "2.10.0a0"
    return is_asked_for and os.environ.get(_WORKSPACE) not in (":4096:8", ":16:8")


def _leave_determinism_open(device: torch.device) -> None:
    """Makes the first GEMM with the variable set, so that a script can still set it before its own first one.

    The handle and its workspace are made before that, as they would be without us.
    """
    with suppress(RuntimeError), torch.cuda.device(device), scoped.silenced_warnings():  # The routes will meet it too.
        factor = torch.zeros(2, 2, dtype=torch.float32, device="cpu").to(device)
        torch.cuda.current_blas_handle()
        with scoped.variables({_WORKSPACE: ":16:8"}):
            torch.mm(factor, factor)


def missing_kernels(device: torch.device) -> list[Finding]:
    """Reports a GPU that torch has no kernels for.

    Where torch's list of architectures leaves a doubt, one of its kernels is tried.
    """
    environment = facts.collect()
    findings = list(environment_rules.no_kernels(environment, facts.gpu_in_use(environment, device)))
    if all(finding.evidence.startswith("confirmed") for finding in findings):
        return findings
    try:
        with _peak_memory_kept(device), tensors.reading():
            torch.ones(1, device=device).cpu()
    except RuntimeError as error:
        if "no kernel image" in str(error):
            return [replace(findings[0], evidence=f"confirmed: a small kernel failed with {summarise(error)}")]
    return []


def explain(fault: Fault, device: torch.device) -> list[Finding]:
    """Returns the fault as a finding, followed by whatever in the set-up accounts for it."""
    environment = facts.collect()
    gpu = facts.gpu_in_use(environment, device)
    causes = environment_rules.why_gpu_fails(environment, gpu, fault.dtype)
    libraries = [library.path for library in environment.loaded or () if not causes and "_" not in library.name]
    if causes:
        fix = "see the finding below."
    elif ALLOCATION_FAILED.search(fault.problem) or OUT_OF_MEMORY.search(fault.problem):
        fix = "cuBLAS needs a few hundred MiB of GPU memory for itself: see what holds it with nvidia-smi."
    else:
        fix = "your model is not the cause. Run `lightning-safe doctor`; try a fresh environment, then another GPU."
    finding = Finding(
        "cublaslt-fallback" if fault.falls_back else "warmup-wrong-result" if fault.wrong_numbers else "warmup-failed",
        f"a small {fault.route} in {fault.dtype} on {device} {fault.problem}",
        details=(environment.describe(gpu), *(f"loaded: {path}" for path in libraries)),
        evidence="confirmed by the warm-up, before any step of your model ran.",
        fix=fix,
    )
    return [finding, *causes]


def _try(route: Route, device: torch.device, dtype: torch.dtype) -> Fault | None:
    dtype_name = str(dtype).removeprefix("torch.")
    with scoped.silenced_warnings() as caught:
        expected = list(_results(route, torch.device("cpu"), torch.float32, caught))
        actual = _results(route, device, dtype, caught)
        for name, reference in zip((route.name, f"{route.name} (backward)"), expected, strict=True):
            try:
                error = (next(actual) - reference).abs().max().item()
            except RuntimeError as failure:
                return Fault(name, dtype_name, f"failed with {summarise(failure)}")
            # When cuBLASLt fails, torch only warns and tries again without it.
            complaint = next((summarise(UserWarning(text)) for text in caught if "BLAS_STATUS" in text), "")
            if not error < _TOLERANCE:
                problem = f"gave wrong numbers, off by {error:g} from the CPU's. {complaint}"
                return Fault(name, dtype_name, problem, wrong_numbers=True)
    if complaint:
        return Fault(route.name, dtype_name, f"worked only by a slower way round. {complaint}", falls_back=True)
    return None


def _results(route: Route, device: torch.device, dtype: torch.dtype, warned: list[str]) -> Iterator[Tensor]:
    """Yields the forward result, then the gradients. All else happens on the CPU, so only the route is tested."""
    inputs = [_pattern(shape, seed).to(dtype).to(device) for seed, shape in enumerate(route.shapes)]
    for factor in inputs[:2]:
        factor.requires_grad_()
    with torch.enable_grad():
        output = route.operation(*inputs)
    yield output.detach().cpu().float()
    # A real backward pass has a thread of its own too, and with it a second cuBLAS handle.
    gradients: Future[Tensor] = Future()
    thread = threading.Thread(target=_backward, args=(output, gradients, warned), name="lightning-safe-warmup")
    thread.start()
    thread.join()
    yield gradients.result()


@torch.no_grad()
def _backward(output: Tensor, result: Future[Tensor], warned: list[str]) -> None:
    """Calls the operation's backward node directly. Once torch's engine has run, no forked worker can use autograd."""
    node: Any = output.grad_fn
    try:
        if output.is_cuda:  # A new thread starts on GPU 0, which may be another rank's.
            torch.cuda.set_device(output.device)
        with scoped.silenced_warnings() as texts:
            gradients = node(_pattern(output.shape, 3).to(output.dtype).to(output.device))
        warned += texts
        result.set_result(torch.cat([part.cpu().float().flatten() for part in gradients if part is not None]))
    except BaseException as error:
        result.set_exception(error)


def _pattern(shape: tuple[int, ...], seed: int) -> Tensor:
    """Returns irregular values without drawing a random number, so that no generator moves."""
    index = torch.arange(math.prod(shape), device="cpu")
    return ((index * (index + seed + 1)) % 127 % 3 - 1).reshape(shape)


@contextmanager
def _peak_memory_kept(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    peaks = _peaks(device)
    yield
    with suppress(RuntimeError):  # After a fault the context may be dead, and the fault is the news.
        torch_internals.free_cublas_workspaces()
        torch.cuda.empty_cache()
        if peaks and peaks != _peaks(device):
            # A peak can only be reset to the current use, so the old one is then reached again by a brief allocation.
            torch.cuda.reset_peak_memory_stats(device)
            torch.empty(max(0, peaks[0] - torch.cuda.memory_allocated(device)), dtype=torch.uint8, device=device)


def _peaks(device: torch.device) -> tuple[int, int] | None:
    if facts.allocator_usage(device) is None:
        return None
    return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)


class Warmup(BuiltinCheck):
    """Tries cuBLAS and cuDNN on small inputs before the first step."""

    name = "warmup"
    needs = torch_internals.CUDA_NAMES

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        is_off = os.environ.get("LIGHTNING_SAFE_WARMUP", "").strip().lower() in ("0", "false", "no", "off")
        return run.device.type == "cuda" and run.wants_warmup and not is_off

    def on_device(self) -> None:
        """Stops for a GPU without kernels before the first one is launched, which NCCL does at once."""
        self.run.report.stop(*missing_kernels(self.run.device))

    def before_setup(self) -> None:
        run = self.run
        convolution = any(isinstance(layer, _CONVOLUTIONS) for layer in nn.Module.modules(run.model))
        if fault := first_fault(run.device, dict.fromkeys([torch.float32, run.compute_dtype]), convolution):
            findings = explain(fault, run.device)
            if fault.falls_back:
                run.report.warn(*findings)
            elif run.report.wants(findings[0].id):
                run.report.stop(*findings)
