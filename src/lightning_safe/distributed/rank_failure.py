"""When a rank raises: tells its own error from the echo of another's, and lets the other ranks know."""

import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.frames import unwound
from lightning_safe.distributed import echo, excepthook, flight_recorder, hang_findings, store_shutdown, timeouts
from lightning_safe.distributed.children import has_living_parent
from lightning_safe.distributed.store import Ending, digest
from lightning_safe.distributed.waiting import wait_until, within
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, LightningSafeError, LightningSafeWarning, summarise

Diagnose = Callable[[Exception], tuple[Failure, list[Finding]]]


def handle(run: BuiltinRun, error: Exception, diagnose: Diagnose) -> Exception:
    """Returns the error to raise: the rank's own with notes, or ours in place of a collective's."""
    if run.children is not None:
        run.children.handling = True
    ending = run.peers.interrupted if isinstance(error, LightningSafeError) or echo.is_from_torch(error) else None
    if ending is None and run.group is not None and echo.is_echo(error) and run.report.wants("rank-failed"):
        ending = within(3 * timeouts.NEWS, lambda: echo.why_a_peer_is_gone(run.peers, error))
    own_error = ending is None
    if ending is None:
        ending = _report_own_error(run, error, diagnose)
    else:
        code = run.peers.interrupted_at or flight_recorder.describe_code(unwound(error))
        error = LightningSafeError(*_with_warning(run, hang_findings.as_seen_by(run.rank, ending, code)))
    with suppress(LightningSafeError, LightningSafeWarning):  # A warning that the user has made an error.
        run.checks.emit("after_failure", error)
    _arrange_the_end(run, ending, error, own_error)
    return error


def _with_warning(run: BuiltinRun, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    has_aborted = run.group is not None and run.group.uses_nccl and run.group.aborted is not None
    return tuple(map(run.report.reword, hang_findings.after_nccl_abort(findings) if has_aborted else findings))


def _report_own_error(run: BuiltinRun, error: Exception, diagnose: Diagnose) -> Ending:
    if run.has_process_launcher:
        within(timeouts.POST, lambda: run.peers.count("began to fail"))
    failure, findings = diagnose(error)
    summary = "the finding below." if isinstance(error, LightningSafeError) else failure.summary
    raised = hang_findings.rank_raised(run.rank, summary, "" if findings else failure.where)
    own = Ending((raised, *findings), raised_on=run.rank)
    ending = run.peers.interrupted or within(timeouts.POST, lambda: run.peers.end(own)) or own
    run.report.annotate(error, _with_warning(run, tuple(findings) or ending.findings))
    return ending


def _arrange_the_end(run: BuiltinRun, ending: Ending, error: Exception, own_error: bool) -> None:
    # What all ranks find alike is no rank's own error.
    is_shared = isinstance(error, LightningSafeError) and any(error.findings[0].id == f.id for f in ending.findings)
    is_distinct = own_error and not is_shared and _is_first_with(run, error)
    if run.has_process_launcher:
        # The parent shows only the error of whichever worker exits first.
        if is_distinct and ending.raised_on != run.rank and sys.stderr is not None:
            print(f"Rank {run.rank} failed too:", *traceback.format_tb(error.__traceback__), sep="\n", file=sys.stderr)
            print(summarise(error), file=sys.stderr, flush=True)
        if ending.raised_on not in (None, run.rank) or not (own_error or ending.findings[0].id == "deadlock"):
            if own_error:
                within(timeouts.POST, lambda: run.peers.count("told its error"))
            time.sleep(timeouts.HOLD_BACK)
        elif own_error:
            within(timeouts.HOLD_BACK + timeouts.POST, lambda: _wait_for_other_errors(run))
        return
    external = run.children is None and not has_living_parent()
    if external:
        reports = ending.raised_on == run.rank or _is_first_on_node(run, ending)
    else:
        reports = run.children is not None or ending.finished == run.rank - run.local_rank or run.group is None
    plan = excepthook.ExitPlan(ending, reports, own_error and not is_shared, run.children, external, run.group)
    excepthook.if_uncaught(error, plan)


def _wait_for_other_errors(run: BuiltinRun) -> None:
    """Waits until the other ranks that are failing have told their errors.

    This rank's exit ends the job, and others may still be looking for the cause of errors of their own.
    """
    peers = run.peers
    peers.count("told its error")
    if not wait_until(lambda: peers.counted("told its error") >= peers.world_size, timeouts.FAIL_TOO):
        seconds = timeouts.HOLD_BACK - timeouts.FAIL_TOO
        wait_until(lambda: peers.counted("began to fail") <= peers.counted("told its error"), seconds)
    if run.rank == 0 and run.group is not None and peers.counted("began to fail") == 1:
        store_shutdown.announce_exit(run.group, peers)


def _is_first_with(run: BuiltinRun, error: Exception) -> bool:
    """Posts each distinct error once, for the rank that reports."""
    return bool(within(timeouts.POST, lambda: run.peers.post_error(summarise(error))))


def _is_first_on_node(run: BuiltinRun, ending: Ending) -> bool:
    """Returns true on one rank of each node. Each node has a log of its own, which should have the cause once."""
    first = run.rank - run.local_rank
    if ending.raised_on in range(first, first + run.ranks_per_node):
        return False
    topic = f"reporter/{first}/{digest(str(ending))}"
    return within(timeouts.POST, lambda: run.peers.claim_for_good(topic)) is not False
