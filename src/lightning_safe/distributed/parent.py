"""Ends a rank that Lightning started as a script, once the rank that started it has died in the middle of a run.

A parent may also end well before its children, and by then its store is gone. So it keeps a file for as long as a run
lasts, and leaves it behind only if it is killed or exits with an error code.
"""

import os
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_safe.distributed import hang_findings, timeouts
from lightning_safe.distributed.children import PARENT_VARIABLE, exit_with, has_living_parent

_FILE_VARIABLE = "LIGHTNING_SAFE_PARENT_FILE"
_own_file: Path | None = None
_in_run = False
_watcher: threading.Thread | None = None


def variables_for_children() -> dict[str, str]:
    """Returns the variables that tell a child who its parent is, and where the parent's file is."""
    global _own_file
    with suppress(OSError):  # There is no folder for temporary files.
        _own_file = _own_file or Path(tempfile.gettempdir(), f"lightning-safe-{secrets.token_hex(8)}")
    return {PARENT_VARIABLE: str(os.getpid()), _FILE_VARIABLE: str(_own_file or "")}


@contextmanager
def running(first_rank: int) -> Iterator[None]:
    """Marks the block as a run, in the parent and in its children. ``first_rank`` is the parent's."""
    global _in_run, _watcher
    if _watcher is None and has_living_parent() and (file := os.environ.get(_FILE_VARIABLE)):
        arguments = (Path(file), first_rank)
        _watcher = threading.Thread(target=_watch, args=arguments, name="lightning-safe-parent", daemon=True)
        _watcher.start()
    _in_run, code = True, 0
    _write("")
    try:
        yield
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        _in_run = False
        _write(str(code)) if code else forget()


def forget() -> None:
    """Removes the file, because the run has ended well or no child is left to read it."""
    if _own_file is not None:
        with suppress(OSError):
            _own_file.unlink()


def _write(text: str) -> None:
    if _own_file is not None:
        with suppress(OSError):
            _own_file.write_text(text)


def _watch(file: Path, rank: int) -> None:
    while has_living_parent():
        time.sleep(timeouts.TICK)
    try:
        code = file.read_text()
        time.sleep(timeouts.ORPHAN_GRACE / 2)  # Every child has read it by then.
        file.unlink(missing_ok=True)
    except OSError:
        return
    time.sleep(timeouts.ORPHAN_GRACE / 2)
    if not code:
        exit_with([hang_findings.ranks_vanished([rank], "its process, which started this one, ended during a run.")])
    if _in_run:  # One that has left the run may have exited as the parent did, and be clearing up.
        exit_with([hang_findings.rank_exited(rank, int(code))])
