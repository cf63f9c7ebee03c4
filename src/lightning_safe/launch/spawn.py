"""Carries a run to spawned processes with all that a fork would have inherited, such as a notebook cell's classes."""

import importlib
import inspect
import io
import multiprocessing
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.multiprocessing as mp
from pytorch_lightning import Trainer

from lightning_safe.batches.shapes import Kind, parts, shape_of
from lightning_safe.core import rng
from lightning_safe.findings import Finding, LightningSafeError, summarise


class Job(NamedTuple):
    """Holds the call that each worker is to make."""

    launcher: Any
    trainer: Trainer | None
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class Results:
    """Carries rank 0's results to the parent in a file, in place of Lightning's queue."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "results"

    def put(self, output: object) -> None:
        torch.save(output, self.file)

    def get(self) -> Any:
        return torch.load(self.file, weights_only=False)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle sends a function with the submodules that it names, but fails on one such as torch.backends.cudnn.
        is_special = isinstance(value, types.ModuleType) and type(value) is not types.ModuleType
        if is_special and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        return super().reducer_override(value)


def pack(job: Job, folder: Path) -> None:
    """Writes the job into the folder. Raises, before anything has been started, if a part of it cannot be carried."""
    from_main: dict[str, object] = {}

    class Pickler(_Pickler):
        def reducer_override(self, value: Any) -> Any:
            is_named = isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"
            if is_named and getattr(sys.modules["__main__"], name := value.__qualname__, None) is value:
                from_main[name] = value
            return super().reducer_override(value)

    # torch.save keeps views of one storage together. `from_main` comes last, by when it has been filled.
    pickle_module: Any = types.SimpleNamespace(Pickler=Pickler, __name__="cloudpickle")
    try:
        torch.save((job, _global_state(), from_main), folder / "job", pickle_module, pickle.HIGHEST_PROTOCOL)
    except OSError:
        raise
    except Exception as error:  # Pickling runs the objects' own code.
        raise LightningSafeError(_cannot_carry(job, error)) from error


def unpack(folder: Path, device: str | None = None) -> Job:
    """Reads the job in a worker, and restores the parent's settings."""
    job, state, from_main = torch.load(folder / "job", map_location=device, weights_only=False)
    # Checkpoints and results are written by plain pickle, which looks a class up by its name.
    vars(sys.modules["__main__"]).update(from_main)
    _restore(state)
    return job  # type: ignore[no-any-return]


def run(launcher: Any, work: Callable[[int, Path], None], folder: Path, strategy: Any) -> None:
    """Spawns a strategy's ranks for the job in the folder, and waits for them."""
    os.environ["MASTER_PORT"] = str(strategy.cluster_environment.main_port)
    with without_main_script():
        workers = mp.start_processes(work, (folder,), strategy.num_processes, join=False, start_method="spawn")
    launcher.procs = workers.processes
    try:
        while not workers.join():
            pass
    finally:
        for process in workers.processes:  # A notebook's interrupt reaches only the parent.
            process.kill()


@contextmanager
def without_main_script() -> Iterator[None]:
    """Hides the main module while a process is spawned, or multiprocessing would run the user's script again."""
    main, start_method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(start_method, force=True)


def _global_state() -> dict[str, Any]:
    """Returns the seeds and settings of this process.

    Lightning's own snapshot would initialise CUDA, and leaves out settings that a fork keeps.
    """
    cudnn = torch.backends.cudnn
    return {
        "rng": rng.capture(rng.global_generators()),
        "seed": torch.initial_seed(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn": {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
        "precision": _matmul_precision(),
        "dtype": torch.get_default_dtype(),
    }


def _matmul_precision() -> tuple[str, bool] | None:
    try:
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:  # torch refuses to answer once its older and newer settings have been mixed.
        return None


def _restore(state: dict[str, Any]) -> None:
    torch.manual_seed(state["seed"])
    rng.restore(state["rng"], rng.global_generators())
    torch.use_deterministic_algorithms(state["deterministic"], warn_only=state["warn_only"])
    for name, value in state["cudnn"].items():
        setattr(torch.backends.cudnn, name, value)
    if state["precision"] not in (None, _matmul_precision()):
        torch.set_float32_matmul_precision(state["precision"][0])
        torch.backends.cudnn.allow_tf32 = state["precision"][1]
    torch.set_default_dtype(state["dtype"])
    # A forked process forks its loaders' workers, whatever Python's default is. Others could not find a cell's classes.
    multiprocessing.set_start_method("fork", force=True)


def _cannot_carry(job: Job, error: Exception) -> Finding:
    arguments = inspect.signature(job.function).bind(*job.args, **job.kwargs).arguments
    path, trail = "", [job, job.function, job.launcher]
    candidates = [*arguments.items(), ("trainer", job.trainer)]
    # What is already on the trail is left out of each trial, or every part of a cycle would seem to be at fault.
    while culprit := next(((step, part) for step, part in candidates if not _can_carry(part, trail)), None):
        path += culprit[0]
        trail.append(culprit[1])
        candidates = list(_parts_of(culprit[1]))
    return Finding(
        "cannot-send-to-workers",
        f"workers cannot be forked from this process, and {path or 'the run'} (a {type(trail[-1]).__name__}) cannot be "
        "sent to spawned ones.",
        evidence=f"confirmed: {summarise(error)}",
        fix="create it in setup(), which runs in each worker; or restart, and do not touch CUDA before fit.",
    )


def _can_carry(value: object, trail: list[object]) -> bool:
    skipped = set(map(id, trail))

    class Trial(_Pickler):
        def persistent_id(self, part: object) -> int | None:
            return 0 if id(part) in skipped or isinstance(part, torch.Tensor) else None

    try:
        Trial(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


def _parts_of(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.FunctionType):
        used = inspect.getclosurevars(value)
        yield from ((f", which uses {name}", part) for name, part in {**used.nonlocals, **used.globals}.items())
        return
    is_builtin = shape_of(value).kind is Kind.BUILTIN
    for step, part in parts(value, Kind.BUILTIN if is_builtin else Kind.OBJECT):
        if isinstance(value, torch.nn.Module) and step == "._modules":
            yield from ((f".{name}", child) for name, child in part.items())
        else:
            yield step, part
    yield from ((f".{name}", part) for name, part in vars(type(value)).items() if isinstance(part, types.FunctionType))
