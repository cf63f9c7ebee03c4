"""Keeps the findings of one Trainer, and passes them on to the log files, the record and the parent process."""

import logging
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from time import time
from typing import Any

from lightning_safe.core import display
from lightning_safe.findings import Finding, listed
from lightning_safe.records import files, reader
from lightning_safe.records.job import Job, current_job
from lightning_safe.records.privacy import public_fields, without_secrets

# These notes only say where an error was raised. The program may have raised it on purpose, as to prune a trial.
_PLACES = ("step-failed", "hook-failed")


@dataclass(frozen=True)
class Report:
    """Holds what is known of a Trainer's runs.

    Attributes:
        findings: Its warnings and the causes of its errors, oldest first.
        path: The record of the job, if there is one.
    """

    findings: list[Finding]
    path: Path | None

    @property
    def job(self) -> dict[str, Any] | None:
        """What ``lightning-safe report --json`` gives now."""
        return reader.read(self.path) if self.path else None


class Journal:
    """Collects what one Trainer's checks say in this process.

    Attributes:
        records: Whether this process writes the job's record.
        run: The name of the latest run in that record.
        is_running: A run is in progress, which calls `flush` now and then.
        forward: On a rank other than the first, sends a warning to that one.
        parent: In a forked or spawned rank, the record of the job and the file through which findings go to its parent.
    """

    def __init__(self, records: bool, parent: tuple[Job | None, Path | None] | None = None) -> None:
        self.records, self.parent, self.run, self.is_running = records, parent, "", False
        self.forward: Callable[[Finding, str], None] | None = None
        self.findings: list[Finding] = []
        self.seconds_of_last_run = math.inf
        self._job: Job | None = None
        self._topics: set[str] = set()
        self._unlisted: list[Finding] = []
        self._launcher: int | None = None
        self._checkpoint, self._next_checkpoint = dict[str, Any](), 0.0

    @property
    def is_in_worker(self) -> bool:
        return self.parent is not None and self._launcher != os.getpid()

    def job(self) -> Job | None:
        if self.records:
            self._job = self.parent[0] if self.parent else current_job()
        return self._job if self.records else None

    def write(self, kind: str, **fields: Any) -> None:
        if current := self.job():
            files.append(current.path, kind, run=self.run, **fields)

    def begin(self, records: bool) -> None:
        """Starts a run, which may say again what an earlier one has said."""
        self.records = records
        self._topics.clear()

    def keep(self, finding: Finding, topic: str, is_logged: bool = False, is_recorded: bool = False) -> None:
        """Takes a finding, once for each topic and run. The cause of an error has no topic."""
        if (key := topic or str(finding)) in self._topics or finding.id in _PLACES:
            return
        self._topics.add(key)
        self.findings.append(finding)
        self._unlisted += [finding] if topic else []
        if self.forward and topic:
            self.forward(finding, topic)
        elif not is_logged:
            is_logged = display.log(finding, logging.WARNING if topic else logging.ERROR)
        if self.records and not is_recorded:
            self.write("finding", finding=without_secrets(public_fields(finding, bool(topic))))
        if self.parent and self.is_in_worker:
            flags = {"is_logged": is_logged, "is_recorded": self.records}
            files.append(self.parent[1], "finding", finding=asdict(finding), topic=topic, **flags)

    def saved(self, path: str, step: int) -> None:
        """Notes a checkpoint. Of several that follow each other closely, `flush` writes the last."""
        if os.path.basename(path).startswith((".lr_find_", ".scale_batch_size_")):  # The Tuner deletes these.
            return
        with suppress(OSError):  # The working directory may have been deleted.
            path = re.sub(r"(?<=://).*@|\?.*", "", path) if "://" in path else os.path.abspath(path)
        self._checkpoint = {"path": path, "step": step}
        if time() >= self._next_checkpoint or not self.is_running:
            self.flush()

    def flush(self) -> None:
        checkpoint, self._checkpoint = self._checkpoint, {}
        if checkpoint:
            self._next_checkpoint = time() + 10
            self.write("checkpoint", **without_secrets(checkpoint, keeps_home=True))

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Has the ranks that the block forks or spawns write to this job's record, and then takes their findings."""
        with ExitStack() as stack:
            relay = None
            with suppress(OSError):  # There is no folder for temporary files.
                relay = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix="lightning-safe-")).name)
            self.begin(self.records)
            current, self.run = self.job(), ""
            self.parent, self._launcher = (current, relay), os.getpid()
            try:
                yield
            finally:
                self.parent = None
                if current:
                    current.since = time()
                with suppress(OSError):
                    # A finding that rank 0 has logged and recorded also comes from the rank that found it.
                    for entry in sorted(files.entries(relay) if relay else (), key=lambda e: not e["is_recorded"]):
                        finding = Finding.from_dict(entry["finding"])
                        self.keep(finding, entry["topic"], entry["is_logged"], entry["is_recorded"])

    def list_warnings(self) -> None:
        """Prints one line with the ids of the warnings that have been printed since the last such line."""
        findings, self._unlisted = self._unlisted, []
        if ids := list(dict.fromkeys(finding.id for finding in findings if display.route(finding) == "terminal")):
            more = " `lightning-safe report` shows them again." if self._job and self._job.path else ""
            display.write(f"lightning-safe: the findings of this run: {listed(ids, most=len(ids))}.{more}")

    def report(self) -> Report:
        return Report(list(self.findings), self._job.path if self._job else None)
