"""Which batches stay alive for the replay."""

import resource
import weakref

import pytest
import torch
from torch.utils.data import default_collate

from lightning_safe.checks import gpu_errors
from tests.support.models import Net, loader, one_cpu, one_gpu
from tests.test_batches import MovesInPlace


def most_alive(trainer, device="cpu", rows=4):
    made, alive = [], []

    class Model(Net):
        def training_step(self, batch, batch_idx):
            alive.append(sum(reference() is not None for reference in made[:-1]))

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


@pytest.mark.parametrize(("device", "rows", "earlier"), [("cpu", 4, 3), ("cpu", 30, 1), ("cpu", 99, 0), ("cuda", 4, 0)])
def test_beside_a_gpu_only_host_batches_within_the_bound(standin, device, rows, earlier):
    def program():
        gpu_errors.MOST_BYTES = 1000
        return most_alive(one_gpu(), device, rows)

    assert standin.run(program).healthy() == earlier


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


def test_batches_of_many_shared_tensors_fit_the_usual_limit_of_open_files(one_gpu_or_more):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch[:2])

    def detections(samples):
        return [*default_collate(samples), *(torch.zeros(4) for _ in range(32 * 7))]

    def program():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        one_gpu(max_epochs=1).fit(Model(), loader(num_workers=1, collate_fn=detections))

    one_gpu_or_more.run(program).healthy()
