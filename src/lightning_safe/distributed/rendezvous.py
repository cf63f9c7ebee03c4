"""What goes wrong before the ranks have met: the port, the scheduler's settings, ranks that never come."""

import errno
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from lightning_safe.distributed import activity, timeouts
from lightning_safe.distributed.process_group import PREFIX
from lightning_safe.distributed.store import Peers
from lightning_safe.findings import Finding, name_ranks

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
    yield Finding(
        "impossible-rank",
        f"this process would be rank {rendezvous.rank}, but the job has {rendezvous.world_size} rank(s) on "
        f"{rendezvous.nodes} node(s), numbered from 0.",
        evidence=f"confirmed: {' and '.join(given)} in this process."
        if given
        else "confirmed by the launcher's variables.",
        fix=f"unset {given[0].partition('=')[0]} if it is left over from another job; or else "
        "make num_nodes and devices match what was started."
        if given
        else "make num_nodes and devices match what was started.",
    )


def loopback_across_hosts(rendezvous: Rendezvous, error: BaseException) -> Iterator[Finding]:
    """Explains gloo's failure to reach another machine at a loopback address."""
    text = str(error)
    if rendezvous.nodes > 1 and "gloo" in text.lower() and "refused" in text and (match := _LOOPBACK.search(text)):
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
        fix=f"{_FIXES.get(rendezvous.launcher, 'see whether every rank was started')}; check num_nodes, the firewall, "
        "and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME.",
    )
