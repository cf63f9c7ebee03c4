"""Runs a command again after it has failed, for `run --restarts`."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_safe.findings import name_ending
from lightning_safe.records import crashes

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
# What is left of an attempt gets so long to end by itself, and so long after SIGTERM. A rank may still be saving.
_SECONDS_ALONE, _SECONDS_TOLD = 3.0, 30.0
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_WRONG_USAGE, _SET_CHILD_SUBREAPER = 2, 36
_ON_PURPOSE = {"KeyboardInterrupt", "SIGTERMException", "SignalException", "ArgumentError"}


def supervise(command: list[str], restarts: int) -> int:
    """Returns the exit code of the last attempt."""
    stopping, child, earlier = threading.Event(), None, None

    def pass_on(number: int, _: object) -> None:
        if number in _STOPS:
            stopping.set()
        if child is not None and child.returncode is None and not (number == signal.SIGINT and _has_terminal()):
            os.kill(child.pid, number)

    for number in (*_STOPS, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, pass_on)
    if sys.platform == "linux":  # Orphans then become our children, whatever session they have made.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for attempt in range(restarts + 1):
        with tempfile.TemporaryDirectory(prefix="lightning-safe-") as folder:
            child = subprocess.Popen(command, env=os.environ | {crashes.ATTEMPT_VARIABLE: folder}, close_fds=False)
            while (ended := os.wait())[0] != child.pid:
                pass
            code = child.returncode = os.waitstatus_to_exitcode(ended[1])
            if not code:
                return 0
            _end_leftovers()
            step, errors = (_read(Path(folder, name)) for name in (crashes.STEP, crashes.ERRORS))
        is_stopped = code in (_WRONG_USAGE, *(value for number in _STOPS for value in (-number, 128 + number)))
        if is_stopped or stopping.is_set() or _ON_PURPOSE.intersection(line.split()[0] for line in errors):
            break
        is_repeated, earlier = (code, step, errors) == earlier, (code, step, errors)
        pause = min(FIRST_PAUSE * 2 ** min(attempt, 16), LONGEST_PAUSE)
        plan = (
            f"Restart {attempt + 1} of {restarts} begins in {pause:g} s."
            if attempt < restarts
            else "No restart is left."
        )
        plan = "It has failed twice in the same way at the same step, so it is not restarted." if is_repeated else plan
        with suppress(OSError):
            print(f"lightning-safe: the program {name_ending(code)}. {plan}", file=sys.stderr, flush=True)
        if is_repeated or attempt == restarts or stopping.wait(pause):
            break
    return code if code > 0 else 128 - code


def _has_terminal() -> bool:
    """Tells whether Ctrl-C reaches this process from a terminal, which then sends it to the program too."""
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _end_leftovers() -> None:
    for end, seconds in (None, _SECONDS_ALONE), (signal.SIGTERM, _SECONDS_TOLD), (signal.SIGKILL, _SECONDS_ALONE):
        for process in psutil.Process().children(recursive=True) if end else ():
            with suppress(psutil.Error):
                process.send_signal(end)
        psutil.wait_procs(psutil.Process().children(recursive=True), seconds)


def _read(path: Path) -> set[str]:
    return set(path.read_text(errors="replace").splitlines()) if path.exists() else set()
