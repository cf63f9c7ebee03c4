"""Old code that a translated call lets run, and that expects what Lightning 1.x gave it."""

import argparse
import pickle
import runpy

import pytest
import pytorch_lightning as pl
import torch

from lightning_safe import LightningSafeError, SafeTrainer
from lightning_safe.migration import old_reads
from tests.support.models import QUIET, Net, findings_warned, loader, one_cpu
from tests.support.programs import write_script

pytestmark = pytest.mark.compat


def is_none(trainer):
    return 100 if trainer.max_steps is None else trainer.max_steps


def by_truth(trainer):
    limit = trainer.max_steps
    return limit or 100


def in_a_helper(trainer):
    return _total(trainer.max_epochs)


def _total(max_epochs):
    return 1 if max_epochs is None else max_epochs


def for_both_versions(trainer):
    steps = trainer.max_steps
    return steps if steps and steps > 0 else 100


def half(trainer):
    return trainer.precision in (16, "bf16")


def any_half(trainer):
    return trainer.precision in ("bf16", "bf16-mixed") or "bf16" in trainer.precision


def processes(trainer):
    return getattr(trainer, "num_processes", 1)


def processes_or_devices(trainer):
    return trainer.num_processes if hasattr(trainer, "num_processes") else trainer.num_devices


def is_resumed(trainer):
    try:
        return bool(trainer.resume_from_checkpoint)
    except AttributeError:
        return False


def factor(trainer):
    return trainer.accumulate_grad_batches


def told(read, **flags):
    with findings_warned() as said:
        trainer = one_cpu(ignore="legacy-argument", **flags)
        values = [read(pickle.loads(pickle.dumps(trainer)))]
        said_once = [read(trainer), read(trainer)]
    assert values * 2 == said_once
    return said


@pytest.mark.parametrize(
    ("read", "flags", "words"),
    [
        (is_none, dict(max_steps=None), "trainer.max_steps is -1"),
        (by_truth, dict(gpus=0), "trainer.max_steps is -1"),
        (in_a_helper, dict(gpus=0, max_epochs=-1, max_steps=5), "trainer.max_epochs is -1"),
        (half, dict(gpus=0, precision="bf16-mixed"), "no longer equals 'bf16'"),
        (processes, dict(num_processes=2), "use trainer.num_devices"),
        (is_resumed, dict(resume_from_checkpoint="one.ckpt"), "use trainer.ckpt_path"),
        (factor, dict(accumulate_grad_batches={0: 4}), "is 1 here"),
    ],
)
def test_a_read_that_expects_the_old_value_is_named_once_in_each_process(read, flags, words):
    finding, _ = told(read, **flags)
    assert finding.id == "changed-meaning" and words in str(finding) and finding.where.endswith(read.__name__)


@pytest.mark.parametrize(
    ("read", "flags"),
    [
        (is_none, {}),
        (is_none, dict(gpus=0, max_steps=5)),
        (for_both_versions, dict(max_steps=None)),
        (half, dict(gpus=0)),
        (any_half, dict(gpus=0, precision="bf16-mixed")),
        (processes, dict(num_processes=1)),
        (processes_or_devices, dict(num_processes=2)),
        (is_resumed, dict(resume_from_checkpoint=None)),
        (factor, dict(accumulate_grad_batches={3: 4})),
    ],
)
def test_a_read_that_gets_what_it_expects_is_not(read, flags):
    assert not told(read, **flags)


def test_in_a_run_it_can_stop_before_the_first_step():
    class Schedules(Net):
        def configure_optimizers(self):
            self.steps = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    flags = dict(accumulate_grad_batches={1: 4}, ignore="legacy-argument", stop_on="changed-meaning")
    with pytest.raises(LightningSafeError, match="estimated_stepping_batches is 16 here, which leaves out"):
        one_cpu(**flags).fit(Schedules(), loader())


def test_what_has_gone_is_still_gone_and_other_trainers_are_as_before():
    trainer = one_cpu(num_processes=2, accumulate_grad_batches={0: 2}, ignore="legacy-argument")
    with pytest.raises(AttributeError, match="'SafeTrainer' object has no attribute 'num_processes'"):
        _ = trainer.num_processes
    stock = pl.Trainer(**QUIET, accumulate_grad_batches=3)
    stock.num_processes = 5
    assert (stock.num_processes, stock.accumulate_grad_batches, stock.max_steps) == (5, 3, -1)
    assert isinstance(pl.Trainer.max_steps, property) and not hasattr(pl.Trainer, "num_processes")


@pytest.mark.parametrize("name", ["auto_lr_find", "auto_scale_batch_size"])
def test_a_search_that_does_not_run_is_named(name):
    [finding] = told(type, **{name: True})
    assert finding.id == "changed-meaning" and "Tuner" in finding.fix and not told(type, **{name: False})


def test_the_option_max_steps_is_none_for_code_that_tests_it_so():
    args = SafeTrainer.add_argparse_args(argparse.ArgumentParser()).parse_args([])
    assert args.max_steps is None
    assert not old_reads._TESTS_FOR_NONE.search("if args.max_steps > 0 and step >= args.max_steps or done:")


def test_compiled_code_may_read_them():
    trainer = one_cpu(max_steps=None, accumulate_grad_batches={1: 2}, ignore="legacy-argument")
    assert torch.compile(lambda x: x * trainer.max_steps, backend="eager", fullgraph=True)(torch.ones(1)) == -1
    assert torch.compile(lambda x: x * trainer.accumulate_grad_batches, backend="eager")(torch.ones(1)) == 1


def test_another_objects_attribute_of_that_name_is_not_the_trainers():
    script = write_script("seen = [trainer.max_steps]\nseen.append(arguments.max_steps is None)\n")
    given = dict(
        trainer=one_cpu(max_steps=None, ignore="legacy-argument"), arguments=argparse.Namespace(max_steps=None)
    )
    assert runpy.run_path(script, given)["seen"] == [-1, True]


def test_a_value_on_the_class_stays_and_an_attribute_can_be_deleted(cpu):
    def program():
        pl.Trainer.use_amp = False
        old = one_cpu(precision="bf16", accumulate_grad_batches={1: 2}, ignore="legacy-argument")
        del (stock := pl.Trainer(**QUIET)).accumulate_grad_batches
        return old.use_amp, hasattr(stock, "accumulate_grad_batches")

    assert cpu.run(program).healthy() == (False, False)
