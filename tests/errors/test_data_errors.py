"""Errors while a batch is loaded, and loaders with no batches."""

import os
import signal
import threading
from contextlib import nullcontext

import numpy as np
import psutil
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate

from lightning_safe.core import scoped
from lightning_safe.errors import empty_loader
from lightning_safe.plugins import guard
from tests.errors.notes import line_of, note_on
from tests.support.models import AllStages, Net, Stream, ddp, findings_warned, loader, notes, one_cpu, rows, with_value

pytestmark = pytest.mark.compat
WORKERS = pytest.mark.parametrize("workers", [0, 2])


class Clips(TensorDataset):
    """Passes sample 27 through ``spoil``."""

    def __init__(self, spoil):
        super().__init__(*rows())
        self.spoil = spoil

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return self.spoil(sample) if index == 27 else sample


def truncated(_):
    raise OSError("image file is truncated")  # the bad file


def shuffled(dataset, workers=0, **options):
    return DataLoader(dataset, 4, shuffle=True, num_workers=workers, **options)


def note_of(data, model=None, stage="fit", **flags):
    with pytest.raises(Exception) as raised:
        getattr(one_cpu(**flags), stage)(model or Net(), data)
    return notes(raised.value)


@WORKERS
def test_a_sample_that_cannot_be_read(workers):
    note = note_of(shuffled(Clips(truncated), workers))
    assert "[sample-failed]: reading sample 27 of Clips raised OSError: image file is truncated" in note
    assert line_of("the bad file", __file__) in note and "training, epoch 0, loading batch" in note


def test_the_error_from_a_worker_is_stocks():
    assert "loading batch 6" in note_on(Net(), DataLoader(Clips(truncated), 4, num_workers=1))


@WORKERS
def test_the_sample_is_traced_through_a_split(workers):
    note = note_of(shuffled(Subset(ConcatDataset([TensorDataset(*rows(8)), Clips(truncated)]), range(20, 40)), workers))
    assert "sample 15 of Subset (sample 27 of Clips)" in note


def test_an_index_that_the_dataset_has_reassigned_does_not_mislead():
    class Mirrored(Clips):
        def __getitem__(self, index):
            index = 51 - index if 24 <= index < 28 else index
            return super().__getitem__(index)

    assert "reading sample 24 of Mirrored" in note_of(DataLoader(Mirrored(truncated), 4))


def test_an_index_that_a_comprehension_reads_is_not_taken_for_reassigned():
    class Windows(Clips):
        def __getitem__(self, index):
            last = max([index - back for back in range(2)])
            return super().__getitem__(last)

    note = note_of(DataLoader(Windows(truncated), 4))
    assert "reading sample 27 of Windows" in note and "the dataset was reading it" in note


def test_the_loader_that_failed_is_the_one_that_is_named():
    class Model(AllStages):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            pass

    note = note_of([loader(), DataLoader(Clips(truncated), 4, num_workers=1)], Model(), "validate")
    assert "sample 27 of Clips" in note and "validation, epoch 0, loading batch 6 of loader 1" in note


def test_an_error_that_does_not_come_again_blames_no_single_sample():
    def only_in_a_worker(sample):
        return truncated(sample) if torch.utils.data.get_worker_info() else sample

    note = note_of(DataLoader(Clips(only_in_a_worker), 4, num_workers=1))
    assert "one of the samples 24, 25, 26 and 27 of Clips" in note and line_of("the bad file", __file__) in note


def test_a_known_cause_is_given_beside_the_sample():
    note = note_of(shuffled(Clips(lambda sample: sample[0].view(3))))
    assert "reading sample 27" in note and "likely bad-reshape" in note


def test_reading_again_writes_nothing(tmp_path):
    def logs_and_fails(sample):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        truncated(sample)

    assert "reading sample 27" in note_of(shuffled(Clips(logs_and_fails), 1))
    assert (tmp_path / "log").read_text() == "x"


def test_a_signal_during_loading_is_no_samples_fault():
    def time_is_up(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR2, time_is_up)
    try:
        assert note_of(shuffled(Clips(lambda _: signal.raise_signal(signal.SIGUSR2)))).startswith("lightning-safe[hook")
    finally:
        signal.signal(signal.SIGUSR2, previous)


@WORKERS
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda s: (torch.ones(5), s[1]),
            "shapes]: sample[0] is of shape (5,) in sample 27 of Clips, but of shape (4,)",
        ),
        (lambda s: (None, s[1]), "type]: sample[0] is None in sample 27 of Clips"),
        (lambda _: None, "type]: the sample is None in sample 27 of Clips"),
        (lambda s: (*s, 1), "shapes]: the sample is of length 3 in sample 27 of Clips"),
    ],
)
def test_a_sample_that_differs(spoil, words, workers):
    note = note_of(shuffled(Clips(spoil), workers))
    assert words in note and "in __getitem__" in note


def test_a_missing_key_and_a_type_that_cannot_be_collated():
    records = [{"x": torch.ones(4)} if index == 2 else {"x": torch.ones(4), "y": 0} for index in range(4)]
    assert "sample['y'] is missing in sample 2 of the list" in note_of(DataLoader(records, 4))
    assert "sample[0] is of type lock in samples 0 and 1" in note_of(DataLoader([(threading.Lock(), 0)] * 2, 2))


def test_unequal_sizes_are_not_blamed_for_a_collate_function_that_pads():
    note = note_of(DataLoader([torch.ones(size) for size in (1, 2, 2)], 3, collate_fn=lambda _: 1 / 0))
    assert "[sample-failed]: loading one of the samples 0, 1 and 2" in note and "shape" not in note


def pads_and_stacks(key):
    def collate(samples):
        tokens = torch.nn.utils.rnn.pad_sequence([sample["tokens"] for sample in samples])
        return tokens, torch.stack([sample[key] for sample in samples])

    return collate


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("image", "sample['image'] is of shape (1, 2) in sample 2 "),
        ("mask", "sample['mask'] is None in sample 1 "),
        ("extra", "sample['extra'] is missing in sample 3 "),
        ("misspelt", "[sample-failed]: loading one of the samples 0, 1, 2 and 3"),
    ],
)
def test_with_the_users_collate_function_only_what_the_error_names_is_blamed(key, words, workers):
    records = [
        {"tokens": torch.ones(size), "mask": torch.ones(2), "extra": torch.ones(2), "image": torch.ones(3, 2)}
        for size in (1, 2, 3, 4)
    ]
    records[1]["mask"], records[2]["image"] = None, torch.ones(1, 2)
    del records[3]["extra"]
    assert words in note_of(DataLoader(records, 4, collate_fn=pads_and_stacks(key), num_workers=workers))


def test_no_sample_is_blamed_for_a_workers_start_or_the_sampler():
    def seed(_):
        np.random.seed(2**40)  # too large a seed

    note = note_of(loader(num_workers=1, worker_init_fn=seed))
    assert "sample" not in note.partition("]")[0] and line_of("too large a seed", __file__) in note
    note = note_of(loader(num_workers=1, sampler=(i if i < 20 else {}[i] for i in range(32))))
    assert note.startswith("lightning-safe[hook-failed]")


def test_a_worker_that_is_too_slow():
    note = note_of(DataLoader(Clips(lambda _: signal.pause()), 28, num_workers=1, timeout=0.2))
    assert "[loader-timeout]: a worker did not deliver samples 0, 1, 2" in note and "26 and 27 of Clips" in note


def test_a_bad_label_is_traced_through_a_callback_that_turns_the_batch():
    def turn(trainer, model, batch, batch_idx):
        batch[:] = [field.flip(0) for field in batch]

    flags = {"callbacks": LambdaCallback(on_train_batch_start=turn)}
    assert "in sample 27 of TensorDataset\n" in note_of(loader(y=with_value(rows()[1], 27, 9)), **flags)
    labels = iter([torch.tensor(9)])  # The second reading gives another.
    fickle = Clips(lambda sample: (sample[0], next(labels, sample[1])))
    assert "in one of the samples 24, 25, 26 and 27" in note_of(DataLoader(fickle, 4), **flags)


@WORKERS
def test_a_bad_label_and_a_bad_token_are_traced(workers):
    options = dict(shuffle=True, num_workers=workers)
    assert "in sample 27 of TensorDataset\n" in note_of(loader(y=with_value(rows()[1], 27, 9), **options))
    tokens = with_value(torch.arange(32) % 10, 9, 12)
    assert "in sample 9 of TensorDataset\n" in note_of(loader(tokens, **options), Net(torch.nn.Embedding(10, 3)))


def test_a_bad_label_is_traced_through_a_collate_function_that_sorts():
    data = loader(y=with_value(rows()[1], 27, 9), collate_fn=lambda samples: default_collate(samples[::-1]))
    assert "in sample 27 of TensorDataset\n" in note_of(data)


def test_a_bad_label_is_traced_through_a_hook_that_turns_the_batch():
    class Model(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [field.flip(0) for field in batch]

    assert "in sample 27 of TensorDataset\n" in note_of(loader(y=with_value(rows()[1], 27, 9)), Model())


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda _: os._exit(3), "of the loader of Clips exited with code 3 on sample 27 of Clips."),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL.\n"),
        (lambda sample: os._exit(3) if torch.utils.data.get_worker_info() else sample, "had not delivered samples"),
    ],
)
def test_a_worker_that_dies(cpu, end, words):
    finding = cpu.run(lambda: one_cpu().fit(Net(), shuffled(Clips(end), 2))).stopped_with("loader-worker-died")
    assert words in finding and "in __getitem__" in finding


def hang_up(pid):
    threading.Timer(0.2, os.kill, (pid, signal.SIGKILL)).start()  # After torch has found the worker alive.
    raise ConnectionResetError


class HangsUp:
    def __reduce__(self):
        return hang_up, (os.getpid(),)


def once_workers_have_ended(proceed, *args):
    for child in psutil.Process().children():  # A worker looks like a zombie before its last thread has ended.
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    return proceed(*args)


@pytest.mark.parametrize("late", ["nothing", "the wait for the worker", "the diagnosis"])
def test_a_worker_that_dies_as_it_hands_a_batch_over(cpu, late):
    """torch's SIGCHLD handler raises wherever the main process is when the worker ends."""

    def program():
        place = {"the wait for the worker": (guard, "dying_workers"), "the diagnosis": (guard.Host, "handle")}.get(late)
        with scoped.wrapped(*place, once_workers_have_ended) if place else nullcontext():
            one_cpu().fit(Net(), loader(num_workers=1, collate_fn=lambda _: HangsUp()))

    assert "killed by SIGKILL" in cpu.run(program).stopped_with("loader-worker-died")


def test_among_several_ranks_the_sample_is_told_once(cpu):
    outcomes = cpu.run_ranks(lambda: ddp().fit(Net(), DataLoader(Clips(truncated), 4, num_workers=1)))
    finding = outcomes[0].stopped_with("sample-failed")
    assert "sample 27 of Clips" in finding and ", training, epoch 0, loading batch" in finding


STOPS_AT_ONCE = LambdaCallback(on_train_epoch_start=lambda trainer, _: setattr(trainer, "should_stop", True))


class Folder(Dataset):
    def __init__(self):
        self.root, self.files = "no/such/folder", []

    def __len__(self):
        return len(self.files)


@pytest.mark.parametrize(
    ("data", "stage", "words"),
    [
        (lambda: DataLoader(Folder()), "fit", ["Folder has length 0", "self.files", "folder, which does not exist"]),
        (lambda: loader(batch_size=33, drop_last=True), "fit", ["32 samples", "drop_last=True", "batch_size=33"]),
        (lambda: DataLoader(Subset(range(9), [])), "test", ["the test loader", "none of the 9 samples"]),
        (lambda: DataLoader(Stream(list)), "fit", ["Stream yielded nothing"]),
        (lambda: loader(sampler=[]), "validate", ["32 samples, but list yields none"]),
    ],
)
def test_an_empty_loader_gets_its_reason_and_the_run_returns(data, stage, words):
    with findings_warned() as said:
        getattr(one_cpu(), stage)(AllStages(), data())
    assert [finding.id for finding in said] == ["empty-loader"] and all(word in str(said[0]) for word in words)


def test_a_validation_whose_only_batch_is_dropped():
    with findings_warned() as said:
        one_cpu().fit(AllStages(), loader(), loader(batch_size=33, drop_last=True))
    assert [finding.message[:21] for finding in said] == ["the validation loader"]


@pytest.mark.parametrize(
    ("data", "flags"),
    [
        (lambda: [loader(), DataLoader(Folder())], {}),
        (lambda: [loader(), loader(batch_size=32, drop_last=True)], {}),
        (lambda: [iter(list(loader()))], {}),
        (lambda: [DataLoader(Stream(lambda: range(8)), 4)], {"callbacks": STOPS_AT_ONCE}),
        (lambda: [DataLoader(Folder())], {"max_epochs": 0}),
        (lambda: [DataLoader(Folder())], {"max_steps": 0}),
        (lambda: [loader()], {"limit_train_batches": 0}),
    ],
)
def test_no_batches_on_purpose_is_healthy(data, flags):
    with findings_warned() as said:
        one_cpu(**flags).fit(AllStages(), *data())
    assert said == []


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_an_empty_list_of_loaders_is_healthy(stage):
    with findings_warned() as said:
        getattr(one_cpu(), stage)(AllStages(), [])
    assert said == []


@pytest.mark.parametrize(("epochs", "patience", "ids"), [(3, 0, []), (-1, 60, []), (-1, 0, ["empty-loader"])])
def test_a_stream_may_fill_late_unless_an_endless_run_has_waited_long(monkeypatch, epochs, patience, ids):
    monkeypatch.setattr(empty_loader, "PATIENCE_SECONDS", patience)
    buffer = []
    fills = LambdaCallback(on_train_epoch_start=lambda t, _: fill(t.current_epoch))

    def fill(epoch):
        buffer.extend(range(8 * (epoch > 0)))

    with findings_warned() as said:
        (trainer := one_cpu(callbacks=fills, max_epochs=epochs, max_steps=2)).fit(
            Net(), DataLoader(Stream(lambda: iter(buffer)), 4)
        )
    assert [finding.id for finding in said] == ids and trainer.global_step == 2


def test_an_empty_dataset_cannot_be_shuffled(cpu):
    """In a process of its own, as Lightning leaves DataLoader patched after an error in this hook."""

    class Model(Net):
        def train_dataloader(self):
            return shuffled(Folder())

    note = cpu.run(lambda: one_cpu().fit(Model())).stopped_with("empty-loader")
    assert "Folder has length 0" in note and "in shuffled" in note


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (lambda: loader(batch_size=20, drop_last=True), "32 samples, of which each rank gets 16"),
        (lambda: DataLoader(Stream(list)), "Stream yielded nothing"),
    ],
)
def test_no_rank_has_a_batch(cpu, data, words):
    assert words in cpu.run_ranks(lambda: ddp().fit(Net(), data()))[0].warned_with("empty-loader")
