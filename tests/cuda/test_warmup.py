import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_safe import SafeCUDAAccelerator
from lightning_safe.cuda import warmup
from lightning_safe.cuda.fork import fork_hazard
from tests.support import cuda_standin as gpu
from tests.support.models import AllStages, Net, ddp, loader, one_gpu, rows

pytestmark = pytest.mark.compat


class MustNotStart(Net):
    def on_fit_start(self):
        raise AssertionError("the run started")


def convolutional():
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 2, bias=False), nn.Flatten())


def calls_before(hook, model, stage="fit", **flags):
    def program():
        seen = []
        os.environ["STANDIN_LOG"] = "calls"
        setattr(model, hook, lambda: seen.extend(Path("calls").read_text().split()))
        getattr(one_gpu(max_epochs=1, **flags), stage)(model, loader())
        return set(seen)

    return program


@pytest.mark.parametrize(
    ("precision", "routes"),
    [
        ("32-true", set()),
        ("16-mixed", {"cublasGemmEx", "cublasGemmStridedBatchedEx"}),
        ("bf16-true", {"cublasGemmEx", "cublasGemmStridedBatchedEx"}),
        ("64-true", {"cublasDgemm_v2", "cublasDgemmStridedBatched"}),
    ],
)
def test_tries_every_route_in_float32_and_the_runs_precision(standin, precision, routes):
    calls = standin.run(calls_before("on_fit_start", Net(), precision=precision)).healthy()
    tried = {call for call in calls if "gemm" in call.lower() or call.startswith(("cublasLtMatmul", "cudnn"))}
    assert tried == {"cublasSgemm_v2", "cublasLtMatmul", "cublasSgemmStridedBatched"} | routes


def test_tries_cudnn_if_the_model_has_a_convolution(standin):
    calls = standin.run(calls_before("on_fit_start", Net(convolutional()), precision="16-mixed")).healthy()
    assert {"cudnnConvolutionForward", "cudnnConvolutionBackwardData", "cudnnConvolutionBackwardFilter"} <= calls


@pytest.mark.parametrize(
    ("stage", "hook"), [("validate", "on_validation_start"), ("test", "on_test_start"), ("predict", "on_predict_start")]
)
def test_runs_before_the_other_stages_even_under_inference_mode(standin, stage, hook):
    inner = calls_before(hook, AllStages(), stage)

    def program():
        with torch.inference_mode():
            return inner()

    assert "cublasSgemmStridedBatched" in standin.run(program).healthy()


@pytest.mark.parametrize(
    ("function", "status", "backward", "precision", "words"),
    [
        ("cublasSgemm_v2", gpu.INVALID_VALUE, False, "32-true", ["plain GEMM in float32", "INVALID_VALUE"]),
        ("cublasSgemm_v2", gpu.INVALID_VALUE, True, "32-true", ["plain GEMM (backward)"]),
        ("cublasGemmStridedBatchedEx", gpu.EXECUTION_FAILED, False, "16-mixed", ["batched GEMM in float16"]),
        ("cublasCreate_v2", gpu.ALLOC_FAILED, False, "32-true", ["nvidia-smi"]),
        ("cudnnConvolutionBackwardData", gpu.CUDNN_EXECUTION_FAILED, False, "32-true", ["convolution (backward)"]),
    ],
)
def test_a_failing_route_stops_the_run_before_it_starts(standin, function, status, backward, precision, words):
    def program():
        gpu.fail(function, status, backward)
        one_gpu(precision=precision, devices=[1]).fit(MustNotStart(convolutional()), loader())

    finding = standin.run(program).stopped_with("warmup-failed")
    for word in [*words, "cuda:1", "free memory 16.0 GiB", torch.__version__, "driver 580"]:
        assert word in finding


def test_a_broken_route_that_the_run_will_not_use_is_no_fault(standin):
    broken = {"FAIL_cublasGemmEx": gpu.NOT_SUPPORTED, "FAIL_cudnnConvolutionForward": gpu.CUDNN_EXECUTION_FAILED}
    standin.run(lambda: one_gpu().fit(Net(), loader()), **broken).healthy()


def test_wrong_numbers_stop_the_run(standin):
    outcome = standin.run(lambda: one_gpu().fit(MustNotStart(), loader()), STANDIN_WRONG_BY=1)
    assert "off by 1" in outcome.stopped_with("warmup-wrong-result")


def test_a_failure_of_cublaslt_is_not_lost_in_torchs_fallback(standin):
    # The fallback needs a kernel to copy the bias, which the stand-in lacks, so here it gives wrong numbers.
    outcome = standin.run(lambda: one_gpu().fit(MustNotStart(), loader()), FAIL_cublasLtMatmul=gpu.INVALID_VALUE)
    finding = outcome.stopped_with("warmup-wrong-result")
    assert "GEMM with bias" in finding and "CUBLAS_STATUS_INVALID_VALUE" in finding


def test_a_fallback_that_gives_the_right_numbers_only_warns(standin):
    def program():
        # With no bias to copy, the fallback is right on the stand-in too.
        pattern = warmup._pattern
        warmup._pattern = lambda shape, seed: pattern(shape, seed) * (len(shape) > 1)
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        one_gpu().fit(Net(), loader())

    outcome = standin.run(program, FAIL_cublasLtMatmul=gpu.INVALID_VALUE)
    assert "GEMM with bias" in outcome.warned_with("cublaslt-fallback")


def test_a_gpu_without_kernels_is_named(standin):
    outcome = standin.run(lambda: one_gpu().fit(MustNotStart(), loader()), STANDIN_CAPABILITY=37)
    assert "sm_37" in outcome.stopped_with("no-kernels-for-gpu")


def test_a_failure_comes_with_its_cause(standin):
    machine = {"STANDIN_CAPABILITY": 75, "FAIL_cublasGemmEx": gpu.NOT_SUPPORTED, "STANDIN_OTHERS_MIB": 12288}
    outcome = standin.run(lambda: one_gpu(precision="bf16-true").fit(MustNotStart(), loader()), **machine)
    assert outcome.ids == ["warmup-failed", "dtype-unsupported", "gpu-memory-held"]


@pytest.mark.parametrize(
    ("options", "variables"),
    [({"warmup": False}, {}), ({}, {"LIGHTNING_SAFE_WARMUP": "0"}), ({"ignore": "warmup-wrong-result"}, {})],
)
def test_can_be_switched_off(standin, options, variables):
    def program():
        one_gpu(accelerator=SafeCUDAAccelerator(**options)).fit(Net(), loader())

    standin.run(program, STANDIN_WRONG_BY=1, **variables).healthy()


@pytest.mark.parametrize("earlier_peak", [0, 4096, 2**26])
def test_leaves_the_rng_the_flags_and_the_peak_memory_alone(standin, earlier_peak):
    def state():
        flags = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), torch.is_grad_enabled()
        rng = torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()
        return flags, rng, torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()

    def program():
        torch.empty(earlier_peak, dtype=torch.uint8, device="cuda")
        with torch.no_grad():
            before = state()
            assert warmup.first_fault(torch.device("cuda", 0), [torch.float32, torch.float16], True) is None
            return before, state()

    before, after = standin.run(program).healthy()
    assert before == after


def test_each_forked_worker_warms_up_its_own_gpu_and_the_parent_none(standin):
    class Model(Net):
        def to(self, device):
            assert gpu.contexts() == [self.global_rank]
            assert "cublasSgemmStridedBatched" in Path(f"calls{self.global_rank}").read_text()
            return super().to(device)

        def setup(self, stage):
            os.environ["STANDIN_LOG"] = f"calls{self.global_rank}"

    def program():
        ddp({"start_method": "fork", "process_group_backend": "gloo"}, accelerator="cuda").fit(Model(), loader())
        return gpu.driver_is_initialised()

    assert standin.run(program).healthy() is False


def test_one_gpu_by_name_gets_the_batch_move(standin):
    class Pair:
        def __init__(self, samples):
            self.x, self.y = rows(4)

    class Model(Net):
        def training_step(self, batch):
            assert self.device == batch.x.device == torch.device("cuda", 0)
            return self.loss((batch.x, batch.y))

    standin.run(lambda: one_gpu().fit(Model(), loader(collate_fn=Pair))).healthy()


def test_the_routes_agree_with_themselves_on_the_cpu():
    assert warmup.first_fault(torch.device("cpu"), [torch.float32, torch.bfloat16], convolution=True) is None


class Slopes(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        x = torch.full([4], float(index), requires_grad=True)
        return torch.autograd.grad(x.sin().sum(), x)[0], index % 3


def test_persistent_workers_can_still_use_autograd(one_gpu_or_more):
    data = DataLoader(Slopes(), 4, num_workers=1, persistent_workers=True)
    one_gpu_or_more.run(lambda: one_gpu().fit(Net(), data)).healthy()


class OnlyConvolves(Net):
    def loss(self, batch):
        return self(batch[0]).square().mean()


@pytest.mark.parametrize("warn_only", [False, True])
def test_a_deterministic_network_without_a_gemm_needs_no_variable(standin, warn_only):
    def program():
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
        one_gpu().fit(OnlyConvolves(convolutional()), loader())

    outcome = standin.run(program)
    assert outcome.healthy() is None and "CUBLAS_WORKSPACE_CONFIG" not in outcome.output


def test_a_script_can_still_ask_for_determinism_before_its_first_gemm(standin):
    class Model(Net):
        def on_fit_start(self):
            assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            torch.use_deterministic_algorithms(True)

    standin.run(lambda: one_gpu().fit(Model(), loader())).healthy()


def test_a_parent_that_has_built_no_graph_is_not_forked_to_look_for_a_backward_pass(cpu):
    def program():
        forks, model = [], Net()
        os.register_at_fork(before=lambda: forks.append(1))
        assert fork_hazard(adds_a_device=True) is None and not forks
        model.loss(rows()).backward()
        assert "backward pass" in fork_hazard(adds_a_device=True).message

    cpu.run(program).healthy()
