"""What ranks tell each other through the job's store. No rank's share of the work grows with the number of ranks."""

import hashlib
import json
from dataclasses import asdict, dataclass

from torch.distributed import Store

from lightning_safe.distributed.places import Collective, Place
from lightning_safe.findings import Finding

# Collectives share this many keys per group, so that a long job with slow steps does not fill the store.
_SLOTS = 64


@dataclass(frozen=True)
class Ending:
    """Why the ranks that are waiting will wait in vain.

    Attributes:
        findings: What to tell the user.
        raised_on: The rank whose own error says so, if there is one.
        finished: A rank that has merely reached its end. The others may still work together in groups without it.
    """

    findings: tuple[Finding, ...]
    raised_on: int | None = None
    finished: int | None = None


class Board:
    """One rank's access to the shared notes.

    Args:
        store: A connection of our own: torch's may be held by a blocked call.
        run: How many runs this process group has had. An error that was caught must not end the next one.
    """

    def __init__(self, store: Store, rank: int, world_size: int, run: int = 0) -> None:
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self.run = run

    def close(self) -> None:
        """A store's socket closes with its last reference, and a traceback may keep this object for long."""
        del self.store

    def count(self, topic: str) -> int:
        """How many ranks, this one included, have brought up a topic in this run."""
        return self.store.add(f"count/{self.run}/{topic}", 1)

    def claim(self, topic: str) -> bool:
        """True on exactly one rank."""
        return self.count(topic) == 1

    def claim_for_good(self, topic: str) -> bool:
        """True on exactly one rank, even if the ranks are in different runs."""
        return self.store.add(f"claim/{topic}", 1) == 1

    def first_word(self, topic: str, word: str) -> str:
        """What the first rank to speak on a topic said."""
        return self._swap(f"word/{self.run}/{topic}", "", word)

    def post(self, topic: str, word: str) -> None:
        self.store.set(f"word/{self.run}/{topic}", word)

    def word_on(self, topic: str) -> str | None:
        return self._read(f"word/{self.run}/{topic}")

    def add_to(self, topic: str, item: str) -> None:
        self.store.append(f"list/{topic}", f"{item}\n")  # type: ignore[attr-defined]

    def items_of(self, topic: str) -> list[str]:
        return (self._read(f"list/{topic}") or "").splitlines()

    def end(self, ending: Ending, for_good: bool = False) -> Ending:
        """Posts an ending for this run, or for the group whichever run each rank is in. The first one stands."""
        return _parse_ending(self._swap("ending" if for_good else f"ending/{self.run}", "", json.dumps(asdict(ending))))

    def ending(self) -> Ending | None:
        text = self._read(f"ending/{self.run}") or self._read("ending")
        return _parse_ending(text) if text else None

    def contradicts(self, mine: Collective) -> bool:
        """Posts a collective, and tells whether another rank made a different call under the same number."""
        key, text = f"call/{mine.group}/{mine.number % _SLOTS}", json.dumps(asdict(mine))
        posted = self._swap(key, "", text)
        while (theirs := Collective(**json.loads(posted))).number < mine.number:
            posted = self._swap(key, posted, text)
        return theirs.number == mine.number and theirs.operation != mine.operation and (theirs.pending or mine.pending)

    def latest_roll(self) -> int:
        return self.store.add("roll", 0)

    def open_roll(self) -> int:
        """Asks every idle rank where it is."""
        return self.store.add("roll", 1)

    def answer(self, roll: int, place: Place) -> None:
        text = json.dumps(asdict(place))
        self.store.set(f"place/{digest(text)}", text)
        self.add_to(f"roll/{roll}", f"{self.rank} {digest(text)}")
        self.store.add(f"answers/{roll}", 1)

    def all_answered(self, roll: int) -> bool:
        return self.store.add(f"answers/{roll}", 0) >= self.world_size

    def answers(self, roll: int) -> dict[Place, list[int]]:
        """One read for the ranks, and one for each distinct place."""
        ranks: dict[str, list[int]] = {}
        for rank, key in sorted((int(rank), key) for rank, key in map(str.split, self.items_of(f"roll/{roll}"))):
            ranks.setdefault(key, []).append(rank)
        return {_parse_place(self.store.get(f"place/{key}")): members for key, members in ranks.items()}

    def _swap(self, key: str, expected: str, text: str) -> str:
        return self.store.compare_set(key, expected, text).decode()

    def _read(self, key: str) -> str | None:
        return self.store.get(key).decode() if self.store.check([key]) else None


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=7).hexdigest()


def _parse_place(text: bytes) -> Place:
    fields = json.loads(text)
    return Place(**{**fields, "waiting": fields["waiting"] and Collective(**fields["waiting"])})


def _parse_ending(text: str) -> Ending:
    fields = json.loads(text)
    findings = tuple(map(Finding.from_dict, fields["findings"]))
    return Ending(**{**fields, "findings": findings})
