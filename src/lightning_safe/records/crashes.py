"""Under `lightning-safe run`, tells of a native crash, and of a program in which nothing was watched.

`run` becomes the program, so a process apart waits for its end. They share a temporary folder. Every Python of the
program imports this file, which is why it imports so little.
"""

import atexit
import faulthandler
import os
import sys
from contextlib import suppress

VARIABLE = "LIGHTNING_SAFE_WATCHER"
# The files in that folder: Python's stacks after a crash, a line for each watched process, and how the first has ended.
STACKS, WATCHED, ENDING = "stacks", "watched", "ending"
# Under `run --restarts`, the folder of this attempt, and its files: the latest step, and a line for each error.
ATTEMPT_VARIABLE, STEP, ERRORS = "LIGHTNING_SAFE_ATTEMPT", "step", "errors"


def folder() -> str:
    return os.environ.get(VARIABLE, "").partition(" ")[2]


def enable() -> None:
    """Has this process write its stack if it crashes. The first also says how it has ended."""
    if not faulthandler.is_enabled() and (stacks := _open(STACKS)) is not None:
        faulthandler.enable(stacks)
    if os.environ.get(VARIABLE, "").startswith(f"{os.getpid()} "):
        atexit.register(_at_exit, os.getpid(), folder())
    atexit.register(lambda: note_error(uncaught_error()))


def note_error(error: BaseException | None) -> None:
    """Tells `run --restarts` the type and the place of an error. Ours have no place, as they echo another rank's."""
    trace, kind = error and error.__traceback__, type(error).__name__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace and (attempt := os.environ.get(ATTEMPT_VARIABLE)):
        place = "" if kind == "LightningSafeError" else f"{trace.tb_frame.f_code.co_name} {trace.tb_lineno}"
        with suppress(OSError), open(os.path.join(attempt, ERRORS), "a") as file:
            print(kind, place, file=file)


def announce(record: object = "") -> None:
    """Tells the watcher that a run is watched, and in which record."""
    _write(WATCHED, f"{record}\n" if record else "")


def uncaught_error() -> BaseException | None:
    """Returns the error that is ending this process. One that a notebook or pytest has caught has ended nothing."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    return error if trace and not trace.tb_frame.f_back and not hasattr(sys, "ps1") else None


def say_if_unwatched(folder: str) -> None:
    if os.path.isdir(folder) and not os.path.exists(os.path.join(folder, WATCHED)):
        with suppress(OSError):
            os.write(2, b"lightning-safe: nothing was watched, as no model was trained on this machine.\n")


def _at_exit(pid: int, folder: str) -> None:
    if os.getpid() == pid:
        _write(ENDING, "failed" if uncaught_error() else "finished")
        if not uncaught_error():
            say_if_unwatched(folder)


def _open(name: str) -> int | None:
    with suppress(OSError):  # The watcher has ended, or is on another machine.
        return os.open(f"{folder()}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600) if folder() else None
    return None


def _write(name: str, text: str) -> None:
    if (file := _open(name)) is not None:
        with suppress(OSError), open(file, "wb") as stream:
            stream.write(os.fsencode(text))
