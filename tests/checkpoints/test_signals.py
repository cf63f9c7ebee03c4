"""SIGTERM saves one checkpoint, from which the run goes on as if it had never been stopped."""

import copy
import ctypes
import errno
import importlib
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import fsspec
import psutil
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import ModelParallelStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lightning_safe import SafeTrainer
from lightning_safe.checkpoints.signals import agreement, save_on_signal, workers
from lightning_safe.checkpoints.signals.save_on_signal import SaveOnSignal
from lightning_safe.host import loop_internals
from tests.support.models import Net, findings_warned, loader, one_cpu, rank, weights
from tests.support.programs import wait_for, wait_until_printed
from tests.support.resumable import Counting, Learner, Noisy, assert_continues, fit, shuffled, stateful
from tests.support.spies import impatient, say, spy
from tests.support.versions import BROADCASTS_EVERY_STEP

pytestmark = [pytest.mark.compat, pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")]
TWO_RANKS = dict(devices=2, strategy="ddp")


def sending(hook="on_after_backward", step=5, on_rank=0, send=lambda: signal.raise_signal(signal.SIGTERM)):
    def maybe(trainer, *_, **__):
        if trainer.global_step == step and rank() == on_rank and not trainer.sanity_checking:
            send()

    return LambdaCallback(**{hook: maybe})


def saved_steps():
    return {path.name: torch.load(path)["global_step"] for path in Path("saved").iterdir()}


def signal_files():
    return [path.name for path in Path().rglob("*-signal-*")]


def stopped(*callbacks, **options):
    """Runs a fit that a signal ends, and returns what we said of it."""
    with findings_warned() as said, pytest.raises(SIGTERMException) as raised:
        fit(True, callbacks=list(callbacks), **options)
    [finding] = [finding for finding in said if finding.id == "stopped-by-signal"]
    assert raised.value.code == 143
    return finding


def chosen_as_last(model):
    trainer = SafeTrainer(accelerator="cpu", devices=1, callbacks=ModelCheckpoint("saved"))
    trainer.validate(model, shuffled(), ckpt_path="last", verbose=False)
    return trainer.ckpt_path and Path(trainer.ckpt_path).name


@pytest.mark.parametrize(
    ("sender", "saving", "flags", "step"),
    [
        (sending(), dict(save_last=True), {}, 6),
        (sending(step=3), {}, {}, 4),
        (sending(), dict(save_last="link"), {}, 6),
        (sending(), dict(save_weights_only=True), {}, 6),
        (sending("on_train_batch_start", step=2), {}, dict(accumulate_grad_batches=2), 3),
        (sending("on_validation_batch_start", step=4), {}, {}, 4),
    ],
    ids=["in a step", "in an epoch's last", "beside a link", "beside weights", "accumulating", "in validation"],
)
def test_on_one_device(sender, saving, flags, step):
    with findings_warned() as said, pytest.raises(SIGTERMException) as raised:
        fit(True, callbacks=[sender, ModelCheckpoint("saved", **saving)], **flags)
    [finding] = said
    assert raised.value.code == 143 and f"SIGTERM stopped the run after step {step}" in finding.message
    rest = fit(True, path="last", callbacks=ModelCheckpoint("saved", **saving), **flags)
    assert len(rest.steps) == 12 - step * flags.get("accumulate_grad_batches", 1)
    assert_continues(rest, fit(False, **flags))


def test_a_long_validation_is_left_and_done_again(monkeypatch):
    monkeypatch.setattr(save_on_signal, "SHORT_SECONDS", 0)
    batches, options = [], dict(validation=lambda _: shuffled(16))
    counter = LambdaCallback(on_validation_batch_end=lambda trainer, *_: batches.append(trainer.global_step))
    with findings_warned(), pytest.raises(SIGTERMException):
        fit(True, callbacks=[sending("on_validation_batch_start", 4), counter, ModelCheckpoint("saved")], **options)
    assert batches.count(4) < 4
    assert_continues(fit(True, path="last", callbacks=ModelCheckpoint("saved"), **options), fit(False, **options))


def test_a_validation_on_other_weights_is_finished_first(monkeypatch):
    def swap(trainer, model):
        for weight in model.parameters():
            weight.data.neg_()

    monkeypatch.setattr(save_on_signal, "SHORT_SECONDS", 0)
    average = LambdaCallback(on_validation_start=swap, on_validation_end=swap)
    options = dict(validation=lambda _: shuffled(16))
    stopped(average, sending("on_validation_batch_start", 4), ModelCheckpoint("saved"), **options)
    rest = fit(True, path="last", callbacks=[average, ModelCheckpoint("saved")], **options)
    assert_continues(rest, fit(False, callbacks=average, **options))


def test_the_users_handler_runs_and_a_save_on_exception_is_exact_too():
    received, flags = [], dict(enable_checkpointing=True)
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        with findings_warned(), pytest.raises(SIGTERMException):
            fit(True, callbacks=[sending(), ModelCheckpoint("saved"), OnExceptionCheckpoint("saved")], **flags)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert received == [signal.SIGTERM]
    assert_continues(fit(True, path="saved/on_exception.ckpt"), fit(False))


@pytest.mark.parametrize("flags", [dict(enable_checkpointing=False), dict(fast_dev_run=3)])
def test_without_checkpointing_it_is_still_no_success(flags):
    assert "Nothing was saved" in stopped(sending(step=1), **flags).message and not list(Path().rglob("*.ckpt"))


def test_turned_off_it_is_as_on_stock():
    with pytest.raises(SIGTERMException) as raised:
        fit(True, callbacks=sending(step=1), disable=["save-on-signal"])
    assert raised.value.code is None and not list(Path().rglob("*.ckpt"))


def test_the_users_files_and_callback_are_left_as_stock_leaves_them():
    def run(safe, folder):
        saver = ModelCheckpoint(folder, save_last=True)
        with findings_warned(), pytest.raises(SIGTERMException):
            fit(safe, callbacks=[sending(), saver])
        return Path(saver.last_model_path).name, Path(saver.best_model_path).name

    assert run(True, "saved") == run(False, "stock")
    assert saved_steps() == {"epoch=0-step=4.ckpt": 4, "last.ckpt": 4, "last-signal-6.ckpt": 6}


def test_the_save_at_max_steps_is_not_dropped():
    stopped(sending(), ModelCheckpoint("saved"), max_steps=6, validation=None)
    assert saved_steps() == {"epoch=1-step=6.ckpt": 6, "last-signal-6.ckpt": 6}


@pytest.mark.parametrize(
    ("path", "folder", "asynchronous"),
    [("last", "saved", False), ("saved/last-signal-6.ckpt", "other", False), ("last", "saved", True)],
)
def test_the_file_stays_until_a_later_save_exists(path, folder, asynchronous):
    stopped(sending(), ModelCheckpoint("saved"))
    there = {}
    look = LambdaCallback(on_train_batch_start=lambda t, *_: there.update({t.global_step: bool(signal_files())}))
    fit(True, path=path, callbacks=[look, ModelCheckpoint(folder)], plugins=[AsyncCheckpointIO()] * asynchronous)
    assert there[7] and not signal_files() and (asynchronous or not there[8])


def test_a_second_signal_removes_the_first_file_and_not_a_namesake_of_the_users():
    stopped(sending(step=4), ModelCheckpoint("saved", save_top_k=0))
    Path("saved/last-signal-5.ckpt").rename("saved/last-signal.ckpt")
    stopped(sending(step=5), ModelCheckpoint("saved", save_top_k=0), path="last")
    stopped(sending(step=6), ModelCheckpoint("saved", save_top_k=0), path="last")
    assert saved_steps() == {"last-signal.ckpt": 5, "last-signal-7.ckpt": 7}


@pytest.mark.parametrize(
    ("safe", "saving", "left"),
    [
        (True, dict(save_top_k=0), ["old-last-signal-6.ckpt"]),
        (True, dict(save_weights_only=True), []),
        (False, {}, ["last-signal-6.ckpt"]),
    ],
    ids=["no later save", "only weights are saved", "resumed on stock"],
)
def test_last_does_not_go_back_to_a_file_that_training_has_passed(safe, saving, left):
    stopped(sending(), ModelCheckpoint("saved", **saving))
    model = fit(safe, path="last", callbacks=ModelCheckpoint("saved", **saving))
    assert signal_files() == left and chosen_as_last(model) is None


def test_a_later_file_of_the_same_step_and_a_trial_run_leave_it_to_last():
    stopped(sending(), ModelCheckpoint("saved"))
    Path("saved/copy.ckpt").write_bytes(Path("saved/last-signal-6.ckpt").read_bytes())
    fit(True, callbacks=ModelCheckpoint("saved"), fast_dev_run=True)
    assert chosen_as_last(Learner()) == "last-signal-6.ckpt"


def test_last_passes_over_a_sharded_folder_that_a_kill_has_left_unfinished():
    fit(True, callbacks=ModelCheckpoint("saved", save_last=True), max_epochs=1)
    Path("saved/last-signal-6.ckpt").mkdir()
    Path("saved/last-signal-6.ckpt/__0_0.distcp").touch()
    assert chosen_as_last(Learner()) == "last.ckpt"


@pytest.mark.skipif(not BROADCASTS_EVERY_STEP, reason="older Lightning has no ModelParallelStrategy on the CPU")
def test_a_sharded_folder_is_written_beside_the_users_and_removed_after_a_later_save(cpu):
    class Sharded(Net):
        def configure_model(self):
            importlib.import_module("torch.distributed.fsdp").fully_shard(
                self.net, mesh=self.device_mesh["data_parallel"]
            )

    def program(*callbacks):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        saving = dict(enable_checkpointing=True, callbacks=[*callbacks, ModelCheckpoint("saved", save_last=True)])
        (trainer := one_cpu(devices=2, strategy=strategy, **saving)).fit(Sharded(), loader(), ckpt_path="last")
        return Path(trainer.ckpt_path).name

    ended = cpu.run_ranks(lambda: program(sending(step=4)))[0]
    assert ended.code == 143 and torch.load("saved/last.ckpt/meta.pt")["global_step"] == 4, ended
    written = signal_files()
    assert [cpu.run_ranks(program)[0].healthy()] == written and not signal_files()


def test_a_folder_that_is_not_local(tmp_path):
    folder = f"memory://{tmp_path.name}"
    assert f"{folder}/last-signal-6.ckpt" in stopped(sending(), ModelCheckpoint(folder)).message
    fit(True, path=f"{folder}/last-signal-6.ckpt", callbacks=ModelCheckpoint(folder))
    assert not fsspec.filesystem("memory").glob(f"{folder}/*signal*")


class FullDisk(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        Path(path).write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")


class Forgetful(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        pass


@pytest.mark.parametrize(
    ("io", "why"),
    [(FullDisk, "No space"), (lambda: AsyncCheckpointIO(FullDisk()), "No space"), (Forgetful, "does not exist")],
)
def test_a_save_that_fails_is_not_claimed_and_costs_no_earlier_file(io, why):
    stopped(sending(step=4), ModelCheckpoint("saved", save_top_k=0))
    finding = stopped(sending(), ModelCheckpoint("saved", save_top_k=0), path="last", plugins=io())
    assert "failed" in finding.message and why in finding.evidence and saved_steps() == {"last-signal-5.ckpt": 5}


def test_weights_with_nan_do_not_hide_the_last_good_file():
    def spoil(trainer, model, *_):
        if trainer.received_sigterm:
            next(model.parameters()).data.fill_(torch.nan)

    finding = stopped(sending(), LambdaCallback(on_train_batch_end=spoil), ModelCheckpoint("saved", save_last=True))
    assert "NaN" in finding.evidence and chosen_as_last(Learner()) == "last.ckpt"


def saving_on_sigterm():
    def save(trainer, *_):
        if trainer.received_sigterm is True:
            trainer.save_checkpoint("own.ckpt")

    return LambdaCallback(on_train_batch_end=save)


@pytest.mark.parametrize("namespace", ["pytorch_lightning", "lightning.pytorch"])
def test_a_hook_sees_the_signal_and_the_trainer_can_still_be_copied(namespace):
    lightning, seen = pytest.importorskip(namespace), []

    class Model(importlib.import_module(f"{namespace}.demos.boring_classes").BoringModel):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                signal.raise_signal(signal.SIGTERM)

        def on_train_batch_end(self, *_):
            seen.append(self.trainer.received_sigterm)
            assert type(copy.deepcopy(self.trainer)._signal_connector).__name__ == "_SignalConnector"

    flags = dict(accelerator="safe_cpu", devices=1, max_epochs=1, logger=False, enable_progress_bar=False)
    with findings_warned(), pytest.raises(lightning.utilities.exceptions.SIGTERMException) as raised:
        lightning.Trainer(**flags).fit(Model())
    assert seen == [False, True] and raised.value.code == 143


class ByHand(Net):
    """Has two optimizers, which step once in so many batches, or never."""

    def __init__(self, periods, clears_first=False):
        super().__init__(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)))
        self.automatic_optimization = False
        self.periods, self.clears_first, self.batches = periods, clears_first, 0

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in self.net]

    def training_step(self, batch, batch_idx):
        pairs = list(zip(self.optimizers(), self.periods, strict=True))
        for optimizer, period in pairs:
            if self.clears_first and self.batches % period == 0:
                optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        self.batches += 1
        if self.batches == 5 and rank() == 0:
            signal.raise_signal(signal.SIGTERM)
        self.step(pairs)

    def step(self, pairs):
        for optimizer, period in pairs:
            if period and self.batches % period == 0:
                optimizer.step()
                self.clears_first or optimizer.zero_grad()


class Wrapper(torch.optim.Optimizer):
    """Skips ``Optimizer.__init__`` and has another optimizer step for it, as Lookahead and SAM often do."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
        self.zero_grad, self.state_dict, self.defaults = inner.zero_grad, inner.state_dict, inner.defaults


class Wrapped(ByHand):
    def configure_optimizers(self):
        return [Wrapper(optimizer) for optimizer in super().configure_optimizers()]

    def step(self, pairs):
        super().step([(optimizer.inner, period) for optimizer, period in pairs])


class InTurns(ByHand):
    def step(self, pairs):
        pairs[self.batches % 2][0].step()


@pytest.mark.parametrize(
    ("model", "batches", "is_whole"),
    [
        (lambda: ByHand((1, 1)), 5, True),
        (lambda: ByHand((4, 4)), 8, True),
        (lambda: ByHand((4, 4), clears_first=True), 8, True),
        (lambda: ByHand((1, 7)), 7, True),
        (lambda: ByHand((3, 4)), 12, True),
        (lambda: Wrapped((3, 4), clears_first=True), 12, True),
        (lambda: InTurns((1, 1), clears_first=True), 11, False),
        (lambda: ByHand((0, 0)), 5 + save_on_signal.MOST_BATCHES, False),
    ],
    ids=["none", "both", "cleared first", "one of two", "other periods", "wrapped", "in turns", "never"],
)
def test_gradients_accumulated_by_hand_are_waited_for(model, batches, is_whole):
    with findings_warned() as said, pytest.raises(SIGTERMException):
        one_cpu(max_epochs=20, enable_checkpointing=True).fit(model := model(), loader())
    [finding] = [finding for finding in said if finding.id == "stopped-by-signal"]
    assert (model.batches, "lacks the gradients" not in finding.evidence) == (batches, is_whole) and signal_files()


def test_two_ranks_wait_for_gradients_accumulated_by_hand(cpu):
    def program():
        with pytest.raises(SIGTERMException):
            one_cpu(max_epochs=10**4, enable_checkpointing=True, **TWO_RANKS).fit(model := ByHand((7, 7)), loader())
        return model.batches

    first, second = cpu.run_ranks(program)
    assert first.value == second.value and first.value % 7 == 0 and "lacks" not in first.output, first


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_workers_that_are_not_forked_outlive_a_signal_to_the_whole_group(cpu, method):
    def send():
        if not Path("sent").exists():
            Path("sent").touch()
            servers = [child for child in psutil.Process().children() if "forkserver" in " ".join(child.cmdline())]
            os.killpg(0, signal.SIGTERM)
            assert wait_for(lambda: all(server.status() == psutil.STATUS_ZOMBIE for server in servers))

    def program():
        data = shuffled(64, num_workers=1, multiprocessing_context=method)
        callbacks = [sending("on_train_batch_start", 0, send=send), ModelCheckpoint("saved")]
        fit(True, lambda: data, callbacks=callbacks, accumulate_grad_batches=8)

    outcome = cpu.run(program)
    assert (outcome.code, saved_steps()) == (143, {"last-signal-1.ckpt": 1}), outcome


@pytest.mark.parametrize("run_has_signal", [False, True])
def test_a_worker_obeys_sigterm_in_the_end_unless_its_run_has_had_one_too(cpu, run_has_signal):
    def send():
        [worker] = multiprocessing.active_children()
        run_has_signal and signal.raise_signal(signal.SIGTERM)
        worker.terminate()
        worker.join(0.2 if run_has_signal else 60)

    def program():
        workers._REPRIEVE_SECONDS = 0
        callbacks = [sending("on_train_batch_start", 0, send=send), ModelCheckpoint("saved")]
        fit(True, lambda: shuffled(64, num_workers=1), callbacks=callbacks, accumulate_grad_batches=4)

    outcome = cpu.run(program)
    assert (outcome.code, signal_files()) == ((143, ["last-signal-1.ckpt"]) if run_has_signal else (1, [])), outcome


def test_runs_that_overlap_in_threads_leave_later_workers_as_on_stock(cpu):
    def program():
        has_begun, has_ended = threading.Event(), threading.Event()
        waiting = LambdaCallback(on_train_start=lambda *_: (has_begun.set(), has_ended.wait(60)))
        second = threading.Thread(target=lambda: one_cpu(callbacks=waiting).fit(Net(), loader()))
        starting = LambdaCallback(on_train_start=lambda *_: (second.start(), has_begun.wait(60)))
        one_cpu(callbacks=starting).fit(Net(), loader())
        has_ended.set(), second.join()
        next(batches := iter(shuffled(num_workers=1)))
        [worker] = batches._workers
        worker.terminate(), worker.join(10)
        return worker.exitcode

    assert cpu.run(program).healthy() == 0


def test_a_worker_that_dies_after_the_signal_does_not_turn_the_stop_into_a_failure(cpu):
    def send():
        signal.raise_signal(signal.SIGTERM)
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()

    data, sender = lambda: shuffled(64, num_workers=1), sending("on_train_batch_start", 0, send=send)
    outcome = cpu.run(lambda: fit(True, data, callbacks=sender, accumulate_grad_batches=8))
    assert outcome.code == 143 and "Nothing was saved" in outcome.finding("stopped-by-signal"), outcome


def test_a_source_of_data_that_the_signal_has_ended_does_not_turn_the_stop_into_a_failure():
    class Piped(Noisy):
        is_broken = False

        def __getitem__(self, index):
            if self.is_broken:
                raise BrokenPipeError("curl was terminated")
            return super().__getitem__(index)

    def send():
        signal.raise_signal(signal.SIGTERM)
        Piped.is_broken = True

    options = dict(data=lambda: torch.utils.data.DataLoader(Piped(), 4), accumulate_grad_batches=2)
    finding = stopped(sending(step=1, send=send), ModelCheckpoint("saved"), **options)
    assert "Nothing was saved" in finding.message and "curl was terminated" in finding.evidence


def test_a_signal_to_the_whole_group_with_the_loaders_workers(cpu):
    options = dict(data=lambda: shuffled(64, num_workers=2), accumulate_grad_batches=8, max_epochs=1)
    sender = sending("on_train_batch_end", step=0, send=lambda: Path("sent").exists() or send())

    def send():
        Path("sent").touch()
        os.killpg(0, signal.SIGTERM)

    def wait_for_workers(trainer, *_):  # A worker sets up its handlers before it loads its first batch.
        trainer.fit_loop.epoch_loop.batch_idx < 1 or sender.on_train_batch_end(trainer)

    callbacks = [LambdaCallback(on_train_batch_end=wait_for_workers), ModelCheckpoint("saved")]
    outcome = cpu.run(lambda: fit(True, callbacks=callbacks, **options))
    assert (outcome.code, outcome.ids, saved_steps()) == (143, ["stopped-by-signal"], {"last-signal-1.ckpt": 1}), (
        outcome
    )


@pytest.mark.parametrize("sender", [sending(step=2, on_rank=1), sending("on_validation_batch_start", 2, on_rank=0)])
def test_a_signal_to_one_of_two_ranks(cpu, sender):
    def run(safe, *callbacks, path=None):
        return cpu.run_ranks(
            lambda: weights(
                fit(
                    safe,
                    path=path,
                    callbacks=[*callbacks, ModelCheckpoint("saved" if safe else "stock")],
                    max_epochs=4,
                    **TWO_RANKS,
                )
            )
        )

    ended = run(True, sender)
    assert [outcome.code for outcome in ended] == [143, 143] and ended[0].ids == ["stopped-by-signal"], ended[0]
    assert [step < 6 for name, step in saved_steps().items() if "signal" in name] == [True]
    assert run(True, path="last")[0].healthy() == run(False)[0].healthy()


@pytest.mark.parametrize("hook", ["on_after_backward", "on_validation_batch_start", "on_train_epoch_end"])
def test_a_hook_that_saves_on_the_signal_does_so_on_all_ranks_at_once(cpu, hook):
    callbacks = [sending(hook, 2, on_rank=1), saving_on_sigterm(), ModelCheckpoint("saved")]
    outcomes = cpu.run_ranks(lambda: fit(True, callbacks=callbacks, max_epochs=4, **TWO_RANKS))
    assert [outcome.code for outcome in outcomes] == [143, 143] and outcomes[0].ids == ["stopped-by-signal"], outcomes[
        0
    ]
    assert signal_files() == [f"last-signal-{torch.load('own.ckpt')['global_step']}.ckpt"]


@pytest.mark.parametrize("batches", [(10**6, 10**6), (1, 5)], ids=["long", "uneven"])
def test_two_ranks_leave_a_validation_only_if_both_are_in_it(cpu, batches):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Noisy()[0] for _ in range(4 * batches[rank()]))

    def program():
        callbacks = [sending(step=1), ModelCheckpoint("saved", save_top_k=0)]
        validation = torch.utils.data.DataLoader(Stream(), 4)
        fit(True, validation=lambda _: validation, callbacks=callbacks, **TWO_RANKS)

    outcomes = cpu.run_ranks(program)
    assert [outcome.code for outcome in outcomes] == [143, 143], outcomes[0]
    assert signal_files() == ["last-signal-2.ckpt"] or (batches == (1, 5) and signal_files() == ["last-signal-3.ckpt"])


def test_a_signal_in_the_last_step_of_streams_of_different_lengths(cpu):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Noisy()[0] for _ in range(4 * (3 + 2 * rank())))

    def program():
        callbacks = [sending(step=2), ModelCheckpoint("saved", save_top_k=0)]
        fit(True, lambda: torch.utils.data.DataLoader(Stream(), 4), callbacks=callbacks, **TWO_RANKS)

    outcomes = cpu.run_ranks(program)
    assert [outcome.code for outcome in outcomes] == [143, 143] and len(signal_files()) == 1, outcomes[0]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_save_that_fails_on_one_of_two_ranks(cpu, failing):
    fails = LambdaCallback(on_save_checkpoint=lambda *_: rank() != failing or 1 / 0)
    callbacks = [sending(step=1), fails, ModelCheckpoint("saved", save_top_k=0)]
    outcomes = cpu.run_ranks(lambda: fit(True, callbacks=callbacks, **TWO_RANKS))
    assert [outcome.code for outcome in outcomes] == [143, 143], outcomes[0]
    assert "ZeroDivisionError" in outcomes[0].finding("stopped-by-signal")


def under_slurm(cpu, *callbacks):
    """Runs two ranks with SLURM's variables, and with an ``scontrol`` that writes its arguments down."""
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("scontrol").chmod(0o755)

    def program():
        os.environ.update(dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], os.environ["LOCAL_RANK"]))
        fit(True, callbacks=list(callbacks), plugins=SLURMEnvironment(), **TWO_RANKS)

    job = dict(SLURM_NTASKS=2, SLURM_NTASKS_PER_NODE=2, SLURM_JOB_ID=7, SLURM_NODEID=0, SLURM_STEP_ID=0)
    outcomes = cpu.run_ranks(program, PATH=f"{Path.cwd()}:{os.environ['PATH']}", MASTER_ADDR="127.0.0.1", **job)
    assert [outcome.code for outcome in outcomes] == [143, 143], outcomes[0]
    assert Path("requeued").read_text() == "requeue 7\n"
    return [torch.load(path)["global_step"] for path in Path().glob("hpc_ckpt_*")]


@pytest.mark.parametrize(("hook", "step"), [("on_train_epoch_end", 2), ("on_train_end", 6)])
def test_the_requeue_signal_waits_for_a_hook(cpu, hook, step):
    def stay(trainer, _):
        if trainer.global_step == step:
            signal.raise_signal(signal.SIGUSR1)
            if rank() == 0:
                spy(agreement.Agreement, "_has_one_left", lambda _: say("rank 0 is watching"))
                wait_until_printed("rank 0 is watching")

    assert under_slurm(cpu, LambdaCallback(**{hook: stay})) in ([step], [step + 1])


def test_a_requeue_that_slurm_refuses_is_not_said_to_need_nothing(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("pytorch_lightning.trainer.connectors.signal_connector.call", lambda *_, **__: 1)
    finding = stopped(sending(send=lambda: signal.raise_signal(signal.SIGUSR1)), plugins=SLURMEnvironment())
    assert "submit" in finding.fix


def test_the_requeue_signal_outranks_an_earlier_sigterm(cpu):
    assert under_slurm(cpu, sending(step=1), sending(step=1, send=lambda: signal.raise_signal(signal.SIGUSR1)))


def peers_of(trainer):
    return trainer._signal_connector._sigterm_notifier_fn._layers[0][1].__self__.run.peers


@pytest.mark.parametrize("leaving", [0, 1])
def test_a_rank_can_requeue_the_job_without_a_save(cpu, leaving):
    def leave(trainer, _):
        if rank() == leaving:
            signal.raise_signal(signal.SIGUSR1)
            peers_of(trainer).leave()

    assert under_slurm(cpu, LambdaCallback(on_train_epoch_start=leave)) == []


@pytest.mark.parametrize("leaving", [0, 1])
def test_a_rank_that_waits_for_one_that_has_stopped_unsaved_stops_too(cpu, leaving):
    def leave(trainer, _):
        if rank() == leaving:
            assert wait_for(lambda: peers_of(trainer).signal == signal.SIGTERM)
            raise loop_internals.stopped_by_sigterm(trainer)

    callbacks = [sending(step=0, on_rank=1 - leaving), LambdaCallback(on_after_backward=leave)]
    outcomes = cpu.run_ranks(lambda: fit(True, callbacks=callbacks, **TWO_RANKS))
    assert [outcome.code for outcome in outcomes] == [143, 143] and not signal_files(), outcomes[0]


def test_nothing_is_saved_after_a_rank_has_failed(cpu):
    def program():
        impatient()
        fails = sending("on_train_batch_end", 1, on_rank=1, send=lambda: 1 / 0)
        fit(True, callbacks=[sending(step=0), fails, ModelCheckpoint("saved", save_top_k=0)], **TWO_RANKS)

    outcome = cpu.run_ranks(program)[0]
    assert outcome.code == 1 and "ZeroDivisionError" in outcome.output and not list(Path().rglob("*.ckpt"))


def test_a_signal_to_the_parent_of_forked_ranks(cpu):
    def send():
        os.kill(os.getppid(), signal.SIGTERM)
        assert wait_for(Path("received").exists)

    def program():
        callbacks = [sending(step=1, send=send), ModelCheckpoint("saved", save_top_k=0)]
        spy(SaveOnSignal, "_note", lambda *_: Path("received").touch())
        fit(True, callbacks=callbacks, devices=2, strategy="ddp_fork")

    outcome = cpu.run(program)
    assert (outcome.code, outcome.ids, len(signal_files())) == (143, ["stopped-by-signal"], 1), outcome


def test_forked_ranks_without_checkpointing_end_as_a_signals_stop(cpu):
    outcome = cpu.run(
        lambda: fit(True, callbacks=sending(step=1), enable_checkpointing=False, devices=2, strategy="ddp_fork")
    )
    assert (outcome.code, outcome.ids) == (143, ["stopped-by-signal"]), outcome


def deadlock_in_compiled_code():
    mutex, library = ctypes.create_string_buffer(128), ctypes.CDLL(None)
    library.pthread_mutex_init(mutex, None), library.pthread_mutex_lock(mutex), library.pthread_mutex_lock(mutex)


@pytest.mark.parametrize("block", [lambda: threading.Event().wait(), deadlock_in_compiled_code], ids=["Python", "C"])
def test_a_loader_can_still_end_a_worker_that_is_busy(cpu, block):
    class Stuck(Noisy):
        def __getitem__(self, index):
            return super().__getitem__(index) if index < 4 else block()

    def program():
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
        data = torch.utils.data.DataLoader(Stuck(), 4, num_workers=1)
        left = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.current_epoch and count())
        fit(True, lambda: data, limit_train_batches=1, max_epochs=2, callbacks=left)

    def count():
        assert wait_for(lambda: len(multiprocessing.active_children()) == 1, 20)

    cpu.run(program).healthy()


@pytest.mark.parametrize("step", [4, 5, 6])
def test_a_stateful_stream_loses_no_batch(step):
    options = dict(data=lambda: stateful(Counting))
    stopped(sending(step=step), ModelCheckpoint("saved"), **options)
    assert_continues(fit(True, path="last", callbacks=ModelCheckpoint("saved"), **options), fit(False, **options))


def test_no_file_is_saved_from_which_the_run_could_not_go_on():
    class Model(Learner):
        def on_train_epoch_start(self):
            self.file = open(f"epoch{self.current_epoch}", "wb", buffering=0)  # noqa: SIM115

        def on_train_batch_start(self, *_):
            self.file.write(b".")

    assert "lack model.file" in stopped(sending(), ModelCheckpoint("saved", save_last=True), model=Model).evidence
    rest = fit(True, model=Model, path="last", callbacks=ModelCheckpoint("saved", save_last=True))
    assert weights(rest) == weights(fit(False, model=Model))


def test_a_run_that_early_stopping_ends_as_the_signal_comes_does_not_train_on():
    def callbacks():
        return [EarlyStopping("val_loss", patience=1, min_delta=9), ModelCheckpoint("saved")]

    stopped(sending(step=7), *callbacks())
    assert fit(True, path="last", callbacks=callbacks()).steps == []
