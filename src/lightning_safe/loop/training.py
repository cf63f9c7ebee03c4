"""Turns the calls of models, the backward passes and the optimizers' steps into the events of a run."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from lightning_safe.check import Check, Position
from lightning_safe.core.samples import Samples
from lightning_safe.cuda.recent_batches import RecentBatches
from lightning_safe.loop.forward import MOST_CALLS, Forward
from lightning_safe.loop.run import LoopRun
from lightning_safe.replay.step import RecordedStep
from lightning_safe.session import Session

if TYPE_CHECKING:
    from lightning_safe.loop.sessions import Sessions

_NO_BATCH = RecordedStep([None])


class Host(Session[LoopRun]):
    """Runs checks on what the watcher has seen. ``facts`` stand in place of those."""

    error: BaseException | None = None

    def __init__(self, watcher: "Sessions", checks: Iterable[type[Check[Any]]], **facts: Any) -> None:
        super().__init__(checks, watcher.report)
        self.watcher, self._facts = watcher, facts

    def new_facts(self) -> LoopRun:
        vars(run := LoopRun(self.watcher)).update(self._facts, error=lambda: self.error)
        return run


class Training(Host):
    """Watches the models that are alive together. A step lasts from a call with gradients until the next one begins.

    Attributes:
        batch: The loader's batch if that is sure to be the step's, or else the model's inputs.
        is_probing: The latest call seems to be an attack or a saliency map. An update after it shows that it is not.
    """

    def __init__(self, watcher: "Sessions", checks: Iterable[type[Check[Any]]], dtype: torch.dtype) -> None:
        super().__init__(watcher, checks)
        self.peers, self.group, self.dtype = watcher.job.peers, watcher.job.group, dtype
        self.forward, self.recent, self._feed = Forward(), RecentBatches(watcher.device), watcher.feed
        self.at, self.batch = Position("prediction", 0, 0, 0, 0), _NO_BATCH
        self.has_trained = self.is_over = self.has_backward = self.is_open = self.has_update = False
        self.is_probing = self._probes_train = False
        self._on_gpu, self._steps = watcher.device.type == "cuda", 0
        self._draw: tuple[Any, ...] | None = None
        # For each dataset that this epoch has trained on, the numbers of its latest batch and of that fetch.
        self._counts: dict[int, tuple[int, int]] = {}
        self._dataset: Callable[[], object] = bool

    def samples(self) -> Samples | None:
        return Samples.of(*self._draw) if self._draw else None

    def forget_samples(self) -> None:
        """Lets go of the dataset and its last batch, which the program may be about to free."""
        self._draw, self.batch = None, _NO_BATCH
        for held in self.recent.held:
            held.samples = None

    def close(self, failed: bool) -> None:
        self.checks.close(failed)
        self.forward, self.batch, self._draw = Forward(), _NO_BATCH, None

    def call(self, module: Module, args: Any, kwargs: Any, frame: FrameType) -> None:
        has_graph = torch.is_grad_enabled()
        if self.has_update or (self.has_backward and has_graph):
            self.end_step()
        if not self.is_open:
            self.is_probing = has_graph and not self._probes_train and _is_probe(module, args)
            is_training = has_graph and not self.is_probing
            self._begin(
                (args[0] if len(args) == 1 and not kwargs else kwargs or args) if is_training else None, is_training
            )
        if self._on_gpu:
            if self.forward.has_try_left(id(module)):
                self.forward.add(module, (args, kwargs), frame, self.held_batches())
        elif self.is_open:  # Nothing tells when an evaluation is over, so its inputs are not kept.
            self.forward.add(module, (args, kwargs), frame, None)

    def backward(self, loss: Tensor) -> None:
        if self.has_update:
            self.end_step()
        if not self.is_open:
            self._begin(None, is_training=True)
        self.has_backward = True
        if self._on_gpu and self.forward.has_try_left(0):
            self.forward.find_labels(loss, self.held_batches())
        self.checks.emit("before_backward", loss)

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.is_open:
            self._probes_train, self.is_probing = self._probes_train or self.is_probing, False
            self._begin(None, is_training=True)
        if not self._steps and not self.has_update:
            self.checks.emit("before_setup")
        self.has_backward = self.has_update = True
        self.checks.begin_update(optimizer)

    def end_step(self) -> None:
        """Ends the step. Without a backward pass, it has only been an evaluation."""
        had_backward, had_update = self.has_backward, self.has_update
        self.is_open = self.has_backward = self.has_update = False
        if had_backward:
            self._steps += had_update or not self.watcher.parts.optimizers
            self.checks.end_batch()
            self.watcher.job.checks.end_batch()

    def finish(self) -> None:
        """Has the checks judge the whole run."""
        self.end_step()
        self.is_over, self.at = True, self.at._replace(step=self._steps)
        self.checks.emit("on_epoch_end")
        self.checks.emit("on_success")

    def held_batches(self) -> list[object]:
        return [held.batch() for held in reversed(self.recent.held)]

    def _begin(self, inputs: object, is_training: bool) -> None:
        """Begins a step, and an epoch if a dataset is read from its start again or has replaced the one before."""
        feed, checks, progress = self._feed, self.checks, self.checks.progress
        new, is_new_epoch = feed.take(), is_training and not progress.epochs
        if is_training and feed.count:
            count, fetch = self._counts.get(feed.dataset, (0, 0))
            if (feed.count <= count and feed.fetches != fetch) or (feed.count == 1 and self._dataset() is None):
                self._counts, is_new_epoch = {}, True
                checks.emit("on_epoch_end")
            self._counts[feed.dataset] = feed.count, feed.fetches
            if feed.count == 1:
                self._dataset = (
                    weakref.ref(feed.draw[0]) if feed.draw and type(feed.draw[0]).__weakrefoffset__ else bool
                )
        loop: Any = "training" if is_training else "validation" if progress.batches else "prediction"
        epoch, index = max(progress.epochs + is_new_epoch - 1, 0), feed.count - 1 if feed.count else progress.batches
        self.at, self._draw = Position(loop, epoch, index, self._steps, 0), feed.draw
        if is_new_epoch:
            checks.begin_epoch()
        if new:
            checks.emit("on_batch", new[0])
            self.watcher.job.checks.emit("on_batch", new[0])
        self.batch, self._draw = (feed.batch, feed.draw) if feed.batch else (RecordedStep.lasting([inputs]), None)
        if not self._on_gpu:
            self.forward.calls = deque(maxlen=MOST_CALLS)
        if is_training:
            self.is_open = True
            checks.emit("before_training_step", (self.batch.args[0], self.forward.calls))


def _is_probe(module: Module, args: Any) -> bool:
    first = args[0] if args else None
    return not module.training or (type(first) is Tensor and first.requires_grad and first.is_leaf)
