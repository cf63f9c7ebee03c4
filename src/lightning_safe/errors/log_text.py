"""Turns a log, in the form that people have it, into pieces of plain text."""

import codecs
import gzip
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

CHUNK = 2**20
# A log that was emptied while its job went on writing starts with zeros.
_HOLE = re.compile(rb"\A\0{4,}")
_OVERLAP = 4096
_SAMPLE = 2**16
# Colour codes, also as a notebook file or a CI log spells them.
_COLOURS = re.compile(r"(?:\x1b|\\u001b|\\x1b|\^\[|\u241b)\[[0-9;?]*[A-Za-z]")
_COLOUR_MARKS = ("\x1b", "\\u001b", "\\x1b", "^[", "\u241b")
_HTML_QUOTES = re.compile(r"&(?:quot|apos|#39|#x27);")
# What launchers, schedulers, loggers and forums put before each line, and so into the middle of a wrapped message.
_KNOWN_PREFIXES = (
    r"\[(?:rank|default)[ :]*\d+\]:?|\[\d+,\d+\]<std\w+>:|\d{1,5}:(?= )|>|\[pod/[^\]\s]+\]|\(\w+ pid=\d+[^)\n]*\)"
    r"|[\w.-]{1,60}(?::(?= \[rank)|(?<=\d):(?= )|(?<=\d) +\|)"
    r"|\[?\d{4}-\d\d-\d\d[T ][\d:.,]+(?:Z| ?[+-]\d\d:?\d\d)?\]?(?: std(?:out|err) [FP])?"
)
FRAME = re.compile(r'  File "[^"\n]*", line \d')
_IPYTHONS_ARROW = re.compile(r"\n-+> +\d+ ")
_QUOTED_SOURCE = re.compile(r"\n\u2502? {2,}\d+ .*")
_LONGEST_PREFIX = 200
_MOST_PREFIXES = 64
_NUMBERED = r"\w*\d\w*"


def pieces(source: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yields overlapping pieces, each with the number of its first line. The first starts with line 0, empty."""
    line, carried = 0, "\n"
    for piece in _decoded(source):
        # Zeros fill the holes in a log, and are every second byte of UTF-16 that has no byte order mark.
        text = carried + piece.replace("\0", "")
        # One character is found many times faster than several.
        plain = _COLOURS.sub("", text) if any(mark[0] in text and mark in text for mark in _COLOUR_MARKS) else text
        yield line, _HTML_QUOTES.sub("'", plain) if "&" in plain else plain
        line += text.count("\n", 0, max(0, len(text) - _OVERLAP))
        carried = text[-_OVERLAP:]


def prefixes(text: str) -> re.Pattern[str]:
    """Returns a pattern for a line break and its prefix: a usual one, or whatever precedes this text's frames."""
    usual = rf"(?:[ \t]*(?:{_KNOWN_PREFIXES}) ?)"
    known, shapes = re.compile(f"{usual}*+"), set[str]()
    for frame in FRAME.finditer(text):
        _, newline, before = text[max(0, frame.start() - _LONGEST_PREFIX) : frame.start()].rpartition("\n")
        if newline and before.strip() and not known.fullmatch(before.rstrip(" ") + " "):
            parts = (re.sub(r"(?:\\ )+(?!$)", " +", re.escape(part)) for part in re.split(rf"\b{_NUMBERED}", before))
            shapes.add(r"(?=\w*\d)\w++".join(parts))
            if len(shapes) == _MOST_PREFIXES:
                break
    learnt = "|".join(sorted(shapes, key=len, reverse=True))
    return re.compile(rf"\n((?:{learnt})?{usual}*+)")


def without_quoted_source(text: str) -> str:
    """Removes the source that IPython and Rich show around each frame. It may hold an error that was not raised."""
    return _QUOTED_SOURCE.sub("\n", text) if "\u2771" in text or _IPYTHONS_ARROW.search(text) else text


def _decoded(source: IO[bytes]) -> Iterator[str]:
    """Yields the text of a plain or gzipped stream in blocks, as UTF-8, -16 or -32. A stray byte costs one letter."""
    stream: io.BufferedReader[Any] = io.BufferedReader(source)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = io.BufferedReader(gzip.GzipFile(fileobj=stream))
    sample = stream.read(_SAMPLE)
    blocks = itertools.chain([sample], iter(lambda: stream.read(CHUNK), b""))
    texts = codecs.iterdecode(blocks, json.detect_encoding(_HOLE.sub(b"", sample)), "replace")
    first = next(texts, "").removeprefix("\ufeff")
    # A progress bar's carriage returns start no new line, unless the file has no other line ending.
    only_returns = "\r" in first and "\n" not in first and "it/s" not in first
    for text in itertools.chain([first], texts):
        yield text.replace("\r", "\n") if only_returns else text
