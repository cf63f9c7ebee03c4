"""Which batches stay alive for the replay."""

import collections
import mmap
import types
import weakref
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from lightning_safe.batches.outline import batch_from, missing_from, outline_of
from lightning_safe.batches.search import ArraySearch
from lightning_safe.cuda import recent_batches
from lightning_safe.replay import sandbox
from lightning_safe.replay.step import RecordedStep, analyse_step
from tests.batches.test_batches import SHAPES, Frozen, MovesInPlace, Plain, Rows, Split
from tests.support import cuda_standin
from tests.support.busy_gpu import BusyGPU
from tests.support.models import Net, loader, one_cpu, one_gpu, rows, with_value


def most_alive(trainer, device="cpu", rows=4, gpu=None):
    """The most tensors of earlier batches that were alive in a step."""
    made, alive = [], []

    class Model(Net):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def training_step(self, batch, batch_idx):
            alive.append(sum(reference() is not None for reference in made[:-1]))
            if gpu and batch_idx == 0:
                gpu.occupy()

        def on_train_end(self):
            if gpu:
                gpu.release()

    class Batches:
        def __len__(self):
            return 8

        def __iter__(self):
            for _ in range(8):
                made.append(weakref.ref(x := torch.empty(rows, 4, device=device)))
                yield {"x": x}

    trainer.fit(Model(), Batches())
    assert not any(reference() is not None for reference in made)
    return max(alive)


def test_none_on_the_cpu():
    assert most_alive(one_cpu(ignore="no-weight-changed")) == 0


@pytest.mark.parametrize(("device", "rows"), [("cpu", 4), ("cpu", 2**16), ("cuda", 4)])
def test_none_whose_step_the_gpu_has_finished(standin, device, rows):
    assert standin.run(lambda: most_alive(one_gpu(), device, rows)).healthy() == 0


@pytest.mark.parametrize(("mebibytes", "earlier"), [(512, 7), (3, 2)])
def test_those_that_the_gpu_has_yet_to_finish_within_the_bound(standin_nccl, mebibytes, earlier):
    def program():
        recent_batches.MOST_BYTES = mebibytes * 2**20
        return most_alive(one_gpu(), rows=2**16, gpu=BusyGPU())

    assert standin_nccl.run(program).healthy() == earlier


class Clip(NamedTuple):
    frames: list


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Clip([x])])
def test_a_field_that_the_step_deletes_is_freed_on_the_gpu(standin, wrap):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            before = torch.cuda.memory_allocated()
            del batch["video"]
            assert torch.cuda.memory_allocated() == before - 2**24
            return self.loss(batch["rows"])

    batch = {"video": wrap(torch.zeros(2**22)), "rows": rows()}
    standin.run(lambda: one_gpu(max_steps=2).fit(Model(), (batch for _ in range(2)))).healthy()


def test_a_large_field_that_the_step_deletes_is_freed_on_the_cpu():
    class Model(Net):
        def training_step(self, batch, batch_idx):
            video = weakref.ref(batch.pop("video"))
            assert video() is None
            return self.loss(batch["rows"])

    data = DataLoader(range(2), None, collate_fn=lambda _: {"video": torch.zeros(2**21), "rows": rows()})
    one_cpu().fit(Model(), data)


def test_a_bad_label_is_found_after_its_large_input_has_been_let_go(standin):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 7 and self.device.type == "cuda":
                cuda_standin.kill_context()
            return self.loss(batch)

    def program():
        one_gpu().fit(Model(torch.nn.Linear(2**15, 3)), loader(torch.ones(32, 2**15), with_value(rows()[1], 21, 7)))

    finding = standin.run(program).stopped_with("label-out-of-range")
    assert "batch 5" in finding and "confirmed" in finding


def test_a_batch_that_moves_in_place_leaves_nothing_on_the_gpu(standin):
    on_gpu, alive = [], []

    class Model(Net):
        def training_step(self, batch, batch_idx):
            alive.append(sum(reference() is not None for reference in on_gpu))
            on_gpu.append(weakref.ref(batch.parts["x"]))

    def program():
        one_gpu().fit(Model(), (MovesInPlace(torch.ones(1)) for _ in range(6)))
        return alive

    assert standin.run(program).healthy() == [0] * 6


class Boxes(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Boxes])
def test_small_tensors_from_workers_keep_no_file_open(one_gpu_or_more, kind):
    class Model(Net):
        def on_train_start(self):
            self.files = []

        def training_step(self, batch, batch_idx):
            self.files.append(psutil.Process().num_fds())
            return self.loss(batch[:2])

    def detections(samples):
        return [*default_collate(samples), *(torch.zeros(4).as_subclass(kind) for _ in range(32))]

    def most_files(accelerator):
        one_gpu(accelerator=accelerator, max_epochs=1).fit(
            model := Model(), loader(num_workers=1, collate_fn=detections)
        )
        return max(model.files)

    stocks, ours = (one_gpu_or_more.run(partial(most_files, name)).healthy() for name in ("cuda", "safe_cuda"))
    assert ours < stocks + 12


def test_a_sparse_parameter_in_a_batch_turns_no_check_off(standin):
    class Model(Net):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [field.to(device) for field in batch[:2]]

    def program():
        one_gpu(max_steps=1).fit(Model(), iter([[*rows(4), torch.nn.Parameter(torch.eye(2).to_sparse())]]))

    standin.run(program).healthy()


def outline(batch):
    return outline_of(batch, ArraySearch(), torch.clone)


def restored(kept):
    return batch_from(kept, lambda tensor: tensor)


PLACES = {
    "itself": lambda part: part,
    "list": lambda part: [part],
    "tuple": lambda part: ("name", part),
    "end of a long list": lambda part: [*range(1000), part],
    "key": lambda part: {Plain(part): 1},
    "set": lambda part: {Plain(part)},
    "object": Plain,
    "object with a tensor": lambda part: Plain(torch.ones(1), part=part),
    "dataclass": Frozen,
    "dataset": Rows,
    "namespace": lambda part: types.SimpleNamespace(part=part),
    "UserDict": lambda part: collections.UserDict(part=part),
    "factory": lambda part: collections.defaultdict(lambda: part),
    "array of objects": lambda part: np.array([Plain(part)]),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "make", [lambda: np.ones(2), lambda: np.ones(2**16), lambda: mmap.mmap(-1, 8), lambda: Plain(1)]
)
def test_nothing_of_the_users_is_kept_alive(make, place):
    part = make()
    reference, kept = weakref.ref(part), outline([torch.ones(1), PLACES[place](part)])
    del part
    assert reference() is None and restored(kept)[0] == 1


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "mapping made on demand"])
def test_every_shape_is_there_after_the_batch_has_gone(shape):
    build, read = SHAPES[shape]
    kept = outline(build(torch.ones(1)))
    assert read(restored(kept)) >= 1 and not missing_from(restored(kept))


def test_values_and_small_parts_are_copied_and_a_shared_object_is_itself():
    def values():
        return [("a", 1), {("a", "b"): Split.TRAIN}, {1}, np.int64(1), torch.Size([1]), PurePath("a"), [*range(4000)]]

    shared = Plain(dict.fromkeys(range(100_000)))
    kept = outline([shared, np.arange(3), values()])
    same, array, copies = restored(kept)
    assert same is shared and array.tolist() == [0, 1, 2] and copies == values()


def test_many_paths_a_slice_and_an_array_of_strings_are_kept():
    def values():
        return [[PurePath(str(number)) for number in range(200)], slice(1, 2), np.dtype("int8")]

    copies, names = restored(outline([values(), np.array(["a", "b"], dtype=object)]))
    assert copies == values() and names.tolist() == ["a", "b"]


def test_a_part_that_refers_weakly_to_its_parent_still_reaches_it():
    class Node:
        pass

    graph = Node()
    graph.store = Node()
    graph.store.x, graph.store.parent = torch.ones(1), weakref.ref(graph)
    kept = outline(graph)
    del graph
    assert (copy := restored(kept)).store.parent() is copy


def test_a_run_on_the_gpu_leaves_no_view_of_a_map(standin):
    def program():
        with mmap.mmap(-1, 64) as memory:

            class Model(Net):
                def training_step(self, batch, batch_idx):
                    return self.loss(batch[:2])

                def on_train_end(self):
                    memory.close()

            data = DataLoader(range(3), None, collate_fn=lambda _: [*rows(4), np.frombuffer(memory)])
            one_gpu().fit(Model(), data)

    standin.run(program).healthy()


def ignores_the_file(labels, file):
    assert isinstance(file, mmap.mmap) and not hasattr(file, "to")
    return labels


def reads_the_file(labels, file):
    return labels * file[0]


def hides_the_error(labels, file):
    try:
        return labels * file[0]
    except Exception:
        return labels


@pytest.mark.parametrize("labels_from", [ignores_the_file, reads_the_file, hides_the_error])
def test_a_bad_label_beside_a_file_is_blamed_only_if_the_step_needs_no_file(standin, labels_from):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 7 and self.device.type == "cuda":
                cuda_standin.kill_context()
            return self.loss((batch[0], labels_from(*batch[1:])))

    def with_a_file(samples):
        return [*default_collate(samples), mmap.mmap(-1, 8)]

    outcome = standin.run(
        lambda: one_gpu().fit(Model(), loader(y=with_value(rows()[1], 21, 7), collate_fn=with_a_file))
    )
    if labels_from is ignores_the_file:
        assert "confirmed" in outcome.stopped_with("label-out-of-range")
    else:
        assert "was not kept (mmap)" in outcome.stopped_with("cuda-context-dead")


@pytest.mark.skipif(not sandbox.can_fork(), reason="needs Linux")
@pytest.mark.parametrize(("labels_from", "said"), [(ignores_the_file, "the origin"), (hides_the_error, "not kept")])
def test_the_replay_of_a_nan_has_no_answer_if_the_step_needs_a_file(labels_from, said):
    def run(model, args, on_loss):
        labels_from(*args[0])

    def analyse(again):
        return again.run(print) or "the origin"

    kept = outline([torch.ones(1), mmap.mmap(-1, 8)])
    assert said in analyse_step(RecordedStep([restored(kept)]), Net(), torch.device("cpu"), run, analyse)
