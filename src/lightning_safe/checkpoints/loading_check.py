from collections.abc import Iterator
from pathlib import Path

from lightning_safe.checkpoints import checkpoint_internals, contents, files, load_errors
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed
from lightning_safe.host.run import TrainerCheck, TrainerRun


class CheckpointLoading(TrainerCheck):
    """Warns of a value that will keep a checkpoint from loading under `weights_only`, and says why a load failed."""

    name = "checkpoint-loading"
    needs = (TrainerRun, *checkpoint_internals.NAMES, *checkpoint_internals.MODEL_NAMES)

    def start(self) -> None:
        is_strict = self.run.rank == 0 and checkpoint_internals.loads_weights_only(self.run.arguments)
        self._has_seen_hyperparameters = not is_strict
        if is_strict:
            checkpoint_internals.after_local_saves(self.run.trainer, self.patches, self._after_save)

    def on_epoch_start(self) -> None:
        if self._has_seen_hyperparameters:
            return
        self._has_seen_hyperparameters = True
        if any(checkpoint_internals.plans(trainer := self.run.trainer)) and checkpoint_internals.saves_model_as_it_is(
            trainer
        ):
            found = {
                name: contents.blocking_classes(value) for name, value in checkpoint_internals.hyperparameters(trainer)
            }
            if classes := sorted({name for names in found.values() for name in names}):
                places = [
                    f"the hyperparameter {name} holds {listed(names, 3)}" for name, names in found.items() if names
                ]
                self._warn("this run's checkpoints", classes, places)

    def _after_save(self, checkpoint: object, file: Path) -> None:
        self.patches.remove()  # One file shows it.
        if not contents.holds_only_plain_types(checkpoint) and (classes := files.blocking_classes(file)):
            kinds = ((path, f"{type(v).__module__}.{type(v).__qualname__}") for path, v in contents.leaves(checkpoint))
            places = [f"checkpoint{path} is a {kind}" for path, kind in kinds if kind in classes]
            self._warn(str(file), classes, places or [f"it holds {listed(classes)}"])

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if load := checkpoint_internals.failed_load(self.run.trainer, failure.error):
            yield from filter(None, [load_errors.explain(load, failure.error, failure.model, self.run.stage == "fit")])

    def _warn(self, what: str, classes: list[str], places: list[str]) -> None:
        self.run.report.warn(
            Finding(
                "checkpoint-blocked",
                f"{what} will not load under weights_only=True, which is the default.",
                details=tuple(places[:5]),
                fix="save a plain value, such as str(path), or leave it out with save_hyperparameters(ignore=...). "
                f"Or pass weights_only=False to fit, or allow {listed(classes)} with "
                "torch.serialization.add_safe_globals, and do the same wherever you load the file.",
            )
        )
