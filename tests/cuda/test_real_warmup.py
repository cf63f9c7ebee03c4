"""The warm-up on real cuBLAS and cuDNN, under the settings that change their algorithms."""

import pytest
import torch

from lightning_safe.cuda import warmup

pytestmark = pytest.mark.gpu
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SETTINGS = {
    "default": lambda: None,
    "tf32": lambda: torch.set_float32_matmul_precision("high"),
    "medium precision": lambda: torch.set_float32_matmul_precision("medium"),
    "fp16 accumulation": lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True),
    "deterministic": lambda: torch.use_deterministic_algorithms(True),
    "expandable segments": lambda: torch.cuda.memory._set_allocator_settings("expandable_segments:True"),
    "cublaslt": lambda: torch.backends.cuda.preferred_blas_library("cublaslt"),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_route_is_exact_and_no_tensor_is_left(real_gpus, setting):
    def program():
        SETTINGS[setting]()
        warmup._TOLERANCE = 1e-6
        fault = warmup.first_fault(torch.device("cuda", 0), DTYPES, convolution=True)
        return fault, torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()

    assert real_gpus.run(program).healthy() == (None, 0, 0)


def test_whichever_convolution_cudnn_finds_fastest_is_exact(real_gpus):
    def program():
        torch.backends.cudnn.benchmark, warmup._TOLERANCE = True, 1e-6
        return {warmup.first_fault(torch.device("cuda", 0), DTYPES[1:], convolution=True) for _ in range(5)}

    # Without its cache of choices, torch has cuDNN time the algorithms anew in each call.
    assert real_gpus.run(program, TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT=-1).healthy() == {None}
