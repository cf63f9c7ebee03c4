"""What holds for every check and repair: it can lose a private name, fail at any event, and be pickled past."""

import ast
import gc
import importlib
import pickle
import pkgutil
import re
import signal
from contextlib import nullcontext
from pathlib import Path
from typing import get_args
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch

import lightning_safe
from lightning_safe.core import dispatch, private
from lightning_safe.core.builtin import BuiltinCheck, Event
from lightning_safe.core.options import Options
from lightning_safe.core.patches import Hook
from lightning_safe.core.private import Private
from lightning_safe.host.run import TrainerRun
from lightning_safe.plugins.builtin import enabled
from tests.support import renaming
from tests.support.models import QUIET, AllStages, findings_warned, loader, one_cpu, weights
from tests.support.nccl import allow_objects

CHECKS = enabled(Options())
SOURCE = Path(lightning_safe.__file__).parent
# Names that only refine a message or skip some work. Where one has gone, the code takes its other branch.
OPTIONAL = {
    *("_hparams", "_hparams_initial", "_iterator_idx", "_DataFetcher", "_Sequential", "_param_requires_grad_state"),
    *("_parse_env_variables", "_clone_tensor", "_save_last_checkpoint", "_orig_mod", "_dataloader", "_step", "_name"),
}
# What our XLA strategy and launcher inherit. torch-xla has had its last release, and tests/xla runs them.
OF_XLA = {
    *("_launched", "_sync_module_states", "_configure_launcher", "_collect_rank_zero_results", "_xla_wrap_closure"),
    *("_accelerator_connector", "_internal"),
}


def declared():
    """Every declaration in the source, as one `Private` for each name."""
    modules = (one.name for one in pkgutil.walk_packages(lightning_safe.__path__, "lightning_safe."))
    loaded = [importlib.import_module(name) for name in modules if not name.endswith(("xla.loader", "__main__"))]
    groups = [value for module in loaded for name, value in vars(module).items() if name.endswith("NAMES")]
    needs = {need for group in groups if type(group) is tuple for need in group if isinstance(need, Private)}
    return sorted({need._replace(names=name) for need in needs for name in need.names.split()})


DECLARED = declared()
OF_LIGHTNING = sorted({need.names for need in DECLARED if need.module.startswith((".", "lightning_fabric"))})


@pytest.mark.compat
@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_every_declared_name_is_there(package):
    assert [gone for need in DECLARED if (gone := private.missing([need], package))] == []
    assert "has no _from_the_future in" in private.missing([Private(".loops.fit_loop", "_from_the_future")], package)


def test_every_private_name_of_lightnings_that_we_use_is_declared():
    folders = [Path(importlib.import_module(package).__file__).parent for package in renaming.PACKAGES]
    text = "".join(file.read_text() for folder in folders for file in folder.rglob("*.py"))
    theirs, used = set(re.findall(r"\b_[A-Za-z]\w+", text)), set()
    for node in (node for file in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls", "torch"):
            used.add(node.attr)
        used |= (
            {node.value} if isinstance(node, ast.Constant) else {node.name} if isinstance(node, ast.alias) else set()
        )
    assert len(used & theirs) > 80
    assert used & theirs <= {need.names for need in DECLARED} | OPTIONAL | OF_XLA | {
        "_dynamo",
        "_distributed_c10d",
        "_utils",
        "_owner",
    }


class Signalled(AllStages):
    signal_at = None

    def training_step(self, batch, batch_idx):
        if self.global_step == self.signal_at:
            signal.raise_signal(signal.SIGTERM)
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss


def endings(trainer_class):
    """The step at which a fit, its resume and a fit that gets SIGTERM end, and how."""

    def fit(path=None, signal_at=None):
        saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=3, enable_version_counter=False)
        trainer = trainer_class(**QUIET | {"enable_checkpointing": True}, accelerator="cpu", callbacks=[saver])
        (model := Signalled()).signal_at = signal_at
        try:
            trainer.fit(model, loader(batch_size=16), loader(batch_size=32), ckpt_path=path)
        except SystemExit:
            return "stopped", trainer.global_step
        return "finished", trainer.global_step

    return [fit(), fit("step=3.ckpt"), fit(signal_at=0)]


@pytest.mark.parametrize("part", range(3))
def test_a_run_ends_as_on_stock_when_lightning_has_renamed_a_name(cpu, part):
    def program():
        importlib.import_module("lightning_safe.launch.ddp")
        stock = endings(pl.Trainer)
        assert stock == [("finished", 4), ("finished", 4), ("stopped", 1)]
        for name in OF_LIGHTNING[part::3]:
            with renaming.renamed(name), findings_warned() as said:
                assert private.missing([need for need in DECLARED if need.names == name], "pytorch_lightning"), name
                assert endings(lightning_safe.SafeTrainer) == stock, name
            assert {finding.id for finding in said} <= {"check-unavailable", "stopped-by-signal"}, (name, said)
            assert all(name in finding.evidence for finding in said if finding.id == "check-unavailable"), (name, said)

    cpu.run(program).healthy()


@pytest.fixture
def fresh_lookups():
    renaming.forget_lookups()
    yield
    renaming.forget_lookups()


@pytest.mark.parametrize(
    "check", [cls for cls in CHECKS if dispatch.names_needed(cls, TrainerRun)], ids=lambda cls: cls.name
)
def test_a_check_is_not_built_without_any_one_of_its_names(fresh_lookups, check):
    """A name of torch's cannot be renamed in a running process, so each is hidden from the lookup."""
    names_in, report = private._names_in, mock.Mock()
    run = TrainerRun(mock.Mock(), "pytorch_lightning", None, {})
    needs = [need for need in dispatch.names_needed(check, TrainerRun) if not need.since]
    for name in sorted({name for need in needs for name in need.names.split()}):
        renaming.forget_lookups()
        with (
            mock.patch.object(
                private, "_names_in", lambda path, name=name: (set(found) - {name} for found in names_in(path))
            ),
            mock.patch.object(check, "applies", return_value=True),
        ):
            (checks := dispatch.Dispatcher([check], lambda: run, report, is_fit=True)).build()
        what, evidence = report.unavailable.call_args.args
        assert not checks.events() and what == f"the check {check.name}" and f" {name} " in evidence


def layers_of_hooks():
    """How many layers each hooked method has now."""
    hooks = (value for value in gc.get_objects() if type(value) is Hook and value._layers)
    return sorted((type(hook._owner).__name__, hook._name, len(hook._layers)) for hook in hooks)


class Watched(AllStages):
    fails = False

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), sync_dist=True)
        return loss

    def on_train_end(self):
        if self.fails:
            raise KeyError("mine")


class OnTheStandIn(Watched):
    def backward(self, loss):
        """Its kernels compute nothing."""


def break_each_event(build, model_class, names):
    """Has each event of these checks raise in turn. Returns the ones that a run has come to."""
    reached = set()

    def fit(fails=False, **options):
        (model := model_class()).fails = fails
        trainer = build(max_epochs=1, enable_checkpointing=True, **options)
        with findings_warned() as said, pytest.raises(KeyError, match="mine") if fails else nullcontext():
            trainer.fit(model, loader(batch_size=8), loader(batch_size=16))
        return weights(model), said

    healthy, _ = fit()
    for check, event in ((cls, event) for cls in CHECKS if cls.name in names for event in sorted(cls.events)):
        broken = []

        def fail(self, *_, broken=broken):
            broken.append(self)
            raise ZeroDivisionError("broken")

        with mock.patch.object(check, event, fail), mock.patch.object(check, "sleep"):
            trained, said = fit(fails=event in ("on_failure", "explain", "after_failure"))
        assert trained == healthy or model_class is OnTheStandIn, (check.name, event)
        assert len(broken) <= 1 and not any(one.patches._undo for one in broken), (check.name, event)
        assert all(f"the check {check.name} is off" in finding.message for finding in said), (check.name, event, said)
        assert len(said) == len(broken) or (not said and torch.distributed.is_initialized()), (check.name, event)
        reached |= {(check.name, event)} if broken else set()
    return reached


def every_event_of(names):
    return {(check.name, event) for check in CHECKS if check.name in names for event in check.events}


OF_RANKS = {
    *("even-epochs", "metric-order", "metric-names", "parameter-shapes", "data-split", "stream-shards"),
    *("replica-drift", "unused-parameters", "rendezvous", "exact-metrics", "fresh-store"),
}
OF_GPUS, OF_TPUS = {"warmup", "gpu-errors", "nccl-errors"}, {"xla-precision", "xla-compilations"}


@pytest.mark.parametrize("name", [cls.name for cls in CHECKS if cls.name not in OF_RANKS | OF_GPUS | OF_TPUS])
def test_an_error_in_any_event_drops_only_that_check(name):
    class Model(Watched):
        def optimizer_zero_grad(self, *args):
            super().optimizer_zero_grad(*args)

    assert break_each_event(one_cpu, Model, {name}) == every_event_of({name})


def test_an_error_in_any_event_on_two_ranks(cpu):
    def program():
        return break_each_event(lambda **flags: one_cpu(devices=2, strategy="ddp", **flags), Watched, OF_RANKS)

    missed = every_event_of(OF_RANKS) - cpu.run_ranks(program)[0].healthy()
    events = "before_rendezvous", "after_rendezvous"  # The group is made once.
    assert missed == {(name, event) for name in ("rendezvous", "fresh-store") for event in events}


@pytest.mark.parametrize("event", ["before_rendezvous", "after_rendezvous"])
@pytest.mark.parametrize("name", ["rendezvous", "nccl-errors"])
def test_an_error_around_the_rendezvous(standin_nccl, name, event):
    def program():
        allow_objects()
        [check] = [cls for cls in CHECKS if cls.name == name]
        with mock.patch.object(check, event, side_effect=ZeroDivisionError):
            (trainer := one_cpu(accelerator="cuda", devices=2, strategy="ddp", max_epochs=1)).fit(
                OnTheStandIn(), loader()
            )
        return trainer.global_step

    outcome = standin_nccl.run_ranks(program)[0]
    assert f"the check {name} is off" in outcome.warned_with("check-unavailable") and outcome.value == 4


def test_an_error_in_any_event_on_a_gpu(standin):
    def program():
        return break_each_event(lambda **flags: one_cpu(accelerator="cuda", devices=1, **flags), OnTheStandIn, OF_GPUS)

    assert standin.run(program).healthy() == every_event_of(OF_GPUS - {"nccl-errors"})


@pytest.mark.xla
def test_an_error_in_any_event_on_xla(cpu):
    def program():
        return break_each_event(lambda **flags: one_cpu(accelerator="safe_xla", devices=1, **flags), Watched, OF_TPUS)

    assert cpu.run(program).healthy() == every_event_of(OF_TPUS)


class CountsHooks(Watched):
    def on_train_end(self):
        self.hooks = layers_of_hooks()


@pytest.mark.parametrize(
    "name", ["move-objects", "atomic-save", "keep-good-checkpoint", "exact-resume", "save-on-signal"]
)
def test_a_repair_that_is_dropped_in_mid_run_leaves_the_hooks_of_one_that_is_disabled(name):
    class Drops(BuiltinCheck):
        name = "drops"

        def on_epoch_end(self):
            for check in [check for cls, check in self.run.checks._checks.items() if cls.name == name]:
                check.guarded(lambda: 1 / 0)

    def hooks(disable="", **options):
        disable += ",save-on-failure"  # It hooks less without exact-resume.
        one_cpu(enable_checkpointing=True, disable=disable, **options).fit(model := CountsHooks(), loader(), loader())
        return model.hooks

    with findings_warned() as said:
        dropped = hooks(checks=[Drops])
    assert [finding.id for finding in said] == ["check-unavailable"]
    assert dropped == hooks(disable=name) != hooks()


def pickling_at(event):
    def listener(self, *_):
        copy = pickle.loads(pickle.dumps(self.run.trainer))
        owners = [copy.strategy, copy.precision_plugin, copy.fit_loop, copy.fit_loop.epoch_loop, *copy.callbacks]
        assert not any(type(value) is Hook for owner in owners for value in vars(owner).values())
        self.seen.add(event)

    return listener


Pickles = type(
    "Pickles",
    (BuiltinCheck,),
    {"name": "pickles", "seen": set(), "__module__": __name__}
    | {event: pickling_at(event) for event in get_args(Event)},
)


@pytest.mark.compat
def test_the_trainer_can_be_pickled_at_every_event(cpu):
    def program():
        batches = loader(batch_size=16)
        flags = dict(devices=2, strategy="ddp", checks=[Pickles], enable_checkpointing=True)
        one_cpu(**flags).fit(model := Watched(), batches, batches)
        model.fails = True
        with pytest.raises(KeyError):
            one_cpu(**flags).fit(model, batches)
        return Pickles.seen

    assert cpu.run_ranks(program)[0].healthy() == set(get_args(Event))


@pytest.mark.compat
def test_a_monkeypatch_hides_no_name(fresh_lookups, monkeypatch):
    loaders, ddp = torch.utils.data.dataloader, torch.nn.parallel.DistributedDataParallel
    for owner, name in (
        (ddp, "__init__"),
        (loaders.DataLoader, "__init__"),
        (loaders.DataLoader, "__iter__"),
        (pl.Trainer, "__init__"),
    ):
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: None)
    monkeypatch.setattr(loaders, "_MultiProcessingDataLoaderIter", mock.Mock())
    monkeypatch.setattr(torch.optim.lr_scheduler, "SequentialLR", mock.Mock())
    assert private.missing(DECLARED, "pytorch_lightning") == ""
