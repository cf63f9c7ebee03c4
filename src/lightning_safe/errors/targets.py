"""A target whose shape or dtype does not fit the loss function."""

import torch
from torch import Tensor

from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding


def loss_target(failure: Failure) -> Finding | None:
    calls = (line for line in failure.lines if line.frame.f_globals.get("__name__") == "torch.nn.functional")
    if not {"loss-target", "shape-mismatch", "dtype-mismatch"} & failure.suspects or not (line := next(calls, None)):
        return None
    scores, target, weight = map(line.frame.f_locals.get, ("input", "target", "weight"))
    if not isinstance(scores, Tensor) or not isinstance(target, Tensor) or not scores.dim():
        return None
    if not (fix := _how_to_match(line.function, scores, target, weight)):
        return None
    field = failure.field_that_is(target)
    return Finding(
        "loss-target",
        f"{line.function} got an input of shape {tuple(scores.shape)}, and a target{f' ({field})' if field else ''} of "
        f"shape {tuple(target.shape)} and dtype {_dtype(target)}.",
        fix=fix,
    )


def _how_to_match(loss: str, scores: Tensor, target: Tensor, weight: object) -> str:
    if loss not in ("cross_entropy", "nll_loss"):
        if target.shape != scores.shape:
            same_count = target.numel() == scores.numel()
            return "reshape it with target.view_as(input)." if same_count else "give the two the same shape."
        return "" if target.dtype == scores.dtype else f"convert it with target.to(torch.{_dtype(scores)})."
    labels = scores.shape[:1] + scores.shape[2:]
    if target.shape == scores.shape and (loss == "nll_loss" or not target.is_floating_point()):
        return "for one-hot targets, pass target.argmax(1)."
    if target.shape != labels and target.shape == scores.shape[:-1]:
        return "the classes belong in dimension 1: pass input.flatten(0, -2) and target.flatten()."
    if target.shape not in (labels, scores.shape):
        if target.numel() == labels.numel() and target.dim() == scores.dim() and target.shape[1:2] == (1,):
            return "drop the target's extra dimension with target.squeeze(1)."
        return (
            f"these scores need labels of shape {tuple(labels)}; look for a view or a flatten that changes the batch."
        )
    if target.shape == labels and target.dtype != torch.int64:
        return "class indices must be int64: pass target.long()."
    if isinstance(weight, Tensor) and scores.dim() > 1 and weight.numel() != scores.shape[1]:
        return f"weight has {weight.numel()} values, and needs one for each of the {scores.shape[1]} classes."
    return ""


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
