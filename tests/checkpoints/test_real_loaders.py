"""A Hugging Face stream in a StatefulDataLoader, resumed at several places.

The stream keeps a loaded state for later iterators, and has no length, so Lightning reads it one batch ahead.
"""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_safe import SafeTrainer
from tests.support.models import Net, findings_warned, rows

datasets = pytest.importorskip("datasets")
stateful_dataloader = pytest.importorskip("torchdata.stateful_dataloader")

ROWS, BATCH_SIZE, EPOCHS = 24, 4, 3
BATCHES = ROWS // BATCH_SIZE
# When the checkpoints are saved, and the step of the one to resume from. Each is in the second epoch.
PLACES = {
    "inside an epoch": (dict(every_n_train_steps=1), BATCHES + 2),
    "at the last batch": (dict(every_n_train_steps=1), 2 * BATCHES),
    "at the end of an epoch": (dict(every_n_epochs=1), 2 * BATCHES),
}
# A stream's state leaves out its shuffle buffer. With these arguments only shards are shuffled, and the state is whole.
WHOLE_SHARDS = dict(buffer_size=1, max_buffer_input_shards=1)


class Reader(Net):
    """Keeps the numbers of each step's rows."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def training_step(self, batch, batch_idx):
        self.steps.append((self.current_epoch, batch["number"].tolist()))
        return self.loss((batch["x"], batch["y"]))


class Reshuffler(Reader):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


def fit(trainer_class, shuffle, workers, when, path=None):
    pl.seed_everything(0, workers=True, verbose=False)
    x, y = rows(ROWS)
    table = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist(), "number": list(range(ROWS))})
    stream = table.to_iterable_dataset(num_shards=6)
    stream = stream.shuffle(seed=0, **shuffle) if shuffle else stream
    loader = stateful_dataloader.StatefulDataLoader(stream.with_format("torch"), BATCH_SIZE, num_workers=workers)
    saver = ModelCheckpoint("saved", "{step}", **when)
    trainer = trainer_class(max_epochs=EPOCHS, accelerator="cpu", devices=1, callbacks=saver)
    trainer.fit(model := Reshuffler() if shuffle else Reader(), loader, ckpt_path=path)
    return model.steps


def rows_by_epoch(steps):
    return [sorted(row for at, batch in steps if at == epoch for row in batch) for epoch in range(EPOCHS)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [None, WHOLE_SHARDS], ids=["plain", "shuffled"])
def test_it_goes_on_from_the_loaders_state_and_later_epochs_are_whole(shuffle, workers, place):
    when, step = PLACES[place]
    whole = fit(pl.Trainer, shuffle, workers, dict(save_top_k=0))
    assert rows_by_epoch(whole) == [list(range(ROWS))] * EPOCHS
    assert fit(SafeTrainer, shuffle, workers, dict(when, save_top_k=-1)) == whole

    path = f"saved/step={step}.ckpt"
    torch.load(path, weights_only=True)
    with findings_warned() as said:
        rest = fit(SafeTrainer, shuffle, workers, dict(save_top_k=0), path)

    # Inside an epoch, the state is past the batch that was fetched ahead, and no checkpoint may hold that.
    is_ahead = place == "inside an epoch"
    assert rest == whole[step + is_ahead :]
    assert ["fetched a batch ahead" in str(finding) for finding in said] == [True] * is_ahead


def test_a_state_that_the_stream_cannot_load_does_not_end_the_run():
    """With workers, `datasets` fails on its own state of interleaved shards.

    Stock gets by, as its iterator is made before `set_epoch`, and the stream drops a state from another epoch.
    """
    when, step = PLACES["inside an epoch"]
    shuffle, path = dict(buffer_size=4), f"saved/step={step}.ckpt"
    whole = fit(SafeTrainer, shuffle, 2, dict(when, save_top_k=-1))
    on_stock = fit(pl.Trainer, shuffle, 2, dict(save_top_k=0), path)
    with findings_warned() as said:
        rest = fit(SafeTrainer, shuffle, 2, dict(save_top_k=0), path)

    assert rows_by_epoch(on_stock)[-1] == rows_by_epoch(rest)[-1] == list(range(ROWS))
    assert set(rows_by_epoch(whole[:step] + rest)[1]) == set(range(ROWS))
    assert rest == whole[step:] or [finding.id for finding in said] == ["resume-inexact"]
