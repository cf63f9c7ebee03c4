import dataclasses
import os
import shutil
from pathlib import Path

import pytest
import torch

from lightning_safe.cuda import environment_rules, facts
from lightning_safe.cuda.facts import GPU, Environment, Library
from tests.support import cuda_standin
from tests.support.models import Net, loader, one_gpu
from tests.support.programs import run_script

GIB = 2**30
NO_KERNEL_IMAGE = 209
PIP = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl"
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


def machine_with(*capabilities, **changes):
    gpus = tuple(GPU(index, capability=capability) for index, capability in enumerate(capabilities))
    return dataclasses.replace(HEALTHY, gpus=gpus, **changes)


@pytest.mark.parametrize(
    ("environment", "ending"),
    [
        (machine_with((6, 1)), "/cu126"),
        (machine_with((7, 0), (9, 0)), "/cu126"),
        (machine_with((8, 9)), "/cu130"),
        (machine_with((8, 9), driver_cuda=(12, 2)), "/cu126"),
        (machine_with((12, 0)), "/cu130"),
        (machine_with((12, 0), driver_cuda=(12, 8)), "/cu128"),
        (machine_with((6, 1), (12, 0), visible_devices="1"), "/cu130"),
        (machine_with((6, 1), (12, 0)), "with CUDA_VISIBLE_DEVICES."),
        (machine_with((6, 1), driver_cuda=(11, 4)), "CUDA 12.6 or later, then run: " + PIP + "/cu126"),
        (machine_with((3, 7), driver_cuda=(11, 4)), 'or accelerator="cpu".'),
        (machine_with((8, 7), driver_cuda=(12, 6), machine="aarch64"), "JetPack; we need torch 2.9 or later."),
        (machine_with((8, 7), driver_cuda=(13, 2), machine="aarch64"), "/cu132"),
        (machine_with((11, 0), machine="aarch64"), "/cu130"),
        (machine_with(driver_cuda=None), "/cu130"),
    ],
)
def test_the_build_that_we_advise_fits_the_gpus_and_the_driver(environment, ending):
    [finding] = environment_rules.cpu_only_torch(dataclasses.replace(environment, cpu_only=True))
    assert finding.fix.endswith(ending) and ("upgrade" in finding.fix) == ("then" in ending)


@pytest.mark.parametrize(("capability", "index", "upgrade_cures"), [((12, 0), "cu128", True), ((6, 1), "cu126", False)])
def test_a_newer_driver_is_advised_only_where_it_would_cure(capability, index, upgrade_cures):
    [finding] = environment_rules.driver_too_old(machine_with(capability, driver_cuda=(12, 8)))
    assert finding.fix.endswith(index) and ("upgrade" in finding.fix) == upgrade_cures


def test_the_gpu_in_use_decides_where_no_build_covers_all():
    environment = machine_with((6, 1), (12, 0))
    [finding] = environment_rules.no_kernels(environment, environment.gpus[0])
    assert finding.fix.endswith("/cu126")


@pytest.mark.skipif(not hasattr(torch.cuda, "DEVICE_REQUIREMENT_POST_JETSON_SBSA_UNIFICATION"), reason="an old torch")
@pytest.mark.parametrize("cuda", ["13.0", "13.2"])
def test_the_rule_for_kernels_agrees_with_torchs_table(cuda):
    tables = {"13.0": torch.cuda.DEVICE_REQUIREMENT, "13.2": torch.cuda.DEVICE_REQUIREMENT_POST_JETSON_SBSA_UNIFICATION}
    for code, devices in tables[cuda].items():
        environment = dataclasses.replace(HEALTHY, cuda_build=cuda, architectures=(f"sm_{code}",))
        for device in tables[cuda]:
            missing = any(environment_rules.no_kernels(environment, GPU(0, capability=divmod(device, 10))))
            assert missing == (device not in devices), (code, device)


def test_a_jetson_is_stopped_only_if_a_kernel_does_fail(standin):
    def program():
        one_gpu().fit(Net(), loader())

    standin.run(program, STANDIN_CAPABILITY=87).healthy()
    # The stand-in sees no launch, so the error comes from the copy of the kernel's result.
    outcome = standin.run(program, STANDIN_CAPABILITY=87, FAIL_cudaMemcpyAsync=NO_KERNEL_IMAGE)
    if torch.torch_version.TorchVersion(torch.version.cuda) >= "13.2":  # Its kernels are meant for Jetsons too.
        assert "no kernel image" in outcome.stopped_with("warmup-failed")
    else:
        assert "confirmed: a small kernel failed" in outcome.stopped_with("no-kernels-for-gpu")


def test_an_unavailable_gpu_is_put_down_to_a_broken_driver(standin):
    outcome = standin.run(one_gpu, STANDIN_NVML_ERROR=facts.NVML_MISMATCH, STANDIN_GPUS=0)
    assert outcome.ids == ["gpu-unavailable", "driver-broken"]


def test_rocms_out_of_memory_is_explained_in_a_run(standin):
    class Model(Net):
        def training_step(self, batch, batch_idx):
            raise torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2.00 GiB.")

    assert "lower batch_size" in standin.run(lambda: one_gpu().fit(Model(), loader())).stopped_with("out-of-memory")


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
