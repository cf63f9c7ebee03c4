"""Finds the errors in a log of any size, and ranks them."""

import bisect
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import IO

from lightning_safe.core.signatures import Role, Signature, by_wording, candidates, signatures, squash
from lightning_safe.errors.log_text import FRAME, pieces, prefixes, without_quoted_source
from lightning_safe.findings import one_line
from lightning_safe.migration.changes import Change
from lightning_safe.migration.old_errors import change_in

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
    for first_line, raw in pieces(source):
        prefix = prefixes(raw)
        text = without_quoted_source(prefix.sub("\n", raw))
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
        has_errors = "Error" in text or "Exception" in text or FRAME.search(text)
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
        if FRAME.match(line):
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
