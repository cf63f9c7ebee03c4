"""Starts XLA workers through torch-xla's own pool, and brings back rank 0's results or the first failure."""

import copy
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from typing_extensions import override

from lightning_safe.batches import move_to_device
from lightning_safe.core import scoped
from lightning_safe.core.frames import unwound, user_place
from lightning_safe.cuda.fork import fork_hazard
from lightning_safe.distributed import hang_findings
from lightning_safe.findings import LightningSafeError, summarise
from lightning_safe.host.internals import options_of, reporter_for
from lightning_safe.launch import spawn
from lightning_safe.launch.ddp import SafeProcessLauncher
from lightning_safe.xla import internals as xla_internals
from lightning_safe.xla import runtime, topology, workers
from lightning_safe.xla.threads import HostCollectives

# What the threads of a worker share. A forked worker inherits its job here, so nothing has to be picklable.
_jobs: dict[Path, spawn.Job] = {}
_hosts: dict[Path, HostCollectives] = {}
_lock = threading.Lock()


class SafeXLALauncher(SafeProcessLauncher):
    """Runs the Trainer's function in torch-xla's pool, which it forks unless a fork would fail."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        if self.refuses(trainer):
            raise NotImplementedError(
                "A Trainer whose workers have ended cannot fit again: make a new one, and pass fit(ckpt_path=...)."
            )
        reporter, job = reporter_for(trainer), spawn.Job(self, trainer, function, args, kwargs)
        variables = runtime.worker_variables(trainer and trainer.precision)
        with reporter.optional("the check of the XLA runtime"):
            reporter.stop(*runtime.runtime_started())
        with reporter.optional("the check of the TPU's variables"):
            processes = xla_internals.tpu_processes() or self._processes
            if repaired := options_of(trainer).is_enabled(topology.REPAIR):
                variables |= topology.corrections(os.environ, processes)
            reporter.warn(*topology.address_problems(os.environ, processes, repaired))
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if hazard := fork_hazard(adds_a_device=True):
                spawn.pack(job, folder)
                reporter.warn(hazard)
            else:
                _jobs[folder] = job
            try:
                with scoped.variables(variables):
                    _run_pool(folder, "spawn" if hazard else "fork")
            finally:
                _jobs.pop(folder, None)
            return self.recover_results(trainer, folder)

    @property
    def _processes(self) -> int:
        return len(self._strategy.parallel_devices or ())

    @override
    def work(self, index: int, job: spawn.Job, folder: Path) -> None:
        results = job.function(*job.args, **job.kwargs)
        if job.trainer is not None:
            results = self._collect_rank_zero_results(job.trainer, results)
        if self._strategy.local_rank == 0:
            spawn.Results(folder).put(move_to_device(results, "cpu"))
        # No worker may leave, and take its device with it, while another still needs it.
        self._strategy.barrier("end")

    def enter_worker(self, shares_its_process: bool, host: HostCollectives | None) -> None:
        self._strategy.enter_worker(shares_its_process, host)  # type: ignore[attr-defined]


def _run_pool(folder: Path, start_method: str) -> None:
    from torch_xla.distributed import xla_multiprocessing

    supervisor = workers.Supervisor(folder)
    try:
        with supervisor.watching(), spawn.without_main_script() if start_method == "spawn" else nullcontext():
            xla_multiprocessing.spawn(_work, args=(folder,), start_method=start_method)
    except BrokenProcessPool as broken:
        # A death comes first: the errors of the others are then only its echoes.
        if death := supervisor.first_death():
            raise LightningSafeError(hang_findings.rank_exited(*death)) from broken
        failure = supervisor.first_error() or broken
    else:
        return
    raise failure  # Outside the handler, so that the pool's error does not become the context of a worker's.


def _work(rank: int, folder: Path) -> None:
    from torch_xla import runtime as xla_runtime

    workers.register(folder, rank)
    job = None
    try:
        threads = xla_runtime.addressable_device_count()
        with _lock:
            job = _jobs[folder] = _jobs.get(folder) or spawn.unpack(folder, device="cpu")
            host = _hosts.setdefault(folder, HostCollectives(threads)) if threads > 1 and runtime.on_cpu() else None
            job = copy.deepcopy(job) if threads > 1 else job
        job.launcher.enter_worker(threads > 1, host)
        job.launcher.work(rank, job, folder)
    except BaseException as error:
        if not any("lightning-safe[" in text for text in [str(error), *getattr(error, "__notes__", ())]):
            finding = hang_findings.rank_raised(rank, summarise(error), user_place(unwound(error)))
            reporter_for(job and job.trainer).annotate(error, [finding])
        workers.exit_with_error(folder, rank, error)
