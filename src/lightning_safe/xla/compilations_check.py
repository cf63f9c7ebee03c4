from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.xla.recompiles import RecompileWatch, compilations


class XLACompilations(BuiltinCheck):
    """Warns if XLA compiles the step again for almost every batch."""

    name = "xla-compilations"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type == "xla" and run.rank == 0

    def start(self) -> None:
        self._watch = RecompileWatch()

    def on_batch(self, batch: object) -> None:
        if finding := self._watch.observe(batch, compilations()):
            self.run.report.warn(finding)
