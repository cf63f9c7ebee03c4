"""Keeps rank 0 from taking the job's store away while another rank is making a request.

A process that exits stops answering well before its sockets close, so the other rank cannot see that in time. Its
request would fail, and torch would print a stack trace in a healthy run.
"""

import time
from multiprocessing.util import Finalize

from lightning_safe.distributed import timeouts
from lightning_safe.distributed.connection import CLOSING, Connection
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.store import Peers
from lightning_safe.distributed.waiting import within

_FINISHED = "finished the run"


def finish_run(group: GroupState, peers: Peers) -> None:
    """Makes a run's last request. If some rank has yet to make its own, rank 0 will wait for it before it exits."""
    connection = peers.store if isinstance(peers.store, Connection) else None
    may_serve_store = peers.rank == 0 and connection is not None and connection.address is not None

    def all_finish() -> bool:
        peers.count(_FINISHED)
        return not may_serve_store or _wait_for_all(peers, timeouts.FINISH_TOGETHER)

    have_finished = within(timeouts.POST, all_finish)
    if have_finished is not None:
        group.spare_connection = connection
    if have_finished is False and not group.waits_at_exit:
        group.waits_at_exit, world_size = True, peers.world_size
        seconds = timeouts.POST + 2 * timeouts.STORE_CLOSING
        # A forked rank runs no atexit handler before Python 3.12, but it runs these.
        Finalize(None, within, (seconds, lambda: _at_exit(group, world_size)), exitpriority=0)


def announce_exit(group: GroupState, peers: Peers) -> None:
    """Has the other ranks make no more requests. Not on NCCL, where only the store tells them that rank 0 has left."""
    if not group.uses_nccl:
        peers.store.set(CLOSING, "")
        time.sleep(timeouts.STORE_CLOSING)


def _at_exit(group: GroupState, world_size: int) -> None:
    """Waits for the other ranks to finish, even if the group has been destroyed: its store often lives on."""
    if group.spare_connection is not None:  # Or else the store has gone, or a later run has failed.
        peers = Peers(group.spare_connection, 0, world_size, group.runs)
        if not _wait_for_all(peers, timeouts.STORE_CLOSING):
            announce_exit(group, peers)


def _wait_for_all(peers: Peers, seconds: float) -> bool:
    return peers.wait(lambda: peers.counted(_FINISHED) >= peers.world_size, seconds)
