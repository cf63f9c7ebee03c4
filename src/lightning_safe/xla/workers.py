"""Ends a pool of XLA workers at the first failure, and brings that failure home.

torch-xla's pool reads its workers' results in order, so an error on rank 1 is lost while rank 0 waits for it.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

_GRACE_SECONDS = 3.0


class WorkerTraceback(Exception):
    """Shows where a worker's error was raised, since a traceback cannot be pickled."""


def register(folder: Path, rank: int) -> None:
    """Writes down this worker's process id, so that the parent can name its rank."""
    (folder / f"{rank}.pid").write_text(str(os.getpid()))


def exit_with_error(folder: Path, rank: int, error: BaseException) -> NoReturn:
    """Records the error and ends this process, which breaks the pool and so ends the others."""
    notes = vars(error).pop("__notes__", [])
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:  # It may hold anything, and its class may need other arguments than its `args`.
        pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    draft = folder / f"{rank}.draft"
    draft.write_bytes(pickle.dumps((pickled, notes, "".join(traceback.format_exception(error)))))
    draft.rename(folder / f"{time.time_ns()}-{rank}.error")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


class Supervisor:
    """Watches the pool's workers from the parent. It notes them as they appear, since the pool does not show them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._strangers = set(multiprocessing.active_children())
        self._workers: set[BaseProcess] = set()
        self._killed: set[BaseProcess] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done,), name="lightning-safe-xla", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._kill()

    def first_death(self) -> tuple[int, int] | None:
        """Returns the rank and exit code of a worker that ended without an error of its own, and not by our hand."""
        ranks = {int(file.read_text() or 0): int(file.stem) for file in sorted(self.folder.glob("*.pid"), reverse=True)}
        raised = {int(file.stem.partition("-")[2]) for file in self.folder.glob("*.error")}
        raised_pids = {int((self.folder / f"{rank}.pid").read_text()) for rank in raised}
        deaths = [
            (ranks[worker.pid], worker.exitcode)
            for worker in self._workers - self._killed
            if worker.pid in ranks and worker.pid not in raised_pids and worker.exitcode is not None
        ]
        # The pool ends the survivors with SIGTERM, so that signal is the cause only if nothing else is.
        others = [death for death in deaths if death[1] != -signal.SIGTERM]
        return min(others if others or raised else deaths, default=None)

    def first_error(self) -> BaseException | None:
        """Returns the earliest error that a worker recorded, with its notes and its traceback as text."""
        for file in sorted(self.folder.glob("*.error")):
            rank = int(file.stem.partition("-")[2])
            pickled, notes, text = pickle.loads(file.read_bytes())
            try:
                error: BaseException = pickle.loads(pickled)
            except Exception:  # Its class exists only in the worker.
                error = RuntimeError(text.strip().splitlines()[-1])
            error.__notes__ = notes
            error.__cause__ = WorkerTraceback(f"on rank {rank}\n{text}")
            return error
        return None

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(0.05):
            self._workers |= set(multiprocessing.active_children()) - self._strangers
            # A worker that is stuck in a collective may ignore the pool's SIGTERM.
            if any(worker.exitcode for worker in self._workers) and not done.wait(_GRACE_SECONDS):
                self._kill()

    def _kill(self) -> None:
        for worker in self._workers:
            if worker.is_alive():
                self._killed.add(worker)
                with suppress(OSError):
                    worker.kill()
