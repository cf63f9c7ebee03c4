import enum
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from lightning_fabric.utilities.data import sized_len

from lightning_safe import torch_internals
from lightning_safe.checks.base import BuiltinRun, EndEpoch
from lightning_safe.distributed.epoch_end import EpochEndProbe
from lightning_safe.findings import Finding, name_ranks
from lightning_safe.host import internals
from lightning_safe.host.run import TrainerRun
from lightning_safe.repairs.base import Repair


class _Batch(enum.IntEnum):
    NONE = 0
    LAST = 1
    NOT_LAST = 2


class _Cut(NamedTuple):
    length: int
    counts: dict[int, str]


class EvenEpochs(Repair):
    """Ends a training epoch on every rank at the shortest rank's last batch, where the ranks would otherwise hang."""

    name = "even-epochs"

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        self._trainer, self._loop = run.trainer, run.trainer.fit_loop.epoch_loop
        self._loaders_seen, self._batches_seen = itertools.count(), itertools.count()
        self._fetcher: Any = None
        self._lengths: dict[int, int] = {}
        self._uncut: tuple[Any, list[Any]] | None = None
        self._cut: _Cut | None = None
        self._votes = False
        self._has_voted = True
        self._timeouts = 0
        self._is_off = False
        self._epoch_end_synchronises = False
        self._probe: tuple[EpochEndProbe, _Cut, bool] | None = None

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.stage == "fit" and run.group is not None

    def on_connected(self) -> None:
        # At the loader's set-up already, so that estimated_stepping_batches is the same on every rank.
        hooks, call = self.run.hooks, self.run.call
        hooks.after(self._trainer.fit_loop, "setup_data", functools.partial(call, self._on_loader))
        hooks.around(self._loop, "advance", self._advance)
        hooks.after(self._loop, "on_advance_end", functools.partial(call, self._after_step))

    def on_epoch_start(self) -> None:
        if not torch_internals.is_joining(self._trainer.model):
            self._cut_sized_loader()
        elif self._uncut is not None:
            self._set_length(*self._uncut)
            self._uncut = self._cut = None

    def on_batch(self, batch: object) -> None:
        if self._trainer.training:
            self._vote(_Batch.LAST if self._loop.batch_progress.is_last_batch else _Batch.NOT_LAST)

    def close(self) -> None:
        if self._probe is not None:
            self._probe[0].stop()

    def _on_loader(self) -> None:
        fetcher = internals.training_fetcher(self._trainer)
        if fetcher is None or fetcher is self._fetcher or self._is_off:
            return
        self._fetcher, self._lengths, self._uncut, self._cut = fetcher, {}, None, None
        is_sized = all(sized_len(loader) is not None for loader in fetcher.combined_loader.flattened)
        if is_sized:
            topic = f"lengths/{next(self._loaders_seen)}"
            self._lengths = self.run.peers.all_gather(topic, self._trainer.fit_loop.max_batches) or {}
        fetches_itself = "dataloader_iter" in inspect.signature(self.run.model.training_step).parameters
        self._votes = not fetches_itself and (not is_sized or len(set(self._lengths.values())) > 1)
        self._cut_sized_loader()

    def _cut_sized_loader(self) -> None:
        lengths = set(self._lengths.values())
        if len(lengths) < 2 or self._uncut or not self._is_reached(shortest := min(lengths)):
            return
        if not self._votes or self._must_cut(lengths):
            limits = list(self._fetcher.combined_loader.limits)
            self._uncut, self._votes = (self._trainer.fit_loop.max_batches, limits), False
            self._cut = _Cut(shortest, {rank: str(length) for rank, length in self._lengths.items()})
            self._set_length(shortest, [min(limit, shortest) for limit in limits])
            if not shortest:
                self._warn(self._cut)

    def _set_length(self, length: int, limits: list[Any]) -> None:
        trainer, fetcher = self._trainer, self._fetcher
        fetcher.combined_loader.limits[:] = limits  # In place, as its running iterator holds the same list.
        trainer.fit_loop.max_batches = fetcher.length = length
        fetcher.done = length == 0
        if isinstance(trainer.val_check_interval, float) and getattr(trainer, "val_check_batch", None) is not None:
            trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))

    def _is_reached(self, length: int) -> bool:
        """Whether the run gets as far as the first thing that is timed by an epoch's length."""
        trainer = self._trainer
        if trainer.enable_validation and isinstance(trainer.val_check_interval, float):
            length = int(length * trainer.val_check_interval)
        return trainer.max_steps == -1 or trainer.max_steps * trainer.accumulate_grad_batches >= length

    def _must_cut(self, lengths: Collection[int]) -> bool:
        """Whether the Trainer's settings show that ranks cannot go on in different epochs."""
        trainer = self._trainer
        accumulated, interval = trainer.accumulate_grad_batches, trainer.val_check_interval
        reached = [length for length in lengths if trainer.max_steps == -1 or length <= trainer.max_steps * accumulated]
        # Only with every length known can validation be seen to fall on the same steps in any epoch.
        validates_alike = len(lengths) > 1 and type(interval) is int and not any(n % interval for n in reached)
        validates_alike &= trainer.check_val_every_n_epoch == 1
        is_manual = not self.run.model.automatic_optimization
        return bool(
            not min(lengths)
            or self._ends_by_epochs(min(lengths))
            # An epoch's last batch always averages the gradients.
            or any(length % accumulated for length in reached)
            or (trainer.enable_validation and trainer.check_val_every_n_epoch is not None and not validates_alike)
            or trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
            or any((getattr(callback, "every_n_epochs", 0) or 0) > 1 for callback in trainer.checkpoint_callbacks)
            or any(internals.inherits(c, "GradientAccumulationScheduler") for c in trainer.callbacks)  # type: ignore[attr-defined]
            # The replicas would train with different learning rates.
            or any(is_manual or config.interval == "epoch" for config in trainer.lr_scheduler_configs)
        )

    def _ends_by_epochs(self, length: int) -> bool:
        trainer, batches = self._trainer, self.run.batches_trained()
        if trainer.max_epochs == -1 or trainer.max_steps == -1:
            return trainer.max_epochs != -1
        if self.run.model.automatic_optimization:
            steps: float = math.ceil(length / trainer.accumulate_grad_batches)
        else:  # Only the run so far shows how many steps a batch makes.
            steps = length * trainer.global_step / batches if batches else math.inf
        return (trainer.max_epochs or 0) * steps < trainer.max_steps

    def _advance(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._probe is not None:
            self.run.call(self._hear_probe)
        self._has_voted = False
        try:
            return proceed(*args, **kwargs)
        except StopIteration:  # There was no batch, or the user has ended the epoch.
            self.run.call(self._vote, _Batch.NONE)
            self.run.call(self._start_probe)
            raise
        finally:
            self._has_voted = True

    def _vote(self, own: _Batch) -> None:
        """Through the store, and before the step: on NCCL, no collective in a step holds the host back."""
        if self._has_voted or not self._votes or self._is_off or torch_internals.is_joining(self._trainer.model):
            return
        self._has_voted, self._cut, number = True, None, next(self._batches_seen)
        votes = self.run.peers.vote("batch", number, own)
        # Ranks that are out of step every time are waiting for each other in some way of their own.
        self._timeouts = 0 if votes else self._timeouts + 1
        self._is_off = self._timeouts > 1
        if not votes or len(votes) == 1 or not (by_rank := self.run.peers.all_gather(f"votes/{number}", own)):
            return
        shortest = min(votes)
        length = self._loop.batch_progress.current.ready + shortest
        counts = {rank: f"{'more than ' * (vote > shortest)}{length}" for rank, vote in by_rank.items()}
        cut, has_none = _Cut(length, counts), shortest == _Batch.NONE
        # Lightning's broadcast has already been made for the batch that one rank lacks.
        mispairs = self._epoch_end_synchronises or (has_none and internals.broadcasts_every_step(self._trainer))
        if not (mispairs or self._must_cut(set(self._lengths.values()) or [length])):
            self._is_off = has_none
            self._probe = (
                None if has_none else (EpochEndProbe(self.run.peers, self._learning_rates), cut, own == shortest)
            )
        elif has_none:
            self._warn(cut)
            if own != _Batch.NONE:
                raise EndEpoch
        else:
            self._cut, self._loop.batch_progress.is_last_batch = cut, True

    def _after_step(self) -> None:
        """Only a trial shows whether the user's hooks synchronise: the short ranks go ahead, and the others wait."""
        if self._start_probe() or internals.is_stopping(self._trainer):
            return
        if self._probe is not None:
            cut = self._probe[1]
            if self._hear_probe():
                self._loop.batch_progress.is_last_batch = True
                self._warn(cut, only_some_ranks_know=True)
        elif self._cut is not None and self._loop.batch_progress.current.completed >= self._cut.length:
            self._warn(self._cut)

    def _start_probe(self) -> bool:
        """Whether this is one of the short ranks, with a trial ahead."""
        if self._probe is None or not self._probe[2]:
            return False
        self._probe[0].start()
        return True

    def _hear_probe(self) -> bool:
        assert self._probe is not None
        probe, self._probe = self._probe[0], None
        self._epoch_end_synchronises = probe.result()
        self._is_off = not self._epoch_end_synchronises  # From here on the ranks are in different epochs.
        return self._epoch_end_synchronises

    def _learning_rates(self) -> list[float]:
        rates = (group.get("lr") for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        return [rate for rate in rates if isinstance(rate, float)]

    def _warn(self, cut: _Cut, only_some_ranks_know: bool = False) -> None:
        ranks = {
            count: [rank for rank, own in cut.counts.items() if own == count] for count in set(cut.counts.values())
        }
        finding = Finding(
            "uneven-batches",
            f"the ranks have unequal numbers of training batches, so the epoch ends after {cut.length} on all.",
            details=tuple(
                f"{name_ranks(ranks[count])}: {count}" for count in sorted(ranks, key=ranks.__getitem__)[:12]
            ),
            fix="the batches beyond that are skipped. To train on them too, give every rank an equal share.",
        )
        self._cut = None
        if only_some_ranks_know or self.run.report.leader or finding.id in self.run.report.stop_on:
            self.run.report.warn(finding)
