"""Describes where a NaN or an infinity began, and finds the causes that show without a replay."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_safe.batches import fields
from lightning_safe.core import graphs, torch_internals
from lightning_safe.core.samples import Samples
from lightning_safe.core.tensors import are_finite, is_plain
from lightning_safe.findings import Finding, listed

_GENERAL_FIX = "Trainer(detect_anomaly=True) names the operation. A lower learning rate often helps."
_GROWTH = 1e3
_LARGE_LOSS = 1e4
_LONGEST_SPIKE = 16


class OriginKind(enum.IntEnum):
    """What a value that is not finite came from. Where two meet in an operation, the earlier one here is blamed."""

    WEIGHT = enum.auto()
    OPERATION = enum.auto()
    GRADIENT = enum.auto()
    OUTSIDE = enum.auto()
    DATA = enum.auto()
    CONSTANT = enum.auto()
    UPDATE = enum.auto()


@dataclass(frozen=True)
class Origin:
    """Where a value that is not finite began.

    Attributes:
        place: The user's line and the layer.
        misleads: The loss is not finite but its gradients are, and not because a term had nothing to average.
        is_empty_term: It may be a term that had nothing to average.
        rows: In the data, the first rows that hold one, out of ``row_count``.
        doubt: Why this is only likely.
    """

    kind: OriginKind
    text: str
    place: str = ""
    fix: str = ""
    misleads: bool = False
    is_empty_term: bool = False
    rows: tuple[int, ...] = ()
    row_count: int = 0
    doubt: str = ""


def in_data(path: str, field: Tensor) -> Origin:
    """Describes the values of a batch's field that are not finite, with their rows."""
    field = torch.atleast_1d(field.detach()) if field.dim() == 0 else field.detach()
    bad = ~field.isfinite()
    first = [int(index) for index in torch.unravel_index(bad.flatten().byte().argmax(), field.shape)]
    rows = bad.reshape(len(field), -1).any(dim=1).nonzero().flatten().tolist()
    where = f"in row{'s' * (len(rows) > 1)} {listed(list(map(str, rows)), most=4)}, first at {first}"
    changed = torch_internals.was_changed_in_place(field)
    return Origin(
        OriginKind.DATA,
        f"{path} holds {field[tuple(first)].item()} {where}",
        fix="clean or drop such samples, or replace their values in the dataset, as with torch.nan_to_num.",
        rows=tuple(rows[:4]),
        row_count=len(field),
        doubt="that field has been changed in place, so the step itself may have put it there" if changed else "",
    )


def in_batch(batch: object) -> Origin | None:
    """Describes the batch's first field that is not finite, if it has one."""
    floats = [(path, field) for path, field in fields(batch) if is_plain(field)]
    finite = are_finite(field for _, field in floats)
    return next((in_data(*pair) for pair, is_finite in zip(floats, finite, strict=True) if not is_finite), None)


def has_log_of_negative(loss: Tensor) -> bool:
    """Tells whether the loss's graph takes the logarithm of a negative number.

    That gives a NaN whose gradient is finite, so the weights never show it.
    """
    logs = (node for node in graphs.nodes(loss.grad_fn) if graphs.operation(node) in ("Log", "Log2", "Log10"))
    return any(
        bool((given < 0).any()) for node in logs for given in torch_internals.saved_tensors(node) if is_plain(given)
    )


def in_optimizer(optimizers: Iterable[Optimizer]) -> Origin | None:
    """Finds an optimizer whose ``eps`` rounds to 0 in its float16 weights.

    Its update then divides by a squared gradient that has underflowed.
    """
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            eps = group.get("eps")
            halves = any(weight.dtype == torch.float16 and weight.requires_grad for weight in group["params"])
            if halves and isinstance(eps, float) and not torch.tensor(eps, dtype=torch.float16, device="cpu"):
                text = f"{type(optimizer).__name__}'s eps={eps:g} is 0 in float16, so its update divides by 0"
                fix = 'use precision="16-mixed" or "bf16-true", or pass eps=1e-4.'
                return Origin(
                    OriginKind.UPDATE,
                    text,
                    fix=fix,
                    doubt="the weights are float16, and the update made them non-finite",
                )
    return None


def describe(
    opening: str,
    origin: Origin | str,
    *,
    where: str,
    samples: Samples | None,
    growth: str,
    spoilt: list[str],
    has_replicas: bool,
    is_exact: bool,
) -> Finding:
    """Builds the finding for a NaN or an infinity.

    ``origin`` may say why none is known. ``is_exact`` says that the replay drew the step's own random numbers.
    """
    if isinstance(origin, str):
        origin = Origin(OriginKind.WEIGHT, "", doubt=f"the step could not be replayed: {origin}")
    text, fix, doubt, details = origin.text, origin.fix or _GENERAL_FIX, origin.doubt, []
    if origin.rows and samples is not None:
        text += f", which is {samples.of_rows(origin.rows, origin.row_count)}"
    if growth and origin.kind is not OriginKind.DATA:
        details.append(f"Training has diverged: {growth}.")
        fix = "lower the learning rate, warm it up, or set gradient_clip_val."
        if origin.kind is OriginKind.WEIGHT:
            text, doubt = "the weights have grown without bound", "the loss grew before it"
    if spoilt:
        spread = " Averaged gradients carry that to every rank." * has_replicas
        details.append(f"The weights are not finite ({listed(spoilt, most=2)}): go back to a checkpoint.{spread}")
    else:
        details.append("The weights are still finite.")
    if doubt:
        evidence = f"{'likely: ' * bool(text)}{doubt}."
    elif is_exact or origin.kind is OriginKind.DATA:
        evidence = "confirmed by running this step again, with the same weights."
    else:
        evidence = "likely: the same weights and batch give it on the CPU, with other random numbers."
    message = f"{opening}: {text}." if text else f"{opening}."
    where = "; ".join(filter(None, [origin.place, where]))
    return Finding("non-finite-loss", message, where, evidence, fix, tuple(details))


class LossHistory:
    """Keeps the first and the last loss, which is enough to tell a run that has diverged."""

    def __init__(self) -> None:
        self._first: tuple[int, float] | None = None
        self.last: tuple[int, float] | None = None
        self._ceiling, self._above = math.inf, 0

    def add(self, step: int, value: float) -> bool:
        """Returns whether the loss has now been far above its first value for too long to be a spike."""
        self.last = step, value
        if self._first is None or not self._first[1]:
            self._first, self._ceiling = self.last, max(_LARGE_LOSS, _GROWTH * abs(value))
        self._above = self._above + 1 if value > self._ceiling else 0
        return self._above > 0 and self._above % _LONGEST_SPIKE == 0

    def growth(self, optimizers: Iterable[Optimizer]) -> str:
        """Says how much the loss has grown, if the run has diverged; otherwise returns ""."""
        if self._first is None or self.last is None:
            return ""
        (start, small), (end, large) = self._first, self.last
        if abs(large) < max(_LARGE_LOSS, _GROWTH * abs(small)):
            return ""
        rates = {float(group["lr"]) for one in optimizers for group in one.param_groups if group.get("lr") is not None}
        rate = f", with a learning rate of {listed([f'{rate:g}' for rate in sorted(rates)], most=3)}" if rates else ""
        return f"the loss grew from {small:.3g} at step {start} to {large:.3g} at step {end}{rate}"
