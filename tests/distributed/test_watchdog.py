"""The watchdog's protocol, with simulated ranks on a real TCPStore."""

import collections
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from lightning_safe.core import torch_internals
from lightning_safe.core.reporting import Reporter
from lightning_safe.distributed import flight_recorder, watchdog
from lightning_safe.distributed import store as store_module
from lightning_safe.distributed.connection import StoreLost
from lightning_safe.distributed.flight_recorder import Collective, Whereabouts
from lightning_safe.distributed.store import Peers
from tests.support.models import findings_warned


class CountingStore:
    def __init__(self, store):
        self.store, self.calls = store, collections.Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.store, name)


class SimulatedRank(watchdog.WatchedRank):
    def __init__(self, operation):
        self.steps = 0
        self.call = operation and Collective("gloo group 0", 7, operation, pending=True)

    def progress(self):
        return self.steps

    def collectives(self):
        return [self.call] if self.call else []

    def place(self, waiting):
        return Whereabouts("at train.py:1" if waiting else "at data.py:2", waiting)


def job(operations):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    all_peers = [Peers(CountingStore(store), rank, len(operations)) for rank in range(len(operations))]
    return [
        watchdog.Watchdog(peers, SimulatedRank(op), Reporter(), 120)
        for peers, op in zip(all_peers, operations, strict=True)
    ]


def tick(dogs, seconds, monkeypatch):
    """One tick of each rank. While one waits for the answers to its query call, the others get a tick of their own."""

    def let_the_others_answer(peers, query):
        for dog in dogs:
            if dog.peers is not peers:
                dog.look(seconds)
        return True

    monkeypatch.setattr(Peers, "all_answered", let_the_others_answer)
    for dog in dogs:
        dog.look(seconds)


def most_calls(dogs):
    return max(dog.peers.store.calls.total() for dog in dogs)


def test_nothing_goes_through_the_store_while_ranks_progress(monkeypatch):
    dogs = job(["barrier", "broadcast"])
    for step in range(200):
        for dog in dogs:
            dog.state.steps += 1
        tick(dogs, 2.0 * step, monkeypatch)
        tick(dogs, 2.0 * step + 1.9, monkeypatch)
    assert most_calls(dogs) == 0


def test_a_stall_of_1024_ranks_takes_two_lines_and_no_more_work_per_rank_than_one_of_4(monkeypatch):
    work = {}
    for size in (4, 1024):
        dogs = job([None if rank == 2 else "barrier" for rank in range(size)])
        with findings_warned() as said:
            for seconds in (0, 4, 119, 121, 122):
                tick(dogs, seconds, monkeypatch)
        work[size] = most_calls(dogs)
    assert work[4] == work[1024] and all(dog.peers.interrupted is None for dog in dogs)
    assert [finding.details for finding in said] == [
        ("ranks 0-1 and 3-1023: waiting in barrier (call 7 of gloo group 0) at train.py:1", "rank 2: busy at data.py:2")
    ]


def test_a_deadlock_among_1024_ranks_is_proved_once_and_reaches_all(monkeypatch):
    dogs = job(["broadcast" if rank == 700 else "barrier" for rank in range(1024)])
    for seconds in (0, 4, 5):
        tick(dogs, seconds, monkeypatch)
    [(finding,)] = {dog.peers.interrupted.findings for dog in dogs}
    assert [line.partition(" (")[0] for line in finding.details] == [
        "ranks 0-699 and 701-1023: waiting in barrier",
        "rank 700: waiting in broadcast",
    ]
    assert dogs[0].peers.latest_query() == 1 and most_calls(dogs) < 40


def test_slow_steps_do_not_fill_the_store():
    peers = Peers(store := dist.HashStore(), 0, 2)
    assert not any(peers.contradicts(Collective("g", n, f"op{n}", True)) for n in range(1000))
    assert store.num_keys() <= 64 and peers.contradicts(Collective("g", 999, "other", True))
    assert not peers.contradicts(Collective("g", 999 - 64, "other", True))


# A steady clock, as on macOS and Windows, where it counts from the machine's start.
CLOCK = itertools.count(10**9)


def entry(number, name, sizes, state="scheduled", retired=False, p2p=False):
    """As torch's flight recorder writes it."""
    return {
        "process_group": ("0", "default_pg"),
        "collective_seq_id": number,
        "profiling_name": name,
        "input_sizes": sizes,
        "state": state,
        "retired": retired,
        "is_p2p": p2p,
        "time_created_ns": next(CLOCK),
    }


def test_nccls_record_is_read_without_its_sends_and_with_counts_rather_than_shapes():
    record = [
        entry(1, "nccl:all_reduce", [[2, 3]], state="completed"),
        entry(1, "nccl:send 0->1", [[9]], p2p=True),
        entry(2, "nccl:all_to_all", [[5]]),
    ]
    assert flight_recorder.parse_record(record) == [
        Collective("nccl group 0", 1, "all_reduce of 6 element(s)", pending=False),
        Collective("nccl group 0", 2, "all_to_all", pending=True),
    ]


def test_a_bad_stall_limit_in_the_variable_is_refused(monkeypatch):
    assert watchdog.stall_seconds(None) == 120
    monkeypatch.setenv("LIGHTNING_SAFE_STALL_SECONDS", "2m")
    with pytest.raises(ValueError, match="LIGHTNING_SAFE_STALL_SECONDS='2m'"):
        watchdog.stall_seconds(None)


def test_an_earlier_groups_calls_are_left_out_by_the_recorders_own_clock(monkeypatch):
    record = [entry(7, "gloo:broadcast", [[1]])]
    monkeypatch.setattr(torch_internals, "flight_recorder", lambda *_: list(record))
    before = flight_recorder.latest_times()
    record.append(entry(1, "gloo:barrier", []))
    assert flight_recorder.recent_collectives(before) == [Collective("gloo group 0", 1, "barrier", pending=True)]


class LostStore:
    def __init__(self, closed):
        self.closed = closed

    def check(self, keys):
        raise StoreLost(self.closed)


@pytest.mark.parametrize(
    ("closed", "backend", "is_ended", "warnings"),
    [(True, "nccl", True, 0), (True, "gloo", False, 0), (False, "nccl", False, 1)],
)
def test_a_store_that_is_only_cut_off_gets_a_report_and_ends_nothing(closed, backend, is_ended, warnings):
    (state := SimulatedRank(None)).call = Collective(f"{backend} group 0", 7, "barrier", pending=True)
    dog = watchdog.Watchdog(Peers(LostStore(closed), 1, 2), state, Reporter(), 10, speaks_for_node=True)
    with findings_warned() as said:
        for seconds in range(20):
            dog.look(seconds)
    assert (dog.peers.interrupted is not None, [finding.id for finding in said]) == (is_ended, ["stall"] * warnings)


def test_a_name_from_an_attempt_that_only_rank_0_reached_is_not_taken(monkeypatch):
    monkeypatch.setattr(store_module, "WAIT_SECONDS", 0.01)
    store = dist.HashStore()
    stale = Peers(store, 0, 2).draw_name()
    assert Peers(store, 1, 2).draw_name() is None
    monkeypatch.undo()
    with ThreadPoolExecutor() as pool:
        names = set(pool.map(lambda rank: Peers(store, rank, 3).draw_name(), [2, 1, 0]))
    assert len(names) == 1 and not names & {stale, None}
