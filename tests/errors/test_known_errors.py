"""Any error gets its place, and what `explain` knows of it is said in the run."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_safe.core import catalogue
from tests.errors.notes import line_of, note_on
from tests.support.models import AllStages, Net, Stream, ddp, loader, notes, one_cpu

pytestmark = pytest.mark.compat


def with_hook(name, act):
    return type("Model", (AllStages,), {name: lambda self, *_, **__: act(self)})()


def unknown(_=None):
    raise KeyError("a name of the user's own")  # unknown


@pytest.mark.parametrize(
    ("hook", "finding_id", "position"),
    [
        ("prepare_data", "hook-failed", "set-up of fit"),
        ("setup", "hook-failed", "set-up of fit"),
        ("configure_optimizers", "hook-failed", "set-up of fit"),
        ("on_train_epoch_end", "hook-failed", "training, epoch 0"),
        ("on_train_batch_end", "step-failed", "training, epoch 0, batch 0"),
    ],
)
def test_an_unknown_error_gets_one_line_with_its_place(hook, finding_id, position):
    note = note_on(with_hook(hook, unknown), loader())
    assert note.startswith(f"lightning-safe[{finding_id}]") and "\n" not in note
    assert note.endswith(f"{line_of('unknown', __file__)} in unknown; rank 0, {position}")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_stream_gets_its_line(workers):
    stream = Stream(lambda: (index if index < 9 else unknown() for index in range(32)))
    note = note_on(Net(), DataLoader(stream, 4, num_workers=workers))
    assert note.endswith(f"{line_of('unknown', __file__)} in unknown; rank 0, training, epoch 0, loading batch 2")


def test_a_hook_that_cannot_be_called_gets_its_own_line():
    class Model(Net):
        def on_train_start(self, extra):  # cannot be called
            pass

    note = note_on(Model(), loader())
    assert line_of("cannot be called", __file__) in note and "on_train_start(self)" in note


@pytest.mark.parametrize(
    ("act", "finding_id"),
    [
        (lambda model: model.net.weight.numpy(), "tensor-to-numpy"),
        (lambda _: torch.ones(2, 3) + torch.ones(2, 4), "shape-mismatch"),
        (lambda _: torch.ones(2).expand(3, -1).expand(3, 5), "shape-mismatch"),
        (lambda _: torch.stack([torch.ones(2), torch.ones(3)]), "shape-mismatch"),
        (lambda _: torch.ones(2)[5], "index-out-of-range"),
    ],
)
def test_a_known_text_gets_the_catalogues_words(act, finding_id):
    note = note_on(with_hook("training_step", act), loader())
    assert note.startswith(f"lightning-safe[{finding_id}]") and catalogue.entries()[finding_id].fix in note
    assert "evidence: likely" in note and "batch 0" in note and "position-out-of-range" not in note


def test_a_timeout_alone_is_not_called_a_deadlock():
    def time_out(_):
        raise RuntimeError("Timed out waiting 1000ms for recv operation to complete")

    assert note_on(with_hook("training_step", time_out), loader()).startswith("lightning-safe[step-failed]")


def test_a_silenced_cause_leaves_the_place():
    with pytest.raises(IndexError) as raised:
        one_cpu(ignore="index-out-of-range").fit(with_hook("training_step", lambda _: torch.ones(2)[5]), loader())
    assert notes(raised.value).startswith("lightning-safe[step-failed]")


class OldEpochEnd(Net):
    def training_epoch_end(self, outputs):  # an old hook
        pass


class OldCallback(pl.Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx, dataloader_idx):  # an old parameter
        pass


def test_what_lightning_has_removed():
    with pytest.raises(AttributeError) as raised:
        one_cpu().fit(with_hook("on_train_epoch_end", lambda model: model.trainer.lr_schedulers), loader())
    note = notes(raised.value)
    assert note.startswith("lightning-safe[removed-api]") and "lr_scheduler_configs" in note and "<lambda>" in note
    for marker, model, flags in (
        ("an old hook", OldEpochEnd, {}),
        ("an old parameter", Net, {"callbacks": OldCallback()}),
    ):
        with pytest.raises(Exception) as raised:
            one_cpu(**flags).fit(model(), loader())
        told = f"{raised.value}\n{notes(raised.value)}"
        assert "[removed-api]" in told and line_of(marker, __file__) in told


def test_the_same_name_on_another_object_is_not_lightnings():
    class Trainer:
        pass

    note = note_on(with_hook("on_train_start", lambda _: Trainer().lr_schedulers), loader())
    assert note.startswith("lightning-safe[hook-failed]")


class ModelSummary:
    def __init__(self, model):
        pass


def test_an_argument_that_a_namesake_refuses_is_not_lightnings():
    class Trainer:
        def __init__(self):
            pass

    for act in (lambda model: ModelSummary(model, mode="top"), lambda _: Trainer(gpus=1)):
        assert note_on(with_hook("on_train_start", act), loader()).startswith("lightning-safe[hook-failed]")


def test_an_argument_that_lightnings_class_refuses():
    scope = {"ModelSummary": pl.utilities.model_summary.ModelSummary}
    act = eval('lambda model: ModelSummary(model, mode="top")', scope)
    assert note_on(with_hook("on_train_start", act), loader()).startswith("lightning-safe[removed-api]")


@pytest.mark.parametrize(("scale", "finding_id"), [(-1.0, "hook-failed"), (torch.nan, "non-finite-loss")])
def test_a_refused_value_is_called_not_finite_only_if_it_is(scale, finding_id):
    model = with_hook("on_train_start", lambda _: torch.distributions.Normal(0, scale, validate_args=True))
    assert note_on(model, loader()).startswith(f"lightning-safe[{finding_id}]")


class Plateau(AllStages):
    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers())
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


@pytest.mark.parametrize(
    ("model", "flags", "validation", "words"),
    [
        (AllStages, {"callbacks": EarlyStopping("val/loss")}, loader(), ["monitor 'val_loss'", "EarlyStopping.on_"]),
        (
            AllStages,
            {"callbacks": ModelCheckpoint(monitor="score"), "enable_checkpointing": True},
            loader(),
            ["self.log('score', value)"],
        ),
        (Plateau, {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 1}, loader(), ["no validation batch has run"]),
        (Plateau, {}, DataLoader([]), ["the validation loader has no batches"]),
    ],
)
def test_a_monitored_name_that_is_not_logged(model, flags, validation, words):
    with pytest.raises(Exception) as raised:
        one_cpu(**flags).fit(model(), loader(), validation)  # the call of fit
    note = notes(raised.value)
    assert all(word in note for word in ["[metric-not-logged]", line_of("the call of fit", __file__), *words]), note


def test_among_several_ranks_a_known_error_of_one_is_told_once(cpu):
    def program():
        ddp().fit(with_hook("on_train_epoch_end", lambda m: m.global_rank and m.net.weight.numpy()), loader())

    assert "rank 1, training, epoch 0" in cpu.run_ranks(program)[0].stopped_with("tensor-to-numpy")
