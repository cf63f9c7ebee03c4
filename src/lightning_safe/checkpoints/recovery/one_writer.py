"""Has the ranks that have outlived a failure choose one that writes, through the store."""

import json
from contextlib import suppress
from typing import Any

from lightning_safe.checkpoints.recovery.failure_file import FailureFile, Unsaved, bounded, time_limit
from lightning_safe.checkpoints.recovery.marks import Mark
from lightning_safe.checkpoints.resume import stored
from lightning_safe.distributed import timeouts
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.waiting import wait_until

_PLACE, _OUTCOME, _UNABLE, _STATE = (f"failure/{name}" for name in ("place", "outcome", "unable", "state"))


def save_together(file: FailureFile, mark: Mark | None, problem: Unsaved | None) -> str:
    """Has one rank write, with the states that the others post. All wait for it, as one exit may end the job."""
    peers, ending = file.run.peers, file.run.peers.ending()
    if "TrialPruned" in str(ending):
        raise Unsaved("")
    first = ending and ending.raised_on
    alive = peers.world_size - (first is None and (ending is None or ending.findings[0].id == "rank-failed"))
    if mark is None:
        peers.add_to(f"{peers.run}/{_UNABLE}", str(peers.rank))
        if not str(problem) and not peers.read(_PLACE):
            raise Unsaved("")

    def is_settled(ranks: int, rank: object = None) -> bool:
        unable = peers.items_of(f"{peers.run}/{_UNABLE}")
        return bool(peers.read(_PLACE)) or len(unable) >= ranks or str(rank) in unable

    if first not in (None, peers.rank):  # The others may be ahead of that rank, and cannot be behind it.
        wait_until(lambda: is_settled(alive, first), timeouts.GATHER)
    if mark is not None and peers.claim(_PLACE):
        return _lead(file, mark, alive)
    wait_until(lambda: (mark is None and is_settled(alive)) or peers.read(_PLACE), timeouts.GATHER)
    if not (place := peers.read(_PLACE)):
        raise problem or Unsaved("")
    path, reason = None, "the rank that was saving did not answer"
    with suppress(StoreLost):
        with suppress(Unsaved):
            part: Any = bounded(file.run, lambda: file.part(*json.loads(place)))
            peers.store.set(f"{_STATE}/{peers.run}/{peers.rank}", part)
        peers.count(_STATE)
        wait_until(lambda: peers.read(_OUTCOME), timeouts.GATHER + 2 * time_limit(file.run))
        path, reason = json.loads(peers.read(_OUTCOME) or json.dumps([path, reason]))
    if not path:
        raise Unsaved(reason)
    return str(path)


def _lead(file: FailureFile, mark: Mark, alive: int) -> str:
    peers, path, reason = file.run.peers, None, ""
    peers.post(_PLACE, json.dumps([*mark.place, mark.phase]))
    wait_until(lambda: peers.counted(_STATE) >= alive - 1, timeouts.GATHER)
    keys = {rank: f"{_STATE}/{peers.run}/{rank}" for rank in range(peers.world_size)}
    parts = {rank: stored.unpack(peers.store.get(key)) for rank, key in keys.items() if peers.store.check([key])}
    try:
        return (path := file.write(mark, parts))
    except Unsaved as problem:
        reason = str(problem)
        raise
    finally:
        with suppress(StoreLost):
            peers.post(_OUTCOME, json.dumps([path, reason]))
