"""NumPy's global state is copied only when it has moved, and the copy is always the true state."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_safe.core import rng

pytestmark = pytest.mark.compat


@pytest.fixture(autouse=True)
def _puts_the_generator_back():
    bits, state = np.random.get_bit_generator(), np.random.get_state()
    yield
    np.random.set_bit_generator(bits)
    np.random.set_state(state)


def test_a_generator_that_stands_still_is_not_copied_again():
    np.random.seed(0)
    np.random.rand()
    assert rng.numpy_state() is rng.numpy_state()


def test_the_copy_is_the_true_state_whatever_the_program_does():
    @given(st.lists(st.sampled_from(["uniform", "normal", "seed", "keep", "rewind", "other kind", "twister"])))
    def run(actions):
        np.random.set_bit_generator(np.random.MT19937(0))
        kept = None
        for action in actions:
            if action in ("other kind", "twister"):
                np.random.set_bit_generator(np.random.PCG64(0) if action == "other kind" else np.random.MT19937(0))
                kept = None
            elif action == "keep":
                kept = np.random.get_state(legacy=False)
            elif action == "rewind" and kept:
                np.random.set_state(kept)
            elif action != "rewind":
                np.random.seed(1) if action == "seed" else getattr(np.random, action)()
            assert rng.to_plain(rng.numpy_state()) == rng.to_plain(np.random.get_state(legacy=False))

    run()


def test_a_rewind_that_only_brings_back_a_waiting_normal_number_is_seen():
    np.random.seed(0)
    np.random.randn()
    waiting = np.random.get_state()
    np.random.randn()
    assert not rng.numpy_state()["has_gauss"]
    np.random.set_state(waiting)
    assert rng.numpy_state()["has_gauss"]


def test_pythons_state_is_right_after_each_kind_of_draw():
    for draw in random.random, lambda: random.gauss(0, 1), lambda: random.gauss(0, 1), lambda: random.seed(1), tuple:
        draw()
        assert rng.capture({"python": random})["python"] == random.getstate()
