"""Remembers the default process group, which outlives each run, watches it, and aborts its blocked collectives.

A rank that waits in a collective ignores signals and ``destroy_process_group``.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from lightning_safe.core import scoped, torch_internals
from lightning_safe.distributed import flight_recorder, hang_findings, timeouts
from lightning_safe.distributed.connection import Connection, StoreLost
from lightning_safe.distributed.flight_recorder import Collective
from lightning_safe.distributed.store import Ending, Peers
from lightning_safe.distributed.waiting import Ticker, within

PREFIX = "lightning-safe"
# gloo has a set of connections for each network interface, and chooses one by the tag.
_UNUSED_TAGS = range(0x5AFE_0000, 0x5AFE_0004)


@dataclass(eq=False)
class GroupState:
    """Holds what we know of one default process group. Each that this process has had gets its own.

    Attributes:
        made_by_trainer: Lightning made it, and so destroys it at exit if it is NCCL's.
        name: The store outlives groups, and under torchrun whole attempts, so each group's keys start with this.
        aborted: Why we have aborted its collectives, if we have.
        unwinding: A run has failed on this rank, and Lightning has not finished its teardown.
        waits_at_exit: This is rank 0, and it will wait for the others before its exit closes the store.
        spare_connection: A connection that the next run can take over, since a new one can take seconds.
        threads: Stops those of our threads that watch the group, by their names.
    """

    made_by_trainer: bool = False
    recorded_before: dict[bool, int] = field(default_factory=flight_recorder.latest_times)
    uses_nccl: bool = field(default_factory=flight_recorder.uses_nccl)
    name: str | None = None
    runs: int = 0
    aborted: Ending | None = None
    unwinding: bool = False
    waits_at_exit: bool = False
    spare_connection: Connection | None = None
    threads: dict[str, Callable[[], None]] = field(default_factory=dict)
    pid: int = field(default_factory=os.getpid)

    @property
    def is_current(self) -> bool:
        return is_initialised() and _states.get(dist.group.WORLD) is self and self.pid == os.getpid()

    def agree_on_name(self, after_barrier: bool) -> bool:
        """Learns the group's name from rank 0. Returns false if rank 0 has not come yet, or does not run with us."""
        if self.name is None:
            peers = Peers(connection := Connection(PREFIX), dist.get_rank(), dist.get_world_size())
            self.name = peers.drawn_name() if after_barrier else peers.draw_name()
            if self.name is not None:
                connection.extend_prefix(self.name)
                self.spare_connection = connection
        return self.name is not None

    def connect(self, run: int | None = None, spare: Connection | None = None) -> Peers:
        """Opens the ranks' shared notes of the latest run, unless another run is given."""
        if self.name is None or not self.is_current:
            raise StoreLost(closed=False)
        store = spare or Connection(f"{PREFIX}/{self.name}")
        peers = Peers(store, dist.get_rank(), dist.get_world_size(), self.runs if run is None else run)
        peers.find_dead_rank = _next_rank_if_dead
        return peers

    def start_thread(self, name: str, tick: Callable[[], None]) -> None:
        """Calls ``tick`` four times a second until the group ends, in place of any thread of that name."""
        self.stop_thread(name)
        self.threads[name] = repeat(name, tick, lambda: self.is_current)

    def stop_thread(self, name: str) -> None:
        if end := self.threads.pop(name, None):
            end()

    def collectives(self) -> list[Collective]:
        return flight_recorder.recent_collectives(self.recorded_before)

    def post(self, ending: Ending, for_good: bool = False) -> Ending:
        """Posts an ending and returns the one that stands, or this one if the store does not answer."""
        return within(timeouts.POST, lambda: self.connect().end(ending, for_good)) or ending

    def abort(self, ending: Ending) -> None:
        """Ends every wait of this rank. The others learn first that they can no longer count on it."""
        if self.aborted is None:
            self.aborted = ending
            self.post(ending, for_good=True)
            for backend in (abort_nccl, abort_gloo):
                # An abort waits for the backend's own threads, which may be stuck too.
                with suppress(RuntimeError):
                    (thread := threading.Thread(target=backend, name="lightning-safe-abort", daemon=True)).start()
                    thread.join(1)


_states: "weakref.WeakKeyDictionary[Any, GroupState]" = weakref.WeakKeyDictionary()
# A thread holds its ticker for as long as it runs.
_tickers: "weakref.WeakSet[Ticker]" = weakref.WeakSet()


def is_initialised() -> bool:
    return dist.is_available() and dist.is_initialized()


def current() -> GroupState:
    """Returns the state of the default process group, which must exist."""
    world = dist.group.WORLD
    if world not in _states:
        _remember(GroupState())
    return _states[world]


def _remember(state: GroupState) -> None:
    """Keeps the state for as long as the default group exists.

    The state may outlive its group, but its connection must not: it holds sockets, or the store's file.
    """
    _states[world := dist.group.WORLD] = state
    weakref.finalize(world, setattr, state, "spare_connection", None).atexit = False


@contextmanager
def creating_group() -> Iterator[None]:
    """Turns the flight recorder on for the group that the block makes, and notes that a Trainer made it."""
    # torch 2.9 leaves the flight recorder off. Each backend reads this once, when its recorder is first used.
    chosen = {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"} & set(os.environ)
    with scoped.variables({} if chosen else {"TORCH_FR_BUFFER_SIZE": "2000"}):
        yield
        if is_initialised():
            with suppress(AttributeError, TypeError):  # The first check that needs the recorder will say so.
                _remember(GroupState(made_by_trainer=True))


def repeat(name: str, tick: Callable[[], None], is_needed: Callable[[], bool] = lambda: True) -> Callable[[], None]:
    """Calls ``tick`` from a thread for as long as it is needed, also after a run. Returns what stops the thread."""

    def tick_if_needed() -> None:
        # The user may destroy the group, and the store may go away, at any moment.
        with suppress(RuntimeError, ValueError, TypeError, KeyError):
            tick() if is_needed() else ticker.stop()

    _tickers.add(ticker := Ticker(name, timeouts.TICK, tick_if_needed))
    ticker.start()
    return ticker.stop


@atexit.register
def _stop_all() -> None:
    """Stops the threads of `repeat`. One that is inside torch when the interpreter shuts down aborts the process.

    It is registered at import so that it runs late: after ``destroy_process_group``, which may hang.
    """
    for ticker in list(_tickers):
        ticker.stop()


def _next_rank_if_dead() -> Ending | None:
    """Asks gloo for the next rank's connection, by a receive that is never waited for. A closed one raises at once."""
    if not is_initialised() or "cpu:gloo" not in dist.get_backend_config() or "TORCH_GLOO_LAZY_INIT" in os.environ:
        return None
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # It compares the ranks' counts of calls.
        return None
    group, peer = cast(dist.ProcessGroup, dist.group.WORLD), (dist.get_rank() + 1) % dist.get_world_size()
    try:
        with torch_internals.not_counted(group):
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAGS.stop)
    except RuntimeError as error:
        if "by peer" in str(error):
            return Ending(
                (hang_findings.ranks_vanished([peer], f"its connection to rank {dist.get_rank()} has closed."),)
            )
    return None


def abort_gloo() -> None:
    """Ends every wait on gloo, by a receive that times out.

    When a receive times out, gloo closes its group's connections, and no others. Both ends then raise.
    """
    for group in torch_internals.process_groups():
        with suppress(RuntimeError, ValueError):
            if "cpu:gloo" in dist.get_backend_config(group):
                for tag in _UNUSED_TAGS:
                    _time_out(group, tag)


def _time_out(group: dist.ProcessGroup, tag: int) -> None:
    # A receive from a rank that has gone fails before it can time out, so the next rank is tried.
    for peer in range(group.size()):
        try:
            if peer != group.rank():
                group.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if "Timed out" in str(error):
                return


def abort_nccl() -> None:
    """Stops NCCL's kernels; the next collective then raises. The groups stay registered so that there is a next one."""
    for group in torch_internals.process_groups():
        with suppress(RuntimeError, ValueError):
            if backend := torch_internals.nccl_backend(group):
                backend.abort()
