from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lightning_safe.core import signatures, tensors
from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.cuda import facts
from lightning_safe.cuda.environment_rules import why_no_gpu
from lightning_safe.cuda.errors import explain_gpu_error
from lightning_safe.errors import holders
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding

HELD_BYTES = 2**24


class GPUErrors(BuiltinCheck):
    """Keeps what is needed of the last few batches from the host, and after a CUDA error runs them again on the CPU."""

    name = "gpu-errors"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type == "cuda"

    def on_batch(self, batch: object) -> None:
        self.run.recent_batches.add(batch, self.run.position(), self.run.samples())

    def before_training_step(self, args: Sequence[Any]) -> None:
        if not tensors.is_capturing(self.run.device):
            self.run.recent_batches.let_go()  # A move from memory that is not pinned has waited for the last step.

    def on_batch_end(self) -> None:
        self.run.recent_batches.end_step()

    def explain(self, failure: Failure) -> Iterable[Finding]:
        if not signatures.is_from_gpu(failure.error):
            return ()
        run = self.run
        findings = explain_gpu_error(failure, run.device, run.compute_dtype, run.optimizers(), self._replay)
        return list(map(self._with_holder, findings)) or why_no_gpu(facts.collect())

    def close(self) -> None:
        self.run.recent_batches.close()

    def _with_holder(self, finding: Finding) -> Finding:
        if finding.id == "out-of-memory" and (held := holders.largest(self.run.owners(), self.run.device, HELD_BYTES)):
            return replace(finding, details=(*finding.details, f"{held}: is it ever emptied?"))
        return finding

    def _replay(self) -> Finding | str:
        run, recent = self.run, self.run.recent_batches.held
        if not recent:
            return "the CPU replay was inconclusive: no batch was kept, as they were on the GPU already or too large"
        # Its classes derive from private ones of torch, so it is imported where a failure costs only this check.
        from lightning_safe.cuda.cpu_replay import Step, replay

        steps = [
            Step(held.batch(), f"rank {run.rank}, {held.at}", run.replay_step(held.at), held.samples) for held in recent
        ]
        return replay(run.model, steps)
