"""What a run puts on the Trainer's objects, and that none of it is copied or left."""

import copy
import gc
import pickle
import re
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import default_collate

from lightning_safe import Check, SafeDDPStrategy
from lightning_safe.core.options import Options
from lightning_safe.core.patches import Hook, Patches
from lightning_safe.plugins.builtin import enabled
from tests.support.models import AllStages, Net, ddp, loader, one_cpu, weights
from tests.support.programs import ROOT, run_script

pytestmark = pytest.mark.compat


def hooks_alive():
    """The name of each hook that is in place anywhere in this process."""
    hooks = [value for value in gc.get_objects() if type(value) is Hook]
    return sorted(hook._name for hook in hooks if vars(hook._owner).get(hook._name) is hook)


class Listens(Check):
    name = "listens"

    def before_optimizer_step(self, optimizer):
        pass


class Counts(AllStages):
    def on_train_end(self):
        self.hooks = hooks_alive()


def test_the_docs_name_every_hook(cpu):
    def program():
        saving = dict(enable_checkpointing=True, callbacks=pl.callbacks.ModelCheckpoint(save_last="link"))
        ddp({"checks": [Listens]}, precision="64-true", **saving).fit(model := Counts(), loader(), loader())
        return set(model.hooks), hooks_alive()

    during, after = cpu.run_ranks(program)[0].healthy()
    page = (ROOT / "docs/checks.md").read_text().partition("**For the length of one run,**")[2]
    documented = set(re.findall(r"`([a-z_]+)`", page.partition("The watchdog")[0]))
    off_the_cpu = {
        "get_device_stats",
        "_xla_wrap_closure",
        "validation_step",
        "test_step",
        "predict_step",
        "_predict_step",
    }
    assert during == documented - off_the_cpu and after == []


def test_with_everything_disabled_no_step_is_hooked():
    one_cpu(disable=[cls.name for cls in enabled(Options())], precision="64-true").fit(model := Counts(), loader())
    assert model.hooks == ["setup", "setup_device", "setup_environment"]


@pytest.mark.parametrize("in_clean_up", [None, "callback", "data module"])
def test_no_hook_outlives_a_failed_run(cpu, in_clean_up):
    def on_exception(owner):
        return lambda *_: 1 / (in_clean_up != owner)

    class Model(Net):
        def on_train_start(self):
            raise KeyError("mine")

    def program():
        data = pl.LightningDataModule.from_datasets(loader().dataset)
        data.on_exception = on_exception("data module")
        trainer = ddp(callbacks=[pl.callbacks.LambdaCallback(on_exception=on_exception("callback"))])
        with pytest.raises(ZeroDivisionError if in_clean_up else KeyError):
            trainer.fit(Model(), data)
        gc.collect()
        trainer.strategy.barrier()
        return hooks_alive(), "lightning_safe" not in type(sys.excepthook).__module__

    assert [outcome.healthy() for outcome in cpu.run_ranks(program)] == [([], True)] * 2


class Owner:
    def method(self):
        return self


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_its_own_plain_method(duplicate):
    owner, hooks, calls = Owner(), Patches(), []
    for _ in range(2):
        hooks.before(owner, "method", lambda: calls.append(1))
    again = duplicate(owner)
    assert again.method() is again and calls == [] and owner.method() is owner and calls == [1, 1]


def test_a_wrapper_that_the_user_adds_during_a_run_stays():
    owner, hooks, calls = Owner(), Patches(), []
    hooks.before(owner, "method", lambda: calls.append(1))
    owner.method = theirs = lambda inner=owner.method: inner()
    hooks.remove()
    assert owner.method is theirs and owner.method() is owner and calls == []


def test_a_removed_hook_does_nothing_in_compiled_code_either(cpu):
    class Model(Net):
        def on_train_start(self):
            inner = self.trainer.strategy.backward
            self.trainer.strategy.backward = lambda *args, **kwargs: inner(*args, **kwargs)

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.optimizers().zero_grad()

    def program():
        model, trainer = Model(), one_cpu(max_epochs=1)
        model.automatic_optimization = False
        trainer.fit(model := torch.compile(model, backend="eager"), loader())
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model, loader())
        return trainer.global_step

    assert cpu.run(program).healthy() == 16


class Collating(pl.LightningDataModule):
    def collate(self, samples):
        return default_collate(samples)

    def train_dataloader(self):
        return loader(collate_fn=self.collate, num_workers=1, multiprocessing_context="spawn")


@pytest.mark.slow
def test_a_spawned_worker_gets_the_data_module_with_its_trainer():
    source = """
        from tests.plugins.test_hooks import *
        if __name__ == "__main__":
            (trainer := one_cpu(max_epochs=1, precision="64-true")).fit(Net(), Collating())
            assert trainer.global_step == 8
    """
    run_script(source).healthy()


def test_a_run_inside_a_run():
    class Model(AllStages):
        def on_fit_end(self):
            self.results = self.trainer.test(self, loader(), verbose=False)
            self.trainer.state.fn = pl.trainer.states.TrainerFn.FITTING

    one_cpu().fit(model := Model(), loader())
    assert model.results[0]["test_loss"] > 0 and hooks_alive() == []


@pytest.mark.skipif(pl.__version__ != "2.6.6", reason="the pickle holds the objects of Lightning 2.6.6")
def test_trainers_that_release_0_1_0_pickled_still_train(cpu):
    def program():
        trainers = pickle.loads((ROOT / "tests/fixtures/trainers-0.1.0.pickle").read_bytes())
        assert all(trainer._run.options == Options(frozenset({"stall"})) for trainer in trainers.values())
        assert isinstance(strategy := trainers["script"].strategy, SafeDDPStrategy) and strategy.stall_seconds == 7
        assert type(trainers["fork"].strategy.launcher).__name__ == "SafeProcessLauncher"
        trainers["SafeTrainer"].fit(model := Net(), loader())
        return weights(model) != weights(Net())

    assert cpu.run(program).healthy()


@pytest.mark.skipif(pl.__version__ != "2.6.6", reason="the pickle holds the objects of Lightning 2.6.6")
def test_trainers_that_f6de0cf_pickled_still_train(cpu):
    def program():
        trainers = pickle.loads((ROOT / "tests/fixtures/trainers-f6de0cf.pickle").read_bytes())
        for trainer in trainers.values():
            options = trainer._run.options
            assert (options.ignore, options.stop_on, options.disable) == ({"stall"}, {"no-gradient"}, {"schedules"})
        assert isinstance(strategy := trainers["script"].strategy, SafeDDPStrategy) and strategy.stall_seconds == 7
        assert type(trainers["unified fork"].strategy.launcher).__name__ == "SafeProcessLauncher"
        assert [check.__name__ for check in trainers["old code"]._run.options.checks] == ["TerminateOnNaN"]
        for name in "SafeTrainer", "old code":
            trainers[name].fit(model := Net(), loader())
            trainers[name].save_checkpoint("saved.ckpt")
            assert weights(model) != weights(Net()) and "lightning_safe" in torch.load("saved.ckpt")

    cpu.run(program).healthy()


@pytest.mark.slow
def test_an_old_path_can_be_the_first_thing_that_a_process_imports():
    source = """
        import pickle
        old = b"clightning_safe.host.old_code.terminate_on_nan\\nTerminateOnNaN\\n."
        assert pickle.loads(old).name == "terminate-on-nan"
    """
    run_script(source).healthy()
