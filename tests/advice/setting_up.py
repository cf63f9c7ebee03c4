"""Warnings of arguments, old code, imports and checks."""

import importlib
import time

from pytorch_lightning.tuner import Tuner
from torch.optim import SGD

from lightning_safe import Check, SafeTrainer
from tests.advice.checkpoints import first_epochs
from tests.advice.learning import fit, model_with
from tests.advice.table import row
from tests.support.models import QUIET, AllStages, findings_warned, loader, one_cpu
from tests.support.programs import wait_until_printed

# These programs have an old argument as well, which has a row of its own.
OLD = {"ignore": "legacy-argument"}


@row("legacy-argument", {"write SafeTrainer(": dict(pastes=True)})
def old_call(pastes=False):
    def build():
        return SafeTrainer(gpus=0, max_epochs=1, progress_bar_refresh_rate=0, checkpoint_callback=False, logger=False)

    if pastes:
        with findings_warned() as said:
            build()
    trainer = eval(said[0].fix.removeprefix("write ")) if pastes else build()
    trainer.fit(model_with(), loader())


def is_none(trainer):
    return trainer.max_steps is None


@row("changed-meaning", {"trainer.max_steps == -1": dict(is_unlimited=lambda trainer: trainer.max_steps == -1)})
def old_test_of_max_steps(is_unlimited=is_none):
    fit(flags={"max_steps": None, **OLD}, on_train_start=lambda self: is_unlimited(self.trainer))


@row("changed-meaning", {"ckpt_path='saved/last.ckpt'": dict(path="saved/last.ckpt")})
def weights_expected_in_test(path=None):
    first_epochs()
    one_cpu(resume_from_checkpoint="saved/last.ckpt", **OLD).test(AllStages(), loader(), ckpt_path=path, verbose=False)


@row("changed-meaning", {"remove it": dict(old={}), "Tuner(trainer).lr_find(model)": dict(old={}, searches=True)})
def search_that_does_not_run(old=(("auto_lr_find", True),), searches=False):
    model = model_with(lr=0.1, configure_optimizers=lambda self: SGD(self.parameters(), self.lr))
    model.train_dataloader, trainer = loader, one_cpu(**dict(old), **OLD, max_epochs=4)
    if searches:
        Tuner(trainer).lr_find(model, num_training=20)
    trainer.fit(model)


@row("removed-api", {"rename it to on_train_epoch_end": dict(name="on_train_epoch_end")})
def hook_that_is_not_called(name="on_epoch_end"):
    def on_epoch_end(self):
        print("an epoch has ended")

    fit(**{name: on_epoch_end})


@row("unknown-argument", {"did you mean stall?": dict(LIGHTNING_SAFE_IGNORE="stall")}, LIGHTNING_SAFE_IGNORE="stal")
def misspelt_id():
    fit()


@row("mixed-imports", {"import them all from": dict(package="pytorch_lightning")}, marks=["slow"])
def saver_of_the_other_package(package="lightning.pytorch"):
    saver = importlib.import_module(package).callbacks.ModelCheckpoint("saved", every_n_train_steps=4)
    SafeTrainer(**QUIET | {"enable_checkpointing": True}, accelerator="cpu", callbacks=[saver]).fit(
        model_with(), loader()
    )


@row("check-unavailable", {"fix the check": dict(divisor=1)})
def own_check_that_raises(divisor=0):
    class Divides(Check):
        name = "divides"

        def on_batch(self, batch):
            self.share = 1 / divisor

    fit(flags={"checks": [Divides]})


@row(
    "stall",
    {
        "what that code waits for": None,
        "raise LIGHTNING_SAFE_STALL_SECONDS": dict(wait=lambda: time.sleep(2), LIGHTNING_SAFE_STALL_SECONDS=60),
    },
    on="cpu",
    LIGHTNING_SAFE_STALL_SECONDS=1,
)
def slow_hook(wait=lambda: wait_until_printed("[stall]")):
    fit(on_train_start=lambda self: wait())
