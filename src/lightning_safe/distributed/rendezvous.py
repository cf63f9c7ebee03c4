"""What goes wrong before the ranks have met: the port, the scheduler's settings, ranks that never come."""

import errno
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from lightning_safe.distributed.process_group import store_prefix
from lightning_safe.distributed.store import Peers
from lightning_safe.distributed.watchdog import IDLE_SECONDS
from lightning_safe.findings import Finding, name_ranks

# What SLURM calls the batch script's own shell and the step that holds an allocation open.
_NOT_A_STEP = {"", "batch", "extern", "4294967294", "4294967295", "4294967291", "4294967292", "-2", "-5"}


def port_in_use(port: int) -> Iterator[Finding]:
    """Asked before any rank starts, since the others would otherwise join whichever job owns the port."""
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


def slurm_mismatch(variables: Mapping[str, str], devices: int, nodes: int) -> Iterator[Finding]:
    if "SLURM_NTASKS" not in variables:
        return
    tasks, needed = int(variables["SLURM_NTASKS"]), devices * nodes
    if tasks != needed:
        yield Finding(
            "slurm-task-count",
            f"SLURM runs {tasks} task(s) (--ntasks), but devices={devices} on {nodes} node(s) needs {needed}. "
            "Under SLURM, Lightning starts no process itself.",
            evidence="confirmed by SLURM_NTASKS.",
            fix=f"submit with --nodes={nodes} --ntasks-per-node={devices}, and start the script with srun; or change "
            "devices and num_nodes to match.",
        )
    elif tasks > 1 and variables.get("SLURM_STEP_ID", variables.get("SLURM_STEPID", "")) in _NOT_A_STEP:
        yield Finding(
            "slurm-without-srun",
            f"the job has {tasks} tasks, but this script was not started by srun, so the other ranks will never come.",
            evidence="confirmed: SLURM_STEP_ID names no job step.",
            fix="in the batch script, write `srun python ...`.",
        )


@dataclass(frozen=True)
class Rendezvous:
    address: str
    port: int
    rank: int
    local_rank: int
    world_size: int


@contextmanager
def watching_arrivals(rendezvous: Rendezvous, seconds: float, warn: Callable[[Finding], None]) -> Iterator[None]:
    """Reports the ranks that are still missing after ``seconds``. A queued node is no error, so the wait goes on."""
    met = threading.Event()
    thread = threading.Thread(
        target=_watch, args=(rendezvous, seconds, warn, met), name="lightning-safe-arrivals", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        met.set()
        thread.join(1)


def _watch(rendezvous: Rendezvous, seconds: float, warn: Callable[[Finding], None], met: threading.Event) -> None:
    deadline, pause, peers = time.monotonic() + seconds, min(IDLE_SECONDS, seconds / 3), None
    while not met.wait(min(pause, max(0, deadline - time.monotonic()))):
        peers = peers or _register(rendezvous)
        if time.monotonic() >= deadline:
            with suppress(RuntimeError):
                if finding := _who_is_missing(rendezvous, seconds, peers):
                    warn(finding)
            break
    while peers is None and not met.wait(pause):  # A late rank 0 would otherwise take this rank for missing.
        peers = _register(rendezvous, overdue=True)


def _register(rendezvous: Rendezvous, overdue: bool = False) -> Peers | None:
    try:
        # The store's own attempts to connect fill the log.
        socket.create_connection((rendezvous.address, rendezvous.port), timeout=1).close()
        store = dist.TCPStore(rendezvous.address, rendezvous.port, timeout=timedelta(seconds=2), wait_for_workers=False)
        peers = Peers(dist.PrefixStore(store_prefix(), store), rendezvous.rank, rendezvous.world_size)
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
        if (
            rendezvous.local_rank != 0 and rendezvous.rank != 1
        ):  # With no store to elect one, a fixed rank reports for its node.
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
        fix="start the script on every node with the same MASTER_ADDR and MASTER_PORT and its own NODE_RANK; check "
        "num_nodes, the firewall, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME.",
    )
