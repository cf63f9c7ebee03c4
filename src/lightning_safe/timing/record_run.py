"""The check ``record``: writes a run's heartbeat and times to the job's record, and warns if most of it was lost."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from time import time

import psutil
import torch

from lightning_safe.core import torch_internals
from lightning_safe.core.builtin import BuiltinCheck, next_power_of_two
from lightning_safe.core.facts import BuiltinRun, RecordFacts
from lightning_safe.distributed import timeouts
from lightning_safe.distributed.store import Peers
from lightning_safe.distributed.waiting import Ticker, within
from lightning_safe.findings import Finding, in_seconds
from lightning_safe.records.files import heartbeat_seconds
from lightning_safe.records.job import describe
from lightning_safe.records.privacy import without_secrets
from lightning_safe.timing.account import Account
from lightning_safe.timing.clock import Clock, DeviceClock, Span
from lightning_safe.timing.pace import Pace
from lightning_safe.timing.sampler import Sampler, sampled_workers

# A fit must have lasted so many seconds to be called slow: at its end, and while it goes on.
LONG_RUN, LONG_WAIT = 60.0, 600.0
# A server may call `predict` without end. After so many runs, one that ends well within a second is left out.
_MOST_SHORT_RUNS = 100
# After a run as quick as this, a thread would cost too much. The next evaluation starts it only if it lasts longer.
_QUICK = 0.05


class RecordRun(BuiltinCheck):
    """Records where the time goes, the step, the memory and how the run ends. Rank 0 does so for all ranks."""

    name = "record"
    needs = (RecordFacts, *torch_internals.COMPILER_NAMES, *torch_internals.WORKER_NAMES)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        self._clock, self._journal = Clock(), run.journal
        self._sampler, self._spans = Sampler(self._clock), run.new_spans(self._clock, self.patches)
        self._ticker = Ticker("record", 0.05, self._tick, Exception)
        self._peers: Peers | None = None
        self._pace: Pace | None = None
        self._device = torch.device("cpu")
        self._before, self._has_succeeded, self._is_written = 0.0, False, False
        self._is_put_off = run.stage != "fit" and self._journal.seconds_of_last_run < _QUICK
        self._next_look, self._next_beat, self._next_account, self._memory = 1.0, 0.0, 4.0, 0

    def before_run(self) -> None:
        self._journal.is_running = True
        if job := self._journal.job():
            self._before = 0.0 if job.open_runs else max(time() - job.since, 0.0)
            job.runs, job.open_runs = job.runs + 1, job.open_runs + 1
            self._journal.run = f"{os.getpid()}-{job.runs}"
            if job.runs <= _MOST_SHORT_RUNS:
                self._write_run()
        if not self._is_put_off:
            self._start_sampling()

    def on_batch(self, batch: object) -> None:
        if self._is_put_off and self._clock.elapsed() > _QUICK:
            self._start_sampling()
            self.sleep()

    def _start_sampling(self) -> None:
        self._is_put_off = False
        self.patches.enter(sampled_workers())
        with suppress(RuntimeError):  # No thread can be started, as in an exit handler.
            self._ticker.start()

    def on_connected(self) -> None:
        if (run := self.run.checks.describe()).group is not None:
            self._peers = run.peers
            self._journal.forward = self._post if run.rank else None

    def start(self) -> None:
        self._clock.switch(Span(self._clock, "other"))
        self._spans.attach(self.patches)
        self._device = self.run.checks.describe().device
        if self._device.type == "cuda":
            self._clock.device = DeviceClock(self._clock, self._device)
        self._pace = Pace(self._peers, self._clock, self._sampler) if self._peers else None
        self.sleep(until=0 if self._is_put_off else 16)

    def on_batch_end(self) -> None:
        self.sleep(until=next_power_of_two(self.run.progress.batches))
        self._spans.identify()
        self._warn_if_slow(LONG_WAIT)

    def on_success(self) -> None:
        self._warn_if_slow(LONG_RUN)
        self._has_succeeded = True

    def close(self) -> None:
        self._ticker.stop()
        journal, error = self._journal, None if self._has_succeeded else self.run.error()
        journal.is_running, journal.forward, journal.seconds_of_last_run = False, None, self._clock.elapsed()
        if self._peers is not None and journal.records:
            within(timeouts.POST, self._collect)
        if job := journal.job():
            job.open_runs -= 1
            journal.flush()
            if self._is_written or error:
                self._write_run("stopped" if error else "finished", **describe(error))
            job.since = time()
        self._clock.device = None

    def _account(self) -> Account:
        self._spans.identify(at_least=0.001)
        return Account(self._clock, self._pace, self.run.stage == "fit")

    def _write_run(self, outcome: str = "running", **error: str) -> None:
        fields, self._is_written = self._account().fields(self._before), True
        fields |= without_secrets({"causes": fields["causes"]}) if fields["causes"] else {}
        self._journal.write("run", stage=self.run.stage, outcome=outcome, **error, **fields)

    def _warn_if_slow(self, seconds: float) -> None:
        # On other devices, the wait for the step could be taken for the cost of whatever comes next.
        is_measured = self._device.type == "cpu" or self._clock.device is not None
        if self._clock.elapsed() < seconds or self.run.stage != "fit" or not (is_measured and self._journal.records):
            return
        if cause := (account := self._account()).main_cause():
            evidence = f"confirmed: of {in_seconds(account.elapsed)}, up to {in_seconds(cause.seconds)} can be gained."
            self.run.report.warn(Finding("slow-run", cause.message, cause.where, evidence, cause.fix))

    def _post(self, finding: Finding, topic: str) -> None:
        if peers := self._peers:
            note = json.dumps([asdict(finding), topic], default=str)
            within(timeouts.POST, lambda: peers.add_to(f"findings/{peers.run}", note))

    def _collect(self) -> None:
        for note in self._peers.items_of(f"findings/{self._peers.run}") if self._peers else ():
            fields, topic = json.loads(note)
            self._journal.keep(Finding.from_dict(fields), topic)

    def _tick(self) -> None:
        """Samples, and once a second looks at what is due. The older the run, the less often each thing is."""
        self._sampler.sample(self._ticker.pause)
        if (age := self._clock.elapsed()) < self._next_look:
            return
        self._next_look, self._ticker.pause = age + 1, min(max(age / 40, 0.05), 1.0)
        is_due = age >= self._next_beat
        if self._journal.records:
            if not self._is_written or age >= self._next_account:
                self._next_account = age + max(min(age / 2, 1800), 3)
                self._write_run()
            memory = psutil.Process().memory_info().rss
            if is_due or memory > 1.1 * self._memory:
                self._next_beat, self._memory = age + heartbeat_seconds(age), memory
                self._beat()
        with suppress(RuntimeError, ValueError):  # The store may go away at any moment.
            if self._pace:
                self._pace.exchange()
            if self._journal.records and is_due:
                self._collect()

    def _beat(self) -> None:
        self._spans.identify(at_least=0.001)
        at, span = self.run.position(), self._clock.current
        phase = span.name if span.phase == "hooks" else span.phase
        memory = {"memory": self._memory, "free_memory": psutil.virtual_memory().available}
        self._journal.write("heartbeat", step=at.step, position=str(at), phase=phase, **memory)
        self._journal.flush()
