import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_safe.check import Position
from lightning_safe.checks import loss_readers
from lightning_safe.checks.base import BuiltinRun, TrainingCheck, is_power_of_two
from lightning_safe.diagnosis import non_finite, tensors
from lightning_safe.diagnosis.failure import Failure
from lightning_safe.diagnosis.gradient_probes import GradientProbes
from lightning_safe.diagnosis.non_finite import Kind, Origin
from lightning_safe.diagnosis.replay import non_finite as trace
from lightning_safe.diagnosis.replay.random_states import RandomStates
from lightning_safe.diagnosis.replay.step import RecordedStep
from lightning_safe.diagnosis.samples import Samples
from lightning_safe.findings import Finding
from lightning_safe.gpu_waits import reading

# So many bad losses in a row train nothing, even if each step is skipped.
LONGEST_SKIP = 20
# An optimizer of the user's may skip bad gradients by itself, and such a run must not pay for a replay each time.
MOST_REPLAYS = 3
SMALLEST_SCALE, UPDATES_PER_SCALE = 2.0**-20, 64
_ABOUT_NAN = re.compile(r"\b(nans?|infs?|infinit\w+|finite|invalid values|between 0 and 1)\b", re.IGNORECASE)


@dataclass
class _Suspect:
    """A step whose loss (``value``) or gradient is not finite."""

    at: Position
    value: float | None
    step: RecordedStep | None
    samples: Samples | None
    origin: Origin | str | None = None


class Loss(TrainingCheck):
    """Warns of a NaN or an infinity that spoils the weights or keeps coming, and says where it began."""

    name = "loss"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._readers: dict[bool, loss_readers.Reader[Position]] = {}
        self._on_cpu = run.device.type == "cpu"
        # On XLA each new reading is a compilation.
        self._can_read_weights = run.layout != "sharded" and run.device.type != "xla"
        self._history = non_finite.LossHistory()
        self._random = RandomStates()
        self._step: RecordedStep | None = None
        self._suspect: _Suspect | None = None
        self._row: list[_Suspect] = []
        self._never_finite: set[int] | None = None
        self._at: Position | None = None
        self._probes = GradientProbes()
        self._deferred: Finding | None = None
        self._batches = self._updates = self._read_in_epoch = self._replays = 0
        self._has_updated = self._done = False

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.stage == "fit"

    def before_training_step(self, args: Sequence[Any]) -> None:
        if not self._done:
            self._step, self._at = RecordedStep.of(args, self._random.before_step()), self.run.position()

    def before_backward(self, loss: Tensor) -> None:
        if self._done or not isinstance(loss, Tensor) or (not self._on_cpu and tensors.is_capturing(self.run.device)):
            return
        if type(loss) is not Tensor or not loss.is_cpu:
            loss = tensors.local(loss)
        if loss.numel() != 1:
            return
        at = self._at or self.run.position()
        if loss.is_cpu:
            self._read([(loss.item(), at)])
        elif not loss.is_meta:
            if (reader := self._readers.get(loss.is_cuda)) is None:
                reader = loss_readers.CUDAReader() if loss.is_cuda else loss_readers.LateReader()
                self._readers[loss.is_cuda] = reader
            self._read(reader.add(loss, at))

    def before_update(self, optimizer: Optimizer) -> None:
        """The last moment at which the step can be run again as it was."""
        if self._done:
            return
        self._has_updated, self._updates = True, self._updates + 1
        self._look_after_backward()
        if self.run.scaler is not None:  # It skips the update, and bad gradients are its routine.
            return self._look_at_scale() if self._updates % UPDATES_PER_SCALE == 0 else None
        if self._suspect is not None and self._suspect.origin is None and self._can_read_weights:
            self._examine(self._suspect, optimizer)

    def on_batch_end(self) -> None:
        if self._done:
            return
        if not self._has_updated:
            self._look_after_backward()
        if self._suspect is not None:
            self._judge(self._suspect)
        self._batches += 1
        if is_power_of_two(self._batches):
            self._probes = GradientProbes()
        self._step, self._has_updated = None, False

    def on_epoch_start(self) -> None:
        self._random.on_epoch_start()
        if self._never_finite is None:  # A parameter may hold -inf on purpose, as a CRF's transitions do.
            self._never_finite = set()
            self._never_finite = set(map(id, self._spoilt().values())) if self._can_read_weights else set()

    def on_epoch_end(self) -> None:
        for reader in self._readers.values():
            self._read(reader.rest())
        if self._suspect is not None:
            self._judge(self._suspect)
        if len(self._row) >= self._read_in_epoch > 1:
            self._say_row()
        self._read_in_epoch = 0

    def on_success(self) -> None:
        is_open = not self._done and self._deferred is None and self._updates and self._can_read_weights
        if is_open and any(weight.isnan().any() for weight in self._spoilt().values()):
            suspect = _Suspect(self._at or self.run.position(), None, None, None)
            suspect.origin = self._behind_spoilt_weights(suspect)
            self._deferred = self._finding(suspect, "the run has ended with weights that are not finite")
        if self._deferred is not None:
            self.run.report.warn(self._deferred)

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if not (failure.in_step and _ABOUT_NAN.search(str(failure.error))) or self.run.layout == "sharded":
            return
        at = self.run.position()
        step = self._step if at.loop == "training" else None
        step = step or RecordedStep((failure.batch, at.batch, at.loader))
        suspect = _Suspect(at, None, step, self.run.samples())
        origin = self.run.replay(step, functools.partial(trace.origin_of_error, type(failure.error)))
        if isinstance(origin, Origin):
            suspect.origin = self._behind_spoilt_weights(suspect) if origin.kind is Kind.WEIGHT else origin
            yield self._finding(suspect, "a value that is not finite caused this error")

    def close(self) -> None:
        self._step = self._suspect = None
        self._row, self._probes = [], GradientProbes()

    def _this_step(self, value: float | None) -> _Suspect:
        return _Suspect(self._at or self.run.position(), value, self._step, self.run.samples() if self._step else None)

    def _look_after_backward(self) -> None:
        for reader in self._readers.values():
            self._read(reader.after_backward())
        if self._suspect is not None or self.run.scaler is not None or not self._can_read_weights:
            return
        if self._on_cpu:
            is_finite = self._probes.are_finite(self.run.model)
        elif is_power_of_two(self._batches + 1):
            weights = self.run.model.parameters()
            is_finite = all(tensors.are_finite(weight.grad for weight in weights if weight.grad is not None))
        else:
            return
        if not is_finite:
            self._suspect = self._this_step(None)

    def _examine(self, suspect: _Suspect, optimizer: Optimizer) -> None:
        gradients = [weight.grad for weight in tensors.held_by([optimizer]) if weight.grad is not None]
        will_spoil = not all(tensors.are_finite(gradients))
        # Finite gradients from a bad loss have been repaired, or come from a slip such as the log of a negative number.
        may_mislead = suspect.value is not None and not self._replays and not tensors.are_zero(gradients)
        if self._replays < MOST_REPLAYS and (will_spoil or may_mislead):
            self._replays += 1
            origin = suspect.origin = self._find_origin(suspect)
            stops = will_spoil and "non-finite-loss" in self.run.report.stop_on
            if isinstance(origin, Origin) and (stops or (origin.misleads and not will_spoil)):
                self._say(suspect)

    def _look_at_scale(self) -> None:
        with reading():
            scale = self.run.scaler.get_scale()
        if scale < SMALLEST_SCALE:
            suspect = self._this_step(None)
            suspect.origin = self._find_origin(suspect)
            opening = f"the gradient scaler skips every step, and its scale has collapsed to {scale:.2g}"
            self._done = True
            self.run.report.warn(replace(self._finding(suspect, opening), id="loss-scale-collapsed"))

    def _read(self, losses: list[tuple[float, Position]]) -> None:
        for value, at in losses:
            self._read_in_epoch += 1
            if math.isfinite(abs(value)):
                self._history.add(at.step, value.real)
                self._row = []
                continue
            suspect = self._this_step(value) if at is self._at else _Suspect(at, value, None, None)
            if self._suspect is None or (self._suspect.value is None and self._suspect.at == at):
                self._suspect = suspect
            # Only the first keeps its batch.
            self._row.append(replace(suspect, step=None) if self._row else suspect)
            if "non-finite-loss" in self.run.report.stop_on or len(self._row) >= LONGEST_SKIP:
                self._say_row()

    def _judge(self, suspect: _Suspect) -> None:
        """Whether the step did harm shows in the weights, once the optimizer has had its turn."""
        if self._done:
            return
        if self._spoilt():
            self._say(suspect)
        elif self._has_updated or suspect.step is None or self.run.position().step > suspect.at.step:
            self._suspect = None

    def _spoilt(self) -> dict[str, Tensor]:
        meant = self._never_finite or ()
        named = [
            pair for pair in self.run.model.named_parameters() if pair[1].requires_grad and id(pair[1]) not in meant
        ]
        finite = tensors.are_finite(weight for _, weight in named)
        return dict(pair for pair, is_finite in zip(named, finite, strict=True) if not is_finite)

    def _find_origin(self, suspect: _Suspect) -> Origin | str:
        if suspect.step is None or self.run.layout == "sharded":
            return "the weights are sharded" if suspect.step else "the loss was read too late for that"
        if self._spoilt():
            return self._behind_spoilt_weights(suspect)
        origin: Origin | str = self.run.replay(suspect.step, trace.origin_of_loss)
        if isinstance(origin, str) and suspect.value is not None and self._can_read_weights:
            with reading():
                if in_data := non_finite.in_batch(suspect.step.args[0]):
                    return replace(in_data, doubt=f"the replay was inconclusive: {origin}")
        return origin

    def _behind_spoilt_weights(self, suspect: _Suspect) -> Origin | str:
        if origin := non_finite.in_optimizer(self.run.optimizers()):
            return origin
        found = self.run.replay(suspect.step, trace.origin_with_fresh_weights) if suspect.step else ""
        if isinstance(found, Origin) and found.kind is not Kind.WEIGHT:
            return replace(found, doubt="this was known only a step late, and shows with stand-in weights")
        text = "an earlier step spoilt the weights, through its gradient, its update or a hook"
        return Origin(Kind.WEIGHT, text, doubt="the steps that were looked at do not show which")

    def _say_row(self) -> None:
        if not self._done and self._row:
            first = self._row[0]
            first.origin = first.origin or self._find_origin(first)
            self._say(first)

    def _say(self, suspect: _Suspect) -> None:
        # An overflowing loss may go on for some steps before its gradient does.
        first = self._row[0] if self._row and self._row[0].at <= suspect.at else suspect
        if suspect.origin is None:
            suspect.origin = self._find_origin(suspect)
        on_rank = f" on rank {self.run.rank}" * (self.run.world_size > 1)
        if first.value is not None:
            opening = f"the loss first became {first.value}{on_rank} at step {first.at.step}"
        else:
            opening = f"a gradient was not finite{on_rank} at step {first.at.step}, though the loss was"
        finding = self._finding(suspect, opening)
        is_own = isinstance(suspect.origin, Origin) and suspect.origin.kind is not Kind.WEIGHT
        if self.run.world_size > 1 and suspect.value is None and not is_own and self._deferred is None:
            # It may have come with the averaged gradients, and then its own rank speaks before the next step's end.
            self._deferred, self._suspect = finding, None
            return
        self._done = True
        finding, self._deferred = self._deferred or finding, None
        self.close()
        self.run.report.warn(finding)

    def _finding(self, suspect: _Suspect, opening: str) -> Finding:
        run, random_state = self.run, suspect.step.random_state if suspect.step else None
        return non_finite.describe(
            opening,
            suspect.origin or "",
            where=f"rank {run.rank}, {suspect.at}",
            samples=suspect.samples,
            growth=self._history.growth(run.optimizers()),
            spoilt=list(self._spoilt()),
            has_replicas=run.world_size > 1,
            is_exact=self._on_cpu and random_state is not None and random_state.is_exact(),
        )
