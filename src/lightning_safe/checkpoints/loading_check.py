from collections.abc import Iterator
from pathlib import Path

from lightning_safe.checkpoints import contents, files, load_errors
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, listed


class CheckpointLoading(BuiltinCheck):
    """Warns of a value that will keep a checkpoint from loading under `weights_only`, and says why a load failed."""

    name = "checkpoint-loading"

    def start(self) -> None:
        self._is_strict = self.run.rank == 0 and self.run.loads_weights_only()
        self._has_seen_hyperparameters = self._has_seen_a_file = not self._is_strict

    def on_epoch_start(self) -> None:
        if self._has_seen_hyperparameters:
            return
        self._has_seen_hyperparameters = True
        if self.run.checkpoint_plans() and self.run.saves_model_as_it_is():
            found = {name: contents.blocking_classes(value) for name, value in self.run.hyperparameters()}
            if classes := sorted({name for names in found.values() for name in names}):
                places = [
                    f"the hyperparameter {name} holds {listed(names, 3)}" for name, names in found.items() if names
                ]
                self._warn("this run's checkpoints", classes, places)

    def after_save(self, checkpoint: object, file: Path) -> None:
        if self._has_seen_a_file:
            return
        self._has_seen_a_file = True
        if classes := files.blocking_classes(file):
            kinds = ((path, f"{type(v).__module__}.{type(v).__qualname__}") for path, v in contents.leaves(checkpoint))
            places = [f"checkpoint{path} is a {kind}" for path, kind in kinds if kind in classes]
            self._warn(str(file), classes, places or [f"it holds {listed(classes)}"])

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if load := self.run.failed_load(failure.error):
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
