"""Runs a replay in the sandbox, keeps its calls on the CPU, and says why it gave no answer.

The search for a NaN and the search for a bad index after a CUDA error both run on this.
"""

import collections
import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from time import monotonic
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from lightning_safe.findings import in_units, summarise
from lightning_safe.replay import sandbox

Result = TypeVar("Result")

# A replay stops itself at its deadline, and gets this long to say so before the sandbox ends it.
GRACE_SECONDS = 0.5
# The last is how oneDNN says it.
_NO_MEMORY = ("DefaultCPUAllocator", "bad_alloc", "could not create a primitive")
_IDLE = (
    "init synchronize set_device set_stream current_stream default_stream empty_cache ipc_collect "
    "reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached "
    "manual_seed manual_seed_all get_rng_state set_rng_state set_sync_debug_mode"
)
# One rather than zero, since steps divide by them.
_FIGURES = (
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_usage utilization temperature "
    "power_draw clock_rate"
)
_WAITS = "synchronize wait wait_event wait_stream record record_event"


class OverLimit(str):
    """Says which limit a replay has reached. A smaller batch might stay within it."""


def run(
    search: Callable[[], Result], deadline: float, memory: int, *, is_from_gpu: bool, longest_wait: float = math.inf
) -> Result | str:
    """Runs ``search`` in the sandbox. Returns its result, or else says why there is none.

    With ``is_from_gpu``, its calls on ``torch.cuda`` are answered without a GPU. It must import nothing new: another
    thread may have held an import lock at the fork.
    """
    answers = _cuda_answers() if is_from_gpu else None

    def in_the_sandbox() -> Result | str:
        try:
            with _answering(answers) if answers else nullcontext():
                return search()
        except Exception as error:
            if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
                return OverLimit(f"it needs more than the {in_units(memory)} that a replay may use")
            return OverLimit("it did not finish in time") if monotonic() > deadline else stopped_at(error)

    seconds = max(0, deadline - monotonic()) + GRACE_SECONDS
    try:
        return sandbox.run_in_sandbox(in_the_sandbox, seconds, memory, longest_wait)
    except sandbox.NoAnswer as reason:
        return OverLimit(reason) if isinstance(reason, sandbox.TooLarge) else str(reason)
    except OSError as error:
        return f"no process could be started for it ({error})"


def stopped_at(error: BaseException) -> str:
    """Says that a replay has ended with an error that explains nothing."""
    return f"it stopped at {summarise(error, limit=120)}"


class OnTheCPU(TorchFunctionMode):
    """Keeps a step's calls on torch on the CPU, away from the other ranks, and within the deadline.

    No collective and no backward pass is run. A subclass says what happens in their place, and runs the other calls.
    """

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if monotonic() > self.deadline:
            raise TimeoutError("its time limit")
        name = getattr(func, "__name__", "")
        args = [_cpu_for_gpu(value, name == "to" and place == 1) for place, value in enumerate(args)]
        kwargs = {key: _cpu_for_gpu(value, key == "device") for key, value in (kwargs or {}).items()}
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            return self.on_collective(name, args)
        if name == "backward":
            return self.on_backward(args)
        args, kwargs = list(map(self.argument, args)), {key: self.argument(value) for key, value in kwargs.items()}
        return args[0] if name in ("cuda", "pin_memory") else self.call(func, name, args, kwargs)

    def on_collective(self, name: str, args: list[Any]) -> None: ...

    def on_backward(self, args: list[Any]) -> None: ...

    def argument(self, value: Any) -> Any:
        """Returns what a call is given in place of this argument."""
        return value

    def call(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _cpu_for_gpu(value: Any, may_be_an_index: bool) -> Any:
    names_a_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return "cpu" if names_a_gpu or (may_be_an_index and type(value) is int) else value


class _Idle:
    """A stream or an event with nothing to wait for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: {"query": True, "elapsed_time": 1.0}.get(name, self)

    def __enter__(self) -> "_Idle":
        return self

    def __exit__(self, *_: object) -> None: ...


def _cuda_answers() -> list[tuple[Any, str, object]]:
    """Lists the calls on ``torch.cuda`` to answer, which a fork must not make and a dead context cannot.

    A row holds an owner, the names of its functions, and what they return. This asks the real GPU for its
    description, so it must be called before the fork.
    """
    cuda, idle = torch.cuda, _Idle()
    table: list[tuple[Any, str, object]] = [
        (cuda, "is_available", cuda.is_available()),
        (cuda, "is_bf16_supported", True),
        (cuda, "is_current_stream_capturing", False),
        (cuda, "memory_summary", ""),
        (cuda, "mem_get_info", (2**40, 2**40)),
        (cuda.nvtx, "range_push range_pop range_start range_end mark", 0),
        (cuda.profiler, "start stop", None),
        (cuda.CUDAGraph, "replay", None),
        (torch.Tensor, "record_stream", None),
    ]
    for module in cuda, torch.accelerator:
        table += [(module, _IDLE, idle), (module, _FIGURES, 1), (module, "current_device current_device_index", 0)]
        table += [(module, "memory_stats", collections.defaultdict(lambda: 1))]
    for handle in cuda.Stream, cuda.Event:
        table += [(handle, f"__new__ {_WAITS}", idle), (handle, "query", True), (handle, "elapsed_time", 1.0)]
    table += [(scope, "__init__ __enter__ __exit__", None) for scope in (cuda.device, cuda.StreamContext)]
    if cuda.is_initialized():
        with suppress(RuntimeError):
            table.append((cuda, "get_device_properties", cuda.get_device_properties()))
    return table


@contextmanager
def _answering(table: list[tuple[Any, str, object]]) -> Iterator[None]:
    """Makes the functions of the table return their answers inside the block, for the calling thread only."""
    with ExitStack() as undo:
        functions = {}
        for owner, names, answer in table:
            for name in filter(functools.partial(hasattr, owner), names.split()):
                real = getattr(owner, name)
                if inspect.ismodule(owner):
                    functions[id(real)] = _in_this_thread(real, answer)
                else:
                    _replace(owner, name, _in_this_thread(real, answer), undo)
        # Under every name, which covers `from torch.cuda import synchronize`.
        for module in [module for module in sys.modules.copy().values() if type(module) is ModuleType]:
            for name in [name for name, value in vars(module).copy().items() if id(value) in functions]:
                _replace(module, name, functions[id(vars(module)[name])], undo)
        yield


def _in_this_thread(real: Callable[..., Any], answer: object) -> Callable[..., Any]:
    thread = threading.current_thread()

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        return answer if threading.current_thread() is thread else real(*args, **kwargs)

    return call


def _replace(owner: Any, name: str, value: object, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
