"""No hook does harm by running twice or on nothing, and state that the resume lacks is named if the run uses it."""

import argparse
import copy
import io
import logging
import pickle
import subprocess
import time
import weakref
from pathlib import Path

import cloudpickle
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BackboneFinetuning, EarlyStopping, LambdaCallback, ModelPruning
from torch import nn

from lightning_safe.plugins.builtin import CHECKS
from tests.support.models import findings_warned, weights
from tests.support.resumable import (
    EVERY_EPOCH,
    EVERY_STEP,
    Learner,
    assert_continues,
    fit,
    resumed,
    resumes_exactly,
    saver,
)
from tests.support.versions import scripted

pytestmark = [pytest.mark.compat, pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")]

# Stock Lightning 2.4 calls on_train_epoch_start inside an epoch too, so a script may count on that.
STARTS_EPOCH_AGAIN = pl.__version__ < "2.5"


class Scaled(Learner):
    scale = 1.0

    def forward(self, x):
        return self.net(x) * self.scale


class AnnealsBuffer(Learner):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(1.0))

    def on_train_epoch_start(self):
        self.scale = self.scale / 2


class CopiesTeacher(Learner):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net[0]).requires_grad_(False)

    def on_train_epoch_start(self):
        self.teacher = copy.deepcopy(self.net[0]).requires_grad_(False)

    def forward(self, x):
        return self.net(x) + self.teacher(x)[:, :3]


class Freezes(Learner):
    def on_train_epoch_start(self):
        print("freezing" * 500)
        logging.getLogger("script").warning("freezing")
        self.net[0].requires_grad_(self.current_epoch != 0)


class ResetsOptimizer(Learner):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        for state in self.trainer.optimizers[0].state.values():
            state["exp_avg"].zero_()


class SavesHistory(Learner):
    def __init__(self):
        super().__init__()
        self.history = []

    def on_train_epoch_start(self):
        self.history.append(self.current_epoch)

    def forward(self, x):
        return self.net(x) / (1 + len(self.history))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = list(self.history)

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]


class SetsScale(Scaled):
    def on_train_epoch_start(self):
        self.scale = 1 / (1 + self.current_epoch)


class SetsScaleInPlace(Scaled):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(())

    def on_train_epoch_start(self):
        self.scale.fill_(1 / (2 + self.current_epoch))


class HasOddLayers(SetsScale):
    def __init__(self):
        super().__init__()
        self.register_buffer("adjacency", torch.eye(4).to_sparse())
        self.scripted = scripted(nn.BatchNorm1d(4))
        self.normed = torch.nn.utils.spectral_norm(nn.Linear(4, 4))

    def forward(self, x):
        return super().forward(self.normed(self.scripted(x @ self.adjacency.to_dense())))


class SavesSettings(Learner):
    def __init__(self):
        super().__init__()
        self.args = argparse.Namespace(**dict.fromkeys("abcdefghij", 1.0))

    def on_train_epoch_start(self):
        self.args.j *= 0.5

    def forward(self, x):
        return self.net(x) * self.args.j

    def on_save_checkpoint(self, checkpoint):
        checkpoint["j"] = self.args.j

    def on_load_checkpoint(self, checkpoint):
        self.args.j = checkpoint["j"]


class Pickles(Learner):
    def on_train_epoch_start(self):
        for copied in pickle.loads(pickle.dumps(self.net)), cloudpickle.loads(cloudpickle.dumps(self)):
            assert copied.state_dict()

    def on_train_batch_end(self, *_):
        torch.save(self, io.BytesIO())


class OnlyKeepsBooks(Learner):
    """None of these attributes can change the training."""

    count, mask = 0, None

    def on_train_epoch_start(self):
        self.started, self.outputs = time.time(), []

    def forward(self, x):
        self.count += 1
        self.latest = x.detach()
        self.mask = torch.ones(3) if self.mask is None else self.mask
        self.outputs.append(self.latest) if self.training else None
        return self.net(x) * self.mask

    def on_train_end(self):
        assert time.time() - self.started >= 0


@pytest.mark.parametrize(
    "model",
    [
        AnnealsBuffer,
        CopiesTeacher,
        Freezes,
        ResetsOptimizer,
        SavesHistory,
        SetsScale,
        SetsScaleInPlace,
        HasOddLayers,
        SavesSettings,
        Pickles,
        OnlyKeepsBooks,
    ],
)
@pytest.mark.parametrize(("steps", "when"), [([2, 6], EVERY_STEP), ([4], EVERY_EPOCH)])
def test_these_stay_exact_and_silent(model, steps, when):
    resumes_exactly(steps, when, model=model)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text(str(time.time_ns())),
        lambda path: torch.save(time.time_ns(), path),
        lambda path: subprocess.run(f"date +%N > {path}", shell=True, check=True),
    ],
    ids=["Python", "torch.save", "a program"],
)
def test_a_hook_that_writes_files_is_left_out_and_named(write):
    def callbacks():
        return [LambdaCallback(on_train_epoch_start=lambda trainer, _: write(Path(f"epoch{trainer.current_epoch}")))]

    whole = fit(True, callbacks=[*callbacks(), saver()], model=SetsScale)
    before = Path("epoch1").read_bytes()
    with findings_warned() as said:
        assert_continues(fit(True, callbacks=callbacks(), model=SetsScale, path="saved/step=6.ckpt"), whole)
    assert "LambdaCallback.on_train_epoch_start" in str(*said)
    assert (Path("epoch1").read_bytes() == before) != STARTS_EPOCH_AGAIN


def test_what_such_a_hook_had_set_is_set_again():
    class Model(SetsScale):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            self.net[0].requires_grad_(self.current_epoch != 1)
            self.outputs = []
            Path("epochs").write_text(str(self.current_epoch))

        def on_train_batch_start(self, batch, batch_idx):
            self.outputs.append(batch)

    text, is_exact = resumed(6, model=Model)
    assert "acts outside the process" in text and is_exact


@pytest.mark.parametrize(("step", "when"), [(6, EVERY_STEP), (4, EVERY_EPOCH)])
@pytest.mark.parametrize("carries", [False, True])
def test_a_compiled_step_is_not_disturbed(cpu, carries, step, when):
    class Model(SetsScale):
        count, hidden = 0, torch.zeros(())

        def setup(self, stage):
            self.compile(backend="eager", fullgraph=True)

        def on_train_batch_start(self, batch, batch_idx):
            self.count += 1
            if carries:
                self.hidden = self.hidden + batch[0].mean()

        def forward(self, x):
            return self.net(x) * self.scale + self.hidden * torch.arange(3)

    text, is_exact = cpu.run(lambda: resumed(step, when, model=Model)).healthy()
    assert (is_exact, bool(text), "uses model.hidden," in text) == (not carries, carries, carries)


def test_a_layer_that_a_hook_replaces_is_freed_at_once():
    class Model(CopiesTeacher):
        def on_train_epoch_start(self):
            old = weakref.ref(self.teacher.weight)
            super().on_train_epoch_start()
            kept.append(old() is not None)

    kept = []
    fit(True, model=Model, disable=[check.name for check in CHECKS])
    assert kept == [True, False, False]  # The optimizer holds the first.


class AnnealsAttribute(Scaled):
    def on_train_epoch_start(self):
        self.scale *= 0.5


class Carries(Learner):
    hidden = None

    def forward(self, x):
        if self.training:
            self.hidden = (x.mean(0) + (0 if self.hidden is None else self.hidden[0]),)
        return self.net(x + self.hidden[0] if self.training else x)


class AveragesInPlace(Learner):
    def __init__(self):
        super().__init__()
        self.net.centre = torch.zeros(4)

    def forward(self, x):
        self.net.centre.data.lerp_(x.mean(0), 0.5)
        return self.net(x - self.net.centre)


class KeepsUnsavedBuffer(Learner):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4), persistent=False)

    def forward(self, x):
        self.centre = self.centre + x.mean(0)
        return self.net(x - self.centre)


class SwitchesLayerOnce(Learner):
    def __init__(self):
        super().__init__()
        self.activation = nn.Identity()

    def on_train_epoch_start(self):
        self.activation = nn.Tanh() if self.current_epoch == 0 else self.activation

    def forward(self, x):
        return self.activation(self.net(x))


class FreezesOnce(Learner):
    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            self.net[0].requires_grad_(False)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (AnnealsAttribute, "uses model.scale"),
        (Carries, "uses model.hidden"),
        (AveragesInPlace, "uses model.net.centre"),
        (KeepsUnsavedBuffer, "uses model.centre"),
        (SwitchesLayerOnce, "uses model.activation"),
        (FreezesOnce, "net.0.weight and net.0.bias had become frozen"),
    ],
)
@pytest.mark.parametrize(("step", "when"), [(6, EVERY_STEP), (4, EVERY_EPOCH)])
def test_lost_state_that_the_run_uses_is_named(model, words, step, when):
    classes = {kind: set(vars(kind)) for kind in (model, nn.Sequential)}
    text, is_exact = resumed(step, when, model=model)
    assert words in text and not is_exact
    assert all(vars(kind).keys() - names <= {"__slotnames__"} for kind, names in classes.items())


def test_a_carried_tensor_that_the_script_saves_is_exact():
    class Model(Carries):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["hidden"] = self.hidden

        def on_load_checkpoint(self, checkpoint):
            self.hidden = checkpoint["hidden"]

    resumes_exactly([2, 4], model=Model)


class WithBackbone(Learner):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(4, 4)

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1)


@pytest.mark.parametrize(
    ("callback", "step", "words"),
    [
        (lambda: BackboneFinetuning(1), 8, "backbone.weight and backbone.bias had become trained"),
        (lambda: ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False), 4, "pruning"),
        (lambda: EarlyStopping("val_loss", patience=1, min_delta=9), 8, "EarlyStopping had ended"),
    ],
)
def test_lightnings_own_callbacks_are_named(callback, step, words):
    options = dict(model=WithBackbone, callbacks=lambda: [callback()], ignore=["not-in-optimizer"])
    assert words in resumed(step, EVERY_EPOCH, **options)[0]


def test_the_epoch_in_which_a_backbone_is_unfrozen_is_exact():
    resumes_exactly([4, 6], model=WithBackbone, callbacks=lambda: [BackboneFinetuning(1)], max_epochs=2)


class UsesAccumulators(Learner):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.inputs = []

    def on_train_batch_start(self, batch, batch_idx):
        self.inputs.append(batch[0])

    def on_train_epoch_end(self):
        self.summarise()

    def summarise(self):
        self.centre += torch.cat([torch.empty(0, 4), *self.inputs]).mean(0)
        Path(f"epoch{self.current_epoch}").write_text(str(len(self.inputs)))
        self.inputs.clear()


def test_an_epochs_end_is_left_out_if_it_would_run_on_nothing():
    text, _ = resumed(4, model=UsesAccumulators)
    assert "UsesAccumulators.on_train_epoch_end uses what the steps" in text
    assert Path("epoch0").read_text() == "4"


def test_where_stock_runs_it_on_nothing_its_nan_is_undone():
    fit(True, model=UsesAccumulators, callbacks=saver(dict(save_on_train_epoch_end=False)))
    with findings_warned() as said:
        assert fit(True, model=UsesAccumulators, path="saved/step=4.ckpt").centre.isfinite().all()
    assert "non-finite" in str(*said)


def test_a_value_that_the_left_out_hook_would_log_is_not_demanded():
    class Model(UsesAccumulators):
        def on_train_epoch_end(self):
            self.log("seen", float(len(self.inputs)))

    assert "without a hook" in resumed(4, model=Model, callbacks=lambda: [EarlyStopping("seen", patience=9)])[0]


def test_a_validation_that_needs_the_steps_is_left_out():
    class Model(UsesAccumulators):
        def on_validation_epoch_end(self):
            assert self.trainer.sanity_checking or self.inputs

    assert "validation that was due is left out" in resumed(2, model=Model, val_check_interval=2)[0]


class ReadsItsBatch(Learner):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.latest = outputs["loss"]


class LogsEachBatch(Learner):
    def on_train_batch_end(self, *_):
        with open("batches", "a") as file:
            print(self.global_step, file=file)


@pytest.mark.parametrize("model", [ReadsItsBatch, LogsEachBatch])
def test_the_models_hook_after_the_save_is_left_out_if_it_cannot_be_repeated(model):
    text, is_exact = resumed(6, model=model)
    assert "on_train_batch_end runs after the save" in text and is_exact
    assert model is ReadsItsBatch or Path("batches").read_text().split().count("6") == 1


def test_a_hook_that_only_passes_its_arguments_on_is_repeated():
    class Model(Learner):
        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.net[0].bias.data.mul_(0.9)

    resumes_exactly([6], model=Model)


def test_a_hook_that_fails_when_it_runs_again_does_not_end_the_run():
    class Model(Learner):
        def on_train_epoch_start(self):
            assert len(self.steps) == 4 * self.current_epoch or self.current_epoch == 2

    assert "on_train_epoch_start could not be done" in resumed(6, model=Model)[0]


class StepsItsSchedule(Learner):
    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def lr_scheduler_step(self, scheduler, metric):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class StopsAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


def test_jobs_that_stop_inside_an_epoch_step_its_schedule_once():
    path, steps = None, []
    for stop in (1, 3, None):
        with findings_warned() as said:
            job = fit(True, model=StepsItsSchedule, path=path, callbacks=[StopsAt(stop), saver(EVERY_EPOCH)])
        assert ("too early" in "".join(map(str, said))) == bool(path)
        path, steps = f"saved/step={stop}.ckpt", steps + job.steps
    assert (len(steps), job.lr_schedulers().last_epoch) == (12, 3)


def test_a_stop_inside_an_epoch_is_exact_if_its_end_changes_nothing():
    def callbacks(*more):
        return [EarlyStopping("val_loss", patience=2, min_delta=9, check_on_train_epoch_end=True), *more]

    fit(True, callbacks=callbacks(StopsAt(6), saver(EVERY_EPOCH)), max_epochs=4)
    rest = fit(True, callbacks=callbacks(), path="saved/step=6.ckpt", max_epochs=4)
    assert weights(rest) == weights(fit(False, callbacks=callbacks(), max_epochs=4))


@pytest.mark.parametrize("step", [6, 10])
def test_an_epoch_that_was_cut_short_stays_over_if_its_start_cannot_be_repeated(step):
    class Model(Learner):
        def on_train_epoch_start(self):
            self.file = open("losses", "wb", buffering=0)  # noqa: SIM115

        def on_train_batch_start(self, *_):
            self.file.write(b".")

    fit(True, model=Model, callbacks=[StopsAt(step), saver(EVERY_EPOCH)])
    with findings_warned() as said:
        rest = fit(True, model=Model, path=f"saved/step={step}.ckpt")
    assert (
        "cannot be run again" in str(*said)
        and rest.steps == fit(False, model=Model, path=f"saved/step={step}.ckpt").steps
    )


def test_weights_that_the_model_swaps_for_validation_are_swapped_back():
    class Model(Learner):
        def on_validation_start(self):
            self.net[0].weight.data.neg_()

        on_validation_end = on_validation_start

    resumes_exactly([2, 6], EVERY_EPOCH, model=Model, val_check_interval=2)


def test_a_callbacks_save_before_the_models_hook_is_named():
    def callbacks():
        return [LambdaCallback(on_train_epoch_end=lambda t, _: t.save_checkpoint(f"saved/step={t.global_step}.ckpt"))]

    assert "before the model's on_train_epoch_end" in resumed(4, dict(every_n_epochs=9), callbacks)[0]


def test_a_hook_with_a_collective_is_not_called_without_its_step(cpu):
    class Model(Learner):
        def on_train_batch_end(self, *_):
            assert self.global_rank or self.net[0].weight.grad.any()
            self.trainer.strategy.barrier()

    first, second = cpu.run_ranks(lambda: resumed(3, model=Model, devices=2, strategy="ddp"))
    assert "is lost for that batch" in first.healthy()[0] + second.healthy()[0] and first.value[1]
