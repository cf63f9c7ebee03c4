from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.findings import Finding
from lightning_safe.xla import runtime


class XLAPrecisionCheck(BuiltinCheck):
    """Stops a run that XLA would silently compute in another precision than it asks for."""

    name = "xla-precision"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type == "xla"

    def on_connected(self) -> None:
        if self.run.precision == "16-true":
            message = 'XLAPrecision("16-true") silently trains in float32.'
            self.run.report.stop(Finding("xla-precision", message, fix='use "bf16-true" or "32-true".'))
        if self.run.world_size == 1:  # Workers are new processes, which no earlier run has used.
            self.run.report.stop(*runtime.wrong_precision(self.run.device))
