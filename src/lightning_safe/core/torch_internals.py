"""Reads and calls what torch and Python keep private. Whoever calls a function here declares its names."""

from __future__ import annotations

import copyreg
import ctypes
import functools
import multiprocessing
import os
import pickle
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse, zip_longest
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import overrides
from torch.nn import Module

from lightning_safe.core.frames import place_in_file
from lightning_safe.core.private import Private

_NOT_THE_USERS = frozenset({*vars(Module()), "_hparams", "_hparams_initial", "_trainer"})
_C10D = "torch._C._distributed_c10d"
MODULE_NAMES = (Private("torch.nn.modules.module", "_modules _parameters _buffers _non_persistent_buffers_set"),)
VERSION_NAMES = (Private("torch._C", "_version"),)
MODE_SENSITIVE_NAMES = (
    Private("torch.nn.modules.dropout", "_DropoutNd"),
    Private("torch.nn.modules.batchnorm", "_NormBase"),
)
COMPILER_NAMES = (Private("torch._dynamo.eval_frame", "skip_code cached_backends"),)
FUNCTION_MODE_NAMES = (
    *COMPILER_NAMES,
    Private("torch.overrides", "_get_current_function_mode_stack _pop_mode _push_mode"),
    Private("torch.nn.modules.module", "_call_impl"),
)
SCHEDULE_NAMES = (Private("torch.optim.lr_scheduler", "_schedulers _milestones"),)
DDP_NAMES = (
    Private("torch.nn.parallel.distributed", "_comm_hooks _ddp_params_and_buffers_to_ignore"),
    Private("torch.distributed.algorithms.join", "_join_config"),
)
CUDA_NAMES = (Private("torch._C", "_cuda_clearCublasWorkspaces _cuda_getArchFlags"),) if torch.version.cuda else ()
STORE_NAMES = (Private("torch.distributed.distributed_c10d", "_get_default_store _world"),)
COLLECTIVE_NAMES = (Private(_C10D, "_dump_fr_trace _get_sequence_number_for_group _get_backend"),)
WORKER_NAMES = (
    Private("torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers"),
    Private("torch.utils.data._utils.worker", "_worker_loop ManagerWatchdog"),
)


def on_cuda_initialisation(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)


def compiled_architectures() -> list[str]:
    """Returns the GPU architectures that torch was built for. Unlike ``get_arch_list``, it needs no usable GPU."""
    return (torch._C._cuda_getArchFlags() or "").split() if torch.version.cuda else []


def count_gpus_through_the_runtime() -> int:
    """Asks the CUDA runtime for the number of GPUs.

    The runtime reads ``CUDA_VISIBLE_DEVICES`` once, at its first call, and this is such a call.
    """
    return int(torch._C._cuda_getDeviceCount()) if torch.version.cuda else 0


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def number_of_running_backward() -> int:
    """Returns how many backward passes this process ran before the current one, or -1 outside any."""
    return int(torch._C._current_graph_task_id())


def has_built_a_graph() -> bool:
    """Tells whether autograd has recorded any operation on this thread."""
    return bool(torch._C._autograd._get_sequence_nr())


def children_of(module: Module) -> dict[str, Module | None]:
    return module._modules


def tensor_stores(module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the dicts of a layer's own parameters and buffers; copies for a scripted layer, which has none."""
    stores: tuple[Any, Any] = module._parameters, module._buffers
    return stores if isinstance(stores[0], dict) else (dict(stores[0].items()), dict(stores[1].items()))


def unsaved_tensors(module: Module, is_saved: bool) -> dict[str, Any]:
    """Returns a layer's own tensors that no checkpoint holds: all of them, unless the layer is saved."""
    parameters, buffers = tensor_stores(module)
    if not is_saved:
        return parameters | buffers
    return {name: buffers.get(name) for name in sorted(module._non_persistent_buffers_set)}


def saved_tensors_of(model: Module) -> dict[str, torch.Tensor]:
    """Returns the parameters and buffers that ``state_dict`` would give, without its hooks."""
    return {
        f"{path}.{name}".removeprefix("."): tensor
        for path, layer in model.named_modules()
        for name, tensor in unsaved_tensors(layer, is_saved=False).items()
        if tensor is not None and name not in layer._non_persistent_buffers_set
        if not torch.nn.parameter.is_lazy(tensor)
    }


def version_of(tensor: torch.Tensor) -> int:
    """Returns how often it was written in place. Writes through ``data`` or in inference mode do not count."""
    return 0 if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def has_compiled() -> bool:
    """Tells whether ``torch.compile`` has made a graph in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and bool(utilities.counters.get("stats"))


def never_compile_alone(*functions: Callable[..., Any]) -> None:
    """Has ``torch.compile`` run these as they are where it has not inlined them. What they call is still compiled."""
    from torch._dynamo.eval_frame import skip_code

    for function in functions:
        skip_code(function.__code__)


def uncompiled(module: Module) -> Module:
    """Returns the module inside a ``torch.compile`` wrapper."""
    return children_of(module).get("_orig_mod") or module


def forget_compilation(module: Module) -> None:
    """Undoes ``module.compile()``."""
    vars(module).pop("_compiled_call_impl", None)


def storageless_tensor(cls: Any, like: torch.Tensor) -> Any:
    cpu = torch.device("cpu")
    return torch.Tensor._make_wrapper_subclass(cls, like.shape, strides=like.stride(), dtype=like.dtype, device=cpu)


def dispatch_mode_base() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def no_torch_function() -> Any:
    return torch._C._disabled_torch_function_impl


def default_store() -> dist.Store:
    store: dist.Store = dist.distributed_c10d._get_default_store()
    return store


def store_address() -> tuple[str, int] | None:
    store = getattr(default_store(), "_underlying_non_prefix_store", None)
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else None


def nccl_backend(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("cuda")) if "cuda:nccl" in dist.get_backend_config(group) else None


def nccl_error(group: dist.ProcessGroup) -> str:
    """Returns what torch's watchdog has noted: "SUCCESS", "TIMEOUT", "COMM_ERROR" or "REMOTE_ERROR"."""
    error = str(backend.get_error().name) if (backend := nccl_backend(group)) else "SUCCESS"
    if error == "COMM_ERROR" and has_new_nccl():
        try:
            torch.cuda.default_stream(group.bound_device_id).query()
        except RuntimeError:  # The new backend notes a failed kernel too, which the main thread will raise.
            return "SUCCESS"
    return error


def has_new_nccl() -> bool:
    """Tells whether "nccl" means the backend that torch calls nccl2, as it does from torch 2.15 on."""
    c10d = dist.distributed_c10d
    keeps_old = os.environ.get("TORCH_DIST_USE_NCCL2") == "0" and getattr(c10d, "_NCCL_LEGACY_AVAILABLE", True)
    return hasattr(c10d, "_maybe_attach_flight_recorder") and not keeps_old


def skip_nccl_shutdown() -> None:
    """Has ``destroy_process_group`` pass over NCCL's groups, which have been aborted."""
    for group in filter(nccl_backend, process_groups()):
        dist.distributed_c10d._world.pg_names.pop(group, None)


def process_groups() -> list[dist.ProcessGroup]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []


def members_of_groups() -> dict[str, list[int]]:
    """Returns the global ranks in each of this rank's groups, by the group's name."""
    world = dist.distributed_c10d._world
    return {name: list(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}


_uncounted: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@contextmanager
def not_counted(group: dist.ProcessGroup) -> Iterator[None]:
    """Leaves what the block starts out of `operations_started`, which is to show only the program's progress."""
    before = operations_started(group)
    try:
        yield
    finally:
        _uncounted[group] = _uncounted.get(group, 0) + operations_started(group) - before


def operations_started(group: dist.ProcessGroup) -> int:
    """Counts the collectives, sends and receives on this group so far; 0 for a backend that keeps no count."""
    try:
        return int(group._get_sequence_number_for_group()) - _uncounted.get(group, 0)  # type: ignore[attr-defined]
    except RuntimeError:
        return 0


def flight_recorder(nccl: bool, frames: bool = False) -> list[dict[str, Any]]:
    """Returns the latest collectives of this process, oldest first. NCCL has a recorder of its own."""
    c10d: Any = torch._C._distributed_c10d
    dump = c10d._dump_nccl_trace if nccl else c10d._dump_fr_trace
    if nccl and has_new_nccl():
        dump = functools.partial(c10d._dump_fr_trace, backend="nccl2")
    entries: list[dict[str, Any]] = pickle.loads(dump(includeStackTraces=frames)).get("entries", [])
    return entries


def is_joining(model: object) -> bool:
    """Tells whether the model is inside a ``Join`` context, which handles uneven inputs itself."""
    config = getattr(model, "_join_config", None)
    return config is not None and bool(config.enable)


def names_ignored_by_ddp(model: Module) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def worker_signal_setup() -> tuple[Any, str]:
    """Returns the module and name of the function with which a loader's worker installs its signal handlers."""
    return torch.utils.data._utils.signal_handling, "_set_worker_signal_handlers"


def worker_shutdown_event() -> Any:
    """Returns, in a loader's worker, the event by which its loader says that it is done with it."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "_worker_loop":
        frame = frame.f_back
    return frame.f_locals["done_event"]


@contextmanager
def sent_to_new_workers(passenger: object) -> Iterator[None]:
    """Has each loader worker that this thread starts by spawn or forkserver unpickle this object before it runs.

    Another thread's worker could still be on its way when the block ends, and the object with it.
    """
    thread = threading.get_ident()

    def reduce(process: Any) -> tuple[Any, ...]:
        is_worker = getattr(getattr(process, "_target", None), "__name__", "") == "_worker_loop"
        state = vars(process) | ({"lightning_safe": passenger} if is_worker and threading.get_ident() == thread else {})
        return copyreg.__newobj__, (type(process),), state  # type: ignore[attr-defined]

    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    kinds = {multiprocessing.Process, *(multiprocessing.get_context(way).Process for way in ("spawn", "forkserver"))}  # type: ignore[attr-defined]
    kinds -= reducers.keys()
    reducers.update(dict.fromkeys(kinds, reduce))
    try:
        yield
    finally:
        for kind in kinds:
            del reducers[kind]


def outlive_fork_server(has_parent: Callable[[], bool]) -> None:
    """Keeps a loader's worker alive when the fork server ends, which it would take for its parent's end."""
    watchdog: Any = torch.utils.data._utils.worker.ManagerWatchdog
    is_alive = watchdog.is_alive
    watchdog.is_alive = lambda self: is_alive(self) or has_parent()


def results_of(node: Any) -> list[Any]:
    """Returns the ``shape`` and ``dtype`` of each result of an autograd node's operation."""
    return list(node._input_metadata)


def axis_of(node: Any) -> int:
    """Returns the axis of a softmax's autograd node. torch hands a negative one back as an unsigned number."""
    return int(ctypes.c_int64(node._saved_dim).value)


def saved_tensors(node: Any) -> list[torch.Tensor]:
    """Returns what an autograd node still holds. The public way would run the hooks that recompute or fetch a tensor.

    Torch 2.8 has no other way, so there it finds nothing.
    """
    found = []
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            with suppress(RuntimeError):  # A backward pass has freed it.
                saved = getattr(node, name)
                found += [getattr(part, "data", None) for part in (saved if isinstance(saved, tuple) else [saved])]
    return [tensor for tensor in found if isinstance(tensor, torch.Tensor)]


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def was_changed_in_place(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


def is_sensitive_to_mode(module: Module) -> bool:
    """Tells whether ``eval()`` changes what it computes."""
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return module.p > 0
    return isinstance(module, torch.nn.modules.batchnorm._NormBase) and module.track_running_stats


def parts_of_schedule(scheduler: object) -> list[tuple[int, Any]]:
    """Returns each part of a SequentialLR or ChainedScheduler with its first step, or else the scheduler itself."""
    parts = getattr(scheduler, "_schedulers", [scheduler])
    return list(zip_longest([0, *getattr(scheduler, "_milestones", ())], parts, fillvalue=0))


def communication_hooks(ddp: torch.nn.parallel.DistributedDataParallel) -> list[Any]:
    return [hook for hook, _ in ddp._comm_hooks]


def awaited_worker(iterator: Any) -> tuple[int, int] | None:
    """Returns the number and the process id of the worker whose batch a loader's iterator needs next."""
    task = getattr(iterator, "_task_info", {}).get(getattr(iterator, "_rcvd_idx", None))
    return (task[0], iterator._workers[task[0]].pid) if task else None


def may_compile() -> bool:
    """Tells whether ``torch.compile`` has been applied to anything, even if that has not run yet."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(map(callable, frames.cached_backends.values()))


def is_any_mode_on() -> bool:
    return bool(overrides._get_current_function_mode_stack())


def leave(mode: overrides.TorchFunctionMode) -> bool:
    """Takes a mode off this thread's stack, even from under others. False if it is not there, as while it runs."""
    modes = overrides._get_current_function_mode_stack()
    if not any(other is mode for other in modes):
        return False
    for _ in modes:
        overrides._pop_mode()
    for other in modes:
        if other is not mode:
            overrides._push_mode(other)
    return True


def own_attributes(model: Module) -> Iterator[tuple[str, Any]]:
    """Yields what the user has put on the model and its layers, beside parameters, buffers and sublayers."""
    for path, module in model.named_modules():
        for name in filterfalse(_NOT_THE_USERS.__contains__, state := vars(module)):
            yield f"{path}.{name}".lstrip("."), state[name]


def most_recompiled() -> tuple[int, str, str, str] | None:
    """Returns the most times, above three, that any function was compiled; its name; what changed last; and where."""
    failures = dict(getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {}))
    counts = {code: 1 + len({str(why).partition(":")[0] for why in reasons}) for code, reasons in failures.items()}
    if (code := max(counts, key=counts.__getitem__, default=None)) is None or counts[code] <= 3:
        return None
    reason = str(failures[code][-1])  # The rest of it may hold the user's values.
    name = re.search(r": (?:tensor '|\w+\()*([A-Za-z_][\w.]*)", reason)
    line = re.search(rf"# \S*{re.escape(os.path.basename(code.co_filename))}:(\d+) in ", reason)
    where = place_in_file(code.co_filename, int(line[1]) if line else code.co_firstlineno)
    return counts[code], code.co_name, name[1] if name else "an input", where
