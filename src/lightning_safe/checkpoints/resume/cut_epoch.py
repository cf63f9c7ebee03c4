"""Sees what the hooks at an epoch's end change when ``max_steps`` or a timer has ended that epoch early."""

from typing import Any

from pytorch_lightning import Trainer

from lightning_safe.checkpoints.resume import attributes, settings, writes
from lightning_safe.checkpoints.resume.attributes import Attributes
from lightning_safe.core import torch_internals
from lightning_safe.core.usercode import inherits

_SAMPLED_WEIGHTS = 32


class CutEpoch:
    """Compares the run before and after those hooks. Create it before they run."""

    def __init__(self, trainer: Trainer, found: Attributes) -> None:
        self._trainer, self._found = trainer, found
        prunes = any(inherits(callback, "ModelPruning") for callback in trainer.callbacks)  # type: ignore[attr-defined]
        has_hooks = prunes or writes.user_hooks(trainer, "on_train_epoch_end")
        self._before = (found.read(), self._training_marks()) if has_hooks else None

    def record(self) -> dict[str, Any] | None:
        """Returns whether the hooks have changed the training, and which attributes; ``None`` if there is no hook."""
        if self._before is None:
            return None
        marks, training = self._before
        changed = [path for path in attributes.changed(marks, self._found.read()) if not self._is_of_monitor(path)]
        return {"trained": training != self._training_marks(), "changed": sorted(changed)}

    def _is_of_monitor(self, path: str) -> bool:
        return inherits(self._found.locate(path)[0], "Checkpoint", "EarlyStopping", "Timer")

    def _training_marks(self) -> object:
        """Returns a value that changes when a weight, a learning rate or a schedule does."""
        trainer = self._trainer
        weights = list(torch_internals.saved_tensors_of(trainer.lightning_module).values())
        versions = [(id(weight), torch_internals.version_of(weight)) for weight in weights]
        some = weights[:: len(weights) // _SAMPLED_WEIGHTS + 1]  # A write through `data` has no version.
        schedules = [value for config in trainer.lr_scheduler_configs for value in vars(config.scheduler).values()]
        return versions, list(map(attributes.digest, some + schedules)), settings.learning_rates(trainer)
