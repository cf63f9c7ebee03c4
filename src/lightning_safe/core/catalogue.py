"""Reads the entry of each finding id from the ``*.findings.toml`` files in the features' folders."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    """Says what holds for every finding with this id, in any run. ``warns`` says that it can come as a warning."""

    id: str
    topic: str
    cause: str
    example: str
    fix: str
    warns: bool = False


@functools.cache
def entries() -> dict[str, Entry]:
    """Returns every entry by its id."""
    return {
        finding_id: Entry(
            finding_id, topic, **fields | {name: fields[name].strip() for name in ("cause", "example", "fix")}
        )
        for file in sorted(Path(__file__).parents[1].rglob("*.findings.toml"), key=lambda file: file.name)
        for topic, table in tomllib.loads(file.read_text(encoding="utf-8")).items()
        for finding_id, fields in table.items()
    }
