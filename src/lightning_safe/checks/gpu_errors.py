from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from lightning_safe.batches.search import ArraySearch
from lightning_safe.batches.shapes import is_dense_on_cpu
from lightning_safe.batches.traversal import snapshot
from lightning_safe.check import Position
from lightning_safe.checks.base import BuiltinCheck, BuiltinRun
from lightning_safe.cuda import facts, pinned
from lightning_safe.cuda.environment_rules import why_no_gpu
from lightning_safe.cuda.errors import explain_gpu_error
from lightning_safe.diagnosis import holders, signatures
from lightning_safe.diagnosis.failure import Failure
from lightning_safe.diagnosis.samples import Samples
from lightning_safe.findings import Finding, LightningSafeError

# CUDA queues about a thousand kernels before the host has to wait, which is seldom more than a few steps.
MOST_BATCHES = 4
MOST_BYTES = 2**29
# A tensor from a loader's worker keeps a file open, and the usual limit is 1,024.
MOST_FILES = 256
HELD_BYTES = 2**24


class _Held(NamedTuple):
    batch: object
    position: Position
    size: int
    files: int
    samples: Samples | None


class GPUErrors(BuiltinCheck):
    """Keeps the last few batches that came from the host, and after a CUDA error runs them again on the CPU."""

    name = "gpu-errors"

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._held: deque[_Held] = deque()
        self._search = ArraySearch()

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type == "cuda"

    def on_batch(self, batch: object) -> None:
        size = files = 0
        for array in self._search.arrays(batch):
            # A batch on the GPU would cost its memory, and cannot be read once the context has died.
            if isinstance(array, Tensor) and not array.is_cpu:
                return
            size += array.numel() * array.element_size() if isinstance(array, Tensor) else array.nbytes
            files += is_dense_on_cpu(array) and array.is_shared()
        with suppress(LightningSafeError):  # It is nested too deeply to copy.
            kept = snapshot(batch, self._search)
            self._held.append(_Held(kept, self.run.position(), size, files, self.run.samples()))
        while self._holds_too_much():
            if not pinned.can_be_freed(self.run.device):
                return  # The copy of this batch is about to raise.
            self._held.popleft()

    def explain(self, failure: Failure) -> Iterable[Finding]:
        if not signatures.is_from_gpu(failure.error):
            return ()
        run = self.run
        findings = explain_gpu_error(failure, run.device, run.compute_dtype, run.optimizers(), self._replay)
        return list(map(self._with_holder, findings)) or why_no_gpu(facts.collect())

    def close(self) -> None:
        if self._held and not pinned.can_be_freed(self.run.device):
            pinned.keep_for_ever([list(self._search.arrays(held.batch)) for held in self._held])
        self._held.clear()

    def _holds_too_much(self) -> bool:
        size, files = sum(held.size for held in self._held), sum(held.files for held in self._held)
        return len(self._held) > MOST_BATCHES or size > MOST_BYTES or files > MOST_FILES

    def _with_holder(self, finding: Finding) -> Finding:
        if finding.id == "out-of-memory" and (held := holders.largest(self.run.owners(), self.run.device, HELD_BYTES)):
            return replace(finding, details=(*finding.details, f"{held}: is it ever emptied?"))
        return finding

    def _replay(self) -> Finding | str:
        if not self._held:
            return "the CPU replay was inconclusive: no batch was kept, as they were on the GPU already or too large"
        # Its classes derive from private ones of torch, so it is imported where a failure costs only this check.
        from lightning_safe.diagnosis.replay.search import Step, replay

        run = self.run
        steps = [Step(batch, f"rank {run.rank}, {at}", run.replay_step(at), keys) for batch, at, *_, keys in self._held]
        return replay(run.model, steps)
