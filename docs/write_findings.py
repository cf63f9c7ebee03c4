"""Writes findings.md from the catalogue that `lightning-safe explain ID` prints."""

from itertools import groupby
from pathlib import Path

from lightning_safe.core import catalogue

INTRODUCTION = """\
# Findings

<!-- Written by docs/write_findings.py from the *.findings.toml files in src/lightning_safe. -->

Everything that lightning-safe says is a finding with a stable id. `lightning-safe explain ID` prints the same entries.
A few ids appear only in `explain`'s reading of a log.

| A finding arrives as | When | In code |
|---|---|---|
| a warning | something was repaired, or is only suspect | `LightningSafeWarning.finding` |
| an error | we stopped a run that is provably broken | `LightningSafeError.findings`; `ArgumentError` for arguments |
| a note | your own code raised; its error keeps its type, `args` and traceback | `error.__notes__` |

A `Finding` has `id`, `message`, `details`, `where`, `evidence` and `fix`. The evidence says "confirmed" only if the
cause was seen in the failing process, and "likely" otherwise.

To silence an id, pass `ignore=["stall"]` to `SafeTrainer` or any safe plugin, or set `LIGHTNING_SAFE_IGNORE=id,id`.
Silencing a finding that would have stopped the run lets it go on as it would on stock Lightning. To make a
warning stop the run, or to turn a check off, see [the options](checks.md#options). Findings also reach
[your log files, your code and the job's record](records.md#where-findings-go).
"""


def page() -> str:
    parts = [INTRODUCTION]
    for topic, entries in groupby(catalogue.entries().values(), lambda entry: entry.topic):
        parts.append(f"## {topic}\n")
        parts += [f"### {e.id}\n\n{e.cause}\n\n```\n{e.example}\n```\n\nFix: {e.fix}\n" for e in entries]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("findings.md").write_text(page())
