"""The ``lightning-safe`` command. It exits 0 if all is fine, 1 if it found problems, and 2 on wrong usage."""

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_safe import __version__
from lightning_safe.cli import doctor, explain, run
from lightning_safe.cli.output import UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lightning-safe", description="Find out why PyTorch Lightning training fails."
    )
    parser.add_argument("--version", action="version", version=f"lightning-safe {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {"doctor": doctor, "explain": explain, "run": run}.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        options = commands.add_parser(name, help=summary, description=summary)
        command.add_options(options)
        options.set_defaults(command=command.main, parser=options)
    chosen = parser.parse_args(arguments)
    try:
        code: int = chosen.command(chosen)
        sys.stdout.flush()
    except UsageError as error:
        chosen.parser.error(str(error))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough; Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return code
