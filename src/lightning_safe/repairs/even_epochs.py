"""Keeps ranks with unequal numbers of training batches from waiting for each other in vain.

Loaders with a length are cut in advance where stock is certain to hang. Otherwise each rank goes through its own
epochs, as on stock, until there is a reason not to. Where only some ranks validate or end an epoch, they go ahead on
trial. If they start a collective, the others join them, and from then on every epoch ends on all ranks together.
"""

import enum
import functools
import inspect
import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_safe.checkpoints.resume import stored
from lightning_safe.core import tensors, torch_internals
from lightning_safe.core.builtin import EndEpoch
from lightning_safe.core.facts import BuiltinRun
from lightning_safe.core.usercode import instructions
from lightning_safe.distributed.epoch_end import SIGNAL, Trial
from lightning_safe.distributed.store import LONGEST_WAIT
from lightning_safe.findings import Finding, name_ranks
from lightning_safe.host import internals, loop_internals
from lightning_safe.host.run import Repair, TrainerRun

_SAVES = "came to the checkpoint at its epoch's end"
_MAX_EPOCHS = "would have reached max_epochs before the others"
_MID_ACCUMULATION = "ended its epoch in the middle of an accumulation"


class _Batch(enum.IntEnum):
    """Says which batch of its epoch a rank has, if any."""

    NONE = 0
    LAST = 1
    NOT_LAST = 2


class _Standing(NamedTuple):
    """Where a rank is, and what it is about to do.

    Attributes:
        scheduled_epochs: For how many epochs Lightning has stepped the schedulers.
        schedules: How often each scheduler has been stepped, if it counts that.
    """

    batch: int
    validates: bool
    stops: bool
    epoch: int
    batches: int
    scheduled_epochs: int
    schedules: list[int]
    settings: dict[str, object]


class EvenEpochs(Repair):
    """Ends a training epoch on every rank at the shortest rank's last batch, where the ranks would otherwise hang."""

    name = "even-epochs"
    needs = (TrainerRun, *loop_internals.EPOCH_NAMES, *torch_internals.DDP_NAMES, *torch_internals.COLLECTIVE_NAMES)
    fit_only = True

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        self._trainer, self._loop = run.trainer, run.trainer.fit_loop.epoch_loop
        self._loaders_seen = itertools.count()
        self._fetcher: Any = None
        self._lengths: dict[int, int] = {}  # Only if they are known and unequal.
        self._uncut: tuple[Any, list[Any]] | None = None
        self._votes = self._is_off = self._has_begun = self._has_backward = False
        self._has_voted = True
        self._is_ending = False  # Only some ranks are at their epoch's last batch.
        self._round = self._timeouts = self._batches_before = 0
        self._is_apart = False  # The ranks may validate, or end an epoch, after different steps.
        self._finding: Callable[[str], Finding] | None = None
        self._reason, self._leader = "", 0  # What a rank did that needed the others, and that rank.
        self._places: dict[int, _Standing] = {}
        self._validation: Trial | None = None
        self._epoch_end: Trial | None = None

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None

    def on_connected(self) -> None:
        patches, fit_loop = self.patches, self._trainer.fit_loop
        patches.before(fit_loop, "run", lambda: setattr(self, "_has_begun", True))
        patches.after(fit_loop, "setup_data", self._on_loader)
        patches.before(fit_loop, "on_run_end", functools.partial(self._end_trial, "came to the end of the fit"))
        connector = loop_internals.checkpoint_connector(self._trainer)
        patches.around(connector, "dump_checkpoint", self._save_reason)
        patches.before(connector, "restore_training_state", self._restore_reason)
        patches.around(self._loop, "advance", self._advance)
        patches.around(self._loop, "on_advance_end", self._advance_end)

    def on_epoch_start(self) -> None:
        if self._uncut is not None and torch_internals.is_joining(self._trainer.model):
            self._set_length(*self._uncut)
            self._uncut, self._reason = None, ""

    def on_batch(self, batch: object) -> None:
        if self._votes and self._trainer.training:
            self._vote(_Batch.LAST if self._loop.batch_progress.is_last_batch else _Batch.NOT_LAST)

    def before_backward(self, loss: Tensor) -> None:
        self._has_backward = True

    def close(self) -> None:
        for trial in filter(None, (self._validation, self._epoch_end)):
            trial.stop()

    def _save_reason(self, proceed: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Adds to a checkpoint why the epochs are cut, since the resumed run must cut them too."""
        checkpoint = proceed(*args, **kwargs)
        if self._reason not in ("", SIGNAL) and isinstance(entry := checkpoint.get(stored.KEY), dict):
            entry["cut"] = [self._reason, self._leader, self.run.world_size]
        return checkpoint

    def _restore_reason(self) -> None:
        entry = loop_internals.loaded_checkpoint(self._trainer).get(stored.KEY)
        if isinstance(entry, dict) and (cut := entry.get("cut")) and cut[2] == self.run.world_size:
            self._note(*cut[:2])

    def _on_loader(self) -> None:
        trainer, fetcher = self._trainer, internals.training_fetcher(self._trainer)
        if fetcher is None or fetcher is self._fetcher or self._is_off:
            return
        self._fetcher, self._lengths, self._uncut = fetcher, {}, None
        if is_sized := loop_internals.knows_length(trainer):
            lengths = self.run.peers.all_gather(f"lengths/{next(self._loaders_seen)}", trainer.fit_loop.max_batches)
            self._lengths = lengths if lengths and len(set(lengths.values())) > 1 else {}
        fetches_itself = "dataloader_iter" in inspect.signature(self.run.model.training_step).parameters
        self._is_apart = bool(self._lengths)
        self._votes = not fetches_itself and (self._is_apart or not is_sized)
        if not self._lengths:
            return
        shortest = min(self._lengths.values())
        self._finding = functools.partial(_finding, shortest, {rank: str(n) for rank, n in self._lengths.items()})
        if not shortest:
            self._cut_loader("had no batches")
            self._warn()
        elif self._hangs_at_max_epochs(shortest) or self._reason:
            self._cut_loader(self._reason or _MAX_EPOCHS)
        # Before the fit has begun, the loader is set up for estimated_stepping_batches.
        elif self._ends_by_epochs(shortest) and not self._has_begun:
            self._cut_loader("would have got a smaller estimated_stepping_batches")
        elif shortest % trainer.accumulate_grad_batches and self._outlasts_an_epoch():
            self._cut_loader(_MID_ACCUMULATION)

    def _ends_by_epochs(self, length: int) -> bool:
        epochs, steps = loop_internals.epochs_and_steps_left(self._trainer)
        return epochs * math.ceil(length / self._trainer.accumulate_grad_batches) < steps

    def _hangs_at_max_epochs(self, shortest: int) -> bool:
        """Tells whether the shortest rank will leave the fit while the others need it for their steps."""
        # Under manual optimisation, a batch may make any number of steps.
        knows_steps = self.run.model.automatic_optimization or self._trainer.max_steps in (None, -1)
        is_ahead = self._ends_by_epochs(shortest) and knows_steps and self._needs_others_in_each_step()
        return is_ahead and not self._may_stop_early

    @functools.cached_property
    def _may_stop_early(self) -> bool:
        """Tells whether some rank's model or callback names ``should_stop``, as EarlyStopping and the timer do."""
        owners = [self.run.model, *self._trainer.callbacks]  # type: ignore[attr-defined]
        holders = [*owners, *{cls for owner in owners for cls in type(owner).__mro__}]
        functions = [value for holder in holders for value in vars(holder).values() if type(value) is FunctionType]
        codes = [getattr(inspect.unwrap(function), "__code__", function.__code__) for function in functions]
        own = any(step.argval == "should_stop" for code in codes for step in instructions(code))
        return any((self.run.peers.all_gather("may stop", own, LONGEST_WAIT) or {0: True}).values())

    def _outlasts_an_epoch(self) -> bool:
        """Tells whether the other ranks will need the shortest for a step after its last batch."""
        batches = loop_internals.epochs_and_steps_left(self._trainer)[1] * self._trainer.accumulate_grad_batches
        return min(self._lengths.values()) < batches and self._needs_others_in_each_step()

    def _cut_loader(self, reason: str) -> None:
        """Gives a loader the shortest rank's length, after which the ranks need not vote."""
        shortest, limits = min(self._lengths.values()), list(self._fetcher.combined_loader.limits)
        self._uncut, self._votes, self._is_apart = (self._trainer.fit_loop.max_batches, limits), False, False
        self._set_length(shortest, [min(limit, shortest) for limit in limits])
        if not self._reason:
            self._reason, self._leader = reason, min(self._lengths, key=self._lengths.__getitem__)

    def _set_length(self, length: int, limits: list[Any]) -> None:
        trainer, fetcher = self._trainer, self._fetcher
        fetcher.combined_loader.limits[:] = limits  # In place, as its running iterator holds the same list.
        trainer.fit_loop.max_batches = fetcher.length = length
        fetcher.done = length == 0
        if (
            isinstance(getattr(trainer, "val_check_interval", None), float)
            and getattr(trainer, "val_check_batch", None) is not None
        ):
            trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))

    def _advance(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call, progress = self.guarded, self._loop.batch_progress
        if self._epoch_end is not None:
            call(self._end_trial)
        if self._is_apart and not progress.current.ready:
            call(self._start_epoch)
        self._has_voted, self._is_ending, self._batches_before = False, False, progress.total.ready
        try:
            return proceed(*args, **kwargs)
        except StopIteration:  # There was no batch, or the user has ended the epoch.
            call(self._vote, _Batch.NONE)
            call(self._before_validation, True)
            call(self._after_validation)
            raise
        finally:
            self._has_voted = True

    def _advance_end(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._is_apart or self._uncut):
            return proceed(*args, **kwargs)
        is_due = self.guarded(self._before_validation)
        with nullcontext() if is_due is None else loop_internals.validation_due(self._trainer, is_due):
            result = proceed(*args, **kwargs)
        self.guarded(self._after_validation)
        return result

    def _vote(self, own: _Batch) -> None:
        """Compares batches through the store before the step, since on NCCL no collective holds the host back."""
        if self._has_voted or not self._votes:
            return
        self._has_voted = True
        if not (places := self._compare(own, lambda votes: len(votes) == 1)):
            return
        trainer, shortest = self._trainer, min(place.batch for place in places.values())
        ahead = [rank for rank, place in places.items() if place.batch == shortest]
        length, broadcasts = places[ahead[0]].batches + shortest, internals.broadcasts_every_step(trainer)
        if not self._needs_others_in_each_step():
            self._is_off = True  # The short ranks can wait at the epoch's end while the others make their steps.
            return
        if self._finding is None:
            counts = {rank: f"{'more than ' * (rank not in ahead)}{length}" for rank in places}
            self._finding = functools.partial(_finding, length, counts)
        self._is_apart, self._is_ending = True, shortest == _Batch.LAST
        if shortest == _Batch.NONE:
            # Lightning's broadcast has already been made for the batch that one rank lacks.
            self._note("ran out of batches" if broadcasts or not length else "", ahead[0])
            self._places, self._epoch_end = places, self._trial("epoch", ahead, self._state)
            self._after_validation()
            if own != _Batch.NONE and self._reason:
                raise EndEpoch
            if own != _Batch.NONE:  # The others have begun their next epoch, and vote again.
                self._has_voted = False
                self._vote(own)
            return
        if length % trainer.accumulate_grad_batches:
            self._note(_MID_ACCUMULATION, ahead[0])
        # Known before the step, so that code which asks for trainer.is_last_batch gets one answer on all ranks.
        if loop_internals.saves_at_epoch_end(trainer) and trainer.global_step + 1 != trainer.max_steps:
            self._note(_SAVES, ahead[0])
        # Without Lightning's broadcast, only a backward pass has shown that such steps need the other ranks.
        is_manual = not (broadcasts or self.run.model.automatic_optimization)
        if self._lengths and is_manual and self._hangs_at_max_epochs(length):
            self._note(_MAX_EPOCHS, ahead[0])
        if self._reason:
            self._loop.batch_progress.is_last_batch = True

    def _before_validation(self, has_ended: bool = False) -> bool | None:
        """Returns whether this rank validates, if that is for other ranks to decide."""
        trainer = self._trainer
        if not self._is_apart or self._loop.batch_progress.total.ready == self._batches_before:
            return None
        validates = not has_ended and loop_internals.validates_now(trainer)
        is_exhausted = loop_internals.epoch_is_exhausted(trainer)
        ends = has_ended or is_exhausted or internals.is_stopping(trainer)
        if has_ended and self._reason == _SAVES:
            self._reason = ""  # The user ends the epochs, and the ranks come to the checkpoint together.
        elif self._reason and is_exhausted and not has_ended:
            self._warn_of_cut()
        own, choice = _Batch.LAST if ends else _Batch.NOT_LAST, 2 if ends else int(validates)
        if not (places := self._compare(own, lambda votes: votes in ({0}, {1}), choice, validates)):
            return None
        validating = [rank for rank, place in places.items() if place.validates]
        ending = {rank: place.epoch for rank, place in places.items() if place.batch == _Batch.LAST}
        if self._reason and not ending:
            return places[self._leader].validates
        furthest = [rank for rank, epoch in ending.items() if epoch == max(ending.values())]
        if len(furthest) == len(places):
            self._is_apart = bool(self._lengths)
        elif furthest and not all(place.stops for place in places.values()):
            self._epoch_end = self._trial("epoch", furthest, self._state)
            for name, value in places[furthest[0]].settings.items():
                if any(place.settings.get(name) != value for place in places.values()):
                    self._note(f"changed its {name}", furthest[0])
        if 0 < len(validating) < len(places):
            self._validation = self._trial("validation", validating)
        self._places, self.run.peers.evaluates_apart = places, self._validation is not None and not self._reason
        if validates and not self._reason:
            if self._validation is not None:
                self._validation.start()
            return None
        if self._validation is not None:
            self._hear(self._validation)
            self._validation = None
        if self._epoch_end is not None and (self._reason or not self._epoch_end.is_ahead):
            self._hear(self._epoch_end)
            self._epoch_end = None
        return bool(validating) if self._reason else None

    def _after_validation(self) -> None:
        if self._validation is not None:
            self._hear(self._validation)
            self._validation = None
        if (trial := self._epoch_end) is not None and self._places:
            if trial.is_ahead and not self._reason:
                trial.start()
            else:
                self._hear(trial)
                self._epoch_end = None
        self._places, self.run.peers.evaluates_apart = {}, False
        if self._uncut and self._loop.batch_progress.current.completed >= self._trainer.num_training_batches:
            self._warn_of_cut()

    def _end_trial(self, reason: str = "") -> None:
        """Ends the trial on the ranks that went ahead, which are now at their next step or have no next one."""
        if (trial := self._epoch_end) is not None:
            self._epoch_end = None
            self._note(trial.result(reason), trial.leader)

    def _start_epoch(self) -> None:
        """Cuts the loader if a save is due at the epoch's end. That shows only after the validation loaders' set-up."""
        trainer = self._trainer
        if not self._lengths or torch_internals.is_joining(trainer.model):
            self._is_apart = not self._reason
        elif self._reason:
            self._cut_loader(self._reason)
        elif not self._round and loop_internals.saves_at_epoch_end(trainer) and self._outlasts_an_epoch():
            self._cut_loader(_SAVES)

    def _hear(self, trial: Trial) -> None:
        """Waits for the result. If the ranks ahead need the others, takes this rank to where they are."""
        self._note(self._reason or trial.result(), trial.leader)
        places = self._places
        if not (self._reason and places):
            return
        self._places, leader = {}, places[trial.leader]
        self._epoch_end = None
        own = places[self.run.rank]
        for epoch in range(own.scheduled_epochs, leader.scheduled_epochs):
            loop_internals.set_epoch(self._trainer, epoch)
            self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        loop_internals.set_epoch(self._trainer, leader.epoch)
        # Those that the program steps itself.
        for config, count in zip(self._trainer.lr_scheduler_configs, leader.schedules, strict=False):
            for _ in range(0 if config.reduce_on_plateau else count - getattr(config.scheduler, "last_epoch", count)):
                config.scheduler.step()  # type: ignore[call-arg]
        if any(place.batch == _Batch.LAST and not place.stops for place in places.values()):
            self._loop.batch_progress.is_last_batch = True
        behind = min(place.epoch for place in places.values())
        jump = f" Ranks behind it went from epoch {behind} to {leader.epoch}, and missed the hooks in between."
        self._warn(jump * (behind < leader.epoch))

    def _compare(
        self, batch: _Batch, agree: Callable[[set[int]], bool], choice: int | None = None, validates: bool = False
    ) -> dict[int, _Standing]:
        """Returns where every rank stands, unless a vote shows that they agree."""
        trainer, peers = self._trainer, self.run.peers
        if self._is_off or torch_internals.is_joining(trainer.model):
            return {}
        self._round += 1
        is_patient = self._is_ending or bool(self._reason)  # To go on alone would be to hang.
        votes = peers.vote("batch", self._round, batch if choice is None else choice, is_patient)
        # Ranks that are out of step every time are waiting for each other in some way of their own.
        self._timeouts = 0 if votes else self._timeouts + 1
        self._is_off = self._timeouts > 1
        if not votes or agree(votes):
            return {}
        own = _Standing(
            batch,
            validates,
            bool(internals.is_stopping(trainer)),
            trainer.current_epoch,
            self._loop.batch_progress.current.ready,
            trainer.current_epoch + (choice is not None and loop_internals.epoch_is_exhausted(trainer)),
            [getattr(config.scheduler, "last_epoch", 0) for config in trainer.lr_scheduler_configs],
            self._settings(),
        )
        places = peers.all_gather(f"places/{self._round}", own, LONGEST_WAIT) or {}
        return {rank: _Standing(*place) for rank, place in places.items()}

    def _trial(self, topic: str, ahead: list[int], *settings: Any) -> Trial:
        return Trial(self.run.peers, f"{topic} trial/{self._round}", ahead, self.run.position, *settings)

    def _needs_others_in_each_step(self) -> bool:
        return internals.broadcasts_every_step(self._trainer) or self._averages_gradients()

    def _averages_gradients(self) -> bool:
        return self.run.model.automatic_optimization or self._has_backward

    def _settings(self) -> dict[str, object]:
        """Returns the settings that replicas must share, or they drift apart or mispair their gradients."""
        groups = [group for one in self._trainer.optimizers if self._averages_gradients() for group in one.param_groups]
        values = tree_leaves([value for group in groups for name, value in group.items() if name != "params"])
        scalars = [value for value in values if isinstance(value, Tensor) and value.numel() == 1]
        numbers = [value for value in values if isinstance(value, int | float)] + tensors.numbers(scalars)
        return {"optimizer's settings": str(numbers), "accumulate_grad_batches": self._trainer.accumulate_grad_batches}

    def _state(self) -> dict[str, object]:
        """Returns the settings and the weights' norms. A version counter would miss a write through ``.data``."""
        norms = {
            name: torch.linalg.vector_norm(weight.detach(), dtype=torch.promote_types(weight.dtype, torch.float32))
            for name, weight in self.run.model.named_parameters()
            if weight.requires_grad and tensors.is_plain(weight) and self._averages_gradients()
        }
        return {**self._settings(), "weights": str([*norms, *tensors.numbers([*norms.values()])])}

    def _note(self, reason: str, leader: int) -> None:
        if reason and not self._reason:
            self._reason, self._leader = reason, leader

    def _warn_of_cut(self) -> None:
        """Warns, unless the run stops here anyway and so leaves no batch out."""
        if not internals.is_stopping(self._trainer):
            self._warn()

    def _warn(self, more: str = "") -> None:
        if self._finding is not None and self._reason != SIGNAL:
            self.run.report.warn(self._finding(f"rank {self._leader} {self._reason}.{more}"))


def _finding(length: int, counts: dict[int, str], evidence: str) -> Finding:
    ranks = {count: [rank for rank, own in counts.items() if own == count] for count in set(counts.values())}
    return Finding(
        "uneven-batches",
        f"the ranks have unequal numbers of training batches, so the epoch ends after {length} on all.",
        details=tuple(f"{name_ranks(ranks[count])}: {count}" for count in sorted(ranks, key=ranks.__getitem__)[:12]),
        evidence=evidence,
        fix="the batches beyond that are skipped. To train on them too, give every rank an equal share.",
    )
