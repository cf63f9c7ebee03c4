"""Weights in half precision, in a run whose precision needs them in float32."""

import re

import torch

from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_HALVES = (torch.float16, torch.bfloat16)


def half_weights(failure: Failure, precision: str) -> Finding | None:
    if "half-weights" in failure.suspects:
        weights = [(name, weight) for name, weight in failure.model.named_parameters() if weight.requires_grad]
        reason = "its gradient scaler needs float32 weights"
    elif failure.layers and "16-true" not in precision and _is_about_halves(failure):
        path, layer, line = failure.layers[0]
        if not any(map(_is_floating_input, line.frame.f_locals.values())):  # No weights would take integers.
            return None
        weights, reason = list(layer.named_parameters(path, recurse=False)), "the layer's input has another dtype"
    else:
        return None
    if not (halves := {name: weight.dtype for name, weight in weights if weight.dtype in _HALVES}):
        return None
    dtype = str(next(iter(halves.values()))).removeprefix("torch.")
    return Finding(
        "half-weights",
        f"{listed(list(halves), 4)}: {dtype} weights under precision={precision!r}, and {reason}.",
        evidence="confirmed by looking at the model.",
        fix=f"remove .half(), .to(torch.{dtype}) or the dtype given to from_pretrained, or call .float() on the "
        'trainable layers. To train in half precision throughout, pass precision="bf16-true".',
    )


def _is_about_halves(failure: Failure) -> bool:
    text = str(failure.error)
    is_mismatch = "dtype-mismatch" in failure.suspects or "mixed dtype" in text
    return is_mismatch and bool(re.search("Half|BFloat16|float16|mixed dtype", text))


def _is_floating_input(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter) and value.is_floating_point()
