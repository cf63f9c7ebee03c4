"""A checkpoint that does not load keeps Lightning's error, and gets the cause and the fix."""

import os
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import nn

from lightning_safe import SafeTrainer
from tests.checkpoints.test_writing import LOADS_WEIGHTS_ONLY, saving
from tests.support.models import QUIET, AllStages, Steps, findings_warned, loader, notes, one_cpu, rank, weights

pytestmark = pytest.mark.compat
NEWEST = "saved/step=16.ckpt"


def saver(folder="saved", **options):
    return ModelCheckpoint(folder, "{step}", **{"save_top_k": -1, "save_last": True, **options})


@pytest.fixture
def saved():
    saving(saver()).fit(AllStages(), loader())


def cut_short(path, share=0.5):
    os.truncate(path, int(os.path.getsize(path) * share))


def edited(edit):
    def spoil(path):
        edit(checkpoint := torch.load(path))
        torch.save(checkpoint, path)

    return spoil


def with_weights_of(net):
    return edited(lambda checkpoint: checkpoint.update(state_dict=AllStages(net()).state_dict()))


def as_compiled(checkpoint):
    checkpoint["state_dict"] = {k.replace("net.", "net._orig_mod."): v for k, v in checkpoint["state_dict"].items()}


FAULTS = {
    "half": (cut_short, "damaged", "last.ckpt"),
    "empty": (lambda path: cut_short(path, 0), "damaged", "last.ckpt"),
    "zeros": (lambda path: Path(path).write_bytes(bytes(4096)), "damaged", "last.ckpt"),
    "missing": (os.remove, "missing", "last.ckpt"),
    "text": (lambda path: Path(path).write_text("version 1 of a pointer file"), "foreign", "last.ckpt"),
    "bare weights": (lambda path: torch.save(AllStages().state_dict(), path), "foreign", "last.ckpt"),
    "compiled": (edited(as_compiled), "compiled", "net._orig_mod.weight"),
    "shapes": (with_weights_of(lambda: nn.Linear(4, 5)), "mismatch", "(5, 4) in the file and (3, 4) in the model"),
    "layers": (with_weights_of(lambda: nn.Sequential(nn.Linear(4, 3))), "mismatch", "only in the file: net.0.weight"),
}
if LOADS_WEIGHTS_ONLY:
    FAULTS["blocked"] = (edited(lambda checkpoint: checkpoint.update(folder=Path("data"))), "blocked", "pathlib")


@pytest.mark.parametrize("fault", FAULTS)
def test_the_cause_is_added_to_lightnings_error(saved, fault):
    spoil, kind, words = FAULTS[fault]
    spoil(NEWEST)
    for stage in ("fit", "test", "predict"):
        with pytest.raises(Exception) as stock:
            getattr(pl.Trainer(**QUIET, accelerator="cpu"), stage)(AllStages(), loader(), ckpt_path=NEWEST)
        with pytest.raises(stock.type) as ours:
            getattr(one_cpu(), stage)(AllStages(), loader(), ckpt_path=NEWEST)
        note = notes(ours.value)
        assert ours.value.args == stock.value.args
        assert note.startswith(f"lightning-safe[checkpoint-{kind}]") and NEWEST in note and words in note


def test_weights_alone_serve_a_test_but_not_a_resume(saved):
    (trainer := one_cpu()).fit(AllStages(), loader())
    trainer.save_checkpoint("saved/weights.ckpt", weights_only=True)
    one_cpu().test(model := AllStages(), loader(), ckpt_path="saved/weights.ckpt")
    assert weights(model) == weights(trainer.lightning_module)
    with pytest.raises(KeyError) as caught:
        one_cpu().fit(AllStages(), loader(), ckpt_path="saved/weights.ckpt")
    assert "checkpoint-weights-only" in notes(caught.value) and "last.ckpt" in notes(caught.value)


def test_the_users_own_errors_get_no_blame_on_the_file(saved):
    class Model(AllStages):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["mine"]

    class OwnFormat(TorchCheckpointIO):
        def load_checkpoint(self, path, **_):
            raise KeyError("wrong password")

    Path("secret.ckpt").write_text("encrypted")
    for model, plugins, path in (Model(), None, NEWEST), (AllStages(), [OwnFormat()], "secret.ckpt"):
        with pytest.raises(KeyError) as caught:
            one_cpu(plugins=plugins).test(model, loader(), ckpt_path=path)
        assert notes(caught.value).startswith("lightning-safe[hook-failed]") and ".ckpt" not in notes(caught.value)


def dangle(path):
    os.remove(path)
    os.symlink("gone.ckpt", path)


@pytest.mark.parametrize("namespace", ["pytorch_lightning", "lightning.pytorch"])
@pytest.mark.parametrize(("spoil", "kind"), [(cut_short, "damaged"), (dangle, "missing")])
def test_last_falls_back_to_the_newest_valid_file(saved, spoil, kind, namespace):
    lightning = pytest.importorskip(namespace)
    spoil("saved/last.ckpt"), cut_short(NEWEST)
    trainer = saving(lightning.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, save_last=True))
    with findings_warned() as said:
        trainer.fit(type("Model", (Steps, lightning.LightningModule), {})(), loader(), ckpt_path="last")
    assert [finding.id for finding in said] == [f"checkpoint-{kind}"] and "step=8.ckpt" in str(said[0])
    assert Path(trainer.ckpt_path).name == "step=8.ckpt" and trainer.global_step == 16


def test_a_sound_last_file_is_lightnings_choice(saved):
    cut_short(NEWEST)
    paths = []
    for build in (pl.Trainer, SafeTrainer):
        (trainer := build(accelerator="cpu", callbacks=[saver()])).test(AllStages(), loader(), ckpt_path="last")
        paths.append(trainer.ckpt_path)
    assert paths == [os.path.abspath("saved/last.ckpt")] * 2


@pytest.mark.parametrize("share_files", [True, False])
def test_ranks_fall_back_together_or_not_at_all(cpu, share_files):
    for folder in ("saved0", "saved1"):
        saving(saver(folder)).fit(AllStages(), loader())
        cut_short(f"{folder}/last.ckpt")
    cut_short("saved1/step=16.ckpt")

    def program():
        trainer = saving(saver(f"saved{0 if share_files else rank()}"), devices=2, strategy="ddp")
        trainer.test(AllStages(), loader(), ckpt_path="last")

    outcome = cpu.run_ranks(program)[0]
    if share_files:
        assert "saved0/step=16.ckpt instead" in outcome.warned_with("checkpoint-damaged")
    else:
        assert outcome.code and "not every rank sees the same files" in outcome.output
