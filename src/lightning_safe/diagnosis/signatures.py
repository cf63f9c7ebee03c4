"""Recognises known errors by their text. A live crash and `lightning-safe explain` share these rules."""

import enum
import functools
import string
import tomllib
from dataclasses import dataclass
from pathlib import Path

# Terminals wrap anywhere and forums restyle quotes, so text is compared without its white space, quotes and case.
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_IGNORED = (string.whitespace + "'\"`\\|*\0").encode()
LONGEST_GAP = 400


class Role(enum.IntEnum):
    """How much an error says about the root of a failure; the lowest says most."""

    CAUSE = 0
    SYMPTOM = 1
    VICTIM = 2
    ECHO = 3


@dataclass(frozen=True)
class Signature:
    """A known error text.

    Attributes:
        name: What to call the error.
        role: A cause names the mistake. A symptom has several possible causes. A victim is often the first call to
            notice an earlier fault. An echo only says that something else has failed.
        texts: Any one of these matches. ``...`` stands for a gap of up to 400 characters.
        causes: Finding ids, likeliest first, each with how to tell that it is the one.
        on_gpu: Whether the GPU, or one of its libraries, reported it.
    """

    name: str
    role: Role
    texts: tuple[tuple[bytes, ...], ...]
    causes: tuple[tuple[str, str], ...]
    on_gpu: bool

    def find(self, squashed: bytes) -> int | None:
        """Where it first occurs in text that went through `squash`."""
        return min((start for phrases in self.texts if (start := _find(squashed, phrases)) >= 0), default=None)


def squash(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(_LOWER_CASE, _IGNORED)


@functools.cache
def signatures() -> tuple[Signature, ...]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return tuple(
        Signature(
            name=name,
            role=Role[entry["role"].upper()],
            texts=tuple(tuple(map(squash, text.split("..."))) for text in entry["texts"]),
            causes=tuple(entry["causes"].items()),
            on_gpu=entry.get("on_gpu", False),
        )
        for name, entry in table.items()
    )


def recognise(text: str) -> list[Signature]:
    squashed = squash(text)
    return [signature for signature in signatures() if signature.find(squashed) is not None]


def suspects(error: BaseException) -> set[str]:
    """The ids of everything that is known to cause this error."""
    return {cause for signature in recognise(text_of(error)) for cause, _ in signature.causes}


def is_from_gpu(error: BaseException) -> bool:
    return any(signature.on_gpu for signature in recognise(text_of(error)))


def text_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _find(text: bytes, phrases: tuple[bytes, ...]) -> int:
    start = text.find(phrases[0])
    while start >= 0:
        end = start + len(phrases[0])
        for phrase in phrases[1:]:
            if (found := text.find(phrase, end, end + LONGEST_GAP + len(phrase))) < 0:
                break
            end = found + len(phrase)
        else:
            return start
        start = text.find(phrases[0], start + 1)
    return -1
