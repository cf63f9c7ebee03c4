"""Says why an operation turned finite inputs into a NaN or an infinity, and what to do about it."""

import math

import torch
from torch import Tensor

from lightning_safe.training.nan.tracing import TorchCall

_LOGS = {"log", "log2", "log10", "log1p", "xlogy", "logit", "logdet", "slogdet"}
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv", "idiv", "rdiv", "rtruediv", "reciprocal"}
_ROOTS = {"sqrt", "rsqrt", "pow", "ipow", "float_power"}
_SOFTMAXES = {"softmax", "log_softmax", "softmin", "gumbel_softmax", "logsumexp", "cross_entropy"}
_ATTENTIONS = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_SPREADS = {"std", "var", "std_mean", "var_mean", "cov", "corrcoef"}
_ARCS = {"acos", "arccos", "asin", "arcsin", "atanh", "arctanh", "acosh", "arccosh"}
_DECOMPOSITIONS = ("svd", "eig")

_INSIDE_THE_DOMAIN = "keep its input strictly inside its domain, as with x.clamp(-1 + 1e-6, 1 - 1e-6)."
_UNDER_THE_ROOT = "keep what is under the root positive: x.clamp_min(1e-12).sqrt()."
_OUTSIDE_AND_EDGE = {"log1p": ("a number below -1", "-1"), "logit": ("a number outside [0, 1]", "0 or 1")}
_UNMASK = "leave at least one position of each row unmasked, drop empty rows, or mask with torch.finfo(dtype).min."


def in_forward(call: TorchCall, result: Tensor, is_masked: bool) -> tuple[str, str]:
    """Returns the reason and the fix for a call whose result is not finite.

    ``is_masked`` says that an input holds an infinity that was put there on purpose.
    """
    name, inputs = call.name, call.inputs
    has_nan, first = bool(result.isnan().any()), inputs[0] if inputs else result
    if constants := [value for value in (*call.args, *call.kwargs.values()) if _is_non_finite_number(value)]:
        return f"{name} was given the number {constants[0]}", "see where that Python number comes from."
    if any(not tensor.numel() for tensor in inputs):
        return f"{name} was given an empty tensor", "skip this term when the selection is empty."
    if name in _ATTENTIONS and has_nan:
        return f"in {name}, the softmax got a row in which every key is masked", _UNMASK
    if name in _SOFTMAXES and is_masked and has_nan:
        return f"{name} got a row that is fully masked with -inf", _UNMASK
    if is_masked:
        fix = "mask with torch.finfo(dtype).min, or use torch.where instead of arithmetic on the masked positions."
        return f"{name} did arithmetic on an infinite mask, such as 0 * inf or inf - inf", fix
    if name in ("cross_entropy", "nll_loss") and has_nan:
        fix = 'skip such batches, or use reduction="sum" and divide by at least 1.'
        return f"{name} divided 0 by 0, as every label is ignored or has no weight", fix
    if name in _LOGS:
        fix = "use log_softmax, logsigmoid or a loss that takes logits; or else x.clamp_min(1e-8).log()."
        outside, edge = _OUTSIDE_AND_EDGE.get(name, ("a negative number", "0"))
        return f"{name} was given {outside if has_nan else edge}", fix
    if name == "kl_div" and has_nan:
        return "kl_div was given a negative target", "give it probabilities as the target, or pass log_target=True."
    if name in _DIVISIONS and _divides_by_zero(call):
        what = "0 by 0 (0/0)" if has_nan else "by 0"
        return f"a division divided {what}", "keep the divisor from 0, as with .clamp_min(1e-8), or skip the term."
    if name in _ROOTS and (has_nan or bool((first == 0).any() and (name == "rsqrt" or _has_negative_power(call)))):
        return f"{name} was given {'a negative number' if has_nan else '0'}", _UNDER_THE_ROOT
    if name in _SPREADS and has_nan:
        fix = "pass drop_last=True to the loader if it is the last batch, or correction=0 here."
        return f"{name} was taken over one value only, in a tensor of shape {tuple(first.shape)}", fix
    if name in _ARCS:
        return f"{name} was given a value outside its domain", _INSIDE_THE_DOMAIN
    dtype = str(result.dtype).removeprefix("torch.")
    largest = max((float(tensor.abs().max()) for tensor in inputs if tensor.is_floating_point()), default=0.0)
    if has_nan and largest < torch.finfo(result.dtype).max ** 0.5:
        return f"{name} made a nan of finite inputs", "look for inputs that are outside its domain."
    fix = "normalise the inputs, lower the learning rate, or work in log space."
    wider = 'use precision="bf16-mixed", or compute this part in float32; or '
    overflow = f"{name} overflowed {dtype}, on inputs as large as {largest:.3g}"
    return overflow, wider + fix if result.dtype == torch.float16 else fix


def averages_nothing(call: TorchCall, result: Tensor) -> bool:
    """Tells whether a call may be a mean of no values.

    Such a term is nan and gives no gradient, which does no harm now and then.
    """
    is_masked_mean = call.name in _DIVISIONS and bool(result.isnan().all())
    return (
        is_masked_mean
        or call.name in ("cross_entropy", "nll_loss")
        or any(not tensor.numel() for tensor in call.inputs)
    )


def in_backward(call: TorchCall, dtype: torch.dtype) -> tuple[str, str]:
    """Returns the reason and the fix for a call whose gradient is not finite."""
    name = call.name
    has_zero = any(bool((tensor == 0).any()) for tensor in call.inputs[:1])
    if name in _ROOTS and has_zero:
        return f"the gradient of {name} is infinite at 0", _UNDER_THE_ROOT
    if name in _ARCS:
        return f"the gradient of {name} is infinite at the edge of its domain", _INSIDE_THE_DOMAIN
    if name in _SPREADS or name in ("atan2", "arctan2", "angle", "hypot"):
        return f"the gradient of {name} divides 0 by 0", "add a small number under the root or to the input."
    if any(word in name for word in _DECOMPOSITIONS):
        return f"the gradient of {name} is not defined for repeated values", "add a little noise to the diagonal."
    if dtype == torch.float16:
        return f"the gradient of {name} overflowed float16", 'use precision="bf16-mixed" or "16-mixed".'
    return f"the gradient of {name} is not finite", "keep its inputs away from 0 and from very large values."


def _is_non_finite_number(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _divides_by_zero(call: TorchCall) -> bool:
    is_reversed = call.name in ("rdiv", "rtruediv", "reciprocal")
    divisor = call.args[0] if is_reversed else call.kwargs.get("other", call.args[-1])
    return bool((torch.as_tensor(divisor) == 0).any())


def _has_negative_power(call: TorchCall) -> bool:
    return bool((torch.as_tensor(call.kwargs.get("exponent", call.args[-1])) < 0).any())
