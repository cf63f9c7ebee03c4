import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_safe.check import Position
from lightning_safe.core import tensors
from lightning_safe.core.builtin import TrainingCheck, is_power_of_two
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.samples import Samples
from lightning_safe.cuda.recent_batches import HeldBatch
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding
from lightning_safe.replay.step import RandomStates, RecordedStep
from lightning_safe.training.nan import origin as non_finite
from lightning_safe.training.nan import readers, search
from lightning_safe.training.nan.origin import Origin, OriginKind
from lightning_safe.training.nan.readers import GradientProbes

# So many bad losses in a row train nothing, even if each step is skipped.
LONGEST_SKIP = 20
MOST_REPLAYS = 3
LARGE_WEIGHT = 100.0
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
    has_log_of_negative: bool = False


class _Step(NamedTuple):
    """Where a batch from the host is held, the record has no batch, and may outlive the step."""

    at: Position
    record: RecordedStep | None = None
    held: HeldBatch | None = None


class Loss(TrainingCheck):
    """Warns of a loss that explodes, and says where a NaN or infinity began that spoils the weights or recurs."""

    name = "loss"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._readers: dict[bool, readers.Reader[_Step]] = {}
        self._scales: readers.CUDAReader[None] = readers.CUDAReader()
        self._on_cpu, self._on_cuda = run.device.type == "cpu", run.device.type == "cuda"
        self._stops = run.report.stops("non-finite-loss")
        # On XLA each new reading is a compilation.
        self._can_read_weights = run.layout != "sharded" and run.device.type != "xla"
        self._history = non_finite.LossHistory()
        self._random = RandomStates()
        self._step: _Step | None = None
        self._last: Position | None = None
        self._suspect: _Suspect | None = None
        self._row: list[_Suspect] = []
        self._never_finite: set[int] | None = None
        self._probes = GradientProbes()
        self._deferred: Finding | None = None
        self._updates = self._losses_in_epoch = self._losses_in_last_epoch = self._replays = 0
        self._has_updated = self._has_diverged = self._done = False

    def before_training_step(self, args: Sequence[Any]) -> None:
        if self._readers and not (self._done or tensors.is_capturing(self.run.device)):
            self._collect()
            self._judge()
        if self._done:
            return
        at = self._last = self.run.position()
        random_state = self._random.before_step()
        recent = self.run.recent_batches.held if self._on_cuda and not self._stops else None
        if recent and recent[-1].at == at and recent[-1].is_whole():
            self._step = _Step(at, RecordedStep((None, *args[1:]), random_state, at, is_before_move=True), recent[-1])
        else:
            self._step = _Step(at, RecordedStep.of(args, random_state))

    def before_backward(self, loss: Tensor) -> None:
        if self._done or not isinstance(loss, Tensor) or (not self._on_cpu and tensors.is_capturing(self.run.device)):
            return
        value = loss if type(loss) is Tensor and loss.is_cpu else tensors.local(loss)
        if value.numel() != 1 or value.is_meta:
            return
        step, self._losses_in_epoch = self._step or _Step(self.run.position()), self._losses_in_epoch + 1
        if value.is_cpu:
            self._read(value.item(), step)
            if self._suspect is not None and self._row and not self._replays:
                self._suspect.has_log_of_negative |= non_finite.has_log_of_negative(loss)
            return
        if (reader := self._readers.get(value.is_cuda)) is None:
            reader = self._readers[value.is_cuda] = readers.CUDAReader() if value.is_cuda else readers.LateReader()
        if step.held is not None:
            step.held.unread_losses += 1
        reader.add(value, step if step.held else _Step(step.at))

    def before_update(self, optimizer: Optimizer) -> None:
        """Looks at the gradients, at the last moment at which the step can be run again as it was."""
        if self._done:
            return
        self._has_updated, self._updates = True, self._updates + 1
        self._look_after_backward(self.run.progress.batches + 1)
        if self.run.scaler is not None:  # It skips the update, and bad gradients are its routine.
            return self._look_at_scale() if self._updates % UPDATES_PER_SCALE == 0 else None
        if self._suspect is not None and self._suspect.origin is None and self._can_read_weights:
            self._examine(self._suspect, optimizer)

    def on_batch_end(self) -> None:
        if self._done:
            return
        if not self._has_updated:
            self._look_after_backward(self.run.progress.batches)
        elif self._readers:
            self._collect()
        if self._suspect is not None:
            self._judge()
        if is_power_of_two(self.run.progress.batches):
            self._probes = GradientProbes()
        self._step, self._has_updated = None, False

    def on_epoch_start(self) -> None:
        self._random.on_epoch_start()
        if self._never_finite is None:  # A parameter may hold -inf on purpose, as a CRF's transitions do.
            self._never_finite = set()
            self._never_finite = set(map(id, self._spoilt().values())) if self._can_read_weights else set()

    def on_epoch_end(self) -> None:
        self._losses_in_last_epoch, self._losses_in_epoch = self._losses_in_epoch, 0
        self._catch_up(waits=not self._on_cuda)  # Many programs have one step in each epoch.

    def on_success(self) -> None:
        self._catch_up(waits=True)
        is_open = not self._done and self._deferred is None and self._updates and self._can_read_weights
        if is_open and any(weight.isnan().any() for weight in self._spoilt().values()):
            suspect = _Suspect(self._last or self.run.position(), None, None, None)
            suspect.origin = self._find_origin(suspect)
            self._deferred = self._finding(suspect, "the run has ended with weights that are not finite")
        if self._deferred is not None:
            self.run.report.warn(self._deferred)

    def on_failure(self) -> None:
        """Reads the losses that have arrived, since a hook may have raised for the NaN weights that one has caused."""
        if self._on_cuda and self.run.world_size == 1:  # Other ranks must not be kept waiting.
            self._collect()
            self._judge()

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if not (failure.in_step and _ABOUT_NAN.search(str(failure.error))) or self.run.layout == "sharded":
            return
        from lightning_safe.training.nan import trace

        at = self.run.position()
        step = self._suspect_of(self._step, None).step if self._step and at.loop == "training" else None
        step = step or RecordedStep((failure.batch, at.batch, at.loader))
        suspect = _Suspect(at, None, step, self.run.samples())
        origin = self.run.replay(step, functools.partial(trace.origin_of_error, type(failure.error)))
        if isinstance(origin, Origin):
            suspect.origin = self._find_origin(suspect) if origin.kind is OriginKind.WEIGHT else origin
            yield self._finding(suspect, "a value that is not finite caused this error")

    def close(self) -> None:
        self._step = self._suspect = None
        self._row, self._probes = [], GradientProbes()

    def _suspect_of(self, step: _Step, value: float | None) -> _Suspect:
        if step.held is not None and step.record is not None:
            record = step.record._replace(args=(step.held.batch(), *step.record.args[1:]))
            return _Suspect(step.at, value, record if step.held.is_whole() else None, step.held.samples)
        if self._step is None or self._step.at is not step.at or self._step.record is None:
            return _Suspect(step.at, value, None, None)
        return _Suspect(step.at, value, self._step.record.kept_alive(), self.run.samples())

    def _collect(self, waits: bool = False) -> None:
        for reader in self._readers.values():
            for value, step in reader.rest() if waits else reader.arrived():
                self._read(value, step)
                if step.held is not None:
                    step.held.unread_losses -= 1

    def _catch_up(self, waits: bool) -> None:
        self._collect(waits)
        self._judge()
        if len(self._row) >= self._losses_in_last_epoch > 1:
            self._say_row()

    def _look_after_backward(self, batch: int) -> None:
        if self._readers:
            self._collect(waits=self._stops and self._on_cuda)
        if self._suspect is not None or self.run.scaler is not None or not self._can_read_weights:
            return
        if self._on_cpu:
            is_finite = self._probes.are_finite(self.run.model)
        elif self._stops and is_power_of_two(batch):
            weights = torch.nn.Module.parameters(self.run.model)
            is_finite = all(tensors.are_finite(weight.grad for weight in weights if weight.grad is not None))
        else:
            return
        if not is_finite:
            self._suspect = self._suspect_of(self._step or _Step(self.run.position()), None)

    def _examine(self, suspect: _Suspect, optimizer: Optimizer) -> None:
        """Replays the step while the weights are still its own, if harm is certain."""
        gradients = [weight.grad for weight in tensors.held_by([optimizer]) if weight.grad is not None]
        is_bad = not all(tensors.are_finite(gradients))
        will_spoil = is_bad and (self._stops or _applies_any_gradient(optimizer))
        may_mislead = suspect.has_log_of_negative and not is_bad and not tensors.are_zero(gradients)
        if self._replays < MOST_REPLAYS and (will_spoil or may_mislead):
            self._replays += 1
            origin = suspect.origin = self._find_origin(suspect)
            if isinstance(origin, Origin) and (self._stops if will_spoil else origin.misleads):
                self._say(suspect)

    def _look_at_scale(self) -> None:
        scaler = self.run.scaler
        if self._on_cuda:
            scales = [scale for scale, _ in self._scales.arrived()]
            self._scales.add(scaler.scale(torch.ones((), dtype=torch.float32, device=self.run.device)), None)
        else:
            scales = [scaler.get_scale()]
        if scales and scales[-1] < SMALLEST_SCALE:
            suspect = self._suspect_of(self._step or _Step(self.run.position()), None)
            suspect.origin = self._find_origin(suspect)
            opening = f"the gradient scaler skips every step, and its scale has collapsed to {scales[-1]:.2g}"
            self._done = True
            self.run.report.warn(replace(self._finding(suspect, opening), id="loss-scale-collapsed"))

    def _read(self, value: float, step: _Step) -> None:
        at = step.at
        if math.isfinite(abs(value)):
            self._row = []
            if self._history.add(at.step, value.real) and not self._has_diverged:
                self._look_for_divergence()
            return
        suspect = self._suspect_of(step, value)
        if self._suspect is None or (self._suspect.value is None and self._suspect.at == at):
            self._suspect = suspect
        # Only the first keeps its batch.
        self._row.append(replace(suspect, step=None) if self._row else suspect)
        if self._stops or len(self._row) >= LONGEST_SKIP:
            self._say_row()

    def _look_for_divergence(self) -> None:
        """Asks the weights too, since a term that is switched on later can also make the loss that large."""
        weights = [
            w.detach()
            for w in torch.nn.Module.parameters(self.run.model)
            if w.requires_grad and tensors.is_plain(w) and w.numel()
        ]
        largest = max(tensors.numbers([weight.abs().max() for weight in weights if self._can_read_weights]), default=0)
        if LARGE_WEIGHT < largest < math.inf:
            self._has_diverged = True
            self.run.report.warn(
                Finding(
                    "loss-diverged",
                    f"the run has diverged: {self._history.growth(self.run.optimizers())}.",
                    evidence=f"confirmed: it has stayed there, and a weight has reached {largest:.3g}.",
                    fix="lower the learning rate, and scale the inputs and targets to about 1.",
                )
            )

    def _judge(self) -> None:
        """Reports a suspect that has left NaN in the weights, and forgets it once the optimizer has had its turn."""
        if self._done or (suspect := self._suspect) is None:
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
        return search.find(self.run, suspect.step, suspect.value is None, is_spoilt=bool(self._spoilt()))

    def _say_row(self) -> None:
        if not self._done and self._row:
            first = self._row[0]
            first.origin = first.origin or self._find_origin(first)
            self._say(first)

    def _say(self, suspect: _Suspect) -> None:
        # An overflowing loss may go on for some steps before its gradient does.
        first = self._row[0] if self._row and self._row[0].at <= suspect.at else suspect
        has_peers = self.run.world_size > 1
        if has_peers and first.value is not None:
            self.run.peers.post(f"non-finite-loss/{first.at.step}", str(self.run.rank))
        finding = self._deferred or self._finding_of(first, suspect)
        is_own = isinstance(suspect.origin, Origin) and suspect.origin.kind is not OriginKind.WEIGHT
        is_late = suspect.value is None or (self._on_cuda and not self._stops)
        if has_peers and is_late and not is_own and self._deferred is None:
            # It may have come with the averaged gradients, and then its own rank speaks before the next step's end.
            self._deferred, self._suspect = finding, None
            return
        # Where another rank's loss was bad one step earlier, this is said only at the end, if that rank has not spoken.
        earlier = self.run.peers.read(f"non-finite-loss/{first.at.step - 1}") if has_peers and is_late else None
        self._done, self._deferred = True, None if earlier in (None, str(self.run.rank)) else finding
        self.close()
        if self._deferred is None:
            self.run.report.warn(finding)

    def _finding_of(self, first: _Suspect, suspect: _Suspect) -> Finding:
        suspect.origin = suspect.origin or self._find_origin(suspect)
        on_rank = f" on rank {self.run.rank}" * (self.run.world_size > 1)
        if first.value is not None:
            return self._finding(suspect, f"the loss first became {first.value}{on_rank} at step {first.at.step}")
        return self._finding(
            suspect, f"a gradient was not finite{on_rank} at step {first.at.step}, though the loss was"
        )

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


def _applies_any_gradient(optimizer: Optimizer) -> bool:
    """Tells whether it is sure to apply a bad gradient. Others may skip it, as fused ones do for a scaler."""
    return type(optimizer).step.__module__.startswith("torch.") and getattr(optimizer, "found_inf", None) is None
