"""No generated program is worse off with us than on stock, whether it runs through or is resumed."""

import os
import shutil

import pytest

from tests.generated import checks
from tests.generated.generator import generate
from tests.generated.runs import Runs

FIRST_SEED = int(os.environ.get("TESTS_FIRST_SEED", 0))
PROGRAMS = int(os.environ.get("TESTS_PROGRAMS", 24))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + PROGRAMS))
def test_program(seed, servers, request):
    program = generate(seed)
    stock = Runs(program, servers[0], "stock", safe=False)
    ours = Runs(program, servers[1], "ours", safe=True, reference=stock)
    assert stock.uninterrupted.ending is None, f"stock cannot run {program}"
    assert all(rank.finite for rank in stock.uninterrupted.ranks), f"stock diverges on {program}"

    faults = {check.__name__: found for check in checks.CHECKS if (found := list(check(ours, stock)))}

    results = [summary(ours, stock), *(f"failed the check `{name}`" for name in faults)]
    request.node.user_properties += [("generated", result) for result in results]
    if faults:
        pytest.fail(report(ours, faults), pytrace=False)
    shutil.rmtree(stock.folder)
    shutil.rmtree(ours.folder)


def summary(ours, stock):
    duty = "must be exact" if ours.program.must_be_exact else "may be inexact"
    result = "inexact" if checks.inexactness(ours, stock) else "exact"
    return f"{duty}: {result}, {'with a warning' if 'resume-inexact' in ours.resumed.outcome.ids else 'silent'}"


def report(ours, faults):
    saved = [name for name in ours.files_at_the_stop if name.endswith(".ckpt")]
    lines = [str(ours.program), f"{ours.interruption} left {saved}"]
    lines += [f"[{name}] {fault}" for name, found in faults.items() for fault in found]
    lines += [f"the resume said: {text}" for text in ours.resumed.findings if not any(text in line for line in lines)]
    return "\n".join(lines)
