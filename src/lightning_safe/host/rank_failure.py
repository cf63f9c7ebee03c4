"""When a rank raises: tells its own error from the echo of another's, and lets the other ranks know."""

import dis
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from lightning_safe.diagnosis import signatures
from lightning_safe.diagnosis.failure import Failure
from lightning_safe.distributed import excepthook, flight_recorder, hang_findings
from lightning_safe.distributed.children import has_living_parent
from lightning_safe.distributed.store import Ending, Peers, digest
from lightning_safe.distributed.watchdog import STORE_LOST
from lightning_safe.findings import Finding, LightningSafeError, summarise
from lightning_safe.frames import unwound
from lightning_safe.host import internals
from lightning_safe.host.run import TrainerRun

Diagnose = Callable[[Exception], tuple[Failure, list[Finding]]]
_WAIT_FOR_NEWS = 2.0


def handle(run: TrainerRun, error: Exception, diagnose: Diagnose) -> Exception:
    """Returns the error to raise: the rank's own with notes, or ours in place of a collective's."""
    if run.children is not None:
        run.children.handling = True
    ending = run.peers.interrupted if isinstance(error, LightningSafeError) or _is_from_torch(error) else None
    if ending is None and run.group is not None and _is_echo(error) and run.report.wants("rank-failed"):
        ending = _why_a_peer_is_gone(run.peers, error)
    own_error = ending is None
    if ending is None:
        ending = _report_own_error(run, error, diagnose)
    else:
        error = LightningSafeError(*_with_own_place(run, ending, error))
    _arrange_the_end(run, ending, error, own_error)
    return error


def _is_from_torch(error: Exception) -> bool:
    """Whether torch's compiled code raised it, other than in a call on a store of the user's own."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    if traceback is None or not isinstance(error, RuntimeError):
        return False
    if str(traceback.tb_frame.f_globals.get("__name__")).startswith("torch.distributed."):
        return True
    is_statement = traceback.tb_frame.f_code.co_code[traceback.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return not is_statement and type(error).__name__ in ("RuntimeError", "DistBackendError")


def _is_echo(error: Exception) -> bool:
    roles = {signature.role for signature in signatures.recognise(signatures.text_of(error))}
    return _is_from_torch(error) and roles == {signatures.Role.ECHO} and "rank-failed" in signatures.suspects(error)


def _why_a_peer_is_gone(peers: Peers, error: BaseException) -> Ending | None:
    """If nobody gives a reason, the ranks that are left work out who is missing. If none is, the error stands."""
    try:
        peers.add_to(f"alive/{peers.run}", str(peers.rank))
        if not peers.wait(peers.ending, _WAIT_FOR_NEWS) and not peers.claim("vanished"):
            peers.wait(peers.ending, _WAIT_FOR_NEWS)
        if ending := peers.ending():
            return ending
        missing = set(range(peers.world_size)) - set(map(int, peers.items_of(f"alive/{peers.run}")))
        evidence = f"rank {peers.rank} got {summarise(error, limit=160)}"
        return peers.end(Ending((hang_findings.ranks_vanished(missing, evidence),))) if missing else None
    except RuntimeError:
        return STORE_LOST


def _with_own_place(run: TrainerRun, ending: Ending, error: Exception) -> tuple[Finding, ...]:
    """When a rank has simply finished, the mistake is in what this one was waiting for."""
    if ending.finished is None:
        return ending.findings
    waited = f"rank {run.rank} was waiting {flight_recorder.describe_code(unwound(error))}"
    return (replace(ending.findings[0], where=waited), *ending.findings[1:])


def _report_own_error(run: TrainerRun, error: Exception, diagnose: Diagnose) -> Ending:
    failure, findings = diagnose(error)
    summary = "the finding below." if isinstance(error, LightningSafeError) else summarise(error)
    raised = hang_findings.rank_raised(run.rank, summary, "" if findings else failure.where)
    ending = Ending((raised, *findings), raised_on=run.rank)
    with suppress(RuntimeError):
        ending = run.peers.end(ending)
    run.report.annotate(error, findings or ending.findings)
    return ending


def _arrange_the_end(run: TrainerRun, ending: Ending, error: Exception, own_error: bool) -> None:
    if internals.has_process_launcher(run.trainer):
        # The parent shows the error of whichever worker exits first.
        if not own_error and ending.findings[0].id != "deadlock":
            time.sleep(excepthook.HOLD_BACK_SECONDS)
        return
    external = run.children is None and not has_living_parent()
    if external:
        reports = ending.raised_on == run.rank or _is_first_on_node(run, ending)
    else:
        reports = run.children is not None or ending.finished == run.rank - run.trainer.local_rank or run.group is None
    if isinstance(error, LightningSafeError):  # What all ranks find alike is no rank's own error.
        own_error &= error.findings[0].id not in [finding.id for finding in ending.findings]
    excepthook.if_uncaught(error, excepthook.Role(reports, own_error, run.children, external, run.group))


def _is_first_on_node(run: TrainerRun, ending: Ending) -> bool:
    """Each node has a log of its own, which should have the cause once."""
    trainer = run.trainer
    if ending.raised_on is not None and ending.raised_on // trainer.num_devices == trainer.node_rank:
        return False
    try:
        return run.peers.claim_for_good(f"reporter/{trainer.node_rank}/{digest(str(ending))}")
    except RuntimeError:
        return True
