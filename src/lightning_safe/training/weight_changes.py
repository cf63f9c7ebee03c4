from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_safe.core import graphs, tensors, torch_internals
from lightning_safe.core.builtin import TrainingCheck, is_power_of_two, next_power_of_two
from lightning_safe.core.facts import BuiltinRun, LearningFacts
from lightning_safe.core.tensors import reading
from lightning_safe.core.torch_internals import is_sensitive_to_mode
from lightning_safe.findings import Finding
from lightning_safe.training.patience import FEWEST_BATCHES, is_conclusive, is_overdue

# Programs hold every weight still on purpose for a while: to calibrate, to fill a buffer, or to accumulate.
PATIENT_EPOCHS, PATIENT_BATCHES = 10, 1000
FEWEST_STILL_EPOCHS = 3


class WeightChanges(TrainingCheck):
    """Warns if a run, or many epochs of it, have changed no weight, and says why."""

    name = "weight-changes"
    needs = (LearningFacts, *torch_internals.MODE_SENSITIVE_NAMES, *torch_internals.COMPILER_NAMES)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        # Checksums by id. They are dropped once a weight has changed, and taken again if the rate has fallen to 0.
        self._before: dict[int, Tensor] = {}
        # The latest after updates 1, 2, 4, ..., since a program may put its weights back before they are compared.
        self._between: dict[int, Tensor] = {}
        self._hook: RemovableHandle | None = None
        self._has_seen_update = False
        self._next_look = FEWEST_BATCHES
        # Whether the last loss that was looked at is not 0. It is read only when no weight has changed.
        self._has_loss: Tensor | None = None
        self._epochs = self._backwards = self._updates = self._with_gradients = self._with_rate = 0
        self._first_batch = 0
        self._has_begun = self._has_learnt = self._has_graph = self._is_due = False
        self._scale: float | None = None
        # Once the model learns, one weight that has changed stands for all: its id, and its latest checksum.
        self._witness: tuple[int, Tensor] | None = None

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.layout != "sharded" and run.device.type != "xla"

    @property
    def _batches(self) -> int:
        """The number of batches since the checksums were taken."""
        return self.run.progress.batches - self._first_batch

    def on_epoch_start(self) -> None:
        if self._before and self._batches >= self._next_look:
            self._next_look = 2 * self._batches
            self._judge(is_over=False)
        if self._has_learnt and not self._before and (not _has_rate(self.run.optimizers()) or self._stands_still()):
            self._remember()

    def before_training_step(self, args: Sequence[Any]) -> None:
        if not self._has_begun:
            self._has_begun = True
            if tensors.held_by(self.run.optimizers()) and not self.run.is_smoke_test:
                self._remember()

    def before_backward(self, loss: Tensor) -> None:
        if self._before:
            self._backwards += 1
            is_due = (self._is_due or is_power_of_two(self._backwards)) and not tensors.is_capturing(self.run.device)
            if is_due and isinstance(loss, Tensor):
                # A loss of 0 is a placeholder, as while a buffer fills.
                self._has_loss = loss.detach().any() if tensors.is_plain(loss) else None
                self._has_graph = _has_graph(loss)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._before:
            self._updates += 1
            self._with_rate += not self._with_rate and _has_rate([optimizer])
            if not self._with_gradients and (self._updates <= 64 or self._updates % 61 == 0):
                self._with_gradients = any(weight.grad is not None for weight in tensors.held_by([optimizer]))
            if (self._is_due or is_power_of_two(self._updates)) and self._with_rate:
                self._is_due = False
                self._look_after_step(optimizer)

    def on_batch_end(self) -> None:
        if self._hook is not None:
            self._unhook()
        if self._before and not self._updates and is_power_of_two(self._batches):  # The program may update by hand.
            self._between |= _checksums(self._weights().values())
        if self._has_begun and not self._before:
            self.sleep()
        elif self._with_gradients and self._with_rate and self._backwards and self._batches > FEWEST_BATCHES:
            self._sleep_until_next_look()

    def on_epoch_end(self) -> None:
        self._epochs += 1

    def on_success(self) -> None:
        if self._before:
            self._judge(is_over=is_conclusive(self.run, self._batches))

    def close(self) -> None:
        self._before, self._between = {}, {}
        self._unhook()

    def _stands_still(self) -> bool:
        """Tells whether the witness has not changed since the last look. The looks get rarer as the run goes on."""
        if self._witness is None or self._batches < self._next_look:
            return False
        (key, before), weight = self._witness, self._weights().get(self._witness[0])
        self._next_look = self._batches + max(FEWEST_BATCHES, self.run.progress.batches // 4)
        if weight is None or not tensors.is_plain(weight):
            return True
        self._witness = key, tensors.checksum(weight)
        return not tensors.has_changed(weight, before)

    def _sleep_until_next_look(self) -> None:
        """Skips to the step before the next power of two. Once all that an update needs has been seen, none counts."""
        if is_power_of_two(self._batches + 1):
            self._is_due = True
        elif not self._is_due:
            self.sleep(until=self._first_batch + next_power_of_two(self._batches) - 1)

    def _look_after_step(self, optimizer: Optimizer) -> None:
        """Takes checksums after this update, unless a hook would make torch compile again or would be saved."""
        due = tensors.held_by([optimizer])

        def look(*_: object) -> None:
            if due and not tensors.is_capturing(self.run.device):
                self._between |= _checksums(due)
                self._has_seen_update = True
                due.clear()

        self._unhook()
        cls = type(optimizer)
        leaves_out_hooks = cls.__getstate__ is Optimizer.__getstate__ and cls.state_dict is Optimizer.state_dict
        if leaves_out_hooks and not torch_internals.may_compile():
            with suppress(AttributeError):  # A wrapper of an optimizer may have no hooks.
                self._hook = optimizer.register_step_post_hook(look)

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _weights(self) -> dict[int, Tensor]:
        weights = [*tensors.held_by(self.run.optimizers()), *Module.parameters(self.run.model)]
        return {id(weight): weight for weight in weights}

    def _remember(self) -> None:
        if all(map(tensors.is_plain, (weights := self._weights()).values())):
            self._before = _checksums(weights.values())
        self._next_look, self._has_loss, self._has_seen_update = FEWEST_BATCHES, None, False
        self._epochs = self._backwards = self._updates = self._with_gradients = self._with_rate = 0
        self._first_batch, self._scale, self._is_due = self.run.progress.batches, self._read_scale(), False
        self.wake()

    def _read_scale(self) -> float | None:
        with reading():
            return None if self.run.scaler is None else float(self.run.scaler.get_scale())

    def _judge(self, is_over: bool) -> None:
        if self._batches < FEWEST_BATCHES:
            return
        now, before, between, self._between = self._weights(), self._before, self._between, {}
        seen = [(key, checksum) for key, checksum in (*before.items(), *between.items()) if key in now]
        is_late = self._epochs >= PATIENT_EPOCHS and self._batches >= PATIENT_BATCHES
        is_sure = is_over or (not self._backwards and self.run.lacks_return)
        changed = next((key for key, checksum in seen if tensors.has_changed(now[key], checksum)), None)
        if now.keys() != before.keys() or changed is not None:
            self._before, self._has_learnt, self._next_look = {}, True, self._batches + FEWEST_BATCHES
            witnesses = _checksums([now[changed]] if changed is not None else [])
            self._witness = next(iter(witnesses.items()), None)
        elif (is_sure or is_late or is_overdue(self.run, self._batches)) and (cause := self._cause(is_sure)):
            self._before, self._has_learnt = {}, False
            message = f"no weight has changed in {self._epochs} epoch(s), or {self._batches} batches: {cause[0]}."
            evidence = "confirmed by a checksum of every parameter."
            self.run.report.warn(Finding("no-weight-changed", message, evidence=evidence, fix=cause[1]))

    def _cause(self, is_over: bool) -> tuple[str, str] | None:
        """Returns the cause and its fix; ``None`` while a healthy run may be warming up, or filling a buffer."""
        if self._has_learnt:
            if self.run.has_other_passes and not self._updates:
                return None
            fix = (
                "give the schedule the run's true length, such as trainer.estimated_stepping_batches, or stop earlier."
            )
            has_ended = self._epochs > 1 and self._updates and not self._with_rate
            if has_ended:
                return "the learning rate has fallen to 0 and stayed there", fix
            # A run may end with a few epochs of calibration, or with nothing left to learn.
            share = 1 / 4 if self._backwards else 1 / 2
            is_long = self._epochs >= FEWEST_STILL_EPOCHS and self._batches >= share * self.run.progress.batches
            gradients = [weight.grad for weight in self._weights().values() if weight.grad is not None]
            if not is_long or (self._with_gradients and not (gradients and tensors.are_zero(gradients))):
                return None
        if not self._backwards and not self._with_gradients:
            fix = "return the loss from training_step; under manual optimisation, call self.manual_backward(loss)."
            return ("no backward pass has run", fix) if is_over and not _fits_buffers(self.run.model) else None
        has_loss = self._has_loss is not None and tensors.numbers([self._has_loss])[0]
        if self._backwards and not has_loss:
            return None
        if self._backwards and not self._has_graph:
            fix = "return the loss that the model computed: torch.tensor(...) and .item() drop its graph."
            return "the loss is a new tensor, with no graph that leads to the weights", fix
        if not self._updates:
            fix = "under manual optimisation, call optimizer.step() after the backward pass."
            return "no optimizer has made a step", fix
        if not self._with_gradients:
            fix = "give the optimizer the layers that are trained, and call zero_grad before backward, not after it."
            return "at its step, the optimizer holds no parameter with a gradient, only frozen or replaced ones", fix
        if not self._with_rate:
            fix = 'give it a value above 0. A warm-up from 0 needs {"scheduler": ..., "interval": "step"}.'
            return ("the learning rate is 0", fix) if self._epochs > 1 else None  # A warm-up may count epochs.
        # The loss check speaks of a scaler that skips, and of NaN.
        finite = tensors.numbers([weight.isfinite().all() for weight in self._weights().values()])
        if has_loss and self._has_seen_update and self._read_scale() == self._scale and all(finite):
            fix = "look for a step function, such as round, or a dead layer before the loss. In half precision, small "
            return "every gradient is 0, or every update too small for the weights", f"{fix}updates are lost."
        return None


def _checksums(weights: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(weight): tensors.checksum(weight) for weight in weights if tensors.is_plain(weight)}


def _has_graph(loss: Tensor) -> bool:
    """Tells whether a loss leads to weights. A new tensor has only its own node, and Lightning's division."""
    first = list(islice(graphs.nodes(loss.grad_fn), 3))
    return len(first) > 2 or any(isinstance(getattr(node, "variable", None), Parameter) for node in first)


def _fits_buffers(model: Module) -> bool:
    """Tells whether the model may learn in its buffers with no gradient, as k-means or a memory bank does."""
    return any(list(part.buffers(recurse=False)) and not is_sensitive_to_mode(part) for part in Module.modules(model))


def _has_rate(optimizers: Sequence[Optimizer]) -> bool:
    """Tells whether any rate is not 0. One that is a tensor may be on the GPU, and is not read."""
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    return any(not isinstance(rate, int | float) or rate != 0 for rate in rates)
