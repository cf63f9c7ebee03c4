"""Finds where the NaN of a step began, with as much of that step as is left."""

import functools
from collections.abc import Callable
from dataclasses import replace

from lightning_safe.core.facts import BuiltinRun
from lightning_safe.replay.step import SECONDS, RecordedStep, Replay
from lightning_safe.training.nan import origin as non_finite
from lightning_safe.training.nan.origin import Origin, OriginKind

_LATE = "this was known only a step late, and shows with stand-in weights"


def find(run: BuiltinRun, step: RecordedStep | None, is_gradient: bool, is_spoilt: bool) -> Origin | str:
    """Returns the origin, or says why the step cannot be replayed. ``is_gradient`` means that its loss was finite."""
    if is_spoilt and (origin := non_finite.in_optimizer(run.optimizers())):
        return origin
    if run.layout == "sharded":
        return "the weights are sharded"
    found = "its batch is no longer there" if step is None else _replay(run, step, is_gradient, is_spoilt)
    if isinstance(found, Origin) and not is_spoilt:
        return found
    in_data = non_finite.in_batch(step.args[0]) if step and not is_gradient and run.device.type != "xla" else None
    if isinstance(found, Origin) and found.kind is not OriginKind.WEIGHT:
        # The data is the run's own, and the stand-ins may be all that is wrong with the operation.
        also = (
            f"{in_data.text}, which may be the cause instead" if in_data and found.kind is not OriginKind.DATA else ""
        )
        return replace(found, doubt="; ".join(filter(None, [_LATE, found.doubt, also])))
    if in_data:
        return replace(in_data, doubt=f"the replay was inconclusive: {found}")
    if not is_spoilt:
        return found
    if run.device.type == "cuda" and not is_gradient:
        doubt = f"the loss was read after the update, and a replay with stand-in weights was inconclusive: {found}"
        fix = 'pass stop_on="non-finite-loss". Each step then waits for its loss, and is replayed with its own weights.'
        return Origin(OriginKind.WEIGHT, "", fix=fix, doubt=doubt)
    if step is None and not is_gradient:
        return found
    text = "an earlier step made the weights non-finite, through its gradient, its update or a hook"
    return Origin(OriginKind.WEIGHT, text, doubt="the steps that were looked at do not show which")


def _replay(run: BuiltinRun, step: RecordedStep, is_gradient: bool, is_spoilt: bool) -> Origin | str:
    """Replays the whole batch, or a few rows at a time if that reaches a limit."""
    # Imported only after a NaN, and before the fork.
    from lightning_safe.replay.engine import OverLimit
    from lightning_safe.training.nan import rows, trace

    def attempt(analyse: Callable[[Replay], Origin | str], seconds: float) -> Origin | str:
        found: Origin | str = run.replay(
            step, functools.partial(trace.with_fresh_weights, analyse) if is_spoilt else analyse, seconds
        )
        return found

    found = attempt(trace.origin_of_loss, SECONDS)
    if isinstance(found, OverLimit):
        return attempt(functools.partial(rows.search, trace.origin_of_loss, is_gradient), rows.SECONDS)
    return found
