"""Turns the entries of a record into what is known of its job."""

import os
import platform
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from time import sleep, time
from typing import Any

import psutil

from lightning_safe.core import catalogue
from lightning_safe.findings import Finding
from lightning_safe.records import files


class UnreadableRecord(ValueError):
    """Says that a file is no record, or one of a later format."""


def latest_of_this_folder() -> Path | None:
    for path in files.records():
        with suppress(OSError, StopIteration, KeyError, TypeError):
            if os.getcwd() in next(files.entries(path))["folders"]:
                return path
    return None


def read(path: Path) -> dict[str, Any]:
    """Returns the job, with the keys that docs/records.md lists."""
    entries = files.entries(path)
    header = next(entries, {})
    if header.get("kind") != "job":
        raise UnreadableRecord(f"{path} is not the record of a job")
    if header.get("format") != files.FORMAT:
        raise UnreadableRecord(f"{path} has format {header.get('format')}; upgrade lightning-safe to read it")
    job = {"job": path.stem, **{key: header[key] for key in ("command", "folders", "versions", "host", "started")}}
    job |= {"ending": None, "first_heartbeat": None, "last_heartbeat": None, "checkpoint": None, "findings": []}
    runs: dict[str, dict[str, Any]] = {}
    for entry in entries:
        kind, name = entry.pop("kind"), entry.pop("run", "")
        if kind == "run":
            runs.setdefault(name, {"findings": [], "checkpoints": []}).update(entry)
        elif kind == "heartbeat":
            job |= {"first_heartbeat": job["first_heartbeat"] or entry, "last_heartbeat": entry}
        elif kind in ("finding", "checkpoint"):
            item = _completed(Finding.from_dict(entry["finding"])) if kind == "finding" else entry
            runs.get(name, {}).get(f"{kind}s", []).append(item)
            job["findings"].append(item) if kind == "finding" else job.update(checkpoint=item)
        elif kind == "ending":
            job["ending"] = entry
    job["runs"] = list(runs.values())
    job["ending"] = job["ending"] or {"state": "running" if _is_running(header, path) else "vanished"}
    state, outcomes = job["ending"]["state"], ["finished", *(run["outcome"] for run in job["runs"])]
    has_finished = outcomes[-1] == "finished" and "running" not in outcomes
    is_well = state == "running" or (state in ("finished", "vanished") and has_finished)
    return job | {"ok": is_well and not job["findings"]}


def _completed(finding: Finding) -> dict[str, Any]:
    """Gives a finding of which only the id and the place were stored the general words of its entry."""
    if not finding.message and (entry := catalogue.entries().get(finding.id)):
        finding = replace(finding, message=entry.cause, fix=entry.fix)
    return asdict(finding)


def is_alive(path: Path) -> bool:
    """Tells whether a job that is in a run still exists. For another machine, it waits for the next heartbeat."""
    header, written = next(files.entries(path)), path.stat().st_mtime
    if header["host"] == platform.node() or read(path)["ending"]["state"] != "running":
        return _is_running(header, path) and header["host"] == platform.node()
    deadline = min(written, time()) + 5 + 2 * files.heartbeat_seconds(max(written - header["started"], 0))
    while time() < deadline and path.stat().st_mtime == written:
        sleep(0.2)
    return path.stat().st_mtime != written


def _is_running(header: dict[str, Any], path: Path) -> bool:
    if header["host"] != platform.node():
        return time() - path.stat().st_mtime < files.QUIET_SECONDS
    with suppress(psutil.Error):
        process = psutil.Process(header["pid"])
        # Another process may have got the same id since. A change of the clock moves its time a little.
        return bool(abs(process.create_time() - header["started"]) < 5) and process.status() != psutil.STATUS_ZOMBIE
    return False
