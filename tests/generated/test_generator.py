"""The generator reaches every kind, and the checks fail for what they are meant to find."""

import io
import pathlib
import sys

import pytest
import torch

from tests.generated import checks
from tests.generated.distance import distance
from tests.generated.generator import Program, generate, traits_of
from tests.generated.kinds import KINDS, TABLES
from tests.generated.runs import Runs
from tests.generated.samples import sample

PLAIN = "map-style", "sequential", "given-to-fit"


def on_stock(servers, folder, *names):
    """Stock's runs of a program that is interrupted at batch 9, in the middle of its second epoch."""
    return Runs(Program((*PLAIN, *names), moment=0.5), servers[0], folder, safe=False)


def test_a_seed_gives_one_program_and_a_thousand_reach_every_kind():
    programs = [generate(seed) for seed in range(1000)]
    assert programs == [generate(seed) for seed in range(1000)]
    assert {name for program in programs for name in program.names} == KINDS.keys()
    assert 300 < sum(program.must_be_exact for program in programs) < 700


def test_kinds_have_their_own_names_and_refer_to_traits_that_exist():
    assert len(KINDS) == sum(len(table.kinds) for table in TABLES)
    named = {trait for kind in KINDS.values() for trait in kind.needs | kind.excludes | kind.inexact_with}
    assert named <= traits_of(KINDS.values())


def test_only_our_server_has_imported_us(servers):
    assert [server.run(lambda: "lightning_safe" in sys.modules).value for server in servers] == [False, True]


def test_stocks_resume_inside_an_epoch_fails_the_check_of_exactness(servers):
    runs = on_stock(servers, "runs", "killed-saving-every-step")
    [fault] = checks.exact(runs, runs)
    assert "batch 9" in fault
    harm = distance(runs, runs.uninterrupted)
    assert (harm["samples lost"], harm["samples trained on too often"]) == (10, 12)


def test_a_resume_that_loses_more_than_another_is_further_from_the_run(servers):
    inside, between = (on_stock(servers, stop, stop) for stop in ("killed-saving-every-step", "sigterm"))
    assert not list(checks.exact(between, between))
    assert "samples lost: 10, and 0 on stock" in checks.never_further(inside, between)
    assert not list(checks.never_further(between, inside))


def test_other_weights_files_and_calls_are_found(servers):
    plain = on_stock(servers, "plain", "sigterm")
    other = on_stock(servers, "other", "batch-end-decays-weights", "epoch-start-writes-file", "sigterm")
    weights, files = checks.uninterrupted(other, plain)
    assert weights.startswith("weight ")
    assert "epoch0.log" in files
    assert any("on_train_batch_end on rank 0: 18 calls for 0" in fault for fault in checks.calls(other, plain))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.stack([sample(3, noise=0.5)[0], torch.zeros(4)]), "an input"),
        (sample(3)[1].double(), "a target"),
        (sample(3)[1].tolist(), "a target"),
        (sample(3)[3], "text"),
        (pathlib.PurePosixPath("data"), "PurePosixPath"),
    ],
)
def test_a_sample_or_an_unsafe_value_in_a_checkpoint_is_found(value, words):
    torch.save({"state": [value]}, file := io.BytesIO())
    [fault] = checks.faults_of_checkpoint("one.ckpt", file.getvalue())
    assert words in fault
