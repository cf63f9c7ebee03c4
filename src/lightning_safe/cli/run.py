"""Run an unchanged training script with every check on."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from lightning_safe.cli.output import UsageError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is the name of a module")
    # One list, because argparse would take a `--` out from between two.
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]")


def main(options: argparse.Namespace) -> int:
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise UsageError("give the script to run")
    if not options.module and not os.path.exists(words[0]):
        raise UsageError(f"there is no script {words[0]!r}")
    # Lightning starts DDP's ranks by running the script again, so only the environment reaches them.
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("bootstrap")), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "LIGHTNING_SAFE_ALL": "1"}
    command = [sys.executable, *["-m"] * options.module, *words]
    if os.name == "posix":  # Becoming the script gives it our signals, and gives our caller its exit code.
        os.execve(sys.executable, command, variables)
    return subprocess.call(command, env=variables)
