"""Finds where the NaN of a step began, with as much of that step as is left; in a large batch, a few rows at a time."""

import functools
import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lightning_safe.batches import fields, map_tensors
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.replay.step import SECONDS, RecordedStep, Replay
from lightning_safe.training.nan import origin as non_finite
from lightning_safe.training.nan.origin import Origin, OriginKind

_LATE = "this was known only a step late, and shows with stand-in weights"
ROW_SECONDS = 90.0
# BatchNorm and a standard deviation need two rows.
MOST_PARTS, FEWEST_ROWS = 32, 2
# A fault that so many parts show, and none lacks, is taken to be in all of them.
ENOUGH_PARTS = 3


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
    from lightning_safe.training.nan import trace

    def attempt(analyse: Callable[[Replay], Origin | str], seconds: float) -> Origin | str:
        found: Origin | str = run.replay(
            step, functools.partial(trace.with_fresh_weights, analyse) if is_spoilt else analyse, seconds
        )
        return found

    found = attempt(trace.origin_of_loss, SECONDS)
    if isinstance(found, OverLimit):
        return attempt(functools.partial(in_rows, trace.origin_of_loss, is_gradient), ROW_SECONDS)
    return found


def in_rows(origin_in: Callable[[Replay, bool], Origin | str], is_gradient: bool, replay: Replay) -> Origin | str:
    """Returns the origin that some rows show, or says why there is none.

    A few rows can fail only because they are few, as when a mean over one class finds none of it. So rows that fail
    are run again together with rows that do not. Gradients take most of the time, so unless only they were bad they
    are computed for the first parts alone.
    """
    if len(parts := _parts(replay.batch)) < 2:
        return "it is too large for that, and its batch cannot be split into rows"
    count, weights = (
        sum(map(len, parts)),
        [weight for weight in torch.nn.Module.parameters(replay.model) if weight.requires_grad],
    )

    def attempt(rows: Tensor, with_gradients: bool) -> Origin | str:
        gc.collect()
        for weight in weights:
            weight.requires_grad_(with_gradients)
        few = map_tensors(replay.batch, lambda field: field[rows] if field.shape[:1] == (count,) else field)
        origin = origin_in(replay._replace(batch=few, whole=replay.batch), with_gradients)
        if isinstance(origin, str) or origin.kind is OriginKind.DATA:
            return origin
        doubt = f"the batch is too large to run again whole, and {len(rows)} of its {count} rows give this"
        return replace(origin, doubt=origin.doubt or doubt)

    healthy: Tensor | None = None
    failing: list[tuple[Tensor, Origin]] = []
    for number, rows in enumerate(parts):
        origin = attempt(rows, is_gradient or number < ENOUGH_PARTS)
        if isinstance(origin, str):
            healthy = rows if healthy is None else healthy
        elif origin.kind is OriginKind.DATA:
            return origin
        else:
            failing.append((rows, origin))
        while healthy is not None and failing:
            rows, origin = failing.pop(0)
            again = attempt(torch.cat([rows, healthy]), is_gradient or number < ENOUGH_PARTS)
            if isinstance(again, Origin):
                return again
        if sum(not origin.is_empty_term for _, origin in failing) >= ENOUGH_PARTS:
            break
    origins = sorted((origin for _, origin in failing), key=lambda origin: origin.is_empty_term)
    return origins[0] if origins else f"it is too large to run whole, and its rows are finite in {len(parts)} parts"


def _parts(batch: object) -> list[Tensor]:
    """Splits the rows' indices into parts. Rows that stand out in some field, such as a black image, come first."""
    dense = [field for _, field in fields(batch) if isinstance(field, Tensor) and field.layout == torch.strided]
    tables = [field.detach() for field in dense if field.dim() and field.numel() and not field.is_complex()]
    count = max(lengths := Counter(map(len, tables)), key=lengths.__getitem__, default=0)
    if count < 2 * FEWEST_ROWS:
        return []
    flat = [field.reshape(count, -1) for field in tables if len(field) == count]
    figures = torch.stack([f.double() for rows in flat for f in (rows.amin(1), rows.amax(1), rows.float().mean(1))])
    finite = figures.nan_to_num(0, 0, 0)
    distances = ((finite - finite.mean(1, keepdim=True)).abs() / finite.std(1, keepdim=True)).nan_to_num(0)
    order = distances.where(figures.isfinite(), torch.inf).amax(0).argsort(descending=True, stable=True)
    return list(order.tensor_split(min(MOST_PARTS, count // FEWEST_ROWS)))
