"""A run on several ranks: attaches the watchdog and the checks that compare ranks."""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_safe.distributed import data, parameters, session, startup, watchdog
from lightning_safe.distributed.losses import LossWatch
from lightning_safe.distributed.monitor import RankMonitor
from lightning_safe.findings import LightningSafeError
from lightning_safe.plugins import ddp_failure, internals
from lightning_safe.plugins.ddp_epochs import EvenEpochs
from lightning_safe.plugins.ddp_metrics import MetricAgreement
from lightning_safe.plugins.run import Run

_LONGEST_START_UP = 60.0


class DDPRun(Run):
    monitor: RankMonitor | None = None
    _losses: LossWatch | None = None
    _stream: data.StreamCheck | None = None
    _first_epoch = True

    def setup_environment(self, proceed: Callable[[], None]) -> None:
        seconds = watchdog.stall_seconds(self.strategy.stall_seconds)
        if not dist.is_initialized():
            self.around(self.strategy, "setup_distributed", functools.partial(self._meet, seconds))
        super().setup_environment(proceed)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        with self.reporter.optional("The DDP watchdog"):
            self._start_monitor(seconds)
        with self.reporter.optional("The comparison of metric names"):
            self._agree_on_metrics()
        if self.fitting:
            with self.reporter.optional("The handling of uneven epochs"):
                internals.training_fetcher(self.trainer)
                epochs = EvenEpochs(self.trainer, self.reporter)
                self.around(self.trainer.fit_loop, "setup_data", epochs.setup_data)
                self.around(self.trainer.fit_loop.epoch_loop, "run", epochs.run_epoch)
        if self.fitting and self.monitor is not None:
            self._losses = LossWatch(
                self.monitor.board, lambda: self.trainer.global_step, self.reporter.warn_from_this_rank
            )
            self.around(self.strategy, "pre_backward", self._pre_backward)
            self.around(self.trainer.fit_loop.epoch_loop, "run", self._run_epoch)

    def setup(self, proceed: Callable[[Any], None], trainer: Any) -> None:
        def compare_models(trainer: Any) -> None:
            if self.monitor and self.strategy.expects_equal_models and self.reporter.wants("parameters-differ"):
                self.reporter.stop(*parameters.shapes_differ(trainer.lightning_module, self.strategy.root_device))
            proceed(trainer)

        super().setup(compare_models, trainer)

    def batch_to_device(self, move: Callable[..., Any], batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        if (monitor := self.monitor) is not None:
            monitor.batches += 1
            # Lightning's broadcast in each step swallows the error by which the watchdog ended a wait.
            if monitor.watchdog.ending is not None:
                raise LightningSafeError(*monitor.watchdog.ending.findings)
            if self._stream is not None and self.trainer.training and self._stream.add(batch):
                self._judge_stream()
        return super().batch_to_device(move, batch, device, dataloader_idx)

    def finish(self) -> None:
        if self.monitor is not None and self.monitor.watchdog.ending is not None:
            raise LightningSafeError(*self.monitor.watchdog.ending.findings)

    def explain(self, error: Exception) -> Exception:
        if self.strategy.world_size == 1 or self.trainer.received_sigterm:
            return super().explain(error)
        return ddp_failure.explain(self, self.monitor, error)

    def _meet(self, seconds: float, proceed: Callable[[], None]) -> None:
        strategy, cluster = self.strategy, self.strategy.cluster_environment
        strategy.set_world_ranks()
        meeting = startup.Rendezvous(
            cluster.main_address, cluster.main_port, strategy.global_rank, strategy.local_rank, strategy.world_size
        )
        with ExitStack() as stack:
            if children := getattr(strategy.launcher, "children", None):
                stack.enter_context(children.waiting_to_meet())
                # They have only just been started, and have the same imports and set-up ahead as this process had.
                seconds += min(time.process_time(), _LONGEST_START_UP)
            stack.enter_context(session.creating_group())
            stack.enter_context(startup.watching_arrivals(meeting, seconds, self.reporter.warn_from_this_rank))
            proceed()

    def _start_monitor(self, seconds: float) -> None:
        trainer = self.trainer
        strict = self.fitting and not self.strategy.finds_unused_parameters
        self.monitor = RankMonitor(
            self.reporter,
            seconds,
            getattr(self.strategy.launcher, "children", None),
            strict_model=trainer.lightning_module if strict else None,
            metric_names=functools.partial(internals.logged_names, trainer),
        )
        self.monitor.start()
        self.cleanup.callback(self.monitor.close)

    def _agree_on_metrics(self) -> None:
        metrics = MetricAgreement(self.strategy.root_device, self.reporter)
        for results in internals.result_collections(self.trainer):
            self.around(results, "metrics", functools.partial(metrics.compute_in_step, results))
        self.shadow(self.strategy, "metric_agreement", metrics)

    def _pre_backward(self, proceed: Callable[[Tensor], None], closure_loss: Tensor) -> None:
        assert self._losses is not None
        self._losses.observe(closure_loss)
        proceed(closure_loss)

    def _run_epoch(self, proceed: Callable[[Any], None], fetcher: Any) -> None:
        assert self.monitor is not None and self._losses is not None
        if self._first_epoch:
            self._first_epoch = False
            with self.reporter.optional("The comparison of the ranks' data"):
                loaders, board = internals.active_loaders(self.trainer), self.monitor.board
                self._stream = data.StreamCheck(board) if any(map(data.is_stream, loaders)) else None
                splits = data.split_differs(loaders, internals.validation_loaders(self.trainer), board)
                self.reporter.warn_from_this_rank(*splits)
        proceed(fetcher)
        self._judge_stream()
        self._losses.finish()

    def _judge_stream(self) -> None:
        if self._stream is not None:
            stream, self._stream = self._stream, None
            with suppress(dist.DistError):  # Rank 0 may have finished, and taken the store with it.
                self.reporter.warn_from_this_rank(*stream.findings())
