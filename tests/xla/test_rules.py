"""What needs no torch-xla."""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_safe import LightningSafeError, SafeTrainer, SafeXLAAccelerator, SafeXLAStrategy
from lightning_safe.xla import runtime, threads, topology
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


@pytest.mark.parametrize(("lacks_cuda_symbol", "fix"), [(True, "CUDA_VISIBLE_DEVICES"), (False, "--force-reinstall")])
def test_a_matching_torch_xla_that_cannot_be_imported(lacks_cuda_symbol, fix):
    [finding] = runtime.installation_problems(runtime.Installation("2.8.0", "2.8.0", "ImportError", lacks_cuda_symbol))
    assert fix in finding.fix


@pytest.mark.parametrize(("torch_version", "wanted"), [("2.8.0+cpu", "2.8.0"), ("2.14.1", "2.9.0")])
def test_the_pip_line_keeps_a_torch_that_has_a_torch_xla(torch_version, wanted):
    [finding] = runtime.installation_problems(runtime.Installation(torch_version, None))
    assert f"'torch=={wanted}' 'torch-xla[tpu]=={wanted}'" in finding.fix


@pytest.mark.parametrize(
    ("preset", "processes", "replaced", "warned"),
    [
        ("local", 4, True, False),
        ("a:1,a:2,a:3", 4, True, True),
        ("local", 1, False, False),
        ("a:1,a:2,a:3,a:4", 4, False, False),
        (",".join("abcdefgh"), 4, False, False),
    ],
)
def test_preset_addresses(preset, processes, replaced, warned):
    variables = {"TPU_PROCESS_ADDRESSES": preset}
    assert topology.corrections(variables, processes) == ({"TPU_PROCESS_ADDRESSES": None} if replaced else {})
    assert any(topology.address_problems(variables, processes, repaired=True)) == warned
    assert any(topology.address_problems(variables, processes, repaired=False)) == replaced


def test_a_preset_task_still_numbers_the_host():
    assert topology.corrections({"CLOUD_TPU_TASK_ID": "3"}, 4) == {"CLOUD_TPU_TASK_ID": None, "TPU_WORKER_ID": "3"}
    assert topology.corrections({"CLOUD_TPU_TASK_ID": "3"}, 1) == {}


def test_each_thread_reads_and_writes_its_own_rank():
    def function():
        pass

    function.rank, function.other = 0, "kept"
    gate = threading.Barrier(2, timeout=60)

    def replica(rank):
        threads.set_rank_for_this_thread(function, rank)
        gate.wait()
        seen = [function.rank for _ in range(1000)]  # Often enough for Python to specialise the lookup.
        function.rank = 10 * rank
        gate.wait()
        return set(seen), type(seen[0]), function.rank

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(replica, [2, 3])) == [({2}, int, 20), ({3}, int, 30)]
    assert (function.rank, function.other) == (2, "kept")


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
