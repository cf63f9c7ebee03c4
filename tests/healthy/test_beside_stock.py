"""Each realistic program, with Lightning's default flags, on stock and with us: the two must not be told apart."""

import functools
import importlib
import os
import pkgutil
import re
import runpy
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import lightning_safe
from lightning_safe import Check
from lightning_safe.core.options import Options
from lightning_safe.plugins.builtin import enabled
from tests.healthy import observed
from tests.healthy.observed import plain_fit
from tests.healthy.programs import PROGRAMS
from tests.support import cuda_standin
from tests.support.models import Net, loader
from tests.support.nccl import allow_objects
from tests.support.programs import ROOT, Server

TABLE = runpy.run_path(str(ROOT / "docs/write_checks.py"))


def discovered():
    """Every check and repair in the source, whether or not it has been listed."""
    modules = pkgutil.walk_packages(lightning_safe.__path__, "lightning_safe.")
    # The first two need torch-xla or run a command. The last is a check only for the Trainers that ask for it.
    names = [one.name for one in modules if not one.name.endswith(("xla.loader", "__main__", "terminate_on_nan"))]
    members = {
        member for name in names for member in vars(importlib.import_module(name)).values() if isinstance(member, type)
    }
    return sorted(
        (cls for cls in members if issubclass(cls, Check) and cls.__module__ in names and "name" in vars(cls)),
        key=lambda cls: cls.name,
    )


def observe(server, program, ranks, safe, **hardware):
    main = functools.partial(observed.run, program, ranks, safe, hardware)
    os.mkdir("run"), os.chdir("run")
    outcomes = server.run_ranks(main, ranks, TORCH_FR_BUFFER_SIZE=5000)
    assert not any(outcome.code for outcome in outcomes), [path.read_text() for path in Path().glob("output*")]
    files = sorted(re.sub(r"tfevents.*|nccl-.*", "", str(path)) for path in Path().rglob("*"))
    os.chdir(".."), shutil.rmtree("run")
    looked, seen = zip(*(outcome.healthy() for outcome in outcomes), strict=True)
    return looked[0], [{**own, "files": files} for own in seen]


def checks_expected(strategy, device, failing=False, manual=False):
    explains_only = {"error-cause", "failed-step", "unused-parameters"}
    names = {cls.name for cls in discovered() if TABLE["applies"](cls, strategy, device)}
    return (names if failing else names - explains_only) - (set() if manual else {"stale-gradients"})


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_cannot_tell_that_we_are_there(cpu, stock_cpu, name, ranks):
    _, stock = observe(stock_cpu, PROGRAMS[name], ranks, safe=False)
    looked, ours = observe(cpu, PROGRAMS[name], ranks, safe=True)
    for theirs, own in zip(stock, ours, strict=True):
        assert "\n".join(own["output"]) == "\n".join(theirs["output"])
        assert own == theirs
    assert stock[0]["output"] and bool(stock[0]["collectives"]) == (ranks > 1)
    assert looked == checks_expected(
        "DDP" if ranks > 1 else "One device", "cpu", failing="error" in name, manual="manual" in name
    )


def test_on_the_stand_in_gpu(standin, standin_variables):
    """Its kernels compute nothing, so neither the weights nor the loss mean anything."""

    class Model(Net):
        def backward(self, loss):
            pass

    def program(build):
        (trainer := build()).fit(Model(), loader())
        return (trainer,)

    with closing(Server(TESTS_STOCK=1, **standin_variables)) as never_imports_us:
        _, [stock] = observe(never_imports_us, program, 1, safe=False, accelerator="cuda")
    looked, [ours] = observe(standin, program, 1, safe=True, accelerator="cuda")
    assert ours == stock and looked == checks_expected("One device", "cuda")


def test_on_nccl(standin_nccl, standin_variables):
    def program(build):
        allow_objects()
        return plain_fit(build)

    with closing(Server(TESTS_STOCK=1, **cuda_standin.with_nccl(standin_variables))) as never_imports_us:
        _, stock = observe(never_imports_us, program, 2, safe=False, accelerator="cuda")
    looked, ours = observe(standin_nccl, program, 2, safe=True, accelerator="cuda")
    for name in ("collectives", "random state", "files"):  # The stand-in's kernels compute nothing.
        assert [own[name] for own in ours] == [own[name] for own in stock]
    assert stock[0]["collectives"] and looked == checks_expected("DDP", "cuda")


@pytest.mark.xla
def test_on_xla(cpu):
    """Stock Lightning refuses XLA's CPU runtime, so our strategy with no check stands for it."""
    every_name = [cls.name for cls in discovered()]
    _, [bare] = observe(cpu, plain_fit, 1, safe=True, accelerator="safe_xla", disable=every_name)
    looked, [ours] = observe(cpu, plain_fit, 1, safe=True, accelerator="safe_xla")
    assert ours == bare and looked == checks_expected("One device", "xla")


@pytest.mark.parametrize("check", discovered(), ids=lambda cls: cls.name)
def test_every_check_is_listed_and_runs_in_this_suite(check):
    assert check in enabled(Options()) and check.__doc__
    machines = [("One device", "cpu", True, True), ("DDP", "cpu", True), ("DDP", "cuda"), ("One device", "xla")]
    assert any(check.name in checks_expected(*machine) for machine in machines)


def test_the_docs_have_the_tables_of_today():
    assert TABLE["PAGE"].read_text() == TABLE["page"](), "run: python docs/write_checks.py"
    assert all(f"| `{cls.name}` |" in TABLE["PAGE"].read_text() for cls in discovered())
