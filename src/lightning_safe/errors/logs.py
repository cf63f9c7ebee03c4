"""Turns a log of any size, in the form that people have it, into plain text, and finds and ranks its errors."""

import bisect
import codecs
import gzip
import io
import itertools
import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from lightning_safe.core.signatures import Role, Signature, by_wording, candidates, signatures, squash
from lightning_safe.findings import one_line
from lightning_safe.migration.changes import Change, change_in

_LONGEST_QUOTE = 240
_LONGEST_LINE = 1000
_MOST_FINDINGS = 50
_ENOUGH_ERRORS = 1000  # Some jobs log an error for every sample. Signatures are still sought after these.
_LINES_OF_A_MESSAGE = 3
_LINES_OF_CONTEXT = 6
_NAMED_ERROR = re.compile(r"[ \t]*(?:\w+\.)*\w*(?:Error|Exception):(?![^\s'])|(?:\w+\.)*\w+Error\s*$")
# After a traceback's frames, the first line that is not indented names the error's class, whatever that is called.
_ANY_CLASS = re.compile(r"(?:[\w<>]+\.)*[^\W\d]\w*(?::(?!\S)|\s*$)")
# IPython points at the line that failed; Python prints it last, and may underline it.
_POINTED_AT = re.compile(r"^(?:-+>|\W*\u2771) +\d+ (.*)", re.MULTILINE)
_TIME = re.compile(r"\d+:\d\d:\d\d[\d.,]*|\d+\.\d+(?![\d.])")
_WARNING = re.compile(r"Warning: .*")
_NUMBER = re.compile(r"\d+")
_OUR_FINDING = re.compile(r"lightning-safe\[([a-z0-9-]+)\]")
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
_FRAME = re.compile(r'  File "[^"\n]*", line \d')
_IPYTHONS_ARROW = re.compile(r"\n-+> +\d+ ")
_QUOTED_SOURCE = re.compile(r"\n\u2502? {2,}\d+ .*")
_LONGEST_PREFIX = 200
_MOST_PREFIXES = 64
_NUMBERED = r"\w*\d\w*"


@dataclass(frozen=True)
class Sighting:
    """Holds the number of a line in a log, and the words to quote from it."""

    line: int
    text: str


@dataclass
class Reading:
    """Holds the first sighting of each known error, of each finding of ours, and of an error that we do not know.

    Attributes:
        changes: For an error that names something which Lightning 2 has removed, that change.
    """

    known: dict[Signature, Sighting] = field(default_factory=dict)
    findings: dict[str, Sighting] = field(default_factory=dict)
    unknown: Sighting | None = None
    changes: dict[Signature, Change] = field(default_factory=dict)

    def ranked(self) -> list[Signature]:
        """Lists the errors, root first: whatever says most, and among equals the earliest. A line is one error."""
        by_line: dict[int, Signature] = {}
        for signature in sorted(self.known, key=lambda it: (it.role, self.known[it].line, it not in self.changes)):
            by_line.setdefault(self.known[signature].line, signature)
        ranked = list(by_line.values())
        general = next((it for it in ranked if it.role is Role.GENERAL), None)
        if general and self._yields_to(ranked[0], self.known[general]):
            ranked.sort(key=lambda it: it is not general)
        return ranked

    @property
    def root(self) -> Signature | None:
        """Returns the known error that caused the others, or ``None`` if the unknown error did."""
        best = next(iter(self.ranked()), None)
        return None if best and self.unknown and self._yields_to(best, self.unknown) else best

    def _yields_to(self, signature: Signature, error: Sighting) -> bool:
        """Tells whether the signature ranks below this error.

        An echo always does. A timeout or a general error does if that error came first, and so may have caused it.
        """
        may_follow = signature.role >= Role.VICTIM and not signature.on_gpu
        return signature.role is Role.ECHO or (may_follow and error.line < self.known[signature].line)


@dataclass(frozen=True)
class _Error:
    """Holds an error's line in a piece, its message with the lines that may continue it, and the lines before it."""

    line: int
    message: tuple[str, ...]
    context: str

    @property
    def source(self) -> str:
        """Returns the line of source that raised it."""
        lines = _POINTED_AT.findall(self.context) or [it for it in self.context.split("\n") if it.strip(" ^~")]
        return str(lines[-1]) if lines else ""


def read_log(source: IO[bytes]) -> Reading:
    """Reads a log once, piece by piece, and returns the errors and findings in it."""
    reading, warned, errors_read = Reading(), dict[Signature, Sighting](), 0
    for first_line, raw in _pieces(source):
        prefix = _prefixes(raw)
        text = _without_quoted_source(prefix.sub("\n", raw))
        found = _sightings(text, first_line, reading.known)
        if found and "Warning: " in text:
            # A run survives its warnings, but one about the GPU is often the only sign of why it could not be used.
            warned = found | warned
            of_the_gpu = {signature: seen for signature, seen in found.items() if signature.on_gpu}
            found = _sightings(_WARNING.sub("", text), first_line, reading.known) | of_the_gpu
        reading.known |= found
        for match in _OUR_FINDING.finditer(text):
            if match[1] not in reading.findings and len(reading.findings) < _MOST_FINDINGS:
                reading.findings[match[1]] = _sighting(text, match.start(), first_line)
        has_root = reading.unknown or any(signature.role < Role.WRAPPER for signature in reading.known)
        has_errors = "Error" in text or "Exception" in text or _FRAME.search(text)
        if has_errors and not (has_root and errors_read > _ENOUGH_ERRORS):
            for error in _errors(prefix.split(raw)):
                errors_read += 1
                _note(reading, error, first_line + error.line)
        if first_line == 0 and not reading.changes:  # People also paste a message without its class.
            for number, line in enumerate(text[:_LONGEST_LINE].split("\n")[:_LINES_OF_CONTEXT]):
                _note_change(reading, (line,), Sighting(number, one_line(line[:_LONGEST_QUOTE])))
    if not (reading.known or reading.unknown):
        reading.known = warned
    root = reading.root
    if root and root.role is Role.WRAPPER and reading.unknown:
        reading.known[root], reading.unknown = reading.unknown, None
    return reading


def _sightings(text: str, first_line: int, seen: Container[Signature]) -> dict[Signature, Sighting]:
    squashed = squash(text)
    starts = {signature: signature.find(squashed) for signature in candidates(text) if signature not in seen}
    found = {it: _unsquashed(text, at) for it, at in starts.items() if at is not None}
    lines = ((it, re.search(it.line, text, re.MULTILINE)) for it in signatures() if it.line and it not in seen)
    found = {it: match.start() for it, match in lines if match} | found
    return {it: _sighting(text, at, first_line) for it, at in found.items()}


def _errors(parts: list[str]) -> Iterator[_Error]:
    """Yields each different error among the prefixes and lines. Ranks write at once, so prefixes tell them apart."""
    writers, lines = parts[1::2], [line[:_LONGEST_LINE].rstrip("\r") for line in parts[2::2]]
    in_traceback, seen = set[str](), set[str]()
    for index, line in enumerate(lines):
        is_error = bool(_NAMED_ERROR.match(line))
        if _FRAME.match(line):
            in_traceback.add(_TIME.sub("", writers[index]))
        elif in_traceback and line[:1].strip() and (writer := _TIME.sub("", writers[index])) in in_traceback:
            in_traceback.remove(writer)
            is_error = is_error or bool(_ANY_CLASS.match(line))
        if not is_error:
            continue
        message = [line]
        for after in range(index + 1, min(index + _LINES_OF_A_MESSAGE, len(lines))):
            if _TIME.sub("", writers[after]) != _TIME.sub("", writers[index]) or _NAMED_ERROR.match(lines[after]):
                break
            message.append(lines[after])
        if (kind := _NUMBER.sub("", "\n".join(message))) not in seen:
            seen.add(kind)
            yield _Error(index + 1, tuple(message), "\n".join(lines[max(0, index - _LINES_OF_CONTEXT) : index]))


def _note(reading: Reading, error: _Error, line: int) -> None:
    sighting = Sighting(line, one_line(error.message[0][:_LONGEST_QUOTE]))
    if _note_change(reading, error.message, sighting) or reading.unknown:
        return
    message, context = squash("".join(error.message)), squash(error.context)
    for signature in reading.known:
        needs_both = signature.find(context) is None and signature.find(context + message) is not None
        if needs_both or signature.find(message) is not None:
            return
    if kind := by_wording(error.source, error.message[0]):
        reading.known.setdefault(kind, sighting)
    else:
        reading.unknown = sighting


def _note_change(reading: Reading, message: tuple[str, ...], sighting: Sighting) -> bool:
    """Tells whether the error names something that Lightning 2 has removed, and notes the first that does.

    A program ends at one such error, so any others are its other ranks'.
    """
    # A forum wraps between words, and a terminal anywhere.
    change = change_in(" ".join(message)) or change_in("".join(message))
    if change and not reading.changes:
        is_argument = (change.kind, change.owner) in [("keywords", "Trainer"), ("values", "Trainer.accelerator")]
        tell = "the code was written for Lightning 1.x; `lightning-safe scan .` lists its other old uses"
        causes = (("legacy-argument" if is_argument else "removed-api", tell),)
        signature = Signature("code written for Lightning 1.x", Role.CAUSE, (), causes, on_gpu=False)
        reading.known[signature], reading.changes[signature] = sighting, change
    return change is not None


def _unsquashed(text: str, position: int) -> int:
    return bisect.bisect_right(range(len(text)), position, key=lambda index: len(squash(text[: index + 1])))


def _sighting(text: str, position: int, first_line: int) -> Sighting:
    start = max(text.rfind("\n", 0, position) + 1, text.rfind("\r", 0, position) + 1, position - _LONGEST_QUOTE // 2)
    quote = re.split(r"[\r\n]", text[start : start + _LONGEST_QUOTE])[0]
    return Sighting(first_line + text.count("\n", 0, position), one_line(quote))


def _pieces(source: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yields overlapping pieces, each with the number of its first line. The first starts with line 0, empty."""
    line, carried = 0, "\n"
    for piece in _decoded(source):
        # Zeros fill the holes in a log, and are every second byte of UTF-16 that has no byte order mark.
        text = carried + piece.replace("\0", "")
        # Each part of a joined log may start with such a mark. Among UTF-8, that of UTF-16 is two stray bytes.
        text = text.replace("\ufeff", "").replace("\n\ufffd\ufffd", "\n")
        # One character is found many times faster than several.
        plain = _COLOURS.sub("", text) if any(mark[0] in text and mark in text for mark in _COLOUR_MARKS) else text
        yield line, _HTML_QUOTES.sub("'", plain) if "&" in plain else plain
        line += text.count("\n", 0, max(0, len(text) - _OVERLAP))
        carried = text[-_OVERLAP:]


def _prefixes(text: str) -> re.Pattern[str]:
    """Returns a pattern for a line break and its prefix: a usual one, or whatever precedes this text's frames."""
    usual = rf"(?:[ \t]*(?:{_KNOWN_PREFIXES}) ?)"
    known, shapes = re.compile(f"{usual}*+"), set[str]()
    for frame in _FRAME.finditer(text):
        _, newline, before = text[max(0, frame.start() - _LONGEST_PREFIX) : frame.start()].rpartition("\n")
        if newline and before.strip() and not known.fullmatch(before.rstrip(" ") + " "):
            parts = (re.sub(r"(?:\\ )+(?!$)", " +", re.escape(part)) for part in re.split(rf"\b{_NUMBERED}", before))
            shapes.add(r"(?=\w*\d)\w++".join(parts))
            if len(shapes) == _MOST_PREFIXES:
                break
    learnt = "|".join(sorted(shapes, key=len, reverse=True))
    return re.compile(rf"\n((?:{learnt})?{usual}*+)")


def _without_quoted_source(text: str) -> str:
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
    first = next(texts, "")
    # A progress bar's carriage returns start no new line, unless the file has no other line ending.
    only_returns = "\r" in first and "\n" not in first and "it/s" not in first
    for text in itertools.chain([first], texts):
        yield text.replace("\r", "\n") if only_returns else text
