"""What our part of a checkpoint costs in time and bytes: on one device, and on rank 0 of 1,024 simulated ranks."""

import io
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_safe import SafeTrainer
from lightning_safe.checkpoints.resume import stored
from lightning_safe.checkpoints.resume.exact_resume import ExactResume
from lightning_safe.checkpoints.resume.exchange import Exchange
from lightning_safe.distributed.store import Peers

ROUNDS, RANKS = 21, 1024


class Plain(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        self.log("loss", loss := self.layer(batch[0]).sum(), on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.layer.parameters(), lr=0.1)


class ManyMetrics(Plain):
    """1,000 logged sums, 100 metrics, and an AUROC with 30,000 updates."""

    def __init__(self) -> None:
        super().__init__()
        self.means = nn.ModuleList(torchmetrics.MeanMetric() for _ in range(100))
        self.auroc = torchmetrics.AUROC("binary")
        for _ in range(30_000):
            self.auroc.update(torch.rand(32), torch.ones(32, dtype=torch.long))

    def on_train_batch_start(self, *_: object) -> None:
        self.log_dict({f"value {number}": 1.0 for number in range(1000)}, on_epoch=True)
        for mean in self.means:
            mean.update(1.0)


class ManyAttributes(Plain):
    """5,000 layers, 300 tensors that each step replaces, and an index of 300,000 records."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1, 1).requires_grad_(False) for _ in range(5000))
        self.index = {f"image {number}": [number] for number in range(300_000)}

    def on_train_batch_start(self, *_: object) -> None:
        for number in range(300):
            setattr(self, f"state{number}", torch.rand(1000))


def median_ms(action: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def serialised(value: object) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def measure(model: Plain, simulates_ranks: bool = False) -> None:
    """Times the call that adds our key to a checkpoint, with the writing of that key."""
    add_state = ExactResume._add_state  # noqa: SLF001

    def timed(repair: ExactResume, checkpoint: dict[str, object]) -> None:
        def save() -> bytes:
            add_state(repair, checkpoint)
            return serialised(checkpoint[stored.KEY])

        print(f"{type(model).__name__}: {median_ms(save):.1f} ms, {len(save()) / 1000:.0f} kB")
        if simulates_ranks:
            gather(model.trainer, stored.state_of(checkpoint[stored.KEY], 0))

    ExactResume._add_state = timed  # noqa: SLF001
    with tempfile.TemporaryDirectory() as folder:
        saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=3)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        data = DataLoader(TensorDataset(torch.rand(64, 4)), 4, shuffle=True)
        SafeTrainer(accelerator="cpu", max_steps=3, callbacks=saver, **quiet).fit(model, data)
    ExactResume._add_state = add_state  # noqa: SLF001


def gather(trainer: pl.Trainer, state: dict[str, object]) -> None:
    """The other ranks post to a real TCPStore first, one after the other. Rank 0 is then timed."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def save_checkpoint(rank: int) -> dict[str, object]:
        Exchange("benchmark").add(checkpoint := {}, state, trainer, Peers(store, rank, RANKS))
        return checkpoint

    for rank in range(1, RANKS):
        save_checkpoint(rank)
    started = time.perf_counter()
    size = len(serialised(checkpoint := save_checkpoint(0)))
    assert len(checkpoint[stored.KEY]["sizes"]) == RANKS
    print(f"{RANKS} ranks: {time.perf_counter() - started:.2f} s, {size / 1e6:.0f} MB")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    measure(Plain(), simulates_ranks=True)
    measure(ManyMetrics())
    measure(ManyAttributes())
