from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.errors.model import inspect_model


class ModelStructure(BuiltinCheck):
    """Warns of layers in a plain list or dict, and of `nn.DataParallel` inside the model."""

    name = "model-structure"
    fit_only = True

    def before_setup(self) -> None:
        self.run.report.warn_from_leader(*inspect_model(self.run.model, with_metrics=False))
