"""Runs the ``lightning-safe`` command. It exits 0 if all is fine, 1 if it found problems, and 2 on wrong usage."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lightning_safe import __version__

_COMMANDS = ("doctor", "explain", "report", "run", "scan")


class UsageError(Exception):
    """Says that the command was called wrongly."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that the arguments name, and returns its exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="lightning-safe", description="Find out why PyTorch Lightning training fails."
    )
    parser.add_argument("--version", action="version", version=f"lightning-safe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Only the chosen command is imported, so that `run` does not keep the script waiting. The help needs them all.
    for name in [name for name in _COMMANDS if name in arguments[:1]] or _COMMANDS:
        command = import_module(f"{__name__}.{name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        options = commands.add_parser(name, help=summary, description=summary)
        command.add_options(options)
        options.set_defaults(command=command.main, parser=options)
    # Python sets a stream that was closed when it started to None.
    sys.stdout, sys.stderr = (stream or io.TextIOWrapper(io.BytesIO()) for stream in (sys.stdout, sys.stderr))
    try:
        return _run(parser, arguments)
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # There the reader, such as `head`, has only had enough.
            print(f"lightning-safe: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would fail again, as it flushes at exit.
        return 1


def _run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    try:
        chosen = parser.parse_args(arguments)
        return int(chosen.command(chosen))
    except UsageError as error:
        command: argparse.ArgumentParser = chosen.parser
        command.error(str(error))
    finally:
        sys.stdout.flush()
