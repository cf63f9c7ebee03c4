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
_WRONG_USAGE, _SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 2, 1, 36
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
    _set_on_linux(_SET_CHILD_SUBREAPER, 1)  # Orphans then become our children, whatever session they have made.
    others, input_start = set(psutil.Process().children(recursive=True)), _seek_input(0, os.SEEK_CUR)
    for attempt in range(restarts + 1):
        _seek_input(input_start, os.SEEK_SET)
        with tempfile.TemporaryDirectory(prefix="lightning-safe-") as folder:
            child = subprocess.Popen(
                command,
                env=os.environ | {crashes.ATTEMPT_VARIABLE: folder},
                close_fds=False,
                preexec_fn=lambda: _set_on_linux(_SET_PDEATHSIG, signal.SIGTERM),
            )
            if stopping.is_set():
                child.terminate()
            while (ended := os.wait())[0] != child.pid:
                pass
            code = child.returncode = os.waitstatus_to_exitcode(ended[1])
            if not code:
                return 0
            step, errors = (_read(Path(folder, name)) for name in (crashes.STEP, crashes.ERRORS))
            _end_leftovers(others)
        errors = errors if code > 0 else set()  # The ranks of a parent that is killed get SIGINT.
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
        plan = "It has failed twice in the same way and place, so it is not restarted." if is_repeated else plan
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


def _set_on_linux(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _seek_input(offset: int, whence: int) -> int:
    with suppress(OSError):  # It is a pipe or a terminal.
        return os.lseek(0, offset, whence)
    return 0


def _end_leftovers(others: set[psutil.Process]) -> None:
    """Ends our descendants, except for ``others``: the shell may have given us some, as for ``> >(tee log)``."""

    def leftovers() -> list[psutil.Process]:
        found = psutil.Process().children(recursive=True)
        return [process for process in found if others.isdisjoint([process, *_ancestors(process)])]

    for end, seconds in (None, _SECONDS_ALONE), (signal.SIGTERM, _SECONDS_TOLD), (signal.SIGKILL, _SECONDS_ALONE):
        for process in leftovers() if end else ():
            with suppress(psutil.Error):
                process.send_signal(end)
        psutil.wait_procs(leftovers(), seconds)


def _ancestors(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return list(process.parents())
    return []


def _read(path: Path) -> set[str]:
    return set(path.read_text(errors="replace").splitlines()) if path.exists() else set()
