"""Gives each thread its own ``rank_zero_only.rank``, which replicas that share a process would overwrite.

Users add to that rank, format it and write it to JSON, so it has to stay a real int. It is an attribute of a function,
and so cannot be a property. Instead the function's ``__dict__`` gets an entry for each replica, under a key that equals
"rank" only in that replica's thread.
"""

import threading

_this_thread = threading.local()
_lock = threading.Lock()


class _RankKey(str):
    replica: int | None = None

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is str and other == "rank" and self.replica == getattr(_this_thread, "replica", None)


def set_for_this_thread(function: object, rank: int) -> None:
    """Sets ``function.rank`` for this thread only.

    Threads that are no replica, such as a loader's, get the lowest rank of the process.
    """
    with _lock:
        entries = dict(vars(function))
        ranks = {rank, *(key.replica for key in entries if isinstance(key, _RankKey) and key.replica is not None)}
        entries = {key: value for key, value in entries.items() if str(key) != "rank"}
        for replica in (None, *ranks):
            key = _RankKey("rank")
            key.replica = replica
            entries[key] = min(ranks) if replica is None else replica
        function.__dict__ = entries  # In one step, since the other threads are reading it.
        _this_thread.replica = rank
