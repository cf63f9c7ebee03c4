"""Turns the bytes of a log or a source file into text."""

from charset_normalizer import CharsetMatch, from_bytes

# None of these swallows ASCII letters after a stray byte: the first three are Unicode, and UTF-16 and UTF-32 count only
# with a byte order mark. Latin-1 takes any bytes, so there is always a match.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode(data: bytes) -> CharsetMatch:
    """Returns the library's match: ``str(match)`` is the text, and ``match.encoding`` names its encoding.

    With ``chunk_size=0`` the library does not judge whether the text looks like prose. Code, colour codes and progress
    bars do not, and it would take valid UTF-8 for something else.
    """
    return from_bytes(data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False)[0]
