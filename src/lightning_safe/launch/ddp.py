"""Lightning's DDP launchers, with checks before the launch and an account of a rank that dies.

It is imported only once a Trainer has a launcher, which stays as it is if a private name used here has gone.
"""

import atexit
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any, cast

import torch.distributed as dist
import torch.multiprocessing as mp
from lightning_fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning_fabric.utilities.distributed import _set_num_threads_if_needed
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from typing_extensions import override

from lightning_safe.core import scoped
from lightning_safe.core.options import Options
from lightning_safe.core.reporting import Reporter
from lightning_safe.cuda.fork import fork_hazard
from lightning_safe.distributed import hang_findings, rendezvous
from lightning_safe.distributed.children import Children, running, variables_for_children
from lightning_safe.distributed.rendezvous import RendezvousCheck
from lightning_safe.host import loop_internals
from lightning_safe.host.internals import options_of, reporter_for
from lightning_safe.host.namespaces import Portable
from lightning_safe.launch import spawn

_STOCK_OBSERVER_SECONDS = 5


def check_cluster(
    options: Options, report: Reporter, cluster: ClusterEnvironment, devices: int, nodes: int, starts_ranks: bool
) -> None:
    """Stops for SLURM settings or a port with which the ranks cannot meet."""
    if not dist.is_available() or dist.is_initialized() or not options.is_enabled(RendezvousCheck.name):
        return
    # A subclass may well count its tasks in another way.
    if type(cluster).__name__ == "SLURMEnvironment":
        report.stop(*rendezvous.slurm_task_count(devices, nodes, spawns=starts_ranks))
    if starts_ranks and cluster.node_rank() == 0 and not dist.is_torchelastic_launched():
        report.stop(*rendezvous.port_in_use(cluster.main_port))


class _Observer(_ChildProcessObserver):
    """Watches the child ranks, and gives the parent time to report one that has failed.

    Lightning's own observer answers a child's failure with SIGKILL for the parent, before it can say anything.
    """

    def __init__(self, children: Children) -> None:
        super().__init__(os.getpid(), list(children.processes.values()), sleep_period=0.2)  # type: ignore[arg-type]
        self._children = children

    @override
    def _run(self) -> bool:
        if not self._children.dismissed:
            return self._children.observe() and not self._children.dismissed
        time.sleep(_STOCK_OBSERVER_SECONDS)
        return self._children.reported.is_set() or (not self._children.handling and super()._run())


class SafeScriptLauncher(Portable, _SubprocessScriptLauncher):
    """Starts the other ranks as scripts, as Lightning does, and follows how they end."""

    children: Children | None = None

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        cluster = self.cluster_environment
        starts_ranks = not cluster.creates_processes_externally
        check_cluster(
            options_of(trainer), reporter_for(trainer), cluster, self.num_processes, self.num_nodes, starts_ranks
        )
        cluster.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        first_rank = cluster.node_rank() * self.num_processes
        if starts_ranks:
            with scoped.variables(variables_for_children()):
                self._call_children_scripts()
            if self.procs:
                # On the class, because the children serve every later Trainer of this process too.
                SafeScriptLauncher.children = children = Children(self.procs, first_rank)
                _Observer(children).start()
                atexit.register(children.at_exit)
        _set_num_threads_if_needed(num_processes=self.num_processes)
        with running(first_rank):
            return function(*args, **kwargs)

    @override
    def kill(self, signum: Any) -> None:
        if self.children is not None:
            self.children.dismissed = True
        super().kill(signum)


class SafeProcessLauncher(Portable, _MultiProcessingLauncher):
    """Starts ranks as Lightning does, but spawns them where a fork would fail."""

    @property
    def _ddp(self) -> DDPStrategy:
        return cast(DDPStrategy, self._strategy)

    @property
    def _cluster(self) -> ClusterEnvironment:
        return cast(ClusterEnvironment, self._strategy.cluster_environment)

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        strategy, cluster, reporter = self._ddp, self._cluster, reporter_for(trainer)
        check_cluster(
            options_of(trainer), reporter, cluster, strategy.num_processes, strategy.num_nodes, starts_ranks=True
        )
        is_saving = trainer is not None and trainer.state.fn == "fit"
        is_saving = is_saving and options_of(trainer).is_enabled("save-on-signal")
        try:
            with forwarding(self.kill) if is_saving else nullcontext():
                if self._start_method != "fork" or self.refuses(trainer) or not (hazard := fork_hazard()):
                    return super().launch(function, *args, trainer=trainer, **kwargs)
                with tempfile.TemporaryDirectory() as folder:
                    spawn.pack(spawn.Job(self, trainer, function, args, kwargs), Path(folder))
                    reporter.warn(hazard)
                    spawn.run(self, _work, Path(folder), strategy)
                    return self.recover_results(trainer, Path(folder))
        except mp.ProcessExitedException as error:
            if trainer is not None and is_saving and error.exit_code == 128 + signal.SIGTERM:
                raise loop_internals.stopped_by_sigterm(trainer) from None
            rank = cluster.node_rank() * strategy.num_processes + error.error_index
            reporter.annotate(error, [hang_findings.rank_exited(rank, error.exit_code)])
            raise

    def refuses(self, trainer: Trainer | None) -> bool:
        """Returns whether Lightning refuses this launch: a first fit's optimizer state has stayed in its workers."""
        return self._already_fit and trainer is not None and trainer.state.fn == "fit"

    def work(self, index: int, job: spawn.Job, folder: Path) -> None:
        self._wrapping_function(index, job.trainer, job.function, job.args, job.kwargs, spawn.Results(folder))  # type: ignore[arg-type]

    def recover_results(self, trainer: Trainer | None, folder: Path) -> Any:
        """Gives the parent rank 0's weights, metrics and results."""
        output = spawn.Results(folder).get()
        if trainer is None:
            return output
        self._already_fit |= trainer.state.fn == "fit"
        self._recover_results_in_main_process(output, trainer)
        return output.trainer_results


def _work(index: int, folder: Path) -> None:
    job = spawn.unpack(folder)
    job.launcher.work(index, job, folder)


@contextmanager
def forwarding(send_to_ranks: Callable[[int], None]) -> Iterator[None]:
    """Passes SIGTERM on to the ranks while the block runs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    parent, previous = os.getpid(), signal.getsignal(signal.SIGTERM)

    def handler(number: int, frame: FrameType | None) -> None:
        if os.getpid() == parent:
            send_to_ranks(number)
        if callable(previous):
            previous(number, frame)
        elif os.getpid() != parent and signal.getsignal(number) is handler:  # A fork that is not training yet.
            signal.signal(number, previous or signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
