"""Follows each NaN and infinity through a replayed step, to find where the one that does the harm began."""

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
from lightning_safe.training.nan import reasons
from lightning_safe.training.nan.origin import Origin, OriginKind, in_data
from lightning_safe.training.nan.tracing import TorchCall, Tracer, first_to_spoil_a_weight

_WRITE_STATISTICS = ("batch_norm", "instance_norm")
_SELECT_FIRST = "select the valid values before this operation: a later mask hides the value, but not its gradient."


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
        text, fix = reasons.in_backward(call, gradient.dtype)
        return Origin(OriginKind.GRADIENT, f"in the backward pass, {text}", self.place(call), fix)

    def _born(self, call: TorchCall, result: Tensor, is_masked: bool) -> Origin:
        """Returns the origin of a value that this call has made not finite."""
        given = replace(call, args=[self._overwritten, *call.args[1:]]) if call.is_in_place else call
        text, fix = reasons.in_forward(given, result.detach(), is_masked)
        numbers = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, float)]
        is_constant = not call.inputs or any(abs(number) == torch.inf for number in numbers)
        if is_constant and not result.isnan().any():
            fix = "keep the masked positions out of the loss, or mask with torch.finfo(dtype).min."
            return Origin(
                OriginKind.CONSTANT, f"an infinity that {call.name} sets reaches the loss", self.place(call), fix
            )
        return Origin(
            OriginKind.OPERATION, text, self.place(call), fix, is_empty_term=reasons.averages_nothing(call, result)
        )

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
