"""Turns what the ranks report into findings, with no side effect."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lightning_safe.distributed.flight_recorder import Collective, Whereabouts
from lightning_safe.distributed.store import Ending
from lightning_safe.findings import Finding, name_ending, name_ranks, one_line

Answers = Mapping[Whereabouts, Sequence[int]]

_MOST_PLACES = 12
_METRIC_CODE = ("for the metric", "in self.log", "in the end-of-epoch reduction")
_SAME_CALLS = "run the same Trainer calls and collectives on every rank; save_checkpoint is one."
NCCL_ABORTED = (
    "NCCL was aborted to end the wait, so the weights in memory may hold an unreduced step. "
    "No checkpoint is written from them: resume from the last one."
)
_PEER_ENDED = Finding("rank-failed", "another rank ended while this one still needed it.", fix=_SAME_CALLS)
_STORE_CLOSED = Finding(
    "rank-failed",
    "rank 0 went away without reporting an error.",
    evidence="likely: the job's store, on its node, has closed.",
    fix="read rank 0's own log. If it shows no error, look for a kill in the scheduler's log and in dmesg.",
)
PEER_ENDED, STORE_CLOSED = Ending((_PEER_ENDED,), finished=-1), Ending((_STORE_CLOSED,), finished=0)


def deadlock(answers: Answers, world_size: int, disputed: Collective) -> Finding | None:
    """Returns the finding for ranks that made different calls under one number, if any still waits in that group."""
    if not any(place.waiting and place.waiting.group == disputed.group for place in answers):
        return None
    if any(place.signal for place in answers):
        return _signal_out_of_step(answers, world_size)
    if advice := _unequal_evaluation(answers):
        fix = advice
    elif any(words in place.code for place in answers for words in _METRIC_CODE):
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


def _signal_out_of_step(answers: Answers, world_size: int) -> Finding:
    """Returns the finding for a deadlock that a signal caused. The user's lines are not at fault, so none is shown."""
    name = next(place.signal for place in answers if place.signal)
    ranks = [rank for place, members in answers.items() if place.signal for rank in members]
    return Finding(
        "signal-out-of-step",
        f"{name} reached {name_ranks(ranks)} of {world_size} while the ranks were at different points of a step.",
        evidence="confirmed: the signal's handler started a collective that the other ranks did not match.",
        fix="your training code is not the cause. Resume from the last checkpoint.",
    )


def _unequal_evaluation(answers: Answers) -> str:
    for longer in (place for place in answers if place.evaluation):
        for shorter in (place for place in answers if not place.evaluation and 0 < place.batches < longer.batches):
            return (
                f"{name_ranks(answers[shorter])} ended {longer.evaluation} after {shorter.batches} batch(es), and "
                f"{name_ranks(answers[longer])} had more. Give every rank as many, or move the collective out of the "
                "step, to the end of the epoch."
            )
    return ""


def stall_without_store(place: Whereabouts, rank: int, seconds: float) -> Finding:
    return Finding(
        "stall",
        f"no progress for {seconds:g} s, and the job's store, on rank 0's node, does not answer. The job goes on.",
        details=(f"rank {rank}: {place}",),
        fix="see whether rank 0 is suspended, swapping or holding the interpreter's lock, or its node is cut off.",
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
    places: dict[str, list[int]] = {}
    for place, ranks in answers.items():
        places.setdefault(str(place), []).extend(ranks)
    # The odd ones out are the interesting ones, so they are the last to be cut.
    shown = sorted(sorted(places, key=lambda text: len(places[text]))[:_MOST_PLACES], key=lambda text: places[text][0])
    lines = [f"{name_ranks(places[text])}: {text}" for text in shown]
    if others := [rank for text, ranks in places.items() if text not in shown for rank in ranks]:
        lines.append(f"{name_ranks(others)}: in {len(places) - len(shown)} other places")
    if silent := set(range(world_size)).difference(*answers.values()):
        lines.append(f"{name_ranks(silent)}: no answer (still making progress, outside the Trainer, or unreachable)")
    return tuple(lines)


def rank_raised(rank: int, summary: str, where: str) -> Finding:
    return Finding("rank-failed", f"rank {rank} failed first, with {summary}", where=where)


def other_errors(errors: Mapping[int, str]) -> str:
    """Returns lines that continue a finding, one for each other rank that failed."""
    lines = [f"  rank {rank} failed too, with {one_line(summary)}" for rank, summary in sorted(errors.items())]
    more = [f"  and {len(lines) - _MOST_PLACES} more, each in its own way"] if len(lines) > _MOST_PLACES else []
    return "\n".join([*lines[:_MOST_PLACES], *more])


def as_seen_by(rank: int, ending: Ending, code: str) -> tuple[Finding, ...]:
    """Returns an ending's findings as this rank should print them.

    When a rank has simply finished, the mistake is in what this one was waiting for.
    """
    if ending.finished is None:
        return ending.findings
    return (replace(ending.findings[0], where=f"rank {rank} was waiting {code}"), *ending.findings[1:])


def after_nccl_abort(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Adds the warning that the weights in memory may be half updated."""
    return (replace(findings[0], details=(*findings[0].details, NCCL_ABORTED)), *findings[1:])


def collective_failed(rank: int, place: str, timed_out: bool) -> Finding:
    return Finding(
        "collective-failed",
        f"a collective on rank {rank} {'outlasted its timeout' if timed_out else 'failed inside NCCL'}.",
        where=place,
        evidence="confirmed by torch's watchdog, whose log is above.",
        fix="look at the ranks that did not join it. If the wait is expected, pass a longer timeout= to the strategy."
        if timed_out
        else "read the other ranks' logs for one that died; otherwise run with NCCL_DEBUG=WARN to find the link.",
    )


def rank_exited(rank: int, code: int) -> Finding:
    """Says how a rank ended. ``code`` is a process's exit code, or minus the number of the signal that ended it."""
    if code == 0:
        return Finding(
            "rank-failed", f"rank {rank} reached its end while other ranks still needed it.", fix=_SAME_CALLS
        )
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
