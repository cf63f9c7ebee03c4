"""The entry of each finding id, read from catalogue.toml."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    """What holds for every finding with this id, whatever the run."""

    id: str
    topic: str
    cause: str
    example: str
    fix: str


@functools.cache
def entries() -> dict[str, Entry]:
    topics = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {
        finding_id: Entry(finding_id, topic, **{name: text.strip() for name, text in fields.items()})
        for topic, table in topics.items()
        for finding_id, fields in table.items()
    }
