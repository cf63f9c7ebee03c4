"""What needs no torch-xla."""

import importlib.util

import pytest
import torch

from lightning_safe import LightningSafeError, SafeTrainer, SafeXLAAccelerator, SafeXLAStrategy
from lightning_safe.xla import runtime
from lightning_safe.xla.recompiles import RecompileWatch


@pytest.mark.skipif(importlib.util.find_spec("torch_xla") is not None, reason="needs torch-xla to be absent")
@pytest.mark.parametrize("build", [SafeXLAStrategy, SafeXLAAccelerator, lambda: SafeTrainer(tpu_cores=8)])
def test_without_torch_xla_there_is_a_pip_line(build):
    with pytest.raises(LightningSafeError, match=r"(?s)xla-missing.*pip install"):
        build()


def test_a_torch_xla_for_another_torch():
    [finding] = runtime.installation_problems(runtime.Installation("2.14.1", "2.9.0", "ImportError: undefined symbol"))
    assert finding.id == "xla-version-mismatch" and "pip install 'torch==2.9.*'" in finding.fix
    assert list(runtime.installation_problems(runtime.Installation("2.9.1", "2.9.0"))) == []


@pytest.mark.parametrize(
    ("preset", "fits"), [("local", False), ("a:1,a:2,a:3,a:4", True), (",".join("abcdefgh"), True)]
)
def test_preset_addresses(preset, fits):
    assert any(runtime.addresses_do_not_fit({"TPU_PROCESS_ADDRESSES": preset}, 4)) != fits


def test_the_metadata_service_is_left_alone_unless_there_is_a_chip():
    assert runtime.offline_variables({}, chips=0) == {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v4-8"}
    assert runtime.offline_variables({"TPU_ACCELERATOR_TYPE": "v3-8"}, chips=0) == {"TPU_SKIP_MDS_QUERY": "1"}
    assert runtime.offline_variables({}, chips=4) == {}


@pytest.mark.parametrize(("lengths", "found"), [(range(100), 1), ([step % 12 for step in range(100)], 0)])
def test_buckets_settle_and_are_not_steady_recompilation(lengths, found):
    watch, seen, findings = RecompileWatch(), set(), []
    for length in lengths:
        findings.append(watch.observe({"label": torch.ones(1), "text": torch.ones(length)}, len(seen)))
        seen.add(length)
    assert ["batch['text']" in finding.message for finding in filter(None, findings)] == [True] * found
