"""Allocators, the doctor and the rules about builds, on a real GPU. Run with ``pytest -m gpu``."""

import os

import pytest
import torch

from lightning_safe.cuda import environment_rules, facts, warmup
from tests.cli.test_doctor_and_run import command, findings_and_checks
from tests.cuda import allocators

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.version.cuda, reason="needs an NVIDIA GPU")]


def test_a_size_far_beyond_the_gpu_is_not_out_of_memory(real_gpus):
    allocators.check_garbage_size(real_gpus)


def test_a_pluggable_allocator_trains_and_its_errors_are_explained(real_gpus):
    allocators.check_pluggable_allocator(real_gpus)


def test_the_async_backend_trains_and_its_errors_are_explained():
    allocators.check_async_backend()


def test_the_doctor_finds_a_wrong_nccl_interface_and_nothing_else():
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    [finding], checks = findings_and_checks(
        command("doctor", "--json", CUDA_VISIBLE_DEVICES=first, NCCL_SOCKET_IFNAME="=absent0")
    )
    assert finding["id"] == "nccl-setup" and "'=absent0'" in finding["message"] and checks["warm-up on cuda:0"]


def test_a_working_gpu_raises_no_alarm_and_has_a_build(real_gpus):
    def program():
        torch.cuda.init()
        found = facts.collect()
        assert found.gpus and found.nvml_error is None
        alarms = environment_rules.why_no_gpu(found) + warmup.missing_kernels(torch.device("cuda", 0))
        return alarms, environment_rules.reinstall(found)

    alarms, advice = real_gpus.run(program).healthy()
    assert alarms == [] and advice.startswith("run: pip install")


def test_the_doctor_finds_nothing_with_cudnn():
    command("doctor", "--cudnn").healthy()
