"""Show what happened to the latest job of this folder, and where its time went."""

import argparse
import os
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from lightning_safe.cli import UsageError
from lightning_safe.cli.output import say, say_finding, say_json
from lightning_safe.findings import Finding, in_seconds, in_units, one_line
from lightning_safe.records import files, reader

_MOST_RUNS, _BAR = 3, 30
_LABELS = {"data": "waiting for data", "waiting": "waiting for ranks", "hooks": "other hooks"}
_STATES = {
    "running": "The job is running.",
    "finished": "The job has ended.",
    "failed": "The job failed with {}.",
    "crashed": "The job was killed by {}.",
    "vanished": "The job ended without a word, as when it is killed for its memory or by a scheduler.",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", nargs="?", metavar="JOB", help="the start of a job's name, or the path of its record")
    parser.add_argument("--json", action="store_true", help="write JSON")


def main(options: argparse.Namespace) -> int:
    path = _find(options.job)
    try:
        job = reader.read(path)
        say_json(job) if options.json else _show(job)
    except reader.UnreadableRecord as error:
        raise UsageError(str(error)) from None
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} has an entry that lightning-safe did not write ({error!r})") from None
    return int(not job["ok"])


def _find(name: str | None) -> Path:
    if name and os.path.isfile(name):
        return Path(name)
    named = (path for path in files.records() if path.name.startswith(name or ""))
    if path := next(named, None) if name else reader.latest_of_this_folder():
        return path
    raise UsageError(f"{files.folder()} has no record of {f'a job {name!r}' if name else 'a job run in this folder'}")


def _show(job: dict[str, Any]) -> None:
    ending, first, last, runs = job["ending"], job["first_heartbeat"], job["last_heartbeat"], job["runs"]
    say(one_line(f"Job {job['job']}: {' '.join(job['command'])}"), bold=True)
    versions = ", ".join(f"{name} {version}" for name, version in job["versions"].items())
    lines = [f"Started {_when(job['started'])}, with {versions}.", _STATES[ending["state"]].format(_error(ending))]
    if last and ending["state"] not in ("finished", "failed"):
        memory = f"{in_units(first['memory'])} at first and {in_units(last['memory'])} then"
        lines.append(
            f"Last seen {_when(last['time'])}, at step {last['step']} ({last['position']}), in: {last['phase']}."
        )
        lines.append(f"Its memory was {memory}. The machine had {in_units(last['free_memory'])} left.")
    if saved := job["checkpoint"]:
        note = "" if "://" in saved["path"] or os.path.exists(saved["path"]) else ", which is not there now"
        lines.append(
            f"Newest checkpoint: {saved['path'].removeprefix(os.getcwd() + os.sep)} (step {saved['step']}){note}."
        )
    for line in [*lines, *["No findings."] * (not job["findings"])]:
        say(one_line(line), indent=2)
    for finding in dict.fromkeys(map(Finding.from_dict, job["findings"])):
        say()
        say_finding(finding)
    longest = sorted(range(len(runs) - 1), key=lambda index: -sum(runs[index]["seconds"].values()))[: _MOST_RUNS - 1]
    for index in [*sorted(longest), len(runs) - 1] if runs else ():
        _show_run(runs[index], f"Run {index + 1} of {len(runs)}", ending["state"] == "running")


def _show_run(run: dict[str, Any], title: str, may_be_running: bool) -> None:
    total = sum(run["seconds"].values()) or 1e-9
    unfinished = "so far" if may_be_running else "when last recorded; it did not finish"
    outcome = {"finished": "and finished", "running": unfinished}.get(run["outcome"], f"and stopped with {_error(run)}")
    say()
    say(one_line(f"{title}: {run['stage']} took {in_seconds(total)} {outcome}"), bold=True)
    rows = run["seconds"] | run["hooks"] | {"hooks": run["seconds"]["hooks"] - sum(run["hooks"].values())}
    shown = {name: seconds for name, seconds in sorted(rows.items(), key=lambda row: -row[1]) if seconds >= total / 200}
    width = max((len(_LABELS.get(name, name)) for name in shown), default=0)
    for name, seconds in shown.items():
        bar = ("█" if "utf" in (sys.stdout.encoding or "").lower() else "#") * round(_BAR * seconds / total)
        line = f"  mostly {run['lines'][name]}" if name in run["lines"] else ""
        say(
            one_line(f"{_LABELS.get(name, name):{width}} {in_seconds(seconds):>8} {seconds / total:4.0%} {bar}{line}"),
            2,
        )
    for cause in run["causes"]:
        say()
        say(one_line(f"Up to {in_seconds(cause['seconds'])} to gain: {cause['message']}"), indent=2)
        for label in filter(cause.get, ["where", "fix"]):
            say(one_line(f"{label}: {cause[label]}"), indent=4)


def _error(entry: dict[str, Any]) -> str:
    return " at ".join(filter(None, [entry.get("error"), entry.get("where")]))


def _when(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S}"
