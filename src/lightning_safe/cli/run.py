"""Run an unchanged training script, or a launcher such as torchrun, with every check on."""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import suppress

from lightning_safe.cli import UsageError
from lightning_safe.records import crashes

# The script waits for every import here, so what only a rare case needs is imported in that case.


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("--resume", action="store_true", help="each fit goes on from this job's newest checkpoint")
    parser.add_argument("--restarts", type=int, metavar="N", help="resume, and restart up to N times after a failure")
    # One list, because argparse would take a `--` out from between two.
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT|PROGRAM [ARGS ...]")


def main(options: argparse.Namespace) -> int:
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise UsageError("give the script to run")
    if options.restarts is not None:
        if options.restarts < 0 or os.name != "posix":
            raise UsageError("--restarts takes a number from 0 up, and needs Linux or macOS")
        from lightning_safe.cli import restarts

        again = [
            sys.executable,
            "-P",
            "-m",
            "lightning_safe",
            "run",
            "--resume",
            *["-m"] * options.module,
            "--",
            *words,
        ]
        return restarts.supervise(again, options.restarts)
    # Lightning starts DDP's ranks by running the script again, so only the environment reaches them.
    bootstrap = os.path.join(os.path.dirname(__file__), "bootstrap")
    path = os.pathsep.join(filter(None, [bootstrap, os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "LIGHTNING_SAFE_ALL": "1"}
    variables |= {"LIGHTNING_SAFE_RESUME": "1"} if options.resume else {}
    try:
        if options.module or _is_for_python(words[0]):
            command = [sys.executable, *["-m"] * options.module, *words]
        else:
            command = [_program(words[0]), *words[1:]]
        if os.name == "posix":  # Becoming the script gives it our signals, and gives our caller its exit code.
            with suppress(OSError):  # There is no folder for temporary files, or no process left.
                variables |= _start_watcher()
            os.execve(command[0], command, variables)
        import subprocess

        return subprocess.call(command, env=variables)
    except OSError as error:
        raise UsageError(f"cannot run {words[0]!r}: {error.strerror}") from None


def _start_watcher() -> dict[str, str]:
    """Starts the watcher of this process, and returns the variable by which the program finds it."""
    if os.path.isdir(crashes.folder()):  # A `run` further out has one.
        return {}
    program, folder = os.getpid(), tempfile.mkdtemp(prefix="lightning-safe-")
    if child := os.fork():
        with suppress(ChildProcessError):  # Our caller ignores SIGCHLD.
            os.waitpid(child, 0)
        return {crashes.VARIABLE: f"{program} {folder}"}
    try:
        os.setsid()
        if not os.fork():  # The program must not find a child that it has not started.
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # A scheduler sends these to a whole job.
                signal.signal(number, signal.SIG_IGN)
            os.closerange(0, 2)
            os.closerange(3, 2**16)
            from lightning_safe.cli import watcher

            watcher.watch(program, folder)
    finally:
        os._exit(0)


def _is_for_python(path: str) -> bool:
    """Tells whether Python should run this path.

    It should if the path exists, except for a plain folder, a binary and a script that names another interpreter.
    """
    if os.path.isdir(path):
        return os.path.exists(os.path.join(path, "__main__.py"))
    if path.endswith(".py") or not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return os.path.exists(path)
    from zipfile import is_zipfile

    with open(path, "rb") as file:
        first_line = file.readline(256)
    return b"python" in first_line if first_line.startswith(b"#!") else b"\0" not in first_line or is_zipfile(path)


def _program(name: str) -> str:
    """Finds a program by its name. This Python's own programs come first, as they are the ones that can import us."""
    import shutil
    import sysconfig

    if os.path.isfile(name):
        return os.path.abspath(name)
    if found := shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])):
        return found
    raise UsageError(f"there is no script {name!r}, and no such program on PATH")
