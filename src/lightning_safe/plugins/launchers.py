"""Lightning's DDP launchers, with checks before the launch and an account of a rank that dies."""

import atexit
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.multiprocessing as mp
from typing_extensions import override

from lightning_safe import scoped
from lightning_safe.cuda.fork import fork_hazard
from lightning_safe.distributed import startup, verdicts
from lightning_safe.distributed.children import PARENT_VARIABLE, Children
from lightning_safe.plugins import fresh, internals
from lightning_safe.plugins.namespaces import Portable
from lightning_safe.plugins.run import reporter_for

_STOCK_OBSERVER_SECONDS = 5


def _check_cluster(trainer: Any, cluster: Any, devices: int, nodes: int, starts_ranks: bool) -> None:
    if dist.is_initialized():
        return
    # A subclass may well count its tasks in another way.
    if type(cluster).__name__ == "SLURMEnvironment":
        reporter_for(trainer).stop(*startup.slurm_mismatch(os.environ, devices, nodes))
    if starts_ranks and cluster.node_rank() == 0 and not dist.is_torchelastic_launched():
        reporter_for(trainer).stop(*startup.port_in_use(cluster.main_port))


class _Observer(internals.ChildProcessObserver):
    """Lightning's answers a child's failure with SIGKILL for the parent, before the parent can say anything."""

    def __init__(self, children: Children) -> None:
        super().__init__(os.getpid(), list(children.processes.values()), sleep_period=0.2)  # type: ignore[arg-type]
        self._children = children

    @override
    def _run(self) -> bool:
        if not self._children.dismissed:
            return self._children.observe() and not self._children.dismissed
        time.sleep(_STOCK_OBSERVER_SECONDS)
        return super()._run()


class SafeScriptLauncher(Portable, internals.ScriptLauncher):
    children: Children | None = None

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        cluster = self.cluster_environment
        starts_ranks = not cluster.creates_processes_externally
        _check_cluster(trainer, cluster, self.num_processes, self.num_nodes, starts_ranks)
        cluster.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        if starts_ranks:
            with scoped.variables({PARENT_VARIABLE: str(os.getpid())}):
                self._call_children_scripts()
            if self.procs:
                # On the class, because the children serve every later Trainer of this process too.
                SafeScriptLauncher.children = children = Children(self.procs, cluster.node_rank() * self.num_processes)
                _Observer(children).start()
                atexit.register(children.at_exit)
        internals.share_cores(num_processes=self.num_processes)
        return function(*args, **kwargs)

    @override
    def kill(self, signum: Any) -> None:
        if self.children is not None:
            self.children.dismissed = True
        super().kill(signum)


class SafeProcessLauncher(Portable, internals.ProcessLauncher):
    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        strategy: Any = self._strategy
        cluster, reporter = strategy.cluster_environment, reporter_for(trainer)
        _check_cluster(trainer, cluster, strategy.num_processes, strategy.num_nodes, starts_ranks=True)
        try:
            if self._start_method != "fork" or self.refuses(trainer) or not (hazard := fork_hazard()):
                return super().launch(function, *args, trainer=trainer, **kwargs)
            with tempfile.TemporaryDirectory() as folder:
                fresh.pack(fresh.Job(self, trainer, function, args, kwargs), Path(folder))
                reporter.warn(hazard)
                self._run_fresh(Path(folder))
                return self.bring_home(trainer, Path(folder))
        except mp.ProcessExitedException as error:
            rank = cluster.node_rank() * strategy.num_processes + error.error_index
            reporter.annotate(error, [verdicts.rank_exited(rank, error.exit_code)])
            raise

    def refuses(self, trainer: Any) -> bool:
        """Whether Lightning refuses this launch: the optimizer's state from a first fit has stayed in its workers."""
        return self._already_fit and trainer is not None and trainer.state.fn == "fit"

    def work(self, index: int, job: fresh.Job, folder: Path) -> None:
        self._wrapping_function(index, job.trainer, job.function, job.args, job.kwargs, fresh.Results(folder))  # type: ignore[arg-type]

    def bring_home(self, trainer: Any, folder: Path) -> Any:
        """Gives the parent rank 0's weights, metrics and results."""
        output = fresh.Results(folder).get()
        if trainer is None:
            return output
        self._already_fit |= trainer.state.fn == "fit"
        self._recover_results_in_main_process(output, trainer)
        return output.trainer_results

    def _run_fresh(self, folder: Path) -> None:
        strategy: Any = self._strategy
        os.environ["MASTER_PORT"] = str(strategy.cluster_environment.main_port)
        with fresh.without_main_script():
            workers = mp.start_processes(_work, (folder,), strategy.num_processes, join=False, start_method="spawn")
        self.procs = workers.processes
        try:
            while not workers.join():
                pass
        finally:
            for process in self.procs:  # A notebook's interrupt reaches only the parent.
                process.kill()


def _work(index: int, folder: Path) -> None:
    job = fresh.unpack(folder)
    job.launcher.work(index, job, folder)
