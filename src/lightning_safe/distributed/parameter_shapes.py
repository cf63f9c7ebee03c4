from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.distributed.parameters import shapes_differ


class ParameterShapes(BuiltinCheck):
    """Stops ranks that have built different models, before DDP wraps them."""

    name = "parameter-shapes"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None and run.wraps_whole_model

    def before_setup(self) -> None:
        self.run.report.stop(*shapes_differ(self.run.model, self.run.peers))
