"""There is a good checkpoint at every moment."""

import math
import os
import re
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import fsspec
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_safe import LightningSafeError, SafeTrainer
from lightning_safe.checkpoints.keep_good_checkpoint import GoodFiles
from tests.checkpoints.test_writing import saving, small_disk, with_ballast
from tests.healthy.observed import collectives
from tests.support.models import QUIET, Net, Steps, findings_warned, loader
from tests.support.programs import wait_for

pytestmark = pytest.mark.compat


class Diverges(Net):
    """Has 8 steps in an epoch, so step 16 is the last good save."""

    def training_step(self, batch, batch_idx):
        self.log("rises", float(self.global_step))
        return self.loss(batch) * (math.nan if self.current_epoch == 2 else 1)


def described(source):
    """The step of a checkpoint, negative if its weights are not finite."""
    checkpoint = torch.load(source)
    is_finite = all(weight.isfinite().all() for weight in checkpoint["state_dict"].values())
    return checkpoint["global_step"] * (1 if is_finite else -1)


def steps(folder="saved"):
    return {path.stem: described(path) for path in Path(folder).iterdir()}


def diverge(saver=None, epochs=4, model=None, resume=None, **flags):
    trainer = saving(saver or ModelCheckpoint("saved", "{step}", save_last=True), max_epochs=epochs, **flags)
    with findings_warned() as said:
        trainer.fit(model or Diverges(), loader(), ckpt_path=resume)
    return trainer, [finding for finding in said if finding.id != "non-finite-loss"]


RISING = dict(monitor="rises", mode="max")


@pytest.mark.parametrize("io", [None, AsyncCheckpointIO])
@pytest.mark.parametrize(
    ("options", "files", "best"),
    [
        ({}, {"step=16": 16, "step=32": -32}, "step=16"),
        (dict(save_last=True), {"step=16": 16, "step=32": -32, "good-last": 16, "last": -32}, "step=16"),
        (dict(save_last="link"), {"step=16": 16, "step=32": -32, "last": -32}, "step=16"),
        (dict(save_last=True, save_top_k=0, every_n_train_steps=8), {"good-last": 16, "last": -32}, ""),
        (dict(filename="model"), {"good-model": 16, "model": -32}, "good-model"),
        (dict(save_top_k=-1), {"step=8": 8, "step=16": 16, "step=24": -24, "step=32": -32}, "step=16"),
        (dict(RISING, filename="model"), {"good-model": 16, "model": -32}, "model"),
        (dict(RISING, save_top_k=2), {"step=16": 16, "step=24": -24, "step=32": -32}, "step=32"),
    ],
)
def test_the_good_file_stays_beside_the_new_ones(options, files, best, io):
    class Model(Diverges):
        def on_train_epoch_start(self):
            if io and self.current_epoch == 2:  # Lightning 2.4 would write the weights that this epoch spoils.
                self.trainer.strategy.checkpoint_io._executor.submit(int).result(60)

    saver = ModelCheckpoint("saved", **{"filename": "{step}", **options})
    _, (finding,) = diverge(saver, model=Model(), plugins=io and [io()])
    assert steps() == files and Path(saver.best_model_path).stem == best
    assert finding.id == "non-finite-checkpoint" and "net.weight holds nan" in finding.evidence
    assert described(re.search(r"kept as (\S+ckpt)", str(finding))[1]) == 16
    if saver.monitor:
        assert saver.best_model_score == 31 == saver.best_k_models[saver.best_model_path]
    newest = next(name for name, step in files.items() if step == -32)
    (state,) = torch.load(f"saved/{newest}.ckpt")["callbacks"].values()
    assert state["best_model_path"] == saver.best_model_path


def test_a_file_that_is_written_late_is_judged_by_what_it_holds(monkeypatch):
    """Lightning 2.4 writes the live weights, and later releases a copy."""
    has_diverged, written = threading.Event(), []

    class Late(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert has_diverged.wait(60)
            super().save_checkpoint(checkpoint, path)
            written.append(all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()))

    class Model(Diverges):
        def on_train_batch_end(self, *_):
            if self.current_epoch == 2:
                has_diverged.set()

    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))
    _, said = diverge(saver := ModelCheckpoint("saved", "model"), 3, Model(), plugins=[AsyncCheckpointIO(Late())])
    seen = load.call_count, steps().get("good-model"), Path(saver.best_model_path).stem, len(said)
    assert seen == ((0, 16, "good-model", 1) if written[1] else (1, None, "model", 0))


def test_a_file_that_weights_only_refuses_leaves_nothing_for_the_next_load():
    class Model(Diverges):
        def on_save_checkpoint(self, checkpoint):
            checkpoint.update(graph=torch.eye(2).to_sparse(), folder=Path("data"))

    class Trusting(TorchCheckpointIO):
        def load_checkpoint(self, path, *args, **kwargs):
            return torch.load(path, weights_only=False)

    diverge(epochs=2, model=Model())
    _, said = diverge(epochs=3, model=Model(), resume="last", plugins=[Trusting()])
    assert "non-finite-checkpoint" in [finding.id for finding in said] and not torch._utils._sparse_tensors_to_validate


def test_a_pipe_is_not_read():
    os.mkfifo("pipe")
    files = GoodFiles(model := Net(), ["pipe"], False, lambda: None)
    model.net.bias.data[0] = math.nan
    assert files.examine({"state_dict": model.state_dict()}) and files.is_good("pipe")


def test_the_other_namespace():
    lightning = pytest.importorskip("lightning.pytorch")
    model = type("Model", (Steps, lightning.LightningModule), {"training_step": Diverges.training_step})()
    diverge(saver := lightning.callbacks.ModelCheckpoint("saved", "model"), model=model)
    assert steps() == {"good-model": 16, "model": -32} and described(saver.best_model_path) == 16


def test_a_url(tmp_path):
    saver = ModelCheckpoint(f"memory://{tmp_path.name}", "{step}", save_last=True)
    diverge(saver, epochs=3)
    files = {Path(file.path).stem: described(file.open()) for file in fsspec.open_files(f"{saver.dirpath}/*")}
    assert files == {"step=16": 16, "step=24": -24, "good-last": 16, "last": -24}
    assert saver.best_model_path == f"{saver.dirpath}/step=16.ckpt"


@pytest.mark.parametrize("stopped_after", [2, 3])
def test_a_resume_from_the_last_file_keeps_the_good_ones(stopped_after):
    diverge(epochs=stopped_after)
    trainer, said = diverge(resume="last")
    assert Path(trainer.ckpt_path).name == "last.ckpt" and [finding.id for finding in said] == ["non-finite-checkpoint"]
    assert steps().items() >= {"step=16": 16, "step=32": -32, "good-last": 16, "last": -32}.items()
    assert "good-last-v1" not in steps() and described(trainer.checkpoint_callback.best_model_path) == 16


def test_a_file_of_the_copys_name_is_not_replaced():
    os.mkdir("saved"), Path("saved/good-last.ckpt").write_text("mine")
    diverge()
    assert Path("saved/good-last.ckpt").read_text() == "mine" and described("saved/good-last-v1.ckpt") == 16


def test_a_run_that_recovers_has_a_new_best_file():
    class Recovers(Diverges):
        def on_train_epoch_start(self):
            if self.current_epoch == 3:
                self.load_state_dict(torch.load(self.trainer.checkpoint_callback.best_model_path)["state_dict"])

    diverge(saver := ModelCheckpoint("saved", "model"), model=Recovers())
    assert steps() == {"good-model": 16, "model": 32} and described(saver.best_model_path) == 32


def test_stopping_on_the_finding_drops_no_write():
    with pytest.raises(LightningSafeError, match="non-finite-checkpoint"):
        diverge(saver := ModelCheckpoint("saved", "model"), stop_on=["non-finite-checkpoint"])
    assert steps() == {"good-model": 16, "model": -24} and described(saver.best_model_path) == 16


@pytest.mark.parametrize(
    ("room", "options", "files"),
    [
        (1.5, dict(save_top_k=0, save_last=True, every_n_train_steps=8), {"last": -32}),
        (2.5, {}, {"step=32": -32}),
        (3.5, {}, {"step=16": 16, "step=32": -32}),
    ],
)
def test_a_good_file_never_takes_the_room_of_a_new_one(monkeypatch, room, options, files):
    small_disk(monkeypatch, room)
    saver = ModelCheckpoint("saved", "{step}", **options)
    _, (finding,) = diverge(saver, model=with_ballast(Diverges()))
    assert steps() == files and ("is kept" in str(finding)) == (len(files) == 2)
    assert not saver.save_top_k or os.path.exists(saver.best_model_path)


def test_an_infinity_that_an_overflow_has_made():
    class Overflows(Net):
        def on_after_backward(self):
            if self.global_step == 23:
                self.net.bias.grad[0] = math.inf

    _, said = diverge(ModelCheckpoint("saved", "{step}"), epochs=3, model=Overflows())
    assert steps() == {"step=16": 16, "step=24": -24} and "net.bias holds inf" in said[-1].evidence


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_values_that_are_meant_change_nothing(hook):
    class Pruned(Net):
        def __init__(self):
            super().__init__()
            self.choice = torch.nn.Parameter(torch.zeros(3))
            self.unset = torch.nn.Parameter(torch.tensor(math.nan), requires_grad=False)
            self.register_buffer("worst", torch.zeros(1))

        def forward(self, x):
            return self.net(x) * self.choice.softmax(0)

    def prune(self):
        if self.current_epoch == 1:
            self.choice.data[0], self.worst[0] = -math.inf, math.inf

    def observe(build, folder):
        for epochs, path in (2, None), (3, "last"):
            saver = ModelCheckpoint(folder, save_last=True)
            model = type("Model", (Pruned,), {hook: prune})()
            build(max_epochs=epochs, accelerator="cpu", callbacks=[saver]).fit(model, loader(), ckpt_path=path)
        return steps(folder), Path(saver.best_model_path).name

    assert observe(SafeTrainer, "ours") == observe(pl.Trainer, "stock")


@pytest.mark.parametrize("is_on", [True, False])
def test_the_link_leads_to_a_file_at_every_moment(cpu, is_on):
    def program():
        seen = []

        def before_a_change(event, _):
            if event in ("os.remove", "os.rename", "os.symlink"):
                seen.append(os.path.exists("saved/last.ckpt"))

        sys.addaudithook(before_a_change)
        saver = ModelCheckpoint("saved", save_last="link", every_n_train_steps=2)
        saving(saver, disable=[] if is_on else ["keep-good-checkpoint"]).fit(Net(), loader())
        return seen[seen.index(True) :]

    assert all(cpu.run(program).healthy()) == is_on and len(os.listdir("saved")) == 2


def test_the_link_can_come_before_the_first_asynchronous_save():
    class Late(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert wait_for(Path("saved/last.ckpt").is_symlink)
            super().save_checkpoint(checkpoint, path)

    saver = ModelCheckpoint("saved", "{step}", save_last="link")
    saving(saver, max_epochs=1, plugins=[AsyncCheckpointIO(Late())]).fit(Net(), loader())
    assert steps() == {"step=8": 8, "last": 8}


def test_an_old_file_stays_until_the_asynchronous_save_is_done():
    has_looked = threading.Event()

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert checkpoint["global_step"] == 8 or has_looked.wait(60)
            super().save_checkpoint(checkpoint, path)

    class Model(Net):
        def on_train_epoch_start(self):
            assert not self.current_epoch or wait_for(Path("saved/step=8.ckpt").exists)

        def on_train_end(self):
            self.files = os.listdir("saved")
            has_looked.set()

    saving(ModelCheckpoint("saved", "{step}"), plugins=[AsyncCheckpointIO(Slow())]).fit(model := Model(), loader())
    assert (model.files, os.listdir("saved")) == (["step=8.ckpt"], ["step=16.ckpt"])


def test_an_old_file_makes_room_for_an_asynchronous_save_on_a_small_disk(monkeypatch):
    class Late(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert wait_for(lambda: not os.path.exists("saved/step=8.ckpt"))
            super().save_checkpoint(checkpoint, path)
            is_written.set()

    class Model(Net):
        def on_train_epoch_start(self):
            assert not self.current_epoch or is_written.wait(60)

    is_written = threading.Event()
    small_disk(monkeypatch, 1.5)
    saving(ModelCheckpoint("saved", "{step}"), plugins=[AsyncCheckpointIO(Late())]).fit(with_ballast(Model()), loader())
    assert steps() == {"step=16": 16}


def test_two_ranks_agree_on_the_best_file_with_the_collectives_of_stock(cpu):
    class Model(Net):
        """Only rank 0, whose weights are saved, has the NaN."""

        def __init__(self):
            super().__init__()
            self.register_buffer("running_mean", torch.zeros(1))

        def on_train_batch_end(self, *_):
            self.running_mean.fill_(math.nan if self.current_epoch >= 2 and self.global_rank == 0 else 0)

    def observe(build, folder):
        def program():
            flags = dict(max_epochs=4, enable_checkpointing=True, accelerator="cpu", devices=2, strategy="ddp")
            saver = ModelCheckpoint(folder, "model", save_last="link")
            build(**QUIET | flags, callbacks=[saver]).fit(Model(), loader())
            return collectives(), Path(saver.best_model_path).stem

        return zip(*(outcome.value for outcome in cpu.run_ranks(program, TORCH_FR_BUFFER_SIZE=5000)), strict=True)

    stock, _ = observe(pl.Trainer, "them")  # As long as "ours", since the name is broadcast.
    ours, best = observe(SafeTrainer, "ours")
    assert ours == stock and all(stock) and best == ("good-model", "good-model")
    assert steps("ours") == {**steps("them"), "good-model": 8}
