"""Pure rules from what the ranks report to findings."""

from collections.abc import Iterable, Mapping, Sequence

from lightning_safe.distributed.flight_recorder import Collective, Place
from lightning_safe.findings import Finding, name_ending, name_ranks

Answers = Mapping[Place, Sequence[int]]

_MOST_PLACES = 12


def deadlock(answers: Answers, world_size: int, disputed: Collective) -> Finding | None:
    """Ranks made different calls under one number. It is a deadlock if any of them is still waiting in that group."""
    if not any(place.waiting and place.waiting.group == disputed.group for place in answers):
        return None
    if any("for the metric" in place.code for place in answers):
        fix = "log the same metrics on every rank. For one rank alone, pass rank_zero_only=True and no sync_dist."
    elif any(place.remark for place in answers):
        fix = "use every parameter on every rank, or pass SafeDDPStrategy(find_unused_parameters=True)."
    else:
        fix = (
            "make every rank take the same path. save_checkpoint, log_dir, all_gather, barrier and backward need all "
            "ranks, so move them out of `if is_global_zero` and other conditions that differ between ranks."
        )
    return Finding(
        "deadlock",
        "the ranks are in different collectives, and would wait for each other until the timeout.",
        details=_describe_ranks(answers, world_size),
        evidence=f"confirmed: call {disputed.number} of {disputed.group} is not the same operation on every rank.",
        fix=fix,
    )


def stall(answers: Answers, world_size: int, seconds: float) -> Finding:
    if world_size == 1:
        return Finding(
            "stall",
            f"no progress for {seconds:g} s. The run goes on.",
            where=next(iter(answers)).code.removeprefix("at "),
            fix="look at what that code waits for. If this is expected, raise LIGHTNING_SAFE_STALL_SECONDS.",
        )
    return Finding(
        "stall",
        f"no progress for {seconds:g} s. Nothing proves a deadlock, so the job goes on.",
        details=_describe_ranks(answers, world_size),
        fix="look at the ranks that are busy. If this is expected, raise LIGHTNING_SAFE_STALL_SECONDS.",
    )


def _describe_ranks(answers: Answers, world_size: int) -> tuple[str, ...]:
    # The odd ones out are the interesting ones, so they are the last to be cut.
    shown = sorted(sorted(answers, key=lambda place: len(answers[place]))[:_MOST_PLACES], key=lambda p: answers[p][0])
    lines = [f"{name_ranks(answers[place])}: {place}" for place in shown]
    if others := [rank for place, ranks in answers.items() if place not in shown for rank in ranks]:
        lines.append(f"{name_ranks(others)}: in {len(answers) - len(shown)} other places")
    if silent := set(range(world_size)).difference(*answers.values()):
        lines.append(f"{name_ranks(silent)}: no answer (still making progress, outside the Trainer, or unreachable)")
    return tuple(lines)


def rank_raised(rank: int, summary: str, where: str) -> Finding:
    return Finding("rank-failed", f"rank {rank} failed first, with {summary}", where=where)


def rank_exited(rank: int, code: int) -> Finding:
    """``code`` is a process's exit code, or minus the number of the signal that ended it."""
    if code == 0:
        fix = "run the same Trainer calls and collectives on every rank."
        return Finding("rank-failed", f"rank {rank} reached its end while other ranks still needed it.", fix=fix)
    advice = {
        "SIGKILL": "this is usually the system's out-of-memory killer (see dmesg) or the job's memory limit.",
        "SIGBUS": "this is usually a full /dev/shm: raise the container's --shm-size, or lower num_workers.",
        "SIGSEGV": "run with PYTHONFAULTHANDLER=1 to see the line that crashed.",
        "SIGABRT": "read what the failing library printed above. After a CUDA error, run with CUDA_LAUNCH_BLOCKING=1.",
    }
    how = name_ending(code)
    return Finding("rank-failed", f"rank {rank} {how}.", fix=advice.get(how.split()[-1], "read its own output above."))


def ranks_vanished(ranks: Iterable[int], evidence: str) -> Finding:
    return Finding(
        "rank-failed",
        f"{name_ranks(ranks)} went away without reporting an error: killed, or ended before the others.",
        evidence=f"likely: {evidence}",
        fix="read that rank's own log, and the scheduler's and dmesg for an out-of-memory kill.",
    )
