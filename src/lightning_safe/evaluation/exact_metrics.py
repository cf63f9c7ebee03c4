"""Has a validation or a test on several ranks report the numbers of one device."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from lightning_safe.batches.checksum import checksum_of
from lightning_safe.checkpoints.resume import stored
from lightning_safe.core import rng, scoped, torch_internals
from lightning_safe.core.facts import BuiltinRun, MetricFacts
from lightning_safe.core.patches import Patches
from lightning_safe.core.reporting import must_arrive
from lightning_safe.evaluation import inexact, internals, totals
from lightning_safe.evaluation.evidence import Evidence
from lightning_safe.evaluation.shares import Division, Share, sampler_of
from lightning_safe.findings import summarise
from lightning_safe.host import loop_internals
from lightning_safe.host.internals import evaluation_loop, metric_logging, options_of
from lightning_safe.host.run import Repair, TrainerRun

Step = Callable[[Any], None]
_TORCH_NAMES = (*torch_internals.COLLECTIVE_NAMES, *torch_internals.VERSION_NAMES, *torch_internals.MODULE_NAMES)


class ExactMetrics(Repair):
    """In validation and test, counts each sample once and gives every rank the values of one device."""

    name = "exact-metrics"
    needs = (TrainerRun, MetricFacts, *internals.EXACT_NAMES, *loop_internals.CONNECTOR_NAMES, *_TORCH_NAMES)

    def __init__(self, run: TrainerRun) -> None:
        super().__init__(run)
        assert run.group is not None
        has_watchdog = options_of(run.trainer).is_enabled("watchdog") and run.report.wants("deadlock")
        self._loop, self._meetings = evaluation_loop(run.trainer), totals.Meetings(run.peers, run.group, has_watchdog)
        self._stage = "test" if run.stage == "test" else "validation"
        self._is_on, self._evaluations = False, 0
        self._loader = self._ended = 0  # The loader of the latest step, and how many loaders have been added up.
        self._shares: dict[int, Share] = {}
        self._marks: dict[int, object] = {}  # For each loader, what tells this rank's data from the others'.
        self._padded: Share | None = None  # One whose repeated samples have been evaluated.

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.group is not None and run.stage != "predict" and run.reduces_in_group

    @functools.cached_property
    def _seen(self) -> Evidence:
        return Evidence(self.run, self._stage)

    def on_connected(self) -> None:
        patches, loop = self.patches, self._loop
        patches.around(*internals.sampler_choice(self.run.trainer), self._without_advice)
        patches.before(loop, "reset", self._begin)
        # A hook that goes through the loader itself gets stock's batches.
        patches.before(loop, "on_run_start", lambda: self._stand_in(False))
        patches.after(loop, "on_run_start", lambda: self._stand_in(True))
        patches.before(loop, "on_run_end", self._end_batches)
        patches.before(loop, "on_run_end", lambda: self._pass_empty_loaders(len(internals.loaders_in_turn(loop))))
        patches.on_removal(self._end_batches)
        patches.around(loop, internals.STEP, self._step)
        patches.around(loop, internals.LOADER_END, self._end_loader)
        patches.before(loop, internals.END, self._warn_of_inexact_values)
        if self.run.stage == "fit":
            connector = loop_internals.checkpoint_connector(self.run.trainer)
            patches.around(connector, "dump_checkpoint", self._save_evidence)
            patches.before(connector, "restore_training_state", self._restore_evidence)

    def _save_evidence(self, proceed: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Adds to a checkpoint what the steps have shown, since the resumed run must divide its batches alike."""
        checkpoint, seen = proceed(*args, **kwargs), vars(self).get("_seen")
        if seen and seen.has_validated and isinstance(entry := checkpoint.get(stored.KEY), dict):
            entry["evaluation"] = [seen.draws, seen.gathers, bool(seen.obstacle)]
        return checkpoint

    def _restore_evidence(self) -> None:
        entry = loop_internals.loaded_checkpoint(self.run.trainer).get(stored.KEY)
        if isinstance(entry, dict) and "evaluation" in entry:
            seen, (draws, gathers, has_obstacle) = self._seen, entry["evaluation"]
            seen.draws, seen.gathers, seen.has_validated = draws, seen.gathers or gathers, True
            seen.obstacle = seen.obstacle or "the run had to keep them before it was resumed" * has_obstacle

    def _without_advice(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Hides Lightning's advice to evaluate on one device, where it no longer holds."""
        if self.run.stage == "fit" or not self.guarded(lambda: not self._seen.obstacle):
            return proceed(*args, **kwargs)
        with scoped.silenced_warnings():
            return proceed(*args, **kwargs)

    def _stand_in(self, is_on: bool) -> None:
        for share in self._shares.values():
            share.stand_in(is_on)

    def _begin(self) -> None:
        self._end_batches()  # A resume may have reset the loop without running it.
        trainer, counts = self.run.trainer, internals.batch_counts(self._loop)
        self._is_on, self._padded = not self.run.peers.evaluates_apart and self._agree(), None
        if not self._is_on:
            return
        self._evaluations += 1
        seen, loaders, self._ended = self._seen, internals.loaders_in_turn(self._loop), 0
        seen.begin_evaluation(loaders)
        step = getattr(self.run.model, f"{self._stage}_step")
        fetches_itself = "dataloader_iter" in inspect.signature(step).parameters
        limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        for number, loader in enumerate(() if fetches_itself else loaders):
            if internals.is_usual(sampler_of(loader)):
                same = (share for share in self._shares.values() if share.loader is loader)
                share = next(same, None) or Share(loader, self._division(loader), seen.random_state)
                self._shares[number] = share
                if limit == 1 if type(limit) is float else limit >= share.steps:
                    counts[number] += share.steps - share.stock_steps
                    self._padded = share if not share.size and share.repeated else self._padded
        self._stand_in(True)
        seen.has_validated = True

    def _division(self, loader: Any) -> Division:
        """Chooses the batches. The sanity check gets stock's, as it only shows what a step does."""
        if (seen := self._seen).obstacle or self.run.trainer.sanity_checking:
            return Division.STOCK
        needs_order = seen.draws or seen.needs_stocks_order or seen.may_draw_unseen(loader)
        return Division.TRIMMED if needs_order else Division.DEALT

    def _agree(self) -> bool:
        """Gives every rank the worst that any has seen, and returns whether all have come to this evaluation."""
        run, seen = self.run, self._seen
        if seen.draws and seen.writes:
            seen.obstacle = seen.obstacle or "the step both draws random numbers and writes"
        if verdict := self._meetings.meet(seen.verdict(), totals.worst, is_first=True):
            seen.agree(verdict)
        elif self._evaluations > bool(run.trainer.num_sanity_val_steps):
            fix = "have every rank run each validation."
            run.report.unavailable(f"the repair {self.name}", "a rank has not come to this validation.", fix)
        return bool(verdict)

    def _end_batches(self) -> None:
        self._stand_in(False)
        counts = internals.batch_counts(self._loop)
        while self._shares:
            number, share = self._shares.popitem()
            counts[number] = min(counts[number], share.stock_steps)

    def _step(self, proceed: Callable[..., Any], batch: Any, index: int, loader: int, *args: Any) -> Any:
        share = self._shares.get(loader)
        is_last = share is not None and index == share.steps - 1
        if not self._is_on or (index > 1 and not is_last):
            return proceed(batch, index, loader, *args)

        def step(batch: Any) -> None:
            after = self.guarded(self._seen.watch_step) if self._seen.steps_seen < 2 else None
            proceed(batch, index, loader, *args)
            self.guarded(after or bool)

        random = self.guarded(self._before_step, batch, loader, share if is_last or not index else None)
        if share is None or random is None or not is_last:
            step(batch)
        elif share.differs_at_end:
            self._changed_last_step(step, batch, share, random)
        else:
            self._last_step(step, batch, share, *share.last)
        self._seen.draws |= bool(random and self.guarded(self._seen.has_drawn, random))
        return None

    def _before_step(self, batch: object, loader: int, share: Share | None) -> rng.Snapshot:
        """Returns the random state; from before the batch was loaded, if this process has only just loaded it."""
        self._pass_empty_loaders(loader)
        self._loader = loader
        if loader not in self._marks:
            sampler = sampler_of([*internals.loaders_in_turn(self._loop), None][loader])
            self._marks[loader] = sampler.rank if sampler is not None else (checksum_of(batch) or [None])[0]
        if share is None or share.loader.num_workers or internals.fetches_ahead(self._loop):
            return self._seen.random_state()
        return share.random or self._seen.random_state()

    def _tally(self) -> internals.Tally:
        return internals.Tally(self._loop, [metric for metric in self._seen.metrics() if metric.sync_on_compute])

    def _last_step(self, step: Step, batch: Any, share: Share, counted: int, size: int) -> None:
        """Runs a batch of which only the first samples count, as far as the step's results can be divided."""
        tally = self.guarded(self._tally) if counted < size and not self._seen.gathers else None
        step(batch)
        if tally is not None and not self._seen.gathers:
            self.guarded(tally.weigh, counted, size) if counted else self.guarded(tally.take_back)
        if share.repeated and (share.division is Division.STOCK or self._seen.obstacle):
            self._padded = share

    def _changed_last_step(self, step: Step, batch: Any, share: Share, random: rng.Snapshot) -> None:
        """Runs a last batch that is not stock's, and then stock's too if the change has shown on any rank.

        After an error, stock's batch counts instead. After random draws, it only moves the generators as on stock.
        """
        seen, tally, has_run = self._seen, self.guarded(self._tally), False
        if tally is None:
            return step(batch)
        seen.obstacle = seen.obstacle or seen.doubt
        try:
            if not seen.obstacle:
                step(batch)
                has_run = True
        except Exception as error:
            if must_arrive(error) or share.last[1] == share.stock_last[1]:
                raise
            seen.obstacle = f"the step fails on a batch of {share.last[1]} with {summarise(error)}"
        for stock in () if has_run else share.load_stock_last():  # The other ranks may wait in its collectives.
            tally.rewind()
            step(stock)
        own = [seen.obstacle, seen.has_drawn(random)]
        agreed = self.guarded(self._meetings.meet, own, totals.worst)
        seen.obstacle, has_drawn = agreed or ("", False)
        if seen.obstacle or not share.last[0]:
            self.guarded(tally.take_back)
        if seen.obstacle or has_drawn:
            seen.restore_random_state(random)
            counted, size = share.stock_last
            with Patches() as patches:  # The loggers have had this step's values.
                patches.around(*metric_logging(self.run.trainer), lambda *_, **__: None)
                for stock in share.load_stock_last():
                    tally.rewind()
                    self._last_step(step, stock, share, counted if seen.obstacle else 0, size)
        return None

    def _end_loader(self, proceed: Callable[[], None]) -> None:
        lacking = self.guarded(lambda: self._add_up(internals.logged_in_steps(self._loop))) if self._is_on else None
        proceed()
        self.guarded(self._add_values, lacking or [])

    def _pass_empty_loaders(self, until: int) -> None:
        """Meets the other ranks for each stream in which this one had no batch. Lightning skips its end."""
        while self._is_on and self._ended < until:
            self._add_values(self._add_up({}))

    def _add_values(self, lacking: list[tuple[totals.Logged, float]]) -> None:
        for logged, value in () if self.run.trainer.sanity_checking else lacking:
            internals.add_value(self._loop, logged, torch.tensor(value, device=self.run.device))

    def _add_up(self, own: dict[str, totals.Logged]) -> list[tuple[totals.Logged, float]]:
        """Gives each value of the loader's steps its result, and returns those that this rank has not logged."""
        seen, self._ended = self._seen, self._ended + 1
        sums = [key for key, logged in own.items() if logged.reduction == "sum" and not logged.is_synced]
        own = {key: own[key] for key in own if key not in sums or not seen.adds_up_itself()}
        metrics = [metric for metric in seen.metrics() if metric.sync_on_compute and not seen.gathers]
        mark = None if seen.gathers else self._marks.get(self._loader)
        note = [mark, own, internals.list_lengths(metrics), seen.verdict()]
        if (agreed := self._meetings.meet(note, functools.partial(totals.combine, seen.knows_rank))) is None:
            return []
        values, lengths, verdict = agreed
        seen.agree(verdict)
        internals.pad_lists(metrics, lengths)
        for key in values.keys() & own.keys():
            internals.set_value(self._loop, key, values[key][1])
        lacking = (values[key] for key in values if key not in own and not seen.knows_rank)
        return [(totals.Logged(*logged), value) for logged, value in lacking]

    def _warn_of_inexact_values(self) -> None:
        if self._is_on and not self.run.trainer.sanity_checking:
            if self._padded is not None:
                inexact.warn_of_repeats(self.run, self._loop, self._seen, self._padded)
            inexact.warn_of_shares(self.run, self._loop, self._seen, self._evaluations, self._marks)
