import dataclasses
import os
import shutil
from pathlib import Path

import pytest

from lightning_safe.cuda import environment_rules, facts
from lightning_safe.cuda.facts import GPU, Environment, Library
from tests.support import cuda_standin
from tests.support.models import one_gpu
from tests.support.programs import run_script

GIB = 2**30
A100 = GPU(0, "A100", "GPU-abc", (8, 0), total=40 * GIB, free=39 * GIB, held_by_others=GIB)
OWN = tuple(Library(name, 13, f"/env/nvidia/lib/lib{name}.so.13") for name in ("cublas", "cublasLt"))
SYSTEM = Library("cublasLt", 13, "/usr/local/cuda/lib64/libcublasLt.so.13")
HEALTHY = Environment(
    "2.14.1", "13.0", False, ("sm_75", "sm_80", "sm_90a", "compute_120"), "580.0", (13, 0), (A100,), OWN, OWN
)


def judge(gpu=None, dtype="float32", **changes):
    environment = dataclasses.replace(HEALTHY, **changes)
    found = environment_rules.why_no_gpu(environment) + environment_rules.why_gpu_fails(
        environment, dataclasses.replace(A100, **gpu or {}), dtype
    )
    return list(dict.fromkeys(found))


@pytest.mark.parametrize(
    ("changes", "finding_id", "words"),
    [
        (dict(cpu_only=True, cuda_build=None), "cpu-only-torch", "pip install"),
        (dict(visible_devices=""), "gpus-hidden", "unset CUDA_VISIBLE_DEVICES"),
        (dict(visible_devices="3,0"), "gpus-hidden", "The machine has 1"),
        (dict(driver_cuda=(12, 2)), "driver-too-old", "cu126"),
        (dict(gpu=dict(capability=(6, 1))), "no-kernels-for-gpu", "cu126"),
        (dict(gpu=dict(capability=(10, 0))), "no-kernels-for-gpu", "cu130"),
        (dict(gpu=dict(capability=(7, 5)), dtype="bfloat16"), "dtype-unsupported", "16-mixed"),
        (dict(gpu=dict(held_by_others=30 * GIB, other_processes=(77,))), "gpu-memory-held", "process 77"),
        (
            dict(loaded=(OWN[0], SYSTEM), search_paths={"LD_LIBRARY_PATH": ("/usr/local/cuda/lib64",)}),
            "mixed-cuda-libraries",
            f"{SYSTEM.path} (through LD_LIBRARY_PATH)",
        ),
        (dict(loaded=(OWN[0], SYSTEM), shipped=()), "mixed-cuda-libraries", "import torch before"),
    ],
)
def test_each_rule_trips(changes, finding_id, words):
    [finding] = judge(**changes)
    assert finding.id == finding_id and words in str(finding)


@pytest.mark.parametrize(
    "changes",
    [
        dict(visible_devices="GPU-a"),
        dict(visible_devices="0,7"),
        dict(visible_devices="MIG-123"),
        dict(cuda_build="13.2"),
        dict(gpu=dict(capability=(8, 9)), dtype="bfloat16"),
        dict(gpu=dict(capability=(9, 0))),
        dict(gpu=dict(capability=(13, 0))),
        dict(gpu=dict(capability=(7, 5)), dtype="float16"),
        dict(loaded=(*OWN, Library("cublas", 12, "/tensorflow/libcublas.so.12"))),
        dict(loaded=(SYSTEM,), shipped=()),
        dict(search_paths={"LD_LIBRARY_PATH": ("/env/nvidia/lib",)}),
    ],
    ids=str,
)
def test_near_misses_are_healthy(changes):
    assert judge(**changes) == []


def test_what_cannot_be_read_raises_no_alarm():
    unknown = Environment("2.14.1+rocm")
    assert environment_rules.why_no_gpu(unknown) + environment_rules.why_gpu_fails(unknown, GPU(0), "bfloat16") == []


def test_facts_are_collected_without_initialising_cuda(standin):
    program = lambda: (facts.collect(), cuda_standin.driver_is_initialised())  # noqa: E731
    found, initialised = standin.run(program, STANDIN_OTHERS_MIB=1024).healthy()
    assert not initialised and found.driver_cuda == (13, 0) and list(environment_rules.mixed_libraries(found)) == []
    assert [(gpu.capability, gpu.held_by_others, gpu.other_processes) for gpu in found.gpus] == [
        ((8, 0), GIB, (4242,))
    ] * 2
    assert {"cublas", "cublasLt"} <= {library.name for library in found.loaded}


def test_an_unavailable_gpu_comes_with_its_cause(standin):
    assert standin.run(one_gpu, CUDA_VISIBLE_DEVICES="").ids == ["gpu-unavailable", "gpus-hidden"]


@pytest.mark.standin
def test_a_real_cublaslt_from_another_wheel():
    """CI installs a second NVIDIA wheel. Elsewhere, a second copy of torch's own stands in for it."""
    own = next(library for library in facts.collect().shipped if library.name == "cublasLt")
    name = Path(own.path).name
    other = next(Path(os.environ.get("TESTS_OTHER_CUBLAS", "absent")).rglob(name), None) or Path(
        shutil.copy(own.path, name)
    )
    source = """
        from lightning_safe.cuda import facts
        from lightning_safe.cuda import environment_rules
        print(*environment_rules.mixed_libraries(facts.collect()))
    """
    finding = run_script(source, LD_PRELOAD=other.absolute()).finding("mixed-cuda-libraries")
    Path(name).unlink(missing_ok=True)
    assert (
        f"{other.resolve()} (through LD_PRELOAD)" in finding
        and "libcublas.so" in finding
        and "env -u LD_PRELOAD" in finding
    )
