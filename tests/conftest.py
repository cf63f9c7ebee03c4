import gc
import importlib.util
import os
import signal
import sys
import tempfile
import threading

import pytest

# Before Lightning is imported: with torch-xla installed, a Trainer would otherwise ask the cloud for a TPU.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8")
os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
os.environ.update(RES_OPTIONS="attempts:0")  # torch's store would ask a name server for the name of each client.
os.environ.update(LIGHTNING_SAFE_HOME=(RECORDS := tempfile.TemporaryDirectory(prefix="records-")).name)
if sys.platform == "linux":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

import hypothesis
import pytorch_lightning  # noqa: F401  (it has torch count GPUs without initialising CUDA)
import torch

from tests.support import cuda_standin, slurm
from tests.support.programs import Server, fork_workers_by_default, wait_for

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

# A shell's background job ignores SIGINT, and the tests' programs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
fork_workers_by_default()

SLOW_FOLDERS = ("advice", "checkpoints", "distributed", "generated", "healthy", "repairs")


def pytest_collection_modifyitems(items):
    for item in items:
        if "standin_variables" in item.fixturenames:
            item.add_marker("standin")
    # The slowest first, so that no worker is left alone with them at the end.
    items.sort(key=lambda item: (not item.get_closest_marker("slow"), item.path.parent.name not in SLOW_FOLDERS))
    gc.freeze()  # Later collections then leave out all that has been imported.


def pytest_runtest_setup(item):
    needs = {
        "gpu": torch.cuda.device_count() == 0 and "needs a GPU",
        "xla": importlib.util.find_spec("torch_xla") is None and "needs torch-xla",
        "standin": cuda_standin.why_unavailable(),
        "slurm": slurm.why_unavailable(),
    }
    for marker, reason in needs.items():
        if reason and item.get_closest_marker(marker):
            # CI names what it has installed for, so that those tests cannot quietly stop running there.
            (pytest.fail if marker in os.environ.get("TESTS_REQUIRE", "") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    monkeypatch.undo()
    if "torch._dynamo.utils" in sys.modules:  # A resume is more careful in a process that has compiled.
        sys.modules["torch._dynamo.utils"].counters.clear()
        sys.modules["torch._dynamo.eval_frame"].cached_backends.clear()  # Nor is a step observed there.
        torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns that off.
    leaked = [name for name in os.environ.keys() - before.keys() if name.startswith(("LIGHTNING_SAFE", "TORCH_FR"))]
    os.environ.clear()
    os.environ.update(before)
    assert not leaked
    assert wait_for(lambda: not [t for t in threading.enumerate() if t.name.startswith("lightning-safe")], 5)
    assert not torch.distributed.is_initialized()


def _serve(**variables):
    server = Server(**variables)
    yield server
    server.close()


@pytest.fixture(scope="session")
def cpu():
    """Runs programs on a machine with no GPU."""
    yield from _serve(CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="session")
def stock_cpu():
    """The same, in processes that have never imported us."""
    yield from _serve(CUDA_VISIBLE_DEVICES="", TESTS_STOCK=1)


@pytest.fixture(scope="session")
def standin_variables(tmp_path_factory):
    return cuda_standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture(scope="session")
def standin(standin_variables):
    """Runs programs on a machine with two stand-in GPUs."""
    yield from _serve(**standin_variables)


@pytest.fixture(scope="session")
def real_gpus():
    yield from _serve()


@pytest.fixture(scope="session")
def real_ranks():
    """Runs ranks on the real NCCL. Where there is only one GPU, they share it."""
    yield from _serve(**{"TESTS_PRELOAD": "tests.cuda.shared_gpu"} if torch.cuda.device_count() < 2 else {})


@pytest.fixture(scope="session")
def standin_nccl(standin_variables):
    yield from _serve(**cuda_standin.with_nccl(standin_variables))


@pytest.fixture(
    params=[pytest.param("standin_nccl", marks=pytest.mark.standin), pytest.param("real_gpus", marks=pytest.mark.gpu)]
)
def one_gpu_or_more(request):
    """Runs programs with NCCL: on the stand-in, and again on real hardware."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def two_gpus(one_gpu_or_more, request):
    return request.getfixturevalue("real_ranks") if request.node.get_closest_marker("gpu") else one_gpu_or_more
