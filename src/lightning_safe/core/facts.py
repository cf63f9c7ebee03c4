"""The facts about a run that our own checks have beyond the public ones. A host provides them.

They come in groups. A check lists the groups that it needs, and does not apply under a host that lacks one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from lightning_safe.check import Run
from lightning_safe.core.private import Private

if TYPE_CHECKING:
    from lightning_safe.core.dispatch import Dispatcher
    from lightning_safe.core.patches import Patches
    from lightning_safe.core.samples import Samples
    from lightning_safe.cuda.recent_batches import RecentBatches
    from lightning_safe.distributed.children import Children
    from lightning_safe.distributed.process_group import GroupState
    from lightning_safe.distributed.rendezvous import Rendezvous
    from lightning_safe.records.journal import Journal


class SyncedMetric(NamedTuple):
    """A logged value that is about to be reduced across ranks.

    Attributes:
        key: Tells it from every other of its loop.
        hook: The loop, method and loader that logged it.
        group: The name of the process group.
        attribute: For a torchmetrics object, its name on the model.
    """

    key: str
    name: str
    hook: str
    group: str
    attribute: str | None


class Length(NamedTuple):
    """Each is infinite where it is not known."""

    epochs: float
    batches_per_epoch: float
    steps_per_epoch: float
    steps: float


@dataclass
class Progress:
    """Counts the training of one run in one process. The Tuner's trials do not count.

    Attributes:
        epochs: Those that have begun.
        batches: Those that have ended.
        updates: The steps that have begun, by the id of the optimizer.
    """

    epochs: int = 0
    batches: int = 0
    updates: Counter[int] = field(default_factory=Counter)


class BaseFacts(Run):
    """What every host knows. A fact is read when it is first asked for, so a failure costs only those that ask.

    Attributes:
        package: The package in which the host's private names are.
        private: The private names behind each group of facts, and behind each event.
        patches: Those that last until the run's end, whichever check is dropped.
        group: The default process group, if it holds exactly the run's ranks. Only then is ``peers`` shared.
        children: The ranks that this process has started.
    """

    package = ""
    private: ClassVar[Mapping[object, tuple[Private, ...]]] = {}
    checks: Dispatcher
    patches: Patches
    progress: Progress
    group: GroupState | None
    children: Children | None = None
    wants_warmup = True
    precision = "32-true"
    compute_dtype = torch.float32
    recent_batches: RecentBatches

    def owners(self) -> list[object]:
        """Returns the objects in which the user's state lives, such as the model and the callbacks."""
        return [self.model]

    def samples(self) -> Samples | None:
        """Returns those of the batch in progress, if they are known."""
        return None

    def replay(self, step: Any, analyse: Callable[[Any], Any], seconds: float = 0.0) -> Any:
        """Runs a step of the loop in progress again in a fork, under an analysis, or says why it cannot."""
        return "this loop's step is not known"


class LearningFacts:
    """How the model is trained.

    Attributes:
        scaler: The gradient scaler of mixed precision.
        schedules: Each learning-rate scheduler, and whether the host has been told to step it with the optimizer.
        length: How many epochs, and how many batches and optimizer steps in each, the fit is set to have.
        is_smoke_test: The run is only meant to show that the code runs.
        is_cut_short: The fit has been stopped early, or its epochs are limited to a part of the data.
        clears_gradients_itself: Clearing the gradients is up to the user's code.
        lacks_return: The host needs the step's loss, and the step's code has no way to return one.
        has_other_passes: What looks like a training step may be an evaluation or an attack. Only an update tells.
    """

    optimizers: Callable[..., list[torch.optim.Optimizer]]
    scaler: Any
    schedules: Callable[..., list[tuple[Any, bool]]]
    length: Callable[..., Length]
    is_smoke_test: bool
    is_cut_short: Callable[..., bool]
    clears_gradients_itself: bool
    lacks_return = has_other_passes = False


class DataFacts:
    """The loaders.

    Attributes:
        loaders: Those of the loop in progress.
        loaders_without_batches: Those that have left the run without any batch.
    """

    loaders: Callable[..., list[Any]]
    validation_loaders: Callable[..., list[Any]]
    loaders_without_batches: Callable[..., list[Any]]
    empty_validation_loaders: Callable[..., list[Any]]


class RankFacts:
    """How the ranks meet and share the work.

    Attributes:
        makes_group: The run is about to make the default process group.
        wraps_whole_model: DDP will insist on the same parameters on every rank.
        needs_every_gradient: DDP waits for a gradient for each parameter in every step.
        splits_data: Each rank is meant to get other data than all the others.
        wrapper: The DDP module around the whole model.
        evaluation: The name of the latest evaluation loop, and how many batches it has begun.
        has_process_launcher: A parent has forked or spawned the ranks, and shows the error of the first that exits.
        step_of_replicas: Names the point that this rank's training has reached, alike on every rank.
        is_in_loop: Tells whether these calls are part of the training, where a long wait is a stall.
    """

    local_rank: int
    ranks_per_node: int
    has_process_launcher: bool
    step_of_replicas: Callable[..., object]
    is_in_loop: Callable[..., bool]
    makes_group: bool
    rendezvous: Rendezvous
    stall_seconds: float
    wraps_whole_model: bool
    needs_every_gradient: bool
    splits_data: bool
    wrapper: torch.nn.parallel.DistributedDataParallel | None
    evaluation: Callable[..., tuple[str, int]]
    received_sigterm: Callable[..., bool]


class MetricFacts:
    """The values that the program logs through the host.

    Attributes:
        reduces_in_group: A synced metric is a collective on the group that it names.
        batches_trained: Over all epochs, also those before a resume.
    """

    logged_names: Callable[..., list[str]]
    reduces_in_group: bool
    batches_trained: Callable[..., int]


class HookFacts:
    """The user's objects, whose hooks the host calls.

    Attributes:
        hook_owners: The model, data module, callbacks and all else whose methods the user may have written.
        unprepared: The objects whose ``prepare_data`` this rank has not run.
    """

    hook_owners: Callable[..., list[object]]
    unprepared: Callable[..., Iterable[object]]


class ReplayFacts:
    """How a step is run again. ``replay_step`` gives a function that repeats one on a copy of the model."""

    replay_step: Callable[..., Callable[[Any, Any], object]]


class RecordFacts:
    """Where the run is recorded.

    Attributes:
        new_spans: Is given a clock and patches, and returns what tells that clock the parts of the loop.
        error: Gives the error that is ending the run, if there is one.
    """

    journal: Journal
    new_spans: Callable[..., Any]
    error: Callable[..., BaseException | None]


class BuiltinRun(BaseFacts, LearningFacts, DataFacts, RankFacts, MetricFacts, HookFacts, ReplayFacts, RecordFacts):
    """Has every group of facts."""
