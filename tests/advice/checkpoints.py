"""Warnings of saving and resuming. Where the advice is to run again, the program takes the path from the finding."""

import contextlib
import os
import re
import shutil
import signal
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.optim import SGD

from lightning_safe.checkpoints import folders
from tests.advice.learning import model_with, same
from tests.advice.non_finite import squared_error
from tests.advice.table import row
from tests.support.models import Net, findings_warned, loader, one_cpu


def saving(folder="saved", flags=None, **options):
    return one_cpu(enable_checkpointing=True, callbacks=ModelCheckpoint(folder, "{step}", **options), **flags or {})


def first_epochs(**options):
    saving(save_last=True, save_top_k=-1, **options).fit(Net(), loader())


def resume(path, data=None, **flags):
    saving(flags={"max_epochs": 3, **flags}, save_last=True).fit(Net(), data or loader(), ckpt_path=path)


@row("checkpoint-unwritable", {"another dirpath": dict(folder="saved"), "another default_root_dir": dict(root="runs")})
def folder_under_a_file(folder=None, root="a file/runs"):
    """Only a warning, since a run this short may never save."""
    Path("a file").touch()
    saving(folder, {"default_root_dir": root}, train_time_interval=timedelta(hours=1)).fit(Net(), loader())


@row(
    "checkpoint-space",
    {"free some space": dict(mebibytes=9), "lower save_top_k": dict(top=1), "a larger disk": dict(folder="large")},
)
def every_epoch_kept(mebibytes=3, top=-1, folder="small"):
    (model := Net()).register_buffer("ballast", torch.zeros(2**18))
    with mock.patch.object(folders, "free_space", lambda path: (99 if "large" in str(path)[-20:] else mebibytes) << 20):
        saving(folder, {"max_epochs": 5}, save_top_k=top).fit(model, loader())


@row(
    "checkpoint-blocked",
    {
        "str(path)": dict(plain=str),
        "save_hyperparameters(ignore=...)": dict(ignore="folder"),
        "add_safe_globals": dict(allowed=[type(Path())]),
        "weights_only=False to fit": dict(weights_only=False),
    },
)
def path_as_hyperparameter(plain=same, ignore=(), allowed=(), **options):
    class Model(Net):
        def __init__(self, folder, width=4):
            super().__init__()
            self.save_hyperparameters(ignore=ignore)

    with torch.serialization.safe_globals(list(allowed)):
        saving().fit(Model(plain(Path("data"))), loader(), **options)


class Curriculum(Net):
    """Trains well until its second epoch, whose losses are too large for its learning rate."""

    def __init__(self, rate=0.1, rate_at_start=None):
        super().__init__()
        self.rate, self.rate_at_start = rate, rate_at_start

    def configure_optimizers(self):
        return SGD(self.parameters(), self.rate)

    def on_train_start(self):
        if self.rate_at_start:
            self.optimizers().param_groups[0]["lr"] = self.rate_at_start

    def loss(self, batch):
        return squared_error(self, batch) * (1000 if self.current_epoch else 1)


def train(model, path=None, **flags):
    saving(flags=flags).fit(model, loader(batch_size=1), ckpt_path=path)


@row(
    "non-finite-checkpoint",
    {
        "train again with a lower learning rate": dict(then=lambda _: train(Curriculum(1e-4))),
        "gradient_clip_val": dict(then=lambda _: train(Curriculum(), gradient_clip_val=1)),
        "resume from that file": dict(then=lambda path: train(Curriculum(), path, gradient_clip_val=1)),
        "set the new rate in on_train_start": dict(then=lambda path: train(Curriculum(rate_at_start=1e-4), path)),
        "load_from_checkpoint": dict(then=lambda path: train(Curriculum.load_from_checkpoint(path, rate=1e-4))),
    },
    beside=["non-finite-loss"],
)
def divergence_after_a_save(then=None):
    with findings_warned() if then else contextlib.nullcontext() as said:
        train(Curriculum())
    if then:
        then(re.search(r"is kept as (\S+\.ckpt)", str(said))[1])


@row(
    "checkpoint-damaged",
    {"copy it again": dict(copies_again=True), "load an earlier checkpoint": dict(path="saved/step=16.ckpt")},
)
def last_file_cut_short(copies_again=False, path="last"):
    first_epochs()
    os.truncate("saved/last.ckpt", 500)
    if copies_again:
        shutil.copy("saved/step=16.ckpt", "saved/last.ckpt")
    resume(path)


@row(
    "checkpoint-missing",
    {"correct the path": dict(path="saved/step=8.ckpt")},
    {"load the file that the finding names": dict(path="saved/step=8.ckpt")},
)
def dangling_link(path="last"):
    saving(save_last="link", save_top_k=-1).fit(Net(), loader())
    os.remove("saved/step=16.ckpt")
    resume(path)


@row("resume-inexact", {'ignore="resume-inexact"': dict(ignore="resume-inexact")}, {"Undo": dict(batch_size=4)})
def other_batch_size(batch_size=8, ignore=()):
    first_epochs()
    resume("last", loader(batch_size=batch_size), ignore=ignore)


@row("resume-format", {"upgrade lightning-safe": dict(releases_behind=0)})
def file_of_a_later_release(releases_behind=1):
    first_epochs()
    (checkpoint := torch.load("saved/last.ckpt"))["lightning_safe"]["format"] += releases_behind
    torch.save(checkpoint, "saved/last.ckpt")
    resume("last")


@row(
    "stopped-by-signal",
    {
        'ckpt_path="': dict(path_in=lambda fix: re.search(r'ckpt_path="(.*?)"', fix)[1]),
        '"last" finds it too': dict(path_in=lambda fix: "last"),
    },
)
def pre_empted(path_in=None):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            signal.raise_signal(signal.SIGTERM)

    model = model_with(on_train_batch_start=on_train_batch_start)
    with findings_warned() if path_in else contextlib.nullcontext() as said, contextlib.suppress(SIGTERMException):
        saving().fit(model, loader())
    if path_in:
        (trainer := saving()).fit(Net(), loader(), ckpt_path=path_in(said[0].fix))
        assert "signal" in trainer.ckpt_path
