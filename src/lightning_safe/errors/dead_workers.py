"""A loader's worker process that ended without a Python error, or did not answer in time."""

import re

from lightning_safe.core import catalogue, loader_internals
from lightning_safe.core.frames import definition
from lightning_safe.core.samples import name_of
from lightning_safe.errors import rereading
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, name_ending

# The evidence and the fix, where the signal comes from outside.
_BY_SIGNAL = {
    "SIGKILL": (
        "likely the system's out-of-memory killer, or the job's memory limit; dmesg or the scheduler would say so.",
        "lower num_workers and prefetch_factor, or ask for more memory. Each worker copies the data that it touches.",
    ),
    "SIGBUS": (
        "likely a full /dev/shm, through which workers pass their batches.",
        "give the container more (--shm-size=8g or --ipc=host), or lower num_workers.",
    ),
    "SIGTERM": (
        "likely a scheduler or a launcher that is ending the job, and no fault of the dataset.",
        "look in its log for a time limit, a pre-emption or another rank's error.",
    ),
}


def dead_worker(failure: Failure) -> Finding | None:
    if not (pids := _pids(failure)) or not (worker := loader_internals.dead_worker(pids)):
        return None
    samples = worker.unfinished
    message = f"worker {worker.number} of the loader of {name_of(worker.dataset)} {name_ending(worker.code)}"
    line = samples.reader if samples else definition(getattr(type(worker.dataset), "__iter__", None))
    # The error strikes wherever the main process happens to be, so that line is not to blame.
    where = failure.at(line) if line else failure.position
    if known := _BY_SIGNAL.get(name_ending(worker.code).split()[-1]):
        return Finding("loader-worker-died", f"{message}.", where=where, evidence=known[0], fix=known[1])
    fix = "run with num_workers=0 under `python -X faulthandler` to see the line"
    if samples and (keys := rereading.that_crashes(samples)):
        evidence = "confirmed: reading that sample ends another process too."
        return Finding(
            "loader-worker-died", f"{message} on {samples.name(keys)}.", where, evidence, f"{fix}, or leave it out."
        )
    return Finding(
        "loader-worker-died",
        f"{message}.",
        where=where,
        evidence="confirmed by its exit status. What it printed, if anything, is above.",
        fix=f"{fix}.",
        details=(f"it had not delivered {samples.name(samples.keys, most=32)}",) if samples else (),
    )


def _pids(failure: Failure) -> list[int]:
    if named := re.search(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)", str(failure.error)):
        return list(map(int, re.findall(r"\d+", named[1])))
    return loader_internals.dying_workers(failure.error)


def slow_worker(failure: Failure) -> Finding | None:
    if "loader-timeout" not in failure.suspects or not (samples := loader_internals.awaited_samples(failure.lines)):
        return None
    return Finding(
        "loader-timeout",
        f"a worker did not deliver {samples.name(samples.keys, most=32)} within the loader's timeout.",
        where=failure.at(samples.reader),
        evidence="confirmed: the loader was waiting for this batch.",
        fix=catalogue.entries()["loader-timeout"].fix,
    )
