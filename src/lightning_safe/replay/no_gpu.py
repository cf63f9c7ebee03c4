"""Answers a step's calls on ``torch.cuda``, which a fork must not make and a dead context cannot."""

import collections
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

import torch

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


class Idle:
    """A stream or an event with nothing to wait for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: {"query": True, "elapsed_time": 1.0}.get(name, self)

    def __enter__(self) -> "Idle":
        return self

    def __exit__(self, *_: object) -> None: ...


def answers() -> list[tuple[Any, str, object]]:
    """Lists the calls to answer: an owner, the names of its functions, and what they return.

    It asks the real GPU for its description, so it must be called before the fork.
    """
    cuda, idle = torch.cuda, Idle()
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
def answering(table: list[tuple[Any, str, object]]) -> Iterator[None]:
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
