"""List the uses of what Lightning 2 has removed in a project, with their replacements."""

import argparse
import gc
import os
from dataclasses import asdict
from pathlib import Path

from lightning_safe.cli import UsageError
from lightning_safe.cli.output import say, say_json
from lightning_safe.findings import one_line
from lightning_safe.migration.scan import scan


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a folder, a script or a notebook")
    parser.add_argument("--json", action="store_true", help="write JSON")


def main(options: argparse.Namespace) -> int:
    if missing := [path for path in options.paths if not os.path.exists(path)]:
        raise UsageError(f"there is no file or folder {missing[0]!r}")
    gc.disable()  # Syntax trees have no cycles, and searching them for some takes over a third of the time.
    try:
        result = scan([Path(path) for path in options.paths])
    finally:
        gc.enable()
    is_ok = not (result.uses or result.unread)
    if options.json:
        say_json({"ok": is_ok, **asdict(result)})
        return int(not is_ok)
    for use in result.uses:
        say(one_line(f"{use.place}: {use.message}"), bold=True)
        say(f"fix: {use.fix}", indent=2)
    for file in result.unread:
        say(one_line(f"{file.place}: not scanned: {file.message}"))
    unread = f"; {len(result.unread)} not scanned" if result.unread else ""
    say(f"{_count(len(result.uses), 'old use')} in {_count(result.files, 'file')}{unread}.")
    return int(not is_ok)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
