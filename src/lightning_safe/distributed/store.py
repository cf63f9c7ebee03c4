"""Passes notes between ranks through the job's store. No rank's share of the work grows with the number of ranks."""

import hashlib
import json
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from lightning_safe.distributed import timeouts
from lightning_safe.distributed.flight_recorder import Collective, Whereabouts
from lightning_safe.distributed.waiting import wait_until
from lightning_safe.findings import Finding

if TYPE_CHECKING:
    from torch.distributed import Store

    from lightning_safe.distributed.connection import Connection

# Collectives share this many keys per group, so that a long job with slow steps does not fill the store.
_SLOTS = 64
# A rank that does not answer may be waiting for this one in a collective, so no wait for it is endless.
WAIT_SECONDS = 30.0
# For a rank that is known to be coming. On stock the others would wait as long, in the next step's collective.
LONGEST_WAIT = 1800.0
_TALLY_BITS = 20
_VOID = 1 << 3 * _TALLY_BITS


@dataclass(frozen=True)
class Ending:
    """Says why the ranks that are waiting will wait in vain.

    Attributes:
        findings: What to tell the user.
        raised_on: The rank whose own error says so, if there is one.
        finished: A rank that has merely reached its end. The others may still work together in groups without it.
        last_calls: The number of that rank's last collective in each group, if it is known.
    """

    findings: tuple[Finding, ...]
    raised_on: int | None = None
    finished: int | None = None
    last_calls: dict[str, int] = field(default_factory=dict)

    def ends(self, waiting: Collective) -> bool:
        """Returns whether this ending means that the collective can never complete.

        A rank that has finished may well have done its part of a collective that a slow rank still holds up.
        """
        if self.finished is None:
            return True
        return waiting.involves_all_ranks and waiting.number > self.last_calls.get(waiting.group, -1)


class Peers:
    """Reads and writes the notes that the ranks share, for one rank.

    Args:
        store: A connection of our own: torch's may be held by a blocked call.
        run: How many runs this process group has had. An error that was caught must not end the next one.

    Attributes:
        interrupted: Why this rank's watchdog has aborted its collectives, if it has.
        interrupted_at: The code that had started the collective in which it waited.
        is_catching_up: The rank is skipping the batches before a resumed one, which is no stall.
        evaluates_apart: Only some ranks are due to run the validation that follows.
        signal: The signal to stop that this rank has received or heard of, or 0.
        obstacle_to_saving: Says why this rank could not resume from a checkpoint saved now, if it could not.
        find_dead_rank: Returns the ending to post if it has proof that some rank is gone.
        leave: Answers that signal at once, without a save: it requeues the job if asked to, and raises. It is there
            whenever ``signal`` is set.
    """

    def __init__(self, store: "Store | Connection | MemoryStore", rank: int, world_size: int, run: int = 0) -> None:
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self.run = run
        self.interrupted: Ending | None = None
        self.interrupted_at = ""
        self.is_catching_up = self.evaluates_apart = False
        self.signal: int = 0
        self.obstacle_to_saving: Callable[[], str | None] = str
        self.leave: Callable[[], NoReturn] | None = None
        self.find_dead_rank: Callable[[], Ending | None] = lambda: None
        self._heard: Ending | None = None

    def close(self) -> None:
        """Lets go of the store.

        A store's socket closes with its last reference, and a traceback may keep this object for long.
        """
        self.store, self.leave, self.obstacle_to_saving = MemoryStore(), None, str

    def draw_name(self) -> str | None:
        """Returns the name that rank 0 draws for the group, or ``None`` on another rank if rank 0 is not in time.

        The store may still hold an earlier group's. So each rank takes a ticket, and trusts only a name that was
        written by someone who had seen that ticket. Rank 0 does not wait for those that have given up and gone on.
        """
        if self.rank == 0:
            name = secrets.token_hex(8)
            gone_on = self.store.add("gone on", 0)
            self.store.add("gone on", -gone_on)

            def offer() -> bool:
                self.store.set("name", f"{name} {self.store.add('tickets', 0)}")
                return gone_on + self.store.add(f"{name}/members", 0) >= self.world_size - 1

            self.wait(offer)
            return name
        ticket = self.store.add("tickets", 1)
        if not self.wait(lambda: int((self._read("name") or "- 0").split()[1]) >= ticket):
            self.store.add("gone on", 1)
            return None
        self.store.add(f"{self.drawn_name()}/members", 1)
        return self.drawn_name()

    def drawn_name(self) -> str | None:
        """Returns the name that is in the store now, without waiting."""
        return (self._read("name") or "").partition(" ")[0] or None

    def count(self, topic: str) -> int:
        """Adds one to a topic's count in this run, and returns the new count."""
        return self.store.add(f"count/{self.run}/{topic}", 1)

    def counted(self, topic: str) -> int:
        """Returns a topic's count in this run, without adding to it."""
        return self.store.add(f"count/{self.run}/{topic}", 0)

    def claim(self, topic: str) -> bool:
        """Returns true on exactly one rank: the first to claim this topic in this run."""
        return self.count(topic) == 1

    def claim_for_good(self, topic: str) -> bool:
        """Returns true on exactly one rank, even if the ranks are in different runs."""
        return self.store.add(f"claim/{topic}", 1) == 1

    def first(self, topic: str, value: str) -> str:
        """Posts a value unless the topic has one, and returns the value that stands."""
        return self._swap(f"value/{self.run}/{topic}", "", value)

    def compare(self, topic: str, key: str, details: object) -> tuple[int, str]:
        """Returns the first rank to give this topic a short key, and that key. Nobody waits.

        That rank's details, which may be large, can then be read as JSON under ``topic/key``.
        """
        if self.read(topic) is None:
            self.post(f"{topic}/{key}", json.dumps(details))
        rank, first = self.first(topic, f"{self.rank} {key}").split()
        return int(rank), first

    def post(self, topic: str, value: str) -> None:
        self.store.set(f"value/{self.run}/{topic}", value)

    def read(self, topic: str) -> str | None:
        return self._read(f"value/{self.run}/{topic}")

    def add_to(self, topic: str, item: str) -> None:
        """Appends one line to a list that all runs of the group share."""
        self.store.append(f"list/{topic}", f"{item}\n")  # type: ignore[union-attr]

    def items_of(self, topic: str) -> list[str]:
        return (self._read(f"list/{topic}") or "").splitlines()

    def forget(self, lists: list[str], values: list[str], claims: list[str]) -> None:
        """Deletes these topics from the store."""
        for kind, topics in {"list": lists, f"value/{self.run}": values, f"count/{self.run}": claims}.items():
            for topic in topics:
                self.store.delete_key(f"{kind}/{topic}")

    def all_gather(self, topic: str, value: object, seconds: float | None = None) -> dict[int, Any] | None:
        """Returns every rank's value, sent as JSON, or ``None`` if some rank gives none in time."""
        self.add_to(f"{self.run}/{topic}", json.dumps([self.rank, value]))
        key = f"gathered/{topic}"
        if self.count(key) < self.world_size and not self.wait(lambda: self.counted(key) >= self.world_size, seconds):
            return None
        return dict(sorted(map(json.loads, self.items_of(f"{self.run}/{topic}"))))

    def vote(self, topic: str, number: int, choice: int, is_patient: bool = False) -> set[int] | None:
        """Casts a vote of 0, 1 or 2 in a numbered round, and returns the choices that the ranks made.

        If some rank is not in time, the answer is ``None`` on every rank, the late one included.
        """
        key, votes, total = f"vote/{self.run}/{topic}/", [0, 0, 0], 0

        def is_over(amount: int = 0) -> bool:
            nonlocal total
            total = self.store.add(f"{key}{number}", amount)
            votes[:] = [(total >> _TALLY_BITS * place) % 2**_TALLY_BITS for place in range(3)]
            return sum(votes) == self.world_size or total >= _VOID

        is_last = is_over(1 << _TALLY_BITS * choice)
        if sum(votes) == 1:  # The first rank has to wait anyway, and every rank has left that round.
            self.store.delete_key(f"{key}{number - 2}")
        if not (is_last or self.wait(is_over)):
            if is_patient:
                self.wait(lambda: is_over() or self.signal, LONGEST_WAIT)
            while not is_over():
                self._swap(f"{key}{number}", str(total), str(total + _VOID))
        return None if total >= _VOID else {place for place, count in enumerate(votes) if count}

    def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Polls a condition, and returns whether it came true in time. A rank's failure ends the wait early.

        It polls because a wait inside the store cannot be interrupted.
        """
        looked = monotonic()

        def has_failed() -> Ending | None:
            nonlocal looked
            if not (ending := self.ending()) and monotonic() - looked > timeouts.IDLE:
                looked, dead = monotonic(), self.find_dead_rank()  # Unlike a collective, the store would not show it.
                ending = dead and (self.ending() or self.end(dead))
            return ending

        return wait_until(condition, seconds or WAIT_SECONDS, has_failed)

    def end(self, ending: Ending, for_good: bool = False) -> Ending:
        """Posts an ending for this run, or for the group whichever run each rank is in. The first one stands."""
        key = "finished" if ending.finished is not None else "ending" if for_good else f"ending/{self.run}"
        stands = _parse_ending(self._swap(key, "", json.dumps(asdict(ending))))
        return stands if for_good or ending.finished is not None else self.ending() or stands

    def ending(self) -> Ending | None:
        """Returns the ending that some rank has posted, if any. It is remembered, since the store goes with rank 0."""
        if self._heard is None and (text := self._read(f"ending/{self.run}") or self._read("ending")):
            self._heard = _parse_ending(text)
            self.store.add(f"heard/{self.run}", int(self.rank != 0))
        if self._heard is None and (text := self._read("finished")):
            return _parse_ending(text)
        return self._heard

    def all_have_heard(self) -> bool:
        """Returns whether every rank other than rank 0 has read the ending."""
        return self.store.add(f"heard/{self.run}", 0) >= self.world_size - 1

    def post_error(self, summary: str) -> bool:
        """Posts an error's text, and returns true on the first rank to fail with that text."""
        if is_first := self.claim(f"error/{digest(summary)}"):
            self.add_to(f"errors/{self.run}", json.dumps([self.rank, summary]))
        return is_first

    def errors(self) -> dict[int, str]:
        return dict(map(json.loads, self.items_of(f"errors/{self.run}")))

    def contradicts(self, mine: Collective) -> bool:
        """Posts a collective, and tells whether another rank made a different call under the same number."""
        key, text = f"call/{mine.group}/{mine.number % _SLOTS}", json.dumps(asdict(mine))
        posted = self._swap(key, "", text)
        while (theirs := Collective(**json.loads(posted))).number < mine.number:
            posted = self._swap(key, posted, text)
        return theirs.number == mine.number and theirs.operation != mine.operation and (theirs.pending or mine.pending)

    def is_awaited(self, group: str, number: int) -> bool:
        """Tells whether an idle rank has posted that it waits in this collective."""
        posted = self._read(f"call/{group}/{number % _SLOTS}")
        return posted is not None and Collective(**json.loads(posted)).number == number

    def latest_query(self) -> int:
        return self.store.add("query", 0)

    def open_query(self) -> int:
        """Asks every idle rank where it is."""
        return self.store.add("query", 1)

    def answer(self, query: int, place: Whereabouts) -> None:
        text = json.dumps(asdict(place))
        self.store.set(f"place/{digest(text)}", text)
        self.add_to(f"query/{query}", f"{self.rank} {digest(text)}")
        self.store.add(f"answers/{query}", 1)

    def all_answered(self, query: int) -> bool:
        return self.store.add(f"answers/{query}", 0) >= self.world_size

    def answers(self, query: int) -> dict[Whereabouts, list[int]]:
        """Returns the ranks that are in each place. It makes one read for the ranks, and one for each place."""
        ranks: dict[str, list[int]] = {}
        for rank, key in sorted((int(rank), key) for rank, key in map(str.split, self.items_of(f"query/{query}"))):
            ranks.setdefault(key, []).append(rank)
        return {_parse_place(self.store.get(f"place/{key}")): members for key, members in ranks.items()}

    def _swap(self, key: str, expected: str, text: str) -> str:
        return self.store.compare_set(key, expected, text).decode()

    def _read(self, key: str) -> str | None:
        return self.store.get(key).decode() if self.store.check([key]) else None


class MemoryStore:
    """Stands in for the store in a run that has none. It needs no ``torch.distributed``."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def set(self, key: str, value: str) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes:
        return self._values[key].encode()

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def add(self, key: str, amount: int) -> int:
        self.set(key, str(total := int(self._values.get(key, 0)) + amount))
        return total

    def delete_key(self, key: str) -> None:
        self._values.pop(key, None)

    def append(self, key: str, value: str) -> None:
        self.set(key, self._values.get(key, "") + value)

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        if self._values.get(key, "") == expected:
            self.set(key, value)
        return self.get(key)


def digest(text: str) -> str:
    """Returns a short hash that is the same in every process."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=7).hexdigest()


def _parse_place(text: bytes) -> Whereabouts:
    fields = json.loads(text)
    return Whereabouts(**{**fields, "waiting": fields["waiting"] and Collective(**fields["waiting"])})


def _parse_ending(text: str) -> Ending:
    fields = json.loads(text)
    findings = tuple(map(Finding.from_dict, fields["findings"]))
    return Ending(**{**fields, "findings": findings})
