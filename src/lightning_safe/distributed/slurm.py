"""SLURM settings under which the ranks can never meet."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from lightning_safe.distributed import timeouts
from lightning_safe.distributed.rendezvous import Rendezvous
from lightning_safe.distributed.waiting import wait_until
from lightning_safe.findings import Finding

# What SLURM calls the batch script's own shell and the step that holds an allocation open.
_NOT_A_STEP = {"batch", "extern", "4294967294", "4294967295", "4294967291", "4294967292", "-2", "-5"}
_SET_BY_SRUN = ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST", "SLURM_SRUN_COMM_PORT", "SLURM_LAUNCH_NODE_IPADDR")


def task_count(variables: Mapping[str, str], devices: int, nodes: int, spawns: bool) -> Iterator[Finding]:
    """Reports a number of SLURM tasks that does not fit the devices and nodes."""
    if "SLURM_NTASKS" not in variables:
        return
    tasks, needed = int(variables["SLURM_NTASKS"]), devices * nodes
    if spawns and devices > 1:
        yield Finding(
            "slurm-task-count",
            f"this strategy starts {devices} processes in each SLURM task, and Lightning gives all of them the "
            "task's rank.",
            evidence="confirmed: SLURM_NTASKS is set, so Lightning takes the ranks from SLURM.",
            fix="run one task on each node, and pass plugins=[LightningEnvironment()] so that Lightning numbers the "
            "processes itself.",
        )
    elif tasks != needed:
        yield Finding(
            "slurm-task-count",
            f"SLURM runs {tasks} task(s) (--ntasks), but devices={devices} on {nodes} node(s) needs {needed}. "
            "Under SLURM, Lightning starts no process itself.",
            evidence="confirmed by SLURM_NTASKS.",
            fix=f"submit with --nodes={nodes} --ntasks-per-node={devices}, and start the script with srun; or change "
            "devices and num_nodes to match.",
        )


@contextmanager
def looking_for_srun(variables: Mapping[str, str], meeting: Rendezvous, seconds: float) -> Iterator[list[Finding]]:
    """Gives the finding if there is no srun. The store that this may open stays open for the block."""
    step = variables.get("SLURM_STEP_ID", variables.get("SLURM_STEPID")) or _step_of_ancestors()
    if meeting.rank != 0 or any(name in variables for name in _SET_BY_SRUN) or (step and step not in _NOT_A_STEP):
        yield []
    elif step:
        yield [_without_srun(meeting, "confirmed: this process belongs to the batch script, and to no job step.")]
    elif not meeting.is_final:  # The ranks may meet somewhere else.
        yield []
    else:
        # A container may have hidden both, so the other tasks get time to show up. torch's store then shares this one.
        store = dist.TCPStore(meeting.address, meeting.port, is_master=True, wait_for_workers=False, multi_tenant=True)
        seconds, keys = min(seconds, timeouts.SRUN), store.num_keys()
        has_company = wait_until(lambda: store.num_keys() != keys, seconds)
        evidence = f"likely: no variable shows a job step, and no other task has come in {seconds:g} s."
        yield [] if has_company else [_without_srun(meeting, evidence)]


def _without_srun(meeting: Rendezvous, evidence: str) -> Finding:
    return Finding(
        "slurm-without-srun",
        f"the job has {meeting.world_size} tasks, but this script was not started by srun, so it runs alone.",
        evidence=evidence,
        fix="in the batch script, write `srun python ...`. If it does, pass SLURM_STEP_ID into the container.",
    )


def _step_of_ancestors() -> str:
    """Finds this process's job step.

    Every task descends from a daemon whose title names its step: "slurmstepd: [1234.batch]".
    """
    pid = os.getppid()
    with suppress(OSError):
        while pid > 1:
            if match := re.match(rb"slurmstepd: \[\d+\.(\w+)", Path(f"/proc/{pid}/cmdline").read_bytes()):
                return match[1].decode()
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return ""
