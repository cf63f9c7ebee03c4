"""Follows each NaN and infinity through a replayed step, to find where the one that does the harm began."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_safe.batches import fields
from lightning_safe.core.frames import unwound
from lightning_safe.core.tensors import are_finite, is_plain
from lightning_safe.replay.step import Replay
from lightning_safe.training.nan.origin import Origin, OriginKind, in_data
from lightning_safe.training.nan.tracing import TorchCall, Tracer, first_to_spoil_a_weight

_WRITE_STATISTICS = ("batch_norm", "instance_norm")
_SELECT_FIRST = "select the valid values before this operation: a later mask hides the value, but not its gradient."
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


def origin_of_loss(replay: Replay, with_gradients: bool = True) -> Origin | str:
    """Finds the origin of the first loss that is not finite, or else of such a gradient."""
    tracer = _NonFinite(replay)
    tracer.trace()
    for loss in tracer.losses:
        if origin := tracer.origin([loss]):
            with suppress(RuntimeError):  # Some backward passes need torch's engine.
                is_slip = with_gradients and origin.kind is OriginKind.OPERATION and not origin.is_empty_term
                return replace(origin, misleads=is_slip and not first_to_spoil_a_weight(loss, tracer.blame))
            return origin
        if with_gradients and (origin := first_to_spoil_a_weight(loss, tracer.blame)):
            return origin
    return "the step gave finite values this time"


def with_fresh_weights(analyse: Callable[[Replay], Origin | str], replay: Replay) -> Origin | str:
    """Runs an analysis after giving new values to the weights that are not finite."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in replay.model.named_parameters():
        if _is_bad(weight) and weight.dim() > 1 and "weight" in name.rpartition(".")[2]:
            weight.detach().copy_(torch.randn(weight.shape, generator=generator) / weight.shape[1:].numel() ** 0.5)
        elif _is_bad(weight):  # A learned scale or table may go into a logarithm or a division.
            fresh = (1 + torch.rand(weight.shape, generator=generator)) / 3 / weight.shape[1:].numel() ** 0.5
            weight.detach().copy_(fresh * (0.01 if name.endswith("bias") else 1))
    return analyse(replay)


def origin_of_error(kind: type[BaseException], replay: Replay) -> Origin | str:
    """Finds the origin of the NaN or the infinity that made the step raise an error of this kind.

    It looks at what the failing call was given, or else at the innermost frame that holds such a value.
    """
    tracer = _NonFinite(replay)
    try:
        tracer.trace()
    except kind as error:
        frames = (line.frame.f_locals.values() for line in unwound(error)[:-2])
        for values in [tracer.failed.inputs] if tracer.failed else frames:
            if (origin := tracer.origin(values)) and origin.kind is not OriginKind.CONSTANT:
                return origin
    else:  # It was raised by the backward pass or by the clipping.
        for loss in tracer.losses:
            if origin := tracer.origin([loss]) or first_to_spoil_a_weight(loss, tracer.blame):
                return origin
    return "no value that is not finite reached the error"


def _is_bad(value: object) -> bool:
    return isinstance(value, Tensor) and is_plain(value) and not are_finite([value])[0]


class _NonFinite(Tracer):
    """Marks each value that is not finite with its origin.

    It marks memory rather than tensors, so that views and writes in place are followed too.
    """

    def __init__(self, replay: Replay) -> None:
        super().__init__(replay)
        # Each holds its tensor, so that the address cannot come up again.
        self._marks: dict[int, tuple[Tensor, Origin]] = {}
        self._before: list[tuple[Origin, bool]] | None = None
        self._overwritten: Tensor | None = None
        self._made: dict[TorchCall, Origin] = {}
        for buffer in filter(is_plain, replay.model.buffers()):
            if buffer.isnan().any():  # The real step may have put them there, as in BatchNorm's running mean.
                buffer.detach().nan_to_num_(1.0)
        for name, weight in replay.model.named_parameters():
            if _is_bad(weight) and weight.isnan().any():
                self._mark(weight, Origin(OriginKind.WEIGHT, f"{name} held nan before this step"))
        whole = dict(fields(replay.whole))
        for path, field in fields(replay.batch):
            if _is_bad(field):
                self._mark(field, in_data(path, whole[path]))

    def origin(self, values: Iterable[object]) -> Origin | None:
        """Returns the origin to blame among those of these values; ``None`` if all are finite."""
        return _foremost(self._sources(values))

    def before(self, call: TorchCall) -> None:
        self._before = self._sources(call.inputs) if call.is_in_place or call.name in _WRITE_STATISTICS else None
        if call.is_in_place:
            # Some reasons rest on the values that are about to be overwritten.
            self._overwritten = call.args[0].detach().clone() if call.args and is_plain(call.args[0]) else None

    def after(self, call: TorchCall, results: list[Tensor]) -> None:
        for result in filter(_is_bad, results):
            sources = self._sources(call.inputs) if self._before is None else self._before
            origin = _foremost(sources)
            is_new_nan = bool(result.isnan().any()) and not any(has_nan for _, has_nan in sources)
            if origin is None or (origin.kind is OriginKind.CONSTANT and is_new_nan):
                origin = self._born(call, result, is_masked=origin is not None)
            elif origin.kind is OriginKind.CONSTANT and not origin.place:
                origin = replace(origin, place=self.place(call))
            self._made[call] = origin
            self._mark(result, origin)
            if call.name in _WRITE_STATISTICS:
                for statistics in filter(_is_bad, call.inputs[1:]):
                    self._marks.setdefault(statistics.untyped_storage().data_ptr(), (statistics, origin))

    def blame(self, node: Any, gradient: Tensor) -> Origin:
        """Returns the origin of a gradient that first became NaN or infinite at this node."""
        call = self.calls[node]
        if origin := self._made.get(call) or self.origin(call.inputs):
            text = f"{origin.text}. That does not reach the loss, but it spoils the gradient of {call.name}"
            return replace(origin, text=text, place=self.place(call), fix=_SELECT_FIRST)
        text, fix = in_backward(call, gradient.dtype)
        return Origin(OriginKind.GRADIENT, f"in the backward pass, {text}", self.place(call), fix)

    def _born(self, call: TorchCall, result: Tensor, is_masked: bool) -> Origin:
        """Returns the origin of a value that this call has made not finite."""
        given = replace(call, args=[self._overwritten, *call.args[1:]]) if call.is_in_place else call
        text, fix = in_forward(given, result.detach(), is_masked)
        numbers = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, float)]
        is_constant = not call.inputs or any(abs(number) == torch.inf for number in numbers)
        if is_constant and not result.isnan().any():
            fix = "keep the masked positions out of the loss, or mask with torch.finfo(dtype).min."
            return Origin(
                OriginKind.CONSTANT, f"an infinity that {call.name} sets reaches the loss", self.place(call), fix
            )
        return Origin(OriginKind.OPERATION, text, self.place(call), fix, is_empty_term=averages_nothing(call, result))

    def _mark(self, tensor: Tensor, origin: Origin) -> None:
        self._marks[tensor.untyped_storage().data_ptr()] = tensor, origin

    def _sources(self, values: Iterable[Any]) -> list[tuple[Origin, bool]]:
        """Returns, for each value that is not finite, its origin and whether it holds a NaN."""
        sources = []
        for value in filter(_is_bad, values):
            has_nan = bool(value.isnan().any())
            _, origin = self._marks.get(value.untyped_storage().data_ptr(), (None, None))
            text = f"a tensor of shape {tuple(value.shape)} from outside the step holds {'nan' if has_nan else 'inf'}"
            outside = Origin(
                OriginKind.OUTSIDE if has_nan else OriginKind.CONSTANT, text, fix="see where that tensor is set."
            )
            sources.append((origin or outside, has_nan))
        return sources


def _foremost(sources: list[tuple[Origin, bool]]) -> Origin | None:
    """Chooses the origin to blame. The data and masks come last: their values are often meant, and dropped later."""
    return min((origin for origin, _ in sources), key=lambda origin: origin.kind, default=None)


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
