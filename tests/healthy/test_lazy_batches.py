"""Batches whose own methods load their data."""

from torch.utils.data import default_collate

from tests.support.models import Net, beside_stock, loader


def test_a_batch_is_asked_for_its_values_as_often_as_on_stock():
    loads = []

    class Lazy(dict):
        def values(self):
            loads[-1] += 1
            return super().values()

    class Model(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(list(batch.values()))

    def data():
        loads.append(0)
        return loader(collate_fn=lambda samples: Lazy(enumerate(default_collate(samples))))

    beside_stock(Model, data)
    assert loads[0] == loads[1] > 0
