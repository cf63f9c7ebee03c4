"""Writes for a terminal, for a pipe or for a program."""

import json
import os
import shutil
import sys
import textwrap
from typing import Any

from lightning_safe.findings import Finding

# Raised only by a change that would break a reader; keys may be added without it.
JSON_FORMAT = 1


def say(text: str = "", indent: int = 0, bold: bool = False) -> None:
    """Prints one paragraph: wrapped in a terminal, and as a single plain line anywhere else."""
    line = " " * indent + text
    if sys.stdout.isatty():
        width = min(shutil.get_terminal_size().columns, 120)
        line = textwrap.fill(
            line, width, subsequent_indent=" " * (indent + 2), break_long_words=False, break_on_hyphens=False
        )
        if bold and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            line = f"\x1b[1m{line}\x1b[0m"
    encoding = sys.stdout.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def say_finding(finding: Finding) -> None:
    headline, *rest = str(finding).splitlines()
    say(headline, bold=True)
    for line in rest:
        say(line.strip(), indent=2)


def say_json(document: dict[str, Any]) -> None:
    print(json.dumps({"format": JSON_FORMAT, **document}, indent=2))
