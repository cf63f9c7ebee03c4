"""Give the likely causes of the error in a log, or print a finding's entry."""

import argparse
import os
import sys
import zlib
from dataclasses import asdict
from typing import Any

from lightning_safe.cli import UsageError
from lightning_safe.cli.output import say, say_json
from lightning_safe.core import catalogue
from lightning_safe.core.signatures import Signature
from lightning_safe.errors.logs import Reading, read_log
from lightning_safe.findings import did_you_mean


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="FILE|ID", help="a log or a finding id (default: standard input)")
    parser.add_argument("--json", action="store_true", help="write JSON")


def main(options: argparse.Namespace) -> int:
    name = (options.source or "").removeprefix("lightning-safe").strip("[]:")
    if (entry := catalogue.entries().get(name)) and not os.path.isfile(options.source):
        say_json({"entry": asdict(entry)}) if options.json else _show_entry(entry)
        return 0
    report = _report(_read(options.source))
    say_json(report) if options.json else _show_report(report)
    return int(report["recognised"])


def _read(source: str | None) -> Reading:
    if source in (None, "-") and (sys.stdin is None or (source is None and sys.stdin.isatty())):
        raise UsageError("give a log file or a finding id, or pipe a log in")
    try:
        if source in (None, "-"):
            return read_log(sys.stdin.buffer)
        with open(str(source), "rb") as file:
            return read_log(file)
    except FileNotFoundError:
        hint = did_you_mean(str(source), catalogue.entries())
        raise UsageError(f"{source!r} is neither a file nor a finding id{'; ' if hint else ''}{hint}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"cannot read {source or 'standard input'!r}: {getattr(error, 'strerror', '') or error}"
        ) from None


def _report(reading: Reading) -> dict[str, Any]:
    entries, root = catalogue.entries(), reading.root

    def sighted(signature: Signature) -> dict[str, Any]:
        return {"name": signature.name, **asdict(reading.known[signature])}

    def cause(name: str, tell: str) -> dict[str, str]:
        if root and (change := reading.changes.get(root)):
            return {"id": name, "cause": change.message, "how_to_tell": tell, "fix": change.fix}
        return {"id": name, "cause": entries[name].cause, "how_to_tell": tell, "fix": entries[name].fix}

    findings = [
        {"id": name, **asdict(seen), "fix": entries[name].fix}
        for name, seen in reading.findings.items()
        if name in entries
    ]
    return {
        "recognised": bool(root or findings),
        "findings": findings,
        "root": sighted(root) if root else None,
        "causes": [cause(name, tell) for name, tell in (root.causes if root else ())],
        "other_errors": [sighted(signature) for signature in reading.ranked() if signature is not root],
        "unrecognised": asdict(reading.unknown) if reading.unknown else None,
    }


def _show_report(report: dict[str, Any]) -> None:
    for finding in report["findings"]:
        say(f"Already diagnosed, at line {finding['line']}: {finding['text']}", bold=True)
        say(f"fix: {finding['fix']}", indent=2)
        say()
    if root := report["root"]:
        say(f"Root error, at line {root['line']}: {root['name']}.", bold=True)
        say(root["text"], indent=2)
        say()
        say("Likely causes, in order:")
    for number, cause in enumerate(report["causes"], start=1):
        say(f"{number}. {cause['id']}: {cause['cause']}", bold=True)
        say(f"it is this one if: {cause['how_to_tell']}.", indent=3)
        say(f"fix: {cause['fix']}", indent=3)
    unknown = report["unrecognised"]
    if unknown and root:
        say()
        say(f"Another error, which we do not know, is at line {unknown['line']}:")
        say(unknown["text"], indent=2)
    elif unknown:
        say(f"Root error, at line {unknown['line']}:", bold=True)
        say(unknown["text"], indent=2)
    if not report["recognised"]:
        say("This error is not recognised, so there is no cause to offer.", bold=not unknown)
    if report["other_errors"]:
        say()
        say("Also in the log, probably as consequences:")
    for other in report["other_errors"]:
        say(f"line {other['line']}: {other['name']}", indent=2)


def _show_entry(entry: catalogue.Entry) -> None:
    say(entry.id, bold=True)
    say(f"cause: {entry.cause}", indent=2)
    say("example:", indent=2)
    for line in entry.example.splitlines():
        say(line, indent=4)
    say(f"fix: {entry.fix}", indent=2)
