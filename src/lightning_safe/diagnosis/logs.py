"""Finds the known errors in a log of any size, in the form that people have it."""

import bisect
import codecs
import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from lightning_safe.diagnosis.signatures import Role, Signature, recognise, signatures, squash
from lightning_safe.findings import one_line

CHUNK = 2**20
_OVERLAP = 4096
_LONGEST_QUOTE = 240
_MOST_ERRORS_TRIED = 50
# Colour codes, also as a notebook file or a CI log spells them, and quotes as HTML does.
_NOISE = re.compile(r"(?:\x1b|\\u001b|\\x1b|\^\[|\u241b)\[[0-9;?]*[A-Za-z]|&(?:quot|apos|#39|#x27);")
_NOISE_MARKS = ("\x1b", "u001b", "x1b", "^[", "\u241b", "&quot", "&apos", "&#")
# What launchers, schedulers, loggers and forums put before each line, and so into the middle of a wrapped message.
_PREFIXES = re.compile(
    r"\n(?:[ \t]*(?:\[(?:rank|default)[ :]*\d+\]:?|\[\d+,\d+\]<std\w+>:|\d{1,5}: |>|[\w.-]+: (?=\[rank)"
    r"|\(\w+ pid=\d+[^)\n]*\)|\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]?))+"
)
_ERROR_LINE = re.compile(r"\n[ \t]*((?:\w+\.)*\w*(?:Error|Exception)):(?!\S)")
_OUR_FINDING = re.compile(r"lightning-safe\[([a-z0-9-]+)\]")


@dataclass(frozen=True)
class Sighting:
    line: int
    text: str


@dataclass
class Reading:
    """The first sighting of each known error, of each finding of ours, and of an error that we do not know."""

    known: dict[Signature, Sighting] = field(default_factory=dict)
    findings: dict[str, Sighting] = field(default_factory=dict)
    unknown: Sighting | None = None

    def ranked(self) -> list[Signature]:
        """The root first: whatever says most, and among equals the earliest."""
        return sorted(self.known, key=lambda signature: (signature.role, self.known[signature].line))

    @property
    def root(self) -> Signature | None:
        """An echo is the root only for want of any other error."""
        best = next(iter(self.ranked()), None)
        return None if best and best.role is Role.ECHO and self.unknown else best


def read_log(source: IO[bytes]) -> Reading:
    reading, tried = Reading(), 0
    for first_line, raw in _chunks(source):
        text = _PREFIXES.sub("\n", _NOISE.sub("", raw) if any(mark in raw for mark in _NOISE_MARKS) else raw)
        squashed = squash(text)
        for signature in signatures():
            if signature not in reading.known and (start := signature.find(squashed)) is not None:
                reading.known[signature] = _sighting(text, _unsquashed(text, start), first_line)
        for match in _OUR_FINDING.finditer(text):
            if match[1] not in reading.findings and len(reading.findings) < _MOST_ERRORS_TRIED:
                reading.findings[match[1]] = _sighting(text, match.start(), first_line)
        for match in _ERROR_LINE.finditer(text) if reading.unknown is None and tried < _MOST_ERRORS_TRIED else ():
            tried += 1
            message = "\n".join(text[match.start(1) : match.end() + 1000].split("\n")[:3])
            if tried <= _MOST_ERRORS_TRIED and not recognise(_ERROR_LINE.split(message)[0]):
                reading.unknown = _sighting(text, match.start(1), first_line)
                break
    return reading


def _chunks(source: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Overlapping pieces, each with the number of the line that it starts in. The first starts with line 0, empty."""
    stream, line, carried = _decoded(source), 0, "\n"
    while piece := stream.read(CHUNK):
        text = carried + piece
        yield line, text
        line += text.count("\n", 0, max(0, len(text) - _OVERLAP))
        carried = text[-_OVERLAP:]


def _decoded(source: IO[bytes]) -> IO[str]:
    buffered: io.BufferedReader[Any] = io.BufferedReader(source)
    if buffered.peek(2).startswith(b"\x1f\x8b"):
        buffered = io.BufferedReader(gzip.GzipFile(fileobj=buffered))
    start = buffered.peek(400)[:400]
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif len(start) // 4 < start.count(0) < len(start) * 0.6:
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    # A progress bar's carriage returns start no new line, unless the file has no other line ending.
    only_returns = b"\r" in start and b"\n" not in buffered.peek(io.DEFAULT_BUFFER_SIZE) and b"it/s" not in start
    return io.TextIOWrapper(buffered, encoding, errors="replace", newline=None if only_returns else "")


def _unsquashed(text: str, position: int) -> int:
    return bisect.bisect_right(range(len(text)), position, key=lambda index: len(squash(text[: index + 1])))


def _sighting(text: str, position: int, first_line: int) -> Sighting:
    start = max(text.rfind("\n", 0, position) + 1, text.rfind("\r", 0, position) + 1, position - _LONGEST_QUOTE // 2)
    quote = re.split(r"[\r\n]", text[start : start + _LONGEST_QUOTE])[0]
    return Sighting(first_line + text.count("\n", 0, position), one_line(quote))
