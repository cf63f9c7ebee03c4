"""Looks for a NaN in a batch that is too large to replay whole, a few rows at a time."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lightning_safe.batches import fields, map_tensors
from lightning_safe.replay.step import Replay
from lightning_safe.training.nan.origin import Origin, OriginKind

SECONDS = 90.0
# BatchNorm and a standard deviation need two rows.
MOST_PARTS, FEWEST_ROWS = 32, 2
# A fault that so many parts show, and none lacks, is taken to be in all of them.
ENOUGH_PARTS = 3


def search(origin_in: Callable[[Replay, bool], Origin | str], is_gradient: bool, replay: Replay) -> Origin | str:
    """Returns the origin that some rows show, or says why there is none.

    A few rows can fail only because they are few, as when a mean over one class finds none of it. So rows that fail
    are run again together with rows that do not. Gradients take most of the time, so unless only they were bad they
    are computed for the first parts alone.
    """
    if len(parts := _parts(replay.batch)) < 2:
        return "it is too large for that, and its batch cannot be split into rows"
    count, weights = sum(map(len, parts)), [weight for weight in replay.model.parameters() if weight.requires_grad]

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
