"""Explains inputs, targets and weights whose shape or dtype a layer or a loss function cannot take."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_safe.batches.shapes import is_array
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed

_HALVES = (torch.float16, torch.bfloat16)
_BY_THE_INPUT = "confirmed by the input of the failing call."


def linear_shape(failure: Failure) -> Finding | None:
    """Explains an ``nn.Linear`` that was given another number of features than it takes."""
    if not failure.layers:
        return None
    path, layer, line = failure.layers[0]
    given = line.frame.f_locals.get("input")
    if not (isinstance(layer, nn.Linear) and line.in_framework) or not isinstance(given, Tensor) or not given.dim():
        return None
    if (width := given.shape[-1]) == layer.in_features or not layer.in_features:
        return None
    return Finding(
        "linear-shape",
        f"{path} takes {layer.in_features} features, but was given {width} (an input of shape {tuple(given.shape)}).",
        evidence=_BY_THE_INPUT,
        fix=f"make it nn.Linear({width}, {layer.out_features}), or feed it {layer.in_features} features.",
    )


def layer_shape(failure: Failure) -> Finding | None:
    """Explains one of torch's layers that cannot take the shape of its input."""
    if "layer-shape" not in failure.suspects or not (call := _failing_call(failure)):
        return None
    path, layer, shape = call
    return Finding(
        "layer-shape",
        f"{path}, {type(layer).__name__}({layer.extra_repr()}), cannot take an input of shape {shape}.",
        evidence=_BY_THE_INPUT,
        fix=_how_to_fit(layer, shape, str(failure.error)),
    )


def _failing_call(failure: Failure) -> tuple[str, nn.Module, tuple[int, ...]] | None:
    """Returns the innermost layer, if it is one of torch's, with its path and the shape of what it was given."""
    for path, layer, line in failure.layers:
        if layer is not failure.layers[0][1] or not line.in_framework:
            break
        given = line.frame.f_locals.get("input", line.frame.f_locals.get("query"))
        if line.function == "forward" and isinstance(given, Tensor):
            return path, layer, tuple(given.shape)
    return None


def _how_to_fit(layer: nn.Module, shape: tuple[int, ...], error: str) -> str:
    def setting(*names: str) -> tuple[str, Any]:
        return next(((name, getattr(layer, name)) for name in names if hasattr(layer, name)), ("", None))

    if "hidden" in error or "hx" in error:
        return "give the hidden state the shape (layers * directions, batch, hidden_size), with this batch's own size."
    if "Kernel size" in error or "too small" in error or "Padding size" in error:
        return "the input has become smaller than the kernel: use larger inputs, more padding or less pooling."
    name, size = setting("input_size", "embed_dim", "normalized_shape")
    if name:
        return f"its {name} is {size}, which the input must end in; change one of the two."
    name, size = setting("in_channels", "num_features", "num_channels")
    kind = re.search(r"([123])d$", type(layer).__name__)
    dimensions = int(kind[1]) + 2 if kind else len(shape)
    if len(shape) == dimensions - 1 and size == 1:
        return "add the dimension of the channels with x.unsqueeze(1)."
    is_flat = isinstance(layer, nn.BatchNorm1d) and len(shape) == 2
    if len(shape) != dimensions and not is_flat:
        return (
            f"it takes {dimensions} dimensions: the batch, the channels and {dimensions - 2} more. Reshape the input."
        )
    if not name or len(shape) < 2 or shape[1] == size:
        return "change the layer, or the shape of its input."
    if shape[-1] == size:
        order = ", ".join(map(str, [0, len(shape) - 1, *range(1, len(shape) - 1)]))
        return f"the {size} channels are last, and belong in dimension 1: use x.permute({order})."
    return f"make it {name}={shape[1]}, or feed it {size} channels."


def batch_of_one(failure: Failure, loaders: Sequence[Any]) -> Finding | None:
    """Explains a normalisation layer that got one value per channel in training."""
    if "batch-of-one" not in failure.suspects or not (call := _failing_call(failure)):
        return None
    path, layer, shape = call
    message = (
        f"{path}, a {type(layer).__name__} in training mode, got one value per channel (an input of shape {shape})."
    )
    sizes = {getattr(loader, "batch_size", None) or _batch_size_of_sampler(loader) for loader in loaders}
    rows = next((len(item) for _, item in failure.fields if isinstance(item, Tensor) and item.dim()), None)
    count = len(failure.samples.keys) if failure.samples else rows
    if "InstanceNorm" in type(layer).__name__:
        fix = "it needs more than one position: use larger inputs, or less pooling before it."
    elif sizes == {1}:
        fix = "every batch has one sample: raise batch_size, or use GroupNorm or LayerNorm."
    elif count == 1:
        message, fix = f"{message} This batch has one sample.", "pass drop_last=True to the training loader."
    else:
        fix = "the step gives it the samples one at a time: pass them together, or use GroupNorm or LayerNorm."
    return Finding("batch-of-one", message, evidence=_BY_THE_INPUT, fix=fix)


def _batch_size_of_sampler(loader: Any) -> int | None:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def float64_field(failure: Failure) -> Finding | None:
    """Names the batch's float64 fields that met weights of another dtype."""
    if "float64-batch" not in failure.suspects:
        return None
    wide = [path for path, item in failure.fields if isinstance(item, Tensor) and item.dtype == torch.float64]
    weights = {weight.dtype for weight in failure.model.parameters() if weight.is_floating_point()}
    if not wide or not weights or torch.float64 in weights:
        return None
    culprits, evidence = _narrow_down(failure, wide)
    dtype = listed(sorted(str(weight).removeprefix("torch.") for weight in weights))
    return Finding(
        "float64-batch",
        f"{listed(culprits)}: float64 data meets {dtype} weights.",
        evidence=evidence,
        fix="convert it in the dataset with .float() or .astype('float32'); numpy, pandas and Python floats are "
        "float64 by default.",
    )


def numpy_field(failure: Failure) -> Finding | None:
    """Names the batch's numpy arrays that reached code that needs a tensor."""
    if "numpy-batch" not in failure.suspects:
        return None
    if not (arrays := [path for path, item in failure.fields if is_array(item)]):
        return None
    # An array's `size` is a number, where a tensor's is a method.
    if "not callable" in str(failure.error) and ".size(" not in failure.lines[0].source:
        return None
    culprits, evidence = _narrow_down(failure, arrays)
    return Finding(
        "numpy-batch",
        f"{listed(culprits)}: a numpy array reached code that needs a tensor. Arrays are never converted or moved.",
        evidence=evidence,
        fix="return tensors from the collate function (torch.from_numpy), or use the default one.",
    )


def _narrow_down(failure: Failure, candidates: list[str]) -> tuple[list[str], str]:
    """Chooses, of several suspect fields, those that the innermost call was given. Also returns the evidence."""
    for line in failure.lines:
        held = {failure.field_that_is(value) for value in line.frame.f_locals.values()}
        if culprits := [path for path in candidates if path in held]:
            return culprits, "confirmed: the failing code was holding this field."
    return candidates, "likely: the error is of this kind, and the batch has no other such field."


def half_weights(failure: Failure, precision: str) -> Finding | None:
    """Names the half-precision weights that do not fit the Trainer's precision."""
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


def loss_target(failure: Failure) -> Finding | None:
    """Explains a target whose shape or dtype the loss function cannot take."""
    calls = (line for line in failure.lines if line.module == "torch.nn.functional")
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
