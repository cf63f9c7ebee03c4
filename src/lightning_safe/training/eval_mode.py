import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from lightning_safe.check import Position
from lightning_safe.core import tensors, torch_internals
from lightning_safe.core.builtin import TrainingCheck
from lightning_safe.core.facts import BuiltinRun, LearningFacts
from lightning_safe.findings import Finding, listed

UPDATES_IN_A_ROW = 2


@dataclass
class _Trained:
    """The smallest module that holds all that one optimizer trains, and its layers that depend on the mode."""

    path: str
    module: weakref.ref[Module]
    sensitive: weakref.WeakValueDictionary[str, Module]
    was_training: bool = True
    since: Position | None = None
    updates: int = 0


class EvalMode(TrainingCheck):
    """Warns if a hook has left a whole network in eval mode, while it is still being trained."""

    name = "eval-mode"
    needs = (LearningFacts, *torch_internals.MODE_SENSITIVE_NAMES)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._trained: dict[int, _Trained | None] = {}

    def on_epoch_start(self) -> None:
        if not self._trained.keys() >= set(map(id, self.run.optimizers())):
            self.wake()

    def before_training_step(self, args: Sequence[Any]) -> None:
        """Notes a change of mode between two steps. A step that sets the mode itself knows what it does."""
        for trained in filter(None, self._trained.values()):
            if trained.was_training and (module := trained.module()) is not None and not module.training:
                trained.since, trained.updates = self.run.position(), 0

    def before_update(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._trained:
            self._trained[id(optimizer)] = _trained_by(optimizer, self.run.model)
        if (trained := self._trained[id(optimizer)]) is None:
            if not any(self._trained.values()) and self._trained.keys() >= set(map(id, self.run.optimizers())):
                self.sleep()  # No layer that is trained depends on the mode.
            return
        for other in filter(None, self._trained.values()):
            other.was_training = (module := other.module()) is None or module.training
        if trained.was_training:
            trained.since = None
        elif trained.since is not None:
            trained.updates += 1
            if trained.updates == UPDATES_IN_A_ROW:
                self._warn(trained, optimizer)

    def _warn(self, trained: _Trained, optimizer: Optimizer) -> None:
        layers = [f"{path} ({type(layer).__name__})" for path, layer in trained.sensitive.items() if not layer.training]
        is_learning = any(weight.grad is not None for weight in tensors.held_by([optimizer]))
        if layers and is_learning:
            self.run.report.warn(
                Finding(
                    "left-in-eval-mode",
                    f"{trained.path or 'the model'} has been trained in eval mode for {trained.updates} steps, which "
                    f"changes what {listed(layers, most=3)} compute{'s' * (len(layers) == 1)}.",
                    where=f"since rank {self.run.rank}, {trained.since}",
                    evidence="confirmed: it was in training mode in the step before, so a hook has changed it.",
                    fix="call .train() again at the end of the hook that calls .eval(). Lightning sets the mode back "
                    "only around its own validation loop.",
                )
            )


def _trained_by(optimizer: Optimizer, model: Module) -> _Trained | None:
    held = {id(weight) for weight in tensors.held_by([optimizer]) if weight.grad is not None}
    paths = [name.split(".")[:-1] for name, weight in model.named_parameters() if id(weight) in held]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    common = [names[0] for names in shared] if paths else None
    while common is not None:
        module = Module.get_submodule(model, path := ".".join(common))
        layers = module.named_modules(prefix=path)
        sensitive = {
            name: part for name, part in layers if part.training and torch_internals.is_sensitive_to_mode(part)
        }
        # Freezing only a BatchNorm's statistics is a recipe, not a slip.
        if sensitive and path not in sensitive:
            return _Trained(path, weakref.ref(module), weakref.WeakValueDictionary(sensitive), module.training)
        common = common[:-1] if common else None
    return None
