from collections.abc import Iterator
from dataclasses import replace

from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.distributed.parameters import unused_parameters
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding


class UnusedParameters(BuiltinCheck):
    """Names the parameters whose gradients DDP has waited for in vain."""

    name = "unused-parameters"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None and run.layout == "replicated"

    def explain(self, failure: Failure) -> Iterator[Finding]:
        if "unused-parameters" not in failure.suspects:
            return
        # DDP numbers the parameters of the module that it wraps.
        if finding := unused_parameters(failure.model, str(failure.error) if self.run.wraps_whole_model else ""):
            yield replace(finding, where=failure.position)
