import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from lightning_safe.core import tensors
from lightning_safe.core.builtin import TrainingCheck
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.frames import stack, user_place
from lightning_safe.core.tensors import reading
from lightning_safe.findings import Finding
from lightning_safe.training.observer import Marks

STEPS_IN_A_ROW = 3


@dataclass
class _Watch:
    """Watches one small parameter of an optimizer.

    Its gradient is the same tensor as at the last step, or it was cleared. It has no reference to either: a strong one
    would keep them alive, and ``swap_tensors`` refuses a weak one.
    """

    optimizer: weakref.ref[Optimizer]
    weight_id: int
    gradient: Marks
    stepped_with: Tensor | None = None
    hooks: tuple[RemovableHandle, ...] = ()
    seen: bool | None = None
    # For each backward pass since the last step, whether it added to what that step had used; `None` if it was zero.
    added: tuple[bool | None, ...] = ()
    stale_steps: int = 0

    def weight(self) -> Tensor | None:
        held = [] if (optimizer := self.optimizer()) is None else tensors.held_by([optimizer])
        return next((weight for weight in held if id(weight) == self.weight_id), None)

    def look(self, _: Tensor) -> None:
        """Notes whether the gradient is still that of the last step, just before a new one is added."""
        gradient = getattr(self.weight(), "grad", None)
        if self.stepped_with is not None and not tensors.is_capturing(self.stepped_with.device):
            with reading():
                is_zero = gradient is None or not gradient.any()
                self.seen = None if gradient is None or is_zero else torch.equal(gradient, self.stepped_with)

    def add_hooks(self, weight: Tensor) -> None:
        """Hooks the weight before and after a gradient is added. ``autograd.grad`` adds none, and skips the second."""

        def count(_: Tensor) -> None:
            self.added += (self.seen,)

        before = weight.register_hook(unserializable_hook(lambda new: self.look(new)))
        self.hooks = before, weight.register_post_accumulate_grad_hook(count)

    def remove_hooks(self) -> None:
        for hook in self.hooks:
            hook.remove()


class StaleGradients(TrainingCheck):
    """Warns if an optimizer's gradients are not cleared between its steps."""

    name = "stale-gradients"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._watches: dict[int, _Watch | None] = {}

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.layout != "sharded" and run.device.type != "xla" and run.clears_gradients_itself

    def before_update(self, optimizer: Optimizer) -> None:
        if (key := id(optimizer)) not in self._watches:
            weights = [weight for weight in tensors.held_by([optimizer]) if tensors.is_plain(weight.grad)]
            weight = min(weights, key=Tensor.numel, default=None)
            self._watches[key] = None
            if weight is not None and weight.grad is not None:
                (gradient := Marks()).put(weight.grad, True)
                self._watches[key] = _Watch(weakref.ref(optimizer), id(weight), gradient)
        elif (watch := self._watches[key]) is not None and not self._is_still_suspect(watch, optimizer):
            self._watches[key] = None
            watch.remove_hooks()

    def close(self) -> None:
        for watch in filter(None, self._watches.values()):
            watch.remove_hooks()
        self._watches = {}

    def _is_still_suspect(self, watch: _Watch, optimizer: Optimizer) -> bool:
        gradient = None if (weight := watch.weight()) is None else weight.grad
        if weight is None or gradient is None or not watch.gradient.get(gradient) or not weight.requires_grad:
            return False
        if not watch.hooks:  # Only the values tell `zero_grad(set_to_none=False)` from none at all.
            watch.add_hooks(weight)
        elif watch.added[:1] != (True,) or None in watch.added:
            return False
        elif (stale := watch.stale_steps + 1) == STEPS_IN_A_ROW:
            self.run.report.warn(
                Finding(
                    "gradients-not-cleared",
                    f"the gradients of {type(optimizer).__name__} have not been cleared in {stale} steps, so each "
                    "step uses the sum of all so far.",
                    where="; ".join([user_place(stack()), f"rank {self.run.rank}, {self.run.position()}"]),
                    evidence=f"confirmed: in {stale} steps in a row, backward added to the last step's gradient.",
                    fix="call optimizer.zero_grad() before each backward pass, or after each step.",
                )
            )
            return False
        else:
            watch.stale_steps = stale
        watch.stepped_with, watch.added = gradient.detach().clone(), ()
        return True
