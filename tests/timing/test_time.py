"""Where the time went. Each slowdown is a sleep of about two seconds, which is large beside the rest on any machine."""

import bdb
import ctypes
import re
import signal
import sys
import time
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_safe import report
from lightning_safe.timing import pace, record_run
from tests.support.busy_gpu import queue_work
from tests.support.models import AllStages, Net, ddp, loader, one_cpu, one_gpu, place_of, rank, rows
from tests.support.programs import wait_for

pytestmark = pytest.mark.compat
PAUSE = 2 / 16


def last_run(trainer, model, *data):
    trainer.fit(model, *data or [loader()])
    return report(trainer).job["runs"][-1] if trainer.is_global_zero else None


def only_cause(run):
    [cause] = run["causes"]
    return " ".join(map(str, cause.values()))


class SlowStep(Net):
    def training_step(self, batch, batch_idx):
        time.sleep(PAUSE)  # computes
        return self.loss(batch)


@pytest.mark.parametrize("profiler", [None, "simple"])
def test_the_phases_add_up_to_the_life_of_the_process_and_a_long_step_is_no_fault(cpu, profiler):
    def program():
        record_run.LONG_RUN, started = 1, time.time()
        handlers = [signal.getsignal(number) for number in (signal.SIGALRM, signal.SIGPROF)]
        time.sleep(0.5)
        trainer = one_cpu(logger=True, enable_checkpointing=True, enable_progress_bar=True, profiler=profiler)
        run = last_run(trainer, SlowStep(), loader())
        assert handlers == [signal.getsignal(number) for number in (signal.SIGALRM, signal.SIGPROF)]
        return run, time.time() - started

    run, wall = cpu.run(program).healthy()
    seconds = run["seconds"]
    assert seconds["step"] >= 2 and seconds["start-up"] >= 0.5 and seconds["checkpoints"] > 0 and seconds["logging"] > 0
    assert 0.9 * wall < sum(seconds.values()) < wall + 1 and run["causes"] == []
    assert place_of("computes") in run["lines"]["step"]


class Decoded(TensorDataset):
    def __getitem__(self, index):
        time.sleep(PAUSE / 4)  # decodes
        return super().__getitem__(index)


def padded(samples):
    time.sleep(PAUSE)  # pads
    return default_collate(samples)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("part", ["decodes", "pads"])
def test_a_slow_loader_has_its_line_named(cpu, part, workers):
    def program():
        data = Decoded(*rows(64)) if part == "decodes" else TensorDataset(*rows(64))
        options = {"collate_fn": padded if part == "pads" else None, "num_workers": workers}
        return last_run(one_cpu(max_epochs=1), Net(), DataLoader(data, 4, **options))

    cause = only_cause(cpu.run(program).healthy())
    assert place_of(part) in cause and f"num_workers, which is {workers}" in cause


def test_a_slow_dataset_that_its_worker_hides_is_no_cause(cpu):
    def program():
        return last_run(one_cpu(max_epochs=1), SlowStep(), DataLoader(Decoded(*rows(64)), 4, num_workers=2))

    assert cpu.run(program).healthy()["causes"] == []


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_start_in_each_epoch(cpu, persistent):
    def program():
        data = loader(num_workers=1, persistent_workers=persistent, worker_init_fn=lambda _: time.sleep(0.6))
        return last_run(one_cpu(max_epochs=4), Net(), data)

    causes = str(cpu.run(program).healthy()["causes"])
    assert ("started its workers 4 times" in causes and "persistent_workers=True" in causes) != persistent


@pytest.mark.parametrize("profiler", [None, "simple"])
def test_a_slow_hook_is_named_though_it_was_quick_at_first(cpu, profiler):
    class Uploads(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            time.sleep(PAUSE * (trainer.global_step > 24))  # uploads

    run = cpu.run(lambda: last_run(one_cpu(max_epochs=5, callbacks=Uploads(), profiler=profiler), Net())).healthy()
    assert run["hooks"]["Uploads.on_train_batch_end"] >= 2 and place_of("uploads") in only_cause(run)


def test_a_slow_logger(cpu):
    class Remote(pl.loggers.logger.DummyLogger):
        def log_metrics(self, *_, **__):
            time.sleep(PAUSE)  # posts

    class Model(Net):
        def training_step(self, batch, batch_idx):
            self.log("step_number", 1.0)
            return self.loss(batch)

    cause = only_cause(cpu.run(lambda: last_run(one_cpu(logger=Remote(), log_every_n_steps=1), Model())).healthy())
    assert place_of("posts") in cause and "log_every_n_steps, which is 1" in cause


def test_saving_in_each_step(cpu):
    class Disk(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(PAUSE)
            super().save_checkpoint(*args, **kwargs)

    def program():
        saver = pl.callbacks.ModelCheckpoint(every_n_train_steps=1)
        return last_run(one_cpu(enable_checkpointing=True, callbacks=saver, plugins=Disk()), Net())

    run = cpu.run(program).healthy()
    assert re.search("saving 16 times.*every_n_train_steps, which is 1", only_cause(run))
    assert len(run["checkpoints"]) < 8 and run["checkpoints"][-1]["step"] == 16


def test_validating_after_each_step(cpu):
    class Model(AllStages):
        def validation_step(self, batch, batch_idx):
            time.sleep(PAUSE / 8)

    run = cpu.run(lambda: last_run(one_cpu(val_check_interval=1), Model(), loader(), loader())).healthy()
    assert re.search("validating 16 times.*val_check_interval, which is 1", only_cause(run))


@pytest.mark.parametrize("changes", [True, False])
def test_recompilation(cpu, changes):
    def backend(graph, inputs):
        time.sleep(0.4 if changes else 2)
        return graph

    def scaled(x, mode):
        return x * len(mode)

    class Model(Net):
        def training_step(self, batch, batch_idx):
            return torch.compile(scaled, backend=backend)(self.loss(batch), "Doe" + "s" * changes * (batch_idx % 6))

    run = cpu.run(lambda: last_run(one_cpu(), Model())).healthy()
    assert run["seconds"]["compiling"] > 1.5 > run["seconds"]["step"] and "Doe" not in str(run)
    assert "scaled was compiled 6 times, as mode changed" in only_cause(run) if changes else run["causes"] == []


@pytest.mark.parametrize("slow", [[0], [1], [0, 1]])
def test_one_slow_rank(cpu, slow):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            time.sleep(0.5 * (rank() in slow))  # straggles
            return self.loss(batch)

    def program():
        pace._FIRST_ROUND = 1.0
        return last_run(ddp(max_epochs=3), Model())

    run = cpu.run_ranks(program)[0].healthy()
    assert (run["seconds"]["waiting"] > 3) == (slow == [1])
    if len(slow) == 2:
        assert run["causes"] == []
    else:
        assert f"waited for rank {slow[0]}," in only_cause(run) and place_of("straggles") in only_cause(run)


@pytest.mark.parametrize(("hook", "seconds"), [("on_train_batch_end", PAUSE), ("on_train_epoch_end", 0.7)])
@pytest.mark.parametrize("limit", [1, 60])
def test_only_routine_work_in_a_long_run_gets_the_warning(cpu, hook, seconds, limit):
    def program():
        record_run.LONG_RUN = limit
        callback = pl.callbacks.LambdaCallback(**{hook: lambda *_: time.sleep(seconds)})
        return last_run(one_cpu(max_epochs=3, callbacks=callback), Net())

    outcome = cpu.run(program)
    assert hook in only_cause(outcome.value)
    assert outcome.ids == ["slow-run"] * (limit == 1 and "batch" in hook)


def in_a_debugger():
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            time.sleep(PAUSE * 2)
            self.set_continue()

    Debugger().set_trace()
    return None


@pytest.mark.parametrize("pause", [lambda step: time.sleep(2 * (step == 3)), lambda _: in_a_debugger()])
def test_one_long_pause_or_a_debugger_gets_no_warning(cpu, pause):
    def program():
        record_run.LONG_RUN = 1
        callback = pl.callbacks.LambdaCallback(on_train_batch_end=lambda trainer, *_: pause(trainer.global_step))
        return sum(last_run(one_cpu(max_epochs=1, callbacks=callback), Net())["seconds"].values())

    assert cpu.run(program).healthy() > 2


@pytest.mark.parametrize("kernel", [0, 2 * PAUSE])
def test_a_gpu_that_is_busy_hides_a_hook(standin_nccl, kernel):
    class Model(Net):
        def on_train_batch_start(self, *_):
            queue_work(kernel)

        def on_train_batch_end(self, *_):
            time.sleep(PAUSE)

    run = standin_nccl.run(lambda: last_run(one_gpu(), Model())).healthy()
    assert (run["seconds"]["hooks"] > 1, len(run["causes"])) == (not kernel, not kernel), run
    assert (run["seconds"]["step"] > 3) == bool(kernel)


class ReadsItsLoss(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        queue_work(PAUSE)
        self.latest = loss.item()  # waits
        return loss


def test_a_call_that_waits_for_the_gpu_in_each_step(standin_nccl):
    cause = only_cause(standin_nccl.run(lambda: last_run(one_gpu(), ReadsItsLoss())).healthy())
    assert "at item()" in cause and place_of("waits") in cause


def test_a_short_stretch_of_python_is_not_blamed_on_the_next_call_of_torch(cpu):
    class Tokenised(TensorDataset):
        def __getitem__(self, index):
            end = time.perf_counter() + 0.002
            any(time.perf_counter() > end for _ in range(10**9))  # searches
            return torch.randn(4), index % 3

    def program(place):
        # On a machine with no core to spare, the looks of one run may all come late.
        runs = (last_run(one_cpu(max_epochs=12), Net(), DataLoader(Tokenised(*rows(128)), 32)) for _ in range(3))
        return any(place in only_cause(run) for run in runs), sys.getswitchinterval()

    assert cpu.run(partial(program, place_of("searches"))).healthy() == (True, sys.getswitchinterval())


def test_a_long_prediction_after_quick_ones_is_sampled_all_the_same(cpu):
    def program():
        trainer, model = one_cpu(), AllStages()
        assert wait_for(
            lambda: trainer.predict(model, loader(*rows(4))) and trainer._run.journal.seconds_of_last_run < 0.05
        )
        trainer.predict(model, DataLoader(Decoded(*rows(64)), 4))
        return report(trainer).job["runs"][-1]

    assert place_of("decodes") in only_cause(cpu.run(program).healthy())


def test_a_long_call_that_keeps_other_threads_out_is_named(cpu):
    class Model(Net):
        def on_train_batch_end(self, *_):
            ctypes.PyDLL(None).usleep(int(2e6 * PAUSE))  # holds

        def training_step(self, batch, batch_idx):
            time.sleep(0.01)
            return self.loss(batch)

    run = cpu.run(lambda: last_run(one_cpu(), Model())).healthy()
    assert place_of("holds") in only_cause(run) and run["lines"]
