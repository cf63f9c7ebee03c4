from pathlib import Path

import torch

from lightning_safe.checkpoints import checkpoint_internals, contents, folders
from lightning_safe.checkpoints.folders import Plan
from lightning_safe.findings import Finding, in_units
from lightning_safe.host.run import TrainerCheck, TrainerRun


class CheckpointFolder(TrainerCheck):
    """Before the first step, stops if the checkpoints' folder cannot be written, and warns if it lacks the space."""

    name = "checkpoint-folder"
    needs = (TrainerRun, *checkpoint_internals.NAMES, *checkpoint_internals.MODEL_NAMES)
    _plans: list[Plan] | None = None
    fit_only = True

    def on_epoch_start(self) -> None:
        """Looks once. At ``start``, a run may have nothing left to train, and a hook may yet make the folder."""
        if self._plans is not None or self.run.rank != 0:
            return
        self._plans = list(checkpoint_internals.plans(trainer := self.run.trainer))
        if self._plans:
            checkpoint_internals.after_local_saves(trainer, self.patches, self._after_save)
        for plan in self._plans:
            if reason := folders.why_unwritable(plan.folder):
                (self.run.report.stop if plan.is_certain else self.run.report.warn)(_unwritable(plan.folder, reason))
            elif self.run.layout != "sharded" and checkpoint_internals.saves_model_as_it_is(trainer):
                self._check_space(plan.folder, plan.files, self._least_size(plan))

    def _after_save(self, checkpoint: object, file: Path) -> None:
        for plan in [plan for plan in self._plans or () if plan.folder == file.parent]:
            self._plans = [other for other in self._plans or () if other.folder != plan.folder]
            has_optimizers = isinstance(checkpoint, dict) and "optimizer_states" in checkpoint
            if has_optimizers != plan.weights_only:
                self._check_space(plan.folder, plan.files - 1, file.stat().st_size)
        if not self._plans:
            self.patches.remove()

    def _least_size(self, plan: Plan) -> int:
        """Estimates a file's size, with Adam's two moments. Other optimizers' state shows in the first file."""
        adams = [] if plan.weights_only else [o for o in self.run.optimizers() if isinstance(o, torch.optim.Adam)]
        trained = (p for adam in adams for group in adam.param_groups for p in group["params"] if p.requires_grad)
        weights = [*self.run.model.parameters(), *checkpoint_internals.saved_buffers(self.run.trainer)]
        return contents.size_of(weights) + 2 * contents.size_of(trained)

    def _check_space(self, folder: Path, files: int, size: int) -> None:
        free = folders.free_space(folder)
        if free is not None and free < files * size:
            self.run.report.warn(
                Finding(
                    "checkpoint-space",
                    f"the checkpoints need {in_units(files * size)} in {folder}, and {in_units(free)} is free.",
                    evidence=f"{files} to come, of about {in_units(size)} each. One with a new name is written "
                    "before an old one goes.",
                    fix="free some space, lower save_top_k, or give ModelCheckpoint a dirpath on a larger disk.",
                )
            )


def _unwritable(folder: Path, reason: str) -> Finding:
    return Finding(
        "checkpoint-unwritable",
        f"checkpoints cannot be written to {folder}.",
        evidence=f"confirmed: {reason}.",
        fix="give ModelCheckpoint another dirpath, or the Trainer another default_root_dir.",
    )
