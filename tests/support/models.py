"""The small model, data and Trainers that most tests use."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

if not os.environ.get("TESTS_STOCK"):  # A program that stands for stock Lightning must not import us.
    import lightning_safe

QUIET = dict(
    max_epochs=2,
    num_sanity_val_steps=0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)


def rows(count=32):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator)


def loader(x=None, y=None, **options):
    default_x, default_y = rows()
    dataset = TensorDataset(default_x if x is None else x, default_y if y is None else y)
    return DataLoader(dataset, **{"batch_size": 4, **options})


def with_value(tensor, index, value):
    tensor[index] = value
    return tensor


class Stream(IterableDataset):
    """Yields the rows ``indices()``, which each rank works out for itself."""

    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        x, y = rows(128)
        return ((x[index], y[index]) for index in self.indices())


class Steps:
    """A classifier's steps, for a LightningModule of either namespace."""

    def __init__(self, net=None):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.net = nn.Linear(4, 3) if net is None else net

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, y = batch
        return functional.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Net(Steps, pl.LightningModule):
    pass


class AllStages(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def weights(model):
    return {name: tensor.to_dense().tolist() for name, tensor in model.state_dict().items()}


def one_cpu(**flags):
    return lightning_safe.SafeTrainer(**{**QUIET, "accelerator": "cpu", **flags})


def one_gpu(**flags):
    return pl.Trainer(**{**QUIET, "accelerator": "safe_cuda", "devices": 1, **flags})


def ddp(options=None, **flags):
    strategy = lightning_safe.SafeDDPStrategy(**options or {})
    return pl.Trainer(**{**QUIET, "accelerator": "cpu", "devices": 2, "strategy": strategy, **flags})


@contextlib.contextmanager
def findings_warned():
    """Gives a list that holds, after the block, the findings that it warned of."""
    findings = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield findings
    findings += [w.message.finding for w in caught if isinstance(w.message, lightning_safe.LightningSafeWarning)]
    assert_marked_as_warnings(*(finding.id for finding in findings))


def assert_marked_as_warnings(*ids):
    """Keeps the catalogue's ``warns`` true, from which tests/advice learns whose advice to follow."""
    from lightning_safe.core import catalogue

    unmarked = [name for name in ids if name in catalogue.entries() and not catalogue.entries()[name].warns]
    assert not unmarked, f"give {unmarked} `warns = true` in the catalogue, and a row in tests/advice"


def beside_stock(model, data=loader, **flags):
    """Trains on stock and with us, on Lightning's default flags. A finding is an error in every test."""
    results = []
    for trainer_class in pl.Trainer, lightning_safe.SafeTrainer:
        pl.seed_everything(0, verbose=False)
        given = {name: value() if callable(value) else value for name, value in flags.items()}
        trainer = trainer_class(**{"max_epochs": 2, "accelerator": "cpu", "devices": 1, **given})
        trainer.fit(trained := model(), data())
        results.append((repr(weights(trained)), torch.get_rng_state().tolist(), repr(trainer.callback_metrics)))
    assert results[0] == results[1]


def only_finding(model, data=None, **flags):
    """The text of the one finding that a fit warns of."""
    with findings_warned() as said:
        one_cpu(**flags).fit(model, loader() if data is None else data)
    assert len(said) == 1, said
    return str(said[0])


def place_of(comment):
    """The number of the caller's one line that ends in this comment, as a finding shows it."""
    file = Path(sys._getframe(1).f_code.co_filename)
    [number] = [n for n, line in enumerate(file.read_text().splitlines(), 1) if line.endswith(f"# {comment}")]
    return f":{number} in "


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


class PreparedInMemory(pl.LightningDataModule):
    def prepare_data(self):
        self.features, self.labels = rows()

    def setup(self, stage):
        self.dataset = TensorDataset(self.features, self.labels)

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=4)


def forget_gloos_addresses():
    """A new group on the same store may read this one's, and then hangs in torch's own code."""
    store = torch.distributed.distributed_c10d._get_default_store()
    assert store.delete_key(f"cpu//0/{torch.distributed.get_rank()}")
