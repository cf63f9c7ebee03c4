"""Reads from the environment whether SLURM or torchrun may start this job again, or has done so."""

import os
import re


def launches() -> dict[str, int]:
    """Returns a name for each launcher's job that this process belongs to, with its count of restarts."""
    found = {}
    if job := os.environ.get("SLURM_JOB_ID"):
        found[f"slurm {job}"] = _number("SLURM_RESTART_COUNT")
    if torchrun_restarts():
        # The run's id is often "none", but each agent has a log folder of its own, with one folder for each attempt.
        agent = re.sub(r".attempt_\d+.*", "", os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
        found[f"torchrun {os.environ.get('TORCHELASTIC_RUN_ID')} {agent}"] = _number("TORCHELASTIC_RESTART_COUNT")
    return found


def torchrun_restarts() -> bool:
    """Tells whether torchrun may restart its workers. An agent that does so for another's failure counts nothing."""
    return bool(_number("TORCHELASTIC_MAX_RESTARTS") or _number("TORCHELASTIC_RESTART_COUNT"))


def is_requeued() -> bool:
    return bool(_number("SLURM_RESTART_COUNT"))


def _number(name: str) -> int:
    return int(value) if (value := os.environ.get(name, "")).isdecimal() else 0
