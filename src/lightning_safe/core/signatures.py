"""Recognises known errors by their text. A live crash and `lightning-safe explain` share these rules."""

import enum
import functools
import itertools
import re
import string
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

# Terminals wrap anywhere and forums restyle quotes, so text is compared without its white space, quotes and case.
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_IGNORED = (string.whitespace + "'\"`\\|*\0").encode()
LONGEST_GAP = 400
_NEARBY = 40
_DIGITS = string.digits.encode()
_IGNORED_WITHIN_A_LINE = _IGNORED.translate(None, b"\r\n") + _DIGITS
_NOT_WORTH_AN_INDEX = 2**12
_WORDS: dict[int, Literal["Q", "I"]] = {8: "Q", 4: "I"}  # Sizes in bytes, and their formats.
# Of two signatures with one role that match one line, the earlier is the root, so the general ones come last.
_TOPICS = (
    *("gpu", "models", "distributed", "xla", "old_code", "checkpoints", "steps", "data", "tensors", "trainer"),
    *("libraries", "packages", "python", "wordings"),
)

_UNITS = {b"bytes": 1, b"kib": 2**10, b"mib": 2**20, b"gib": 2**30, b"eb": 2**60}
_SIZE = rb"(\d{1,30}(?:\.\d+)?)(bytes|[kmg]ib|eb)"
_REQUESTED = re.compile(rb"(?:toallocate(?:morethan)?|requested(?:size)?:)" + _SIZE)
_CAPACITY = re.compile(rb"(?:totalcapaci?tyof|devicelimit:|\(gpu\d+;)" + _SIZE)
# Few batches could be made this many times smaller.
_FAR_BEYOND = 256
_CAPACITY_IF_UNKNOWN = 2**38


@dataclass(frozen=True)
class Allocation:
    """The bytes that an allocator's error says were asked for, and those that the device has."""

    size: float
    capacity: float | None

    @property
    def is_garbage(self) -> bool:
        """Whether the size is so far beyond the device's memory that the size itself must be wrong."""
        return self.size > _FAR_BEYOND * (self.capacity or _CAPACITY_IF_UNKNOWN)


def allocation_in(squashed: bytes) -> Allocation | None:
    """Reads the sizes from an allocator's error whose text went through `squash`."""
    matches = (pattern.search(squashed) for pattern in (_REQUESTED, _CAPACITY))
    size, capacity = (float(match[1]) * _UNITS[match[2]] if match else None for match in matches)
    return Allocation(size, capacity) if size else None


class Role(enum.IntEnum):
    """How much an error says about the root of a failure; the lowest says most."""

    CAUSE = 0
    SYMPTOM = 1
    VICTIM = 2
    GENERAL = 3
    WRAPPER = 4
    ECHO = 5


@dataclass(frozen=True)
class Signature:
    """A known error text.

    Attributes:
        name: What to call the error.
        role: A cause names the mistake. A symptom has several possible causes. A victim is often the first call to
            notice an earlier fault. A general error is one that any program raises, and that many log and survive;
            its own text says nearly all, so only `explain` speaks of it. A wrapper says where the error that
            follows it happened. An echo only says that something else has failed.
        texts: Any one of these matches. ``...`` stands for a gap of up to 400 characters.
        causes: Finding ids, likeliest first, each with how to tell that it is the one.
        on_gpu: Whether the GPU, or one of its libraries, reported it.
        garbage_size: For an allocator's error, whether the size that follows the text must be far beyond the device's,
            or must not be.
        unless: A match does not count if one of these overlaps its first phrase or soon follows.
        line: An expression for a line of a log whose words are too common to be a text, such as the shell's "Killed".
        wordings: Expressions for a kind of error that every project words for itself. They count only for an error
            that no text matches; see `by_wording`.
    """

    name: str
    role: Role
    texts: tuple[tuple[bytes, ...], ...]
    causes: tuple[tuple[str, str], ...]
    on_gpu: bool
    garbage_size: bool | None = None
    unless: tuple[bytes, ...] = ()
    line: str = ""
    wordings: tuple[str, ...] = ()

    def find(self, squashed: bytes) -> int | None:
        """Returns where this error first occurs in text that went through `squash`."""
        firsts = (next((at for at in _find(squashed, text) if self._fits(squashed, at)), None) for text in self.texts)
        return min((start for start in firsts if start is not None), default=None)

    def _fits(self, squashed: bytes, start: int) -> bool:
        if any(text in squashed[max(0, start - len(text)) : start + _NEARBY + len(text)] for text in self.unless):
            return False
        if self.garbage_size is None:
            return True
        allocation = allocation_in(squashed[start : start + LONGEST_GAP])
        return self.garbage_size == bool(allocation and allocation.is_garbage)


def squash(text: str) -> bytes:
    """Returns the text in the form in which it is compared: lower case ASCII, with no white space or quotes."""
    return text.encode("ascii", "ignore").translate(_LOWER_CASE, _IGNORED)


@functools.cache
def signatures() -> tuple[Signature, ...]:
    """Loads every known error from the ``*.signatures.toml`` files, in the order of their topics."""
    tables = Path(__file__).parents[1].rglob("*.signatures.toml")
    files = sorted(tables, key=lambda file: _TOPICS.index(file.name.partition(".")[0]))
    return tuple(
        Signature(
            name=name,
            role=Role[entry["role"].upper()],
            texts=tuple(tuple(map(squash, text.split("..."))) for text in entry.get("texts", ())),
            causes=tuple(entry["causes"].items()),
            on_gpu=entry.get("on_gpu", False),
            garbage_size=entry.get("garbage_size"),
            unless=tuple(map(squash, entry.get("unless", ()))),
            line=entry.get("line", ""),
            wordings=tuple(entry.get("wordings", ())),
        )
        for file in files
        for name, entry in tomllib.loads(file.read_text(encoding="utf-8")).items()
    )


def recognise(text: str) -> list[Signature]:
    """Returns the signatures that match a live error. General errors and wrappers add nothing, and are left out."""
    squashed = squash(text)
    telling = (signature for signature in signatures() if signature.role not in (Role.GENERAL, Role.WRAPPER))
    return [signature for signature in telling if signature.find(squashed) is not None]


def candidates(log: str) -> list[Signature]:
    """Returns the signatures that may occur in a log.

    For a long log this takes one pass over its words, in place of one pass for every text.
    """
    if len(log) < _NOT_WORTH_AN_INDEX:
        return list(signatures())
    # Most lines differ from earlier ones only in their digits. They are kept in pairs, as a word may span a break.
    lines = log.encode("ascii", "ignore").translate(_LOWER_CASE, _IGNORED_WITHIN_A_LINE).splitlines()
    pairs = set(itertools.pairwise([b"", *filter(None, lines)]))
    distinct = b"".join(lines if len(pairs) > len(lines) / 4 else map(b"".join, pairs))
    phrases = set[tuple[bytes, int]]()
    for size, by_word in _index().items():
        words = memoryview(distinct)[: len(distinct) // size * size].cast(_WORDS[size])
        phrases.update(*(by_word[word] for word in by_word.keys() & words))
    squashed = squash(log) if phrases else b""
    return [signatures()[number] for number in sorted({number for phrase, number in phrases if phrase in squashed})]


def by_wording(source: str, error: str) -> Signature | None:
    """Finds the kind of an error from the line of source that raised it and from its own first line."""
    text = f"{source.strip()[:LONGEST_GAP]}\n{error.strip()[:LONGEST_GAP]}"
    return next((it for it in signatures() if any(re.search(wording, text, re.I) for wording in it.wordings)), None)


def suspects(error: BaseException) -> set[str]:
    """Returns the ids of everything that is known to cause this error."""
    return {cause for signature in recognise(text_of(error)) for cause, _ in signature.causes}


def is_from_gpu(error: BaseException) -> bool:
    """Tells whether the GPU, or one of its libraries, reported this error."""
    return any(signature.on_gpu for signature in recognise(text_of(error)))


def text_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@functools.cache
def _index() -> dict[int, dict[int, list[tuple[bytes, int]]]]:
    """Indexes each text's longest phrase and its signature's number by the words that show it, for each word size.

    Wherever a phrase starts in a log, one of its last n words of n bytes is aligned with the log's.
    """
    index: dict[int, dict[int, list[tuple[bytes, int]]]] = {size: {} for size in _WORDS}
    for number, signature in enumerate(signatures()):
        for phrase in (max(text, key=len) for text in signature.texts):
            letters = phrase.translate(None, _DIGITS)
            size = next(size for size in _WORDS if len(letters) >= 2 * size - 1)
            for end in range(len(letters) - size + 1, len(letters) + 1):
                word = int.from_bytes(letters[end - size : end], sys.byteorder)
                index[size].setdefault(word, []).append((phrase, number))
    return index


def _find(text: bytes, phrases: tuple[bytes, ...]) -> Iterator[int]:
    """Yields each place from which the phrases follow one another, with gaps of at most ``LONGEST_GAP``."""
    start = text.find(phrases[0])
    while start >= 0:
        end = start + len(phrases[0])
        for phrase in phrases[1:]:
            if (found := text.find(phrase, end, end + LONGEST_GAP + len(phrase))) < 0:
                break
            end = found + len(phrase)
        else:
            yield start
        start = text.find(phrases[0], start + 1)
