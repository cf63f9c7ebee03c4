"""No generated loop, in plain torch or on Fabric, is worse off with us than on stock."""

import os
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.generated import journal
from tests.generated.generator import generate
from tests.generated.kinds import LOOP_KINDS, LOOP_TABLES
from tests.generated.script import Script

LOOPS = int(os.environ.get("TESTS_LOOPS", 24))


def train(names, is_watched):
    """Returns the weights, the next random numbers, and how often each function of the program has run."""
    if is_watched:
        import lightning_safe

        lightning_safe.watch()
    Path("taken.txt").unlink(missing_ok=True)
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    script = Script()
    for name in names:
        LOOP_KINDS[name].apply(script)
    loader = script.loader(SimpleNamespace(global_step=0), script.rows())
    weights = type("Generated", tuple(reversed(script.mixins)), {})(loader).run()
    draws = random.random(), np.random.rand(), torch.rand(()).item()
    return weights, draws, {name: origins.total() for name, origins in journal.calls.items()}


@pytest.mark.parametrize("seed", range(LOOPS))
def test_loop(seed, servers, tmp_path):
    names = generate(seed, LOOP_TABLES).names
    stock = servers[0].run(lambda: train(names, False))
    ours = servers[1].run(lambda: train(names, True), LIGHTNING_SAFE_HOME=tmp_path / "home")
    assert np.isfinite(stock.healthy()[0][0]).all(), names
    assert (ours.ids, ours.value) == ([], stock.value), (names, ours.output)
    assert ours.output == stock.output, names
    assert list(tmp_path.glob("home/**/*.jsonl")), "nothing was watched"


def test_the_seeds_reach_every_kind():
    assert {name for seed in range(500) for name in generate(seed, LOOP_TABLES).names} == LOOP_KINDS.keys()
