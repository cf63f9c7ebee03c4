"""A generated program that fails once, and is run again, ends with the uninterrupted weights or says why not."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from pathlib import Path

import pytest

from tests.generated import one_run
from tests.generated.failures import TEXT, draw_failure
from tests.generated.generator import Program, fits, generate
from tests.generated.kinds import KINDS

FIRST_SEED = int(os.environ.get("TESTS_FIRST_SEED", 0))
FAILURES = int(os.environ.get("TESTS_FAILURES", 6))


def program_for(seed):
    """A program without its kind of stop. Each odd seed's has two ranks."""
    for number in itertools.count(1000 * seed):
        drawn = generate(number)
        names = [name for name in drawn.names[:-1] if name != "two-ranks"]
        if not seed % 2 or fits(KINDS["two-ranks"], [KINDS[name] for name in names]):
            return Program((*names, *["two-ranks"] * (seed % 2)), drawn.moment, seed)


def run(server, program, folder, safe, failure=None):
    Path(folder).mkdir(exist_ok=True)
    job = functools.partial(one_run.run, program, safe, failure=failure)
    with contextlib.chdir(folder):
        return server.run_ranks(job) if "two-ranks" in program.traits else [server.run(job)]


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + FAILURES))
def test_failure(seed, servers, request):
    program = program_for(seed)
    whole = [outcome.value for outcome in run(servers[0], program, "stock", safe=False)]
    failure = draw_failure(program, len(whole[0].steps))
    first = run(servers[1], program, "job", True, failure)
    if all(outcome.value and not outcome.value.ending for outcome in first):  # That place does not come again.
        failure = dataclasses.replace(failure, place="on_before_backward")
        first = run(servers[1], program, folder := "job again", True, failure)
    else:
        folder = "job"
    second = run(servers[1], program, folder, True, dataclasses.replace(failure, batch=None))
    told = f"{program}\n{failure}\n{first[0]!r}\n{second[0]!r}"

    assert failure.kills or TEXT in first[failure.rank].value.ending, told
    assert all(outcome.value and not outcome.value.ending for outcome in second), told
    assert set(second[0].ids) <= {"resume-inexact"}, told
    is_exact = second[0].value.weights == whole[0].weights  # The other ranks' buffers differ by design.
    assert is_exact or second[0].ids, told

    reached = min(outcome.value.global_step for outcome in first if outcome.value)
    resumed = re.search(r"saved at step (\d+)", second[0].output)
    lost = max(0, reached - (int(resumed[1]) if resumed else 0))
    assert not lost or "nothing was saved" in first[0].output, told
    if program.must_be_exact and not failure.kills and not any("state" in name for name in program.names):
        assert is_exact, told
    kind = f"{len(whole)} rank(s), {'SIGKILL' if failure.kills else 'an error'}"
    result = f"{'exact' if is_exact else 'inexact'}, {'with a warning' if second[0].ids else 'silent'}"
    request.node.user_properties += [("generated", f"{kind}: {result}"), ("generated", f"whole steps lost: {lost}")]
