"""The facts and events that our own checks have beyond the public ones. A host provides them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_safe.check import Check, Position, Run
from lightning_safe.checkpoints.folders import Plan
from lightning_safe.checkpoints.load_errors import FailedLoad
from lightning_safe.core.samples import Samples
from lightning_safe.cuda.recent_batches import RecentBatches
from lightning_safe.distributed.children import Children
from lightning_safe.distributed.process_group import GroupState
from lightning_safe.distributed.rendezvous import Rendezvous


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


class EndEpoch(StopIteration):
    """Raised by a repair to end the epoch before this batch."""


class BuiltinRun(Run):
    """A fact is read when it is first asked for, so one that cannot be read costs only the checks that need it.

    Attributes:
        group: The default process group, if it holds exactly the run's ranks. Only then is ``peers`` shared.
        children: The ranks that this process has started.
        makes_group: The run is about to make the default process group.
        wraps_whole_model: DDP will insist on the same parameters on every rank.
        needs_every_gradient: DDP waits for a gradient for each parameter in every step.
        splits_data: Each rank is meant to get other data than all the others.
        reduces_in_group: A synced metric is a collective on the group that it names.
        batches_trained: Over all epochs.
        evaluation: The name of the latest evaluation loop, and how many batches it has begun.
        samples: Those of the batch in progress, where they are known. ``sample_indices`` gives only their indices.
        hook_owners: The model, data module, callbacks and all else whose methods the user may have written.
        unprepared: The objects whose ``prepare_data`` this rank has not run.
        recent_batches: What `gpu-errors` keeps of the last batches of a run on a GPU.
        replay_step: Gives a function that repeats the step at a position on a copy of the model.
        replay: Runs a step of the loop in progress again in a fork, under an analysis, or says why it cannot.
        scaler: The gradient scaler of mixed precision.
        schedules: Each learning-rate scheduler, and whether Lightning has been told to step it with the optimizer.
        length: How many epochs, and how many batches and optimizer steps in each, the fit is set to have.
        is_smoke_test: The run is only meant to show that the code runs.
        is_cut_short: The fit has been stopped early, or its epochs are limited to a part of the data.
        clears_gradients_itself: Clearing the gradients is up to the user's code.
        wrapper: The DDP module around the whole model.
        keep_until_the_end: Enters a context, and leaves it in order with those of the host and the repairs.
        owners: The model, the data module and the callbacks, where the user's state lives.
        checkpoint_plans: The local files that the rest of this fit will save, as far as that can be known.
        saves_model_as_it_is: No code of the user's can take weights or hyperparameters out of a checkpoint.
        loads_weights_only: A checkpoint given to this call would be loaded under ``weights_only``.
        failed_load: The checkpoint whose restore raised an error, if one did.
    """

    group: GroupState | None
    children: Children | None
    local_rank: int
    makes_group: bool
    rendezvous: Rendezvous
    stall_seconds: float
    wants_warmup: bool
    precision: str
    compute_dtype: torch.dtype
    wraps_whole_model: bool
    needs_every_gradient: bool
    splits_data: bool
    reduces_in_group: bool
    batches_trained: Callable[[], int]
    loaders: Callable[[], list[Any]]
    samples: Callable[[], Samples | None]
    sample_indices: Callable[[], list[int] | None]
    loaders_without_batches: Callable[[], list[Any]]
    empty_validation_loaders: Callable[[], list[Any]]
    validation_loaders: Callable[[], list[Any]]
    optimizers: Callable[[], list[torch.optim.Optimizer]]
    logged_names: Callable[[], list[str]]
    evaluation: Callable[[], tuple[str, int]]
    received_sigterm: Callable[[], bool]
    hook_owners: Callable[[], list[object]]
    unprepared: Callable[[], Iterable[object]]
    recent_batches: RecentBatches
    replay_step: Callable[[Position], Callable[[Any, Any], object]]
    replay: Callable[..., Any]
    scaler: Any
    schedules: Callable[[], list[tuple[Any, bool]]]
    length: Callable[[], Length]
    is_smoke_test: bool
    is_cut_short: Callable[[], bool]
    clears_gradients_itself: bool
    wrapper: torch.nn.parallel.DistributedDataParallel | None
    keep_until_the_end: Callable[[AbstractContextManager[None]], None]
    owners: Callable[[], list[object]]
    checkpoint_plans: Callable[[], list[Plan]]
    saves_model_as_it_is: Callable[[], bool]
    saved_buffers: Callable[[], Iterable[object]]
    hyperparameters: Callable[[], Iterable[tuple[str, object]]]
    loads_weights_only: Callable[[], bool]
    failed_load: Callable[[BaseException], FailedLoad | None]


class BuiltinCheck(Check[BuiltinRun]):
    """It is built, and asked whether it applies, at the first event that it has a method for, or else at ``start``."""

    def before_rendezvous(self) -> None:
        """The default process group is about to be made."""

    def after_rendezvous(self) -> None:
        """That call has returned."""

    def on_device(self) -> None:
        """This rank's device has been chosen, and no kernel has run on it."""

    def on_connected(self) -> None:
        """The ranks have met, or there is only one."""

    def before_setup(self) -> None:
        """The model is complete, and has not been moved or wrapped."""

    def on_epoch_start(self) -> None: ...

    def before_training_step(self, args: Sequence[Any]) -> None:
        """The batch is on the device. An optimizer such as LBFGS runs the step several times for one batch."""

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The user's hooks and the clipping are done with the gradients. A gradient scaler may yet skip the update."""

    def on_batch_end(self) -> None:
        """A training batch has had its hooks."""

    def before_step_metric(self, metric: SyncedMetric) -> None: ...

    def before_epoch_metrics(self, metrics: Sequence[SyncedMetric]) -> None: ...

    def after_save(self, checkpoint: object, file: Path) -> None:
        """This rank has written a local file with ``torch.save``, perhaps in a thread."""

    def on_success(self) -> None: ...

    def on_failure(self) -> None:
        """Comes before ``explain``."""


class TrainingCheck(BuiltinCheck):
    """Judges how a fit learns, so it hears nothing of the Tuner's trials, which diverge and stand still on purpose."""


def is_power_of_two(count: int) -> bool:
    """Work that grows with the model is done at these counts, where its cost fades."""
    return count.bit_count() == 1
