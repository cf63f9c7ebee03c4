"""Keeps rank 0 from taking the job's store away while another rank is making a request.

A process that exits stops answering well before its sockets close, so the other rank cannot see that in time. Its
request would fail, and torch would print a stack trace in a healthy run.
"""

import time
from multiprocessing.util import Finalize

from lightning_safe.distributed.connection import CLOSING, within
from lightning_safe.distributed.process_group import POST_SECONDS, GroupState
from lightning_safe.distributed.store import Peers

# Longer than the time between two requests of any thread that polls the store.
WAIT_SECONDS = 1.25
_FINISHED = "finished the run"


def finish_run(group: GroupState, peers: Peers) -> None:
    """Makes a run's last request. Rank 0 waits a moment for the others' last requests."""

    def all_finish() -> bool:
        peers.count(_FINISHED)
        return peers.rank != 0 or peers.wait(lambda: _all_have_finished(peers), WAIT_SECONDS)

    if within(POST_SECONDS, all_finish) is False and not group.announces_exit:
        group.announces_exit = True
        # A forked rank runs no atexit handler before Python 3.12, but it runs these.
        Finalize(None, within, (POST_SECONDS, lambda: _at_exit(group)), exitpriority=0)


def announce_exit(group: GroupState) -> None:
    """Has the other ranks make no more requests. Not on NCCL, where only the store tells them that rank 0 has left."""
    if not group.uses_nccl:
        group.connect().store.set(CLOSING, "")
        time.sleep(WAIT_SECONDS)


def _at_exit(group: GroupState) -> None:
    if not _all_have_finished(group.connect()):
        announce_exit(group)


def _all_have_finished(peers: Peers) -> bool:
    return peers.counted(_FINISHED) >= peers.world_size
