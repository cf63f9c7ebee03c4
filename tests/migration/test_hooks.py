"""Hooks that Lightning 2 never calls, or calls with other arguments."""

import functools
import importlib

import pytest
import pytorch_lightning as pl

from lightning_safe import LightningSafeError
from lightning_safe.migration.old_hooks import old_hooks
from tests.support.models import AllStages, Net, Steps, findings_warned, loader, notes, one_cpu

pytestmark = pytest.mark.compat


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_each_is_named_with_its_line(package):
    lightning = importlib.import_module(package)

    class Printer(lightning.Callback):
        def on_batch_end(self, trainer, pl_module):
            print("on_batch_end")

    class Base(Steps, lightning.LightningModule):
        def training_step_end(self, loss):
            return 2 * loss

    class Model(Base):
        def training_step_end(self, loss):
            return super().training_step_end(loss)

        def configure_callbacks(self):
            return Printer()

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["rows"] = 32

    with findings_warned() as said:
        (trainer := one_cpu(max_steps=1)).fit(Model(), datamodule=Data())
    assert trainer.global_step == 1 and {finding.id for finding in said} == {"removed-api"}
    names = ["Model.training_step_end", "Data.on_save_checkpoint", "Printer.on_batch_end"]
    assert [finding.message for finding in said] == [f"Lightning 2 never calls {name}." for name in names]
    assert said[0].where.endswith(f"test_hooks.py:{Model.training_step_end.__code__.co_firstlineno}")
    assert "on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx)" in said[2].fix


class LateFailure(Net):
    def on_train_epoch_end(self, outputs): ...


def test_an_old_signature_is_warned_of_before_the_first_step_and_explains_its_error():
    with pytest.raises(LightningSafeError, match=r"does not pass outputs to LateFailure\.on_train_epoch_end"):
        (trainer := one_cpu(stop_on="removed-api")).fit(LateFailure(), loader())
    assert trainer.global_step == 0
    with findings_warned(), pytest.raises(TypeError) as raised:
        one_cpu().fit(LateFailure(), loader())
    assert "define it as on_train_epoch_end(self)" in notes(raised.value) and "test_hooks.py" in notes(raised.value)


def test_where_lightning_refuses_one_hook_all_are_listed():
    class Model(Net):
        def on_epoch_end(self):
            print("done")

        def validation_epoch_end(self, outputs): ...

    with pytest.raises(NotImplementedError) as raised:
        one_cpu().fit(Model(), loader())
    assert notes(raised.value).index("Model.validation_epoch_end") < notes(raised.value).index("Model.on_epoch_end")


def finish(module):
    module.on_epoch_end()


def with_outputs(hook):
    return functools.wraps(hook)(lambda self: hook(self, []))


class Helper(Net):
    def on_epoch_end(self):
        self.on_batch_end()

    def on_batch_end(self):
        self.has_ended = True


class CallsIt(Helper):
    def on_train_end(self):
        self.on_epoch_end()


class CallsItThroughAFunction(Helper):
    def on_train_end(self):
        finish(self)


class Finisher:
    def finish(self, module):
        module.on_epoch_end()


class CallsItThroughAnObject(Helper):
    finishers = (Finisher(),)

    def on_train_end(self):
        self.finishers[0].finish(self)


class CallsItByName(Net):
    def training_step(self, batch, batch_idx, stage="training"):
        return getattr(self, f"{stage}_step_end")(self.loss(batch))

    def training_step_end(self, loss):
        return loss.mean()


class ForBothVersions(Net):
    def on_train_epoch_start(self):
        self.has_started = True

    on_epoch_start = on_train_epoch_start

    def on_train_batch_start(self, batch, unused): ...

    def on_train_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0): ...

    def on_batch_start(self):
        self.has_started = True

    def configure_gradient_clipping(self, optimizer, opt_idx=0, gradient_clip_val=None, gradient_clip_algorithm=None):
        assert opt_idx == 0

    @with_outputs
    def on_train_epoch_end(self, outputs): ...


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (CallsIt, {}),
        (CallsItThroughAFunction, {}),
        (CallsItThroughAnObject, {}),
        (CallsItByName, {}),
        (ForBothVersions, {}),
        (Helper, dict(callbacks=pl.callbacks.LambdaCallback(on_train_epoch_end=lambda _, module: finish(module)))),
        (Helper, dict(disable="old-hooks")),
    ],
)
def test_a_method_that_only_has_an_old_name_is_left_alone(model, flags):
    with findings_warned() as said:
        one_cpu(max_epochs=1, **flags).fit(model(), loader())
    assert said == []


def test_the_script_and_the_model_may_call_one():
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["rows"] = 32

    class Model(Net):
        def on_save_checkpoint(self, checkpoint):
            self.trainer.datamodule.on_save_checkpoint(checkpoint)

        def test_end(self):
            return 3

    with findings_warned() as said:
        one_cpu(max_steps=1).fit(model := Model(), Data())
    result = model.test_end()
    assert said == [] and result == 3


class Watch(pl.Callback):
    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx): ...


class NeedsAnIndex(AllStages):
    def configure_callbacks(self):
        return Watch()


class OldTransfer(AllStages):
    def transfer_batch_to_device(self, batch, device): ...


class OldSetup(AllStages):
    def setup(self): ...


@pytest.mark.parametrize(
    ("model", "today"),
    [
        (
            NeedsAnIndex,
            "on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0)",
        ),
        (OldTransfer, "transfer_batch_to_device(self, batch, device, dataloader_idx)"),
        (OldSetup, "setup(self, stage)"),
    ],
)
def test_a_hook_that_lightning_fails_to_call_gets_todays_signature(model, today):
    with pytest.raises(TypeError) as raised:
        one_cpu(max_epochs=1).fit(model(), loader(), loader())
    assert f"define it as {today}." in notes(raised.value) and "test_hooks.py" in notes(raised.value)


def test_the_users_own_wrong_call_is_not_blamed_on_lightning():
    class Model(Net):
        def setup(self, stage): ...

        def on_train_start(self):
            self.setup()

    with pytest.raises(TypeError) as raised:
        one_cpu().fit(Model(), loader())
    assert "removed-api" not in notes(raised.value)


def test_the_same_helper_is_named_once_nothing_calls_it():
    with findings_warned() as said:
        one_cpu(max_steps=1).fit(Helper(), loader())
    assert len(said) == 2


def test_a_hook_that_a_class_gains_between_two_calls_is_found():
    class Model(Net): ...

    assert old_hooks([model := Model()]) == {}
    Model.on_epoch_end = lambda self: None
    assert list(old_hooks([model]).values()) == ["on_epoch_end"]
