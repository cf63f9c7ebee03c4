"""Defines what a check is written against. All of it is public, and docs/writing-a-check.md describes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, NamedTuple

from typing_extensions import TypeVar

if TYPE_CHECKING:
    import torch

    from lightning_safe.core.reporting import Reporter
    from lightning_safe.distributed.store import Peers
    from lightning_safe.errors.failure import Failure
    from lightning_safe.findings import Finding

Stage = Literal["fit", "validate", "test", "predict"]
Layout = Literal["single", "replicated", "sharded"]


class Position(NamedTuple):
    """Says how far a run has come. ``batch`` counts within the epoch and the loader; ``step``, optimizer steps."""

    loop: Literal["training", "sanity check", "validation", "test", "prediction", ""]
    epoch: int
    batch: int
    step: int
    loader: int

    def __str__(self) -> str:
        batch = f"batch {self.batch}" + (f" of loader {self.loader}" if self.loader else "")
        return ", ".join(filter(None, [self.loop, f"epoch {self.epoch}", batch]))


class Run:
    """Holds the facts about one call of fit, validate, test or predict, as one rank sees it.

    Attributes:
        model: The user's module, without the strategy's wrappers.
        layout: Whether there is one rank, or several that each hold the whole model, or a part of it.
        peers: The job's store, through which ranks compare notes without a collective.
        report: ``report.warn(finding)`` warns once per id and run, from any rank; ``report.stop(finding)`` raises.
    """

    model: torch.nn.Module
    device: torch.device
    stage: Stage
    layout: Layout
    rank: int
    world_size: int
    peers: Peers
    report: Reporter
    position: Callable[[], Position]


# Our own checks are given more facts than are public.
Facts = TypeVar("Facts", bound=Run, default=Run)


class Check(Generic[Facts]):
    """Watches a run and changes nothing. If it raises, it is dropped with one warning and the run goes on.

    It is built anew in each worker for each run, so it is never pickled. Only overridden methods are called.

    Attributes:
        name: What ``disable=`` calls it. ``ignore=`` and ``stop_on=`` take it as a finding id too.
        ids: The ids of its findings, if they differ from its name.
    """

    name: ClassVar[str]
    ids: ClassVar[tuple[str, ...]] = ()

    def __init__(self, run: Facts) -> None:
        self.run = run

    @classmethod
    def applies(cls, run: Facts) -> bool:
        """Tells whether this run needs the check."""
        return True

    def start(self) -> None:
        """Runs when the model is on its device, before the first step."""

    def on_batch(self, batch: object) -> None:
        """Runs before a batch of any loop is moved to the device."""

    def before_backward(self, loss: torch.Tensor) -> None:
        """Runs when the loss has been divided for accumulation, and has not been scaled for mixed precision."""

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Runs when the gradients are complete and have not been clipped."""

    def on_epoch_end(self) -> None:
        """Runs after the last batch of a training epoch."""

    def explain(self, failure: Failure) -> Iterable[Finding]:
        """Returns findings to add, as notes, to the error that ends the run."""
        return ()

    def close(self) -> None:
        """Runs when the run is over, however it ended."""
