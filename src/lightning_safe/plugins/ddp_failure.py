"""When a rank raises: tells its own error from the echo of another's, and lets the other ranks know."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from lightning_safe.diagnosis import signatures
from lightning_safe.diagnosis.scene import Scene
from lightning_safe.distributed import last_words, parameters, places, startup, verdicts
from lightning_safe.distributed.board import Ending, digest
from lightning_safe.distributed.children import has_living_parent
from lightning_safe.distributed.monitor import RankMonitor
from lightning_safe.findings import Finding, LightningSafeError, summarise
from lightning_safe.frames import unwound
from lightning_safe.plugins.launchers import SafeProcessLauncher
from lightning_safe.plugins.run import Run


def explain(run: Run, monitor: RankMonitor | None, error: Exception) -> Exception:
    if children := getattr(run.strategy.launcher, "children", None):
        children.handling = True
    ending = None
    if monitor is not None:
        monitor.watchdog.stop()
        ending = monitor.watchdog.ending
        if ending is None and _is_echo(error) and run.reporter.wants("rank-failed"):
            ending = monitor.why_a_peer_is_gone(error)
    own_error = ending is None
    if ending is None:
        ending = _report_own_error(run, monitor, error)
    else:
        error = LightningSafeError(*_with_own_place(run, ending, error))
    _arrange_the_end(run, monitor, ending, error, own_error)
    return error


def _is_echo(error: Exception) -> bool:
    roles = {signature.role for signature in signatures.recognise(signatures.text_of(error))}
    return roles == {signatures.Role.ECHO} and "rank-failed" in signatures.suspects(error)


def _with_own_place(run: Run, ending: Ending, error: Exception) -> tuple[Finding, ...]:
    """When a rank has simply finished, the mistake is in what this one was waiting for."""
    if ending.finished is None:
        return ending.findings
    waited = f"rank {run.trainer.global_rank} was waiting {places.describe_code(unwound(error))}"
    return (replace(ending.findings[0], where=waited), *ending.findings[1:])


def _report_own_error(run: Run, monitor: RankMonitor | None, error: Exception) -> Ending:
    scene, findings = run.diagnose(error)
    findings = findings or run.reporter.wanted(_causes_across_ranks(run, monitor, scene))
    rank = run.trainer.global_rank
    summary = "the finding below." if isinstance(error, LightningSafeError) else summarise(error)
    ending = Ending((verdicts.rank_raised(rank, summary, "" if findings else scene.where), *findings), raised_on=rank)
    if monitor is not None:
        with suppress(RuntimeError):
            ending = monitor.board.end(ending)
    run.reporter.annotate(error, findings or ending.findings)
    return ending


def _causes_across_ranks(run: Run, monitor: RankMonitor | None, scene: Scene) -> Iterator[Finding]:
    if "port-in-use" in scene.suspects:
        yield from startup.port_in_use(run.strategy.cluster_environment.main_port)
    if "unused-parameters" in scene.suspects and (finding := parameters.unused_parameters(scene.model, scene.error)):
        yield replace(finding, where=scene.position)
    if "metric-on-rank-zero" in scene.suspects and monitor is not None:
        quoted = re.search(r"metric `?(.+?)`? which is not available|monitor='(.+?)'", str(scene.error))
        if quoted and (name := quoted[1] or quoted[2]) in monitor.metrics_of_first_rank():
            yield Finding(
                "metric-on-rank-zero",
                f"{name!r} is monitored on every rank, but rank {monitor.board.rank} has not logged it and rank 0 has.",
                where=scene.position,
                evidence="confirmed by asking rank 0.",
                fix=f"log it on every rank: self.log({name!r}, value, sync_dist=True), outside `if is_global_zero`.",
            )


def _arrange_the_end(run: Run, monitor: RankMonitor | None, ending: Ending, error: Exception, own_error: bool) -> None:
    launcher = run.strategy.launcher
    if isinstance(launcher, SafeProcessLauncher):
        # The parent shows the error of whichever worker exits first.
        if not own_error and ending.findings[0].id != "deadlock":
            time.sleep(last_words.HOLD_BACK_SECONDS)
        return
    children = getattr(launcher, "children", None)
    external = children is None and not has_living_parent()
    if external:
        speaks = ending.raised_on == run.trainer.global_rank or _is_first_on_node(run, monitor, ending)
    else:
        parent = run.trainer.global_rank - run.trainer.local_rank
        speaks = children is not None or ending.finished == parent or monitor is None
    if isinstance(error, LightningSafeError):  # What all ranks find alike is no rank's own error.
        own_error &= error.findings[0].id not in [finding.id for finding in ending.findings]
    last_words.if_uncaught(
        error, last_words.Part(speaks, own_error, children, external, monitor.session if monitor else None)
    )


def _is_first_on_node(run: Run, monitor: RankMonitor | None, ending: Ending) -> bool:
    """Each node has a log of its own, which should have the cause once."""
    if ending.raised_on is not None and ending.raised_on // run.trainer.num_devices == run.trainer.node_rank:
        return False
    try:
        return monitor is None or monitor.board.claim_for_good(f"speaker/{run.trainer.node_rank}/{digest(str(ending))}")
    except RuntimeError:
        return True
