"""Checks what can go wrong before the ranks have met: the port, SLURM's settings, ranks that never come."""

import errno
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, RankFacts
from lightning_safe.distributed import activity, timeouts
from lightning_safe.distributed.children import exit_with
from lightning_safe.distributed.process_group import PREFIX
from lightning_safe.distributed.store import Peers
from lightning_safe.distributed.waiting import wait_until
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, LightningSafeError, name_ranks

_PREFIX = f"{PREFIX}/rendezvous"
_LOOPBACK = re.compile(r"(?:remote=|connect )\[(127\.[\d.]+|::1)\]")
# The share of one core above which a process is starting up. Imports from a network disk take little of one.
_STARTING = 0.02
_FIXES = {
    "SLURMEnvironment": "start the script with srun, and see in each node's log whether its tasks are still starting",
    "TorchElasticEnvironment": "see in each node's log whether its workers are still starting",
    "LightningEnvironment": "start the script on every node with the same MASTER_ADDR and MASTER_PORT and its own "
    "NODE_RANK",
}
# What SLURM calls the batch script's own shell and the step that holds an allocation open.
_NOT_A_STEP = {"batch", "extern", "4294967294", "4294967295", "4294967291", "4294967292", "-2", "-5"}
_SET_BY_SRUN = ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST", "SLURM_SRUN_COMM_PORT", "SLURM_LAUNCH_NODE_IPADDR")


def port_in_use(port: int) -> Iterator[Finding]:
    """Reports a port that is taken.

    It is asked before any rank starts, since the others would otherwise join whichever job owns the port.
    """
    with socket.socket() as probe:
        if os.name == "posix":  # As the store does, so that a finished job's closing connections do not count.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                yield Finding(
                    "port-in-use",
                    f"MASTER_PORT={port} is taken by another program, so the ranks cannot meet there.",
                    evidence="confirmed: binding it fails with EADDRINUSE.",
                    fix=f"set MASTER_PORT to a free port, or see who has it with: ss -ltnp 'sport = :{port}'",
                )


@dataclass(frozen=True)
class Rendezvous:
    """Says where a rank is to meet the others.

    Attributes:
        launcher: The name of the class of Lightning's cluster environment.
        is_final: The group will be made with exactly these numbers.
    """

    address: str
    port: int
    rank: int
    local_rank: int
    world_size: int
    nodes: int = 1
    launcher: str = "LightningEnvironment"
    is_final: bool = True


def impossible_rank(rendezvous: Rendezvous) -> Iterator[Finding]:
    """Reports a rank whose number lies outside the job."""
    if not rendezvous.is_final or 0 <= rendezvous.rank < rendezvous.world_size:
        return
    names = ("NODE_RANK", "GROUP_RANK", "LOCAL_RANK") if rendezvous.launcher == "LightningEnvironment" else ()
    given = [f"{name}={os.environ[name]}" for name in names if os.environ.get(name, "0") != "0"]
    unset = f"unset {given[0].partition('=')[0]} if it is left over from another job; or else " if given else ""
    source = f": {' and '.join(given)} in this process" if given else " by the launcher's variables"
    yield Finding(
        "impossible-rank",
        f"this process would be rank {rendezvous.rank}, but the job has {rendezvous.world_size} rank(s) on "
        f"{rendezvous.nodes} node(s), numbered from 0.",
        evidence=f"confirmed{source}.",
        fix=f"{unset}make num_nodes and devices match what was started.",
    )


def loopback_across_hosts(rendezvous: Rendezvous, error: BaseException) -> Iterator[Finding]:
    """Explains gloo's failure to reach another machine at a loopback address."""
    text = str(error)
    # Nodes that all meet at a loopback address are on one machine.
    has_hosts = rendezvous.nodes > 1 and not re.fullmatch(r"localhost|127\.[\d.]+|::1", rendezvous.address)
    if has_hosts and "gloo" in text.lower() and "refused" in text and (match := _LOOPBACK.search(text)):
        yield Finding(
            "gloo-loopback",
            f"gloo tried to reach another rank at {match[1]}, which on each machine means that machine itself.",
            evidence="likely: that rank's host name resolves to a loopback address, or GLOO_SOCKET_IFNAME is lo there.",
            fix="on every node, set GLOO_SOCKET_IFNAME to the interface that reaches the others (see `ip -br addr`).",
        )


@contextmanager
def watching_arrivals(
    rendezvous: Rendezvous, seconds: float, warn: Callable[[Finding], None], children: Mapping[int, int] = {}
) -> Iterator[None]:
    """Reports the ranks that are still missing after ``seconds``. A queued node is no error, so the wait goes on.

    ``children`` has the process id of each rank that this one has started. Time does not count while one starts up.
    """
    met = threading.Event()

    def watch() -> None:
        if peers := _watch(rendezvous, seconds, warn, met, children):
            met.wait()
            with suppress(RuntimeError):  # Under torchrun the store is still there for the next attempt.
                peers.forget(lists=["arrived"], values=["overdue"], claims=["ranks-missing", "starting"])

    thread = threading.Thread(target=watch, name="lightning-safe-arrivals", daemon=True)
    thread.start()
    try:
        yield
    finally:
        met.set()
        thread.join(1)


def _watch(
    rendezvous: Rendezvous,
    seconds: float,
    warn: Callable[[Finding], None],
    met: threading.Event,
    children: Mapping[int, int] = {},
) -> Peers | None:
    deadline, pause, peers = time.monotonic() + seconds, min(timeouts.IDLE, seconds / 3), None
    start_ups = _StartUps(children)
    while not met.wait(min(pause, max(0, deadline - time.monotonic()))):
        peers = peers or _register(rendezvous)
        with suppress(RuntimeError):
            if peers and start_ups.have_gone_on(peers):
                deadline = time.monotonic() + seconds
        if time.monotonic() >= deadline:
            with suppress(RuntimeError):
                if finding := _who_is_missing(rendezvous, seconds, peers):
                    warn(finding)
            break
    while peers is None and not met.wait(pause):  # A late rank 0 would otherwise take this rank for missing.
        peers = _register(rendezvous, overdue=True)
    return peers


class _StartUps:
    """Follows the ranks that Lightning has started as scripts, which have all of the script before `fit` ahead."""

    def __init__(self, children: Mapping[int, int]) -> None:
        self._children = children
        self._heard, self._read_at = 0, time.monotonic()
        self._seconds: dict[int, float] = {}

    def have_gone_on(self, peers: Peers) -> bool:
        """Returns whether, since the last call, any rank has seen a child compute that has not arrived."""
        tell = peers.count if self._children and self._is_one_computing(peers) else peers.counted
        before, self._heard = self._heard, tell("starting")
        return before != self._heard

    def _is_one_computing(self, peers: Peers) -> bool:
        tree, arrived = activity.Tree(), peers.items_of("arrived")
        before, least = self._seconds, _STARTING * (time.monotonic() - self._read_at)
        self._seconds = {pid: tree.seconds_of(pid) for rank, pid in self._children.items() if str(rank) not in arrived}
        self._read_at = time.monotonic()
        return any(seconds - before.get(pid, 0.0) > least for pid, seconds in self._seconds.items())


def _register(rendezvous: Rendezvous, overdue: bool = False) -> Peers | None:
    try:
        # The store's own attempts to connect fill the log.
        socket.create_connection((rendezvous.address, rendezvous.port), timeout=1).close()
        store = dist.TCPStore(rendezvous.address, rendezvous.port, timeout=timedelta(seconds=2), wait_for_workers=False)
        peers = Peers(dist.PrefixStore(_PREFIX, store), rendezvous.rank, rendezvous.world_size)
        if overdue:
            peers.post("overdue", "yes")
        peers.add_to("arrived", str(rendezvous.rank))
    except (OSError, RuntimeError):
        return None
    return peers


def _who_is_missing(rendezvous: Rendezvous, seconds: float, peers: Peers | None) -> Finding | None:
    place = f"{rendezvous.address}:{rendezvous.port}"
    if peers is None and rendezvous.rank == 0:
        message = f"after {seconds:.0f} s, rank 0 cannot reach itself at {place}. MASTER_ADDR must name its machine."
    elif peers is None:
        # With no store to elect one, a fixed rank reports for its node.
        if rendezvous.local_rank != 0 and rendezvous.rank != 1:
            return None
        message = f"rank {rendezvous.rank} has waited {seconds:.0f} s for rank 0, but nothing answers at {place}."
    elif not peers.claim("ranks-missing"):
        return None
    elif missing := set(range(rendezvous.world_size)) - set(map(int, peers.items_of("arrived"))):
        message = f"after {seconds:.0f} s, {name_ranks(missing)} of {rendezvous.world_size} had not arrived at {place}."
    elif peers.read("overdue"):  # That wait has been reported, and by now torch pauses long between its attempts.
        return None
    else:
        message = f"all ranks arrived at {place}, but after {seconds:.0f} s they have not connected to each other."
    return Finding(
        "ranks-missing",
        f"{message} The wait goes on.",
        fix=f"{_FIXES.get(rendezvous.launcher, 'see whether every rank was started')}; check num_nodes, the firewall, "
        "and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME.",
    )


def slurm_task_count(devices: int, nodes: int, spawns: bool) -> Iterator[Finding]:
    """Reports a number of SLURM tasks that does not fit the devices and nodes."""
    if "SLURM_NTASKS" not in os.environ:
        return
    tasks, needed = int(os.environ["SLURM_NTASKS"]), devices * nodes
    if spawns and devices > 1:
        yield Finding(
            "slurm-task-count",
            f"this strategy starts {devices} processes in each SLURM task, and Lightning gives all of them the "
            "task's rank.",
            evidence="confirmed: SLURM_NTASKS is set, so Lightning takes the ranks from SLURM.",
            fix="run one task on each node, and pass plugins=[LightningEnvironment()] so that Lightning numbers the "
            "processes itself.",
        )
    elif tasks != needed:
        yield Finding(
            "slurm-task-count",
            f"SLURM runs {tasks} task(s) (--ntasks), but devices={devices} on {nodes} node(s) needs {needed}. "
            "Under SLURM, Lightning starts no process itself.",
            evidence="confirmed by SLURM_NTASKS.",
            fix=f"submit with --nodes={nodes} --ntasks-per-node={devices}, and start the script with srun; or change "
            "devices and num_nodes to match.",
        )


@contextmanager
def looking_for_srun(meeting: Rendezvous, seconds: float) -> Iterator[list[Finding]]:
    """Gives a finding if no srun has started this task. The store that this may open stays open for the block."""
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID")) or _step_of_ancestors()
    if meeting.rank != 0 or any(name in os.environ for name in _SET_BY_SRUN) or (step and step not in _NOT_A_STEP):
        yield []
    elif step:
        yield [_without_srun(meeting, "confirmed: this process belongs to the batch script, and to no job step.")]
    elif not meeting.is_final:  # The ranks may meet somewhere else.
        yield []
    else:
        # A container may have hidden both, so the other tasks get time to show up. torch's store then shares this one.
        store = dist.TCPStore(meeting.address, meeting.port, is_master=True, wait_for_workers=False, multi_tenant=True)
        seconds, keys = min(seconds, timeouts.SRUN), store.num_keys()
        has_company = wait_until(lambda: store.num_keys() != keys, seconds)
        evidence = f"likely: no variable shows a job step, and no other task has come in {seconds:g} s."
        yield [] if has_company else [_without_srun(meeting, evidence)]


def _without_srun(meeting: Rendezvous, evidence: str) -> Finding:
    return Finding(
        "slurm-without-srun",
        f"the job has {meeting.world_size} tasks, but this script was not started by srun, so it runs alone.",
        evidence=evidence,
        fix="in the batch script, write `srun python ...`. If it does, pass SLURM_STEP_ID into the container.",
    )


def _step_of_ancestors() -> str:
    """Finds this process's job step.

    Every task descends from a daemon whose title names its step: "slurmstepd: [1234.batch]".
    """
    pid = os.getppid()
    with suppress(OSError):
        while pid > 1:
            if match := re.match(rb"slurmstepd: \[\d+\.(\w+)", Path(f"/proc/{pid}/cmdline").read_bytes()):
                return match[1].decode()
            pid = int(activity.status_of(pid)[1])
    return ""


class RendezvousCheck(BuiltinCheck):
    """Stops for a port, a rank or SLURM settings that cannot work, and reports ranks that do not arrive."""

    name = "rendezvous"
    needs = (RankFacts,)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return (run.world_size > 1 or run.rank != 0) and run.device.type != "xla"

    def before_rendezvous(self) -> None:
        meeting, seconds = self.run.rendezvous, self.run.stall_seconds
        self.run.report.stop(*impossible_rank(meeting))
        if meeting.launcher == "SLURMEnvironment" and self.run.report.wants("slurm-without-srun"):
            self.run.report.stop(*self.patches.enter(looking_for_srun(meeting, seconds)))
        started = self.run.children.processes if self.run.children is not None else {}
        pids = {rank: process.pid for rank, process in started.items()}
        self.patches.enter(watching_arrivals(meeting, seconds, self._warn, pids))

    def after_rendezvous(self) -> None:
        self.patches.remove()

    def explain(self, failure: Failure) -> Iterable[Finding]:
        in_rendezvous = any(line.function == "init_process_group" for line in failure.lines)
        if in_rendezvous and "port-in-use" in failure.suspects:
            return port_in_use(self.run.rendezvous.port)
        return loopback_across_hosts(self.run.rendezvous, failure.error)

    def _warn(self, finding: Finding) -> None:
        try:
            self.run.report.warn_from_this_rank(finding)
        except LightningSafeError:  # The user has asked to stop on it, and torch's wait cannot be made to raise.
            exit_with([finding], self.run.children)
