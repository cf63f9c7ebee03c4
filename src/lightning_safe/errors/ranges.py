"""Explains labels, tokens, positions and probabilities that are out of range. The CPU raises; a GPU only asserts."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lightning_safe.batches import fields
from lightning_safe.errors import rereading
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding

_POSITION_TABLE = re.compile(r"(^|[._])(pos|position|positional|positions|wpe)($|[._])", re.IGNORECASE)


@dataclass(frozen=True)
class BadValue:
    """A value that a call cannot take: what it is, the tensor that holds it, and the size that it must stay under."""

    what: str
    tensor: Tensor
    value: float
    bound: int


def _readable(tensor: object) -> bool:
    return type(tensor) is Tensor and tensor.device.type == "cpu"


def _bad_index(what: str, indices: Any, bound: int, allowed: int | None = None) -> BadValue | None:
    if not _readable(indices) or indices.is_floating_point():
        return None
    outside = [index for index in indices[(indices < 0) | (indices >= bound)].unique().tolist() if index != allowed]
    return BadValue(what, indices, max(outside, key=abs), bound) if outside else None


def _label(call: Mapping[str, Any]) -> BadValue | None:
    scores = call["input"]
    return _bad_index("label", call["target"], scores.shape[min(1, scores.dim() - 1)], call["ignore_index"])


def _token(call: Mapping[str, Any]) -> BadValue | None:
    return _bad_index("token", call["input"], call["weight"].shape[0])


def _probability(call: Mapping[str, Any]) -> BadValue | None:
    for what in ("target", "input"):
        if _readable(values := call[what]) and (outside := values[~((values >= 0) & (values <= 1))]).numel():
            return BadValue(what, values, outside[0].item(), 1)
    return None


# By the name of the function in torch.nn.functional, given its arguments.
CHECKS: dict[str, Callable[[Mapping[str, Any]], BadValue | None]] = {
    "cross_entropy": _label,
    "nll_loss": _label,
    "embedding": _token,
    "embedding_bag": _token,
    "binary_cross_entropy": _probability,
}


def is_about_a_range(failure: Failure) -> bool:
    return any(suspect.endswith("-out-of-range") for suspect in failure.suspects)


def out_of_range(failure: Failure) -> Finding | None:
    """Names the value that the failing call could not take."""
    if not is_about_a_range(failure):
        return None
    for line in failure.lines:
        in_checked_call = line.function in CHECKS and line.module == "torch.nn.functional"
        if in_checked_call and (bad := CHECKS[line.function](line.frame.f_locals)):
            return replace(_describe(bad, failure), details=_samples_holding(bad, failure))
    return None


def sequence_too_long(failure: Failure) -> Finding | None:
    """Explains an input that is longer than the model's table of positions.

    Transformers fail on it just before that table, in a buffer of the table's length.
    """
    if "position-out-of-range" not in failure.suspects or not failure.layers:
        return None
    path, layer, line = failure.layers[0]
    lengths = [value.shape[1] for value in line.frame.f_locals.values() if _is_token_matrix(value)]
    for name, table in layer.named_children():
        if isinstance(table, nn.Embedding) and _POSITION_TABLE.search(name) and lengths:
            bad = _bad_index("position", line.frame.f_locals.get("position_ids"), table.num_embeddings)
            last = bad.value if bad else max(lengths) - 1
            if last >= table.num_embeddings:
                return _position_finding(int(last), table.num_embeddings, f"{path}.{name}", max(lengths), failure)
    return None


def _is_token_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and not value.is_floating_point()


def _describe(bad: BadValue, failure: Failure) -> Finding:
    value, bound, layer = bad.value, bad.bound, failure.layer or "the embedding"
    if bad.what == "token" and _POSITION_TABLE.search(layer):
        return _position_finding(int(value), bound, layer, bad.tensor.shape[-1], failure)
    field = None if bad.what == "input" else _field_holding(bad, failure)
    holder = field or "a tensor made in the step"
    if bad.what == "label":
        start = f'give the last layer one output per class, or pass ignore_index={value} if {value} means "no label".'
        return Finding(
            "label-out-of-range",
            f"{holder} holds the label {value}, but the model scores {bound} classes (0 to {bound - 1}).",
            fix=f"{start} If the labels count from 1, subtract 1." if value == bound else start,
        )
    if bad.what == "token":
        return Finding(
            "token-out-of-range",
            f"{holder} holds the token {value}, but {layer} has {bound} rows (0 to {bound - 1}).",
            fix="give the embedding one row per token; after adding tokens to a Hugging Face tokenizer, call "
            "model.resize_token_embeddings(len(tokenizer)).",
        )
    is_input = bad.what == "input"
    return Finding(
        "probability-out-of-range",
        f"binary cross-entropy needs probabilities in [0, 1], but its {bad.what} ({holder}) holds {value:.4g}.",
        fix="pass the raw scores to BCEWithLogitsLoss, or apply a sigmoid; if it is nan, lower the learning rate."
        if is_input
        else "scale the targets to [0, 1]: divide pixels by 255 and do not normalise them; map the label -1 to 0.",
    )


def _samples_holding(bad: BadValue, failure: Failure) -> tuple[str, ...]:
    """Names the samples that hold the bad value, as a finding's details."""
    is_from_data = bad.what != "input" and not (bad.what == "token" and _POSITION_TABLE.search(failure.layer))
    samples, path = failure.samples, _field_holding(bad, failure) if is_from_data else None
    if samples is None or path is None:
        return ()

    def rows_holding(batch: object) -> tuple[list[int], int]:
        field = dict(fields(batch)).get(path)
        if not isinstance(field, Tensor) or not _readable(field) or not field.dim():
            return [], 0
        holds = field.isnan() if math.isnan(bad.value) else field == bad.value
        return holds.reshape(len(field), -1).any(1).nonzero().flatten().tolist(), len(field)

    rows, count = rows_holding(failure.batch)
    if not failure.in_step:  # A replay, which is in the sandbox, cannot start another.
        return (f"likely in {samples.of_rows(rows, count)}",) if rows else ()
    # The step or a callback may have reordered the batch, so its rows prove nothing.
    if keys := rereading.those_that(samples, lambda item: bool(rows_holding(samples.collate([item]))[0])):
        return (f"in {samples.name(keys)}",)
    return (f"in {samples.one_of()}",) if rows else ()


def _position_finding(position: int, rows: int, layer: str, length: int, failure: Failure) -> Finding:
    field = next((path for path, item in failure.fields if _is_token_matrix(item) and item.shape[1] == length), "input")
    return Finding(
        "position-out-of-range",
        f"{field} is {length} tokens long and needs position {position}, but {layer} has {rows} rows.",
        fix=f"truncate to {length - (position - rows) - 1} tokens (truncation=True, max_length=... in the tokenizer).",
    )


def _field_holding(bad: BadValue, failure: Failure) -> str | None:
    if field := failure.field_that_is(bad.tensor):
        return field
    holders = [(path, item) for path, item in failure.fields if _readable(item) and bool((item == bad.value).any())]
    # A cast or a slice is a new tensor, so go by the value, and then by the nearest size.
    return min(holders, key=lambda held: abs(held[1].numel() - bad.tensor.numel()), default=(None,))[0]
