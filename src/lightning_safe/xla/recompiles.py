"""Notices steady recompilation, and finds the field whose shape keeps changing."""

from collections import deque

from torch import Tensor

from lightning_safe.batches import fields
from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.findings import Finding, listed

# Bucketed lengths compile a dozen times and then settle, so a finding takes more than that.
WINDOW = 30
MOST_COMPILING = 24


def compilations() -> int:
    """Returns how many programs XLA has compiled in this process."""
    from torch_xla.debug import metrics

    return int(metrics.counter_value("UncachedCompile") or 0)


class RecompileWatch:
    """Finds the field whose changing shape has XLA compile again and again.

    It costs one counter read per step. Shapes are looked at only after a step that compiled.
    """

    def __init__(self) -> None:
        self._count = 0
        self._steps: deque[dict[str, tuple[int, ...]] | None] = deque(maxlen=WINDOW)
        self._said = False

    def observe(self, batch: object, count: int) -> Finding | None:
        compiled, self._count = count > self._count, count
        if self._said:
            return None
        self._steps.append({p: tuple(t.shape) for p, t in fields(batch) if isinstance(t, Tensor)} if compiled else None)
        if not compiled or len(steps := [step for step in self._steps if step is not None]) < MOST_COMPILING:
            return None
        shapes = {path: list(dict.fromkeys(step[path] for step in steps if path in step)) for path in steps[-1]}
        path = max(shapes, key=lambda path: len(shapes[path]), default=None)
        if path is None or len(shapes[path]) < MOST_COMPILING // 2:
            return None
        self._said = True
        return Finding(
            "xla-recompiles",
            f"XLA is compiling the step again for almost every batch, because the shape of {path} keeps changing: "
            f"{listed([str(shape) for shape in shapes[path]], most=4)}.",
            evidence=f"{len(steps)} of the last {len(self._steps)} steps compiled.",
            fix='pad to one length or a few (padding="max_length" or pad_to_multiple_of), and pass drop_last=True.',
        )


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
