"""The warm-up, late errors and DataParallel in a plain loop, on the stand-in."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm

import lightning_safe
from tests.loop.script import Loop, watched
from tests.support import cuda_standin as gpu
from tests.support.versions import reads_saved_tensors

pytestmark = pytest.mark.compat


class OnGPU(Loop):
    device = "cuda"

    def network(self):
        return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 3, bias=False))


def failing(loop, at, function="cublasSgemm_v2", kills_context=True):
    class Fails(loop):
        def clear(self):
            super().clear()
            if self.at == at:
                gpu.fail(function, gpu.EXECUTION_FAILED)
                kills_context and gpu.kill_context()

    return Fails


def test_a_loop_on_the_cpu_never_initialises_cuda(standin):
    def program():
        lightning_safe.watch()
        (loop := Loop()).loss(loop.x, loop.y)
        before_backward = gpu.driver_is_initialised()  # torch's own backward pass counts the GPUs.
        loop.run()
        return before_backward, torch.cuda.is_initialized(), gpu.contexts()

    assert standin.run(program).healthy() == (False, False, [])


def test_only_the_programs_gpu_is_warmed_up_and_only_once(standin):
    class OnSecond(OnGPU):
        device = "cuda:1"

    def program(trainings):
        os.environ["STANDIN_LOG"] = f"calls-{trainings}"
        for _ in range(trainings):
            watched(OnSecond)()
        return gpu.contexts(), Path(f"calls-{trainings}").read_text().split().count("cublasSgemmStridedBatched")

    once, twice = (standin.run(lambda n=n: program(n)).healthy() for n in (1, 2))
    assert once == twice and once[0] == [1] and once[1] > 0


class CNN(OnGPU):
    length = 4

    def __init__(self):
        super().__init__()
        self.x = torch.randn(32, 1, self.length)

    def network(self):
        return nn.Sequential(nn.Conv1d(1, 2, 3, bias=False), nn.Flatten(), nn.Linear(4, 3, bias=False))


def test_a_cnn_whose_gpu_is_full(standin):
    outcome = standin.run(watched(CNN), FAIL_cublasCreate_v2=gpu.ALLOC_FAILED, STANDIN_OTHERS_MIB=16_300)
    assert outcome.ids == ["warmup-failed", "gpu-memory-held"] and "ALLOC_FAILED" in outcome.stopped_with(
        "warmup-failed"
    )


def test_a_cnn_whose_cublas_is_broken(standin):
    outcome = standin.run(watched(CNN), FAIL_cublasSgemm_v2=gpu.EXECUTION_FAILED)
    assert "your model is not the cause" in outcome.stopped_with("warmup-failed")


@reads_saved_tensors
def test_a_cnn_with_a_bad_label(standin):
    class BadLabel(CNN):
        def __init__(self):
            super().__init__()
            self.y[13] = 3

    outcome = standin.run(watched(failing(BadLabel, (0, 4))))
    assert "sample 13" in outcome.stopped_with("label-out-of-range")


def test_a_cnn_that_is_right_on_the_cpu(standin):
    outcome = standin.run(watched(failing(CNN, (1, 2), kills_context=False)))
    assert (
        "your model is not the cause" in outcome.stopped_with("cuda-library-fault")
        and "epoch 1, batch 2" in outcome.output
    )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 8), nn.Linear(16, 3, bias=False)

    def forward(self, input_ids):
        states = self.words(input_ids)
        return self.head(torch.bmm(states, states.transpose(1, 2)).flatten(1))


class InHalf(OnGPU):
    def __init__(self):
        super().__init__()
        self.x = torch.arange(128).view(32, 4) % 10

    def network(self):
        return Attention()

    def loss(self, x, y):
        with torch.autocast("cuda", torch.float16):
            return nn.functional.cross_entropy(self.model(input_ids=x), y)


def test_a_batched_product_in_half_precision_is_tried_before_the_first_step(standin):
    outcome = standin.run(watched(InHalf), FAIL_cublasGemmStridedBatchedEx=gpu.NOT_SUPPORTED)
    assert (
        "float16" in outcome.stopped_with("warmup-failed")
        and "bmm" not in outcome.output.partition("lightning-safe[")[0]
    )


def test_that_product_fails_for_a_bad_token_in_the_second_epoch(standin):
    class BadToken(InHalf):
        def after_epoch(self):
            self.x[21, 1] = 12

    outcome = standin.run(watched(failing(BadToken, (1, 5), "cublasGemmStridedBatchedEx")))
    text = outcome.stopped_with("token-out-of-range")
    assert "token 12" in text and "sample 21" in text and "epoch 1, batch 5" in text


class Parallel(OnGPU):
    width = 4

    def __init__(self):
        super().__init__()
        self.x, self.model = torch.randn(32, self.width).cuda(), nn.DataParallel(self.model)
        # The stand-in has no NCCL for several GPUs in one process.
        comm.broadcast_coalesced = lambda tensors, devices: [[one.detach().to(n) for one in tensors] for n in devices]
        comm.reduce_add_coalesced = lambda gradients, device: tuple(one.to(device) for one in gradients[0])


def test_a_data_parallel_that_works_gets_no_warning(standin):
    assert standin.run(lambda: watched(Parallel)() or gpu.contexts()).healthy() == [0, 1]


def test_a_replica_whose_layer_does_not_fit(standin):
    outcome = standin.run(watched(type("TooWide", (Parallel,), {"width": 5})))
    assert outcome.ids == ["linear-shape", "replica-failed"] and "Caught RuntimeError in replica 0" in outcome.output
    assert (
        "cannot be multiplied" in (text := outcome.stopped_with("replica-failed")) and "DistributedDataParallel" in text
    )


def test_a_replica_whose_cublas_fails(standin):
    outcome = standin.run(watched(failing(Parallel, (0, 3), kills_context=False)))
    assert "CUBLAS_STATUS_EXECUTION_FAILED" in outcome.stopped_with("replica-failed") and len(outcome.ids) == 2


def test_the_warm_up_can_be_turned_off(standin):
    def program():
        lightning_safe.watch(disable="warmup")
        OnGPU().run()

    standin.run(program, FAIL_cublasSgemmStridedBatched=gpu.NOT_SUPPORTED).healthy()
