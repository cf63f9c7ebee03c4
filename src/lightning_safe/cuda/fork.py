"""Finds out, without side effects, whether a forked worker would fail."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from lightning_safe.core import torch_internals
from lightning_safe.cuda import initialisation
from lightning_safe.findings import Finding
from lightning_safe.replay import sandbox

_NOT_INITIALIZED = 3


def driver_is_initialised() -> bool:
    """Returns whether this process has started the CUDA driver.

    ``torch.cuda.is_initialized()`` misses most of the calls that start the driver, so the driver is asked.
    """
    if torch.cuda.is_initialized() or sys.platform != "linux":
        return bool(torch.cuda.is_initialized())
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    count = ctypes.c_int()
    return bool(driver.cuDeviceGetCount(ctypes.byref(count)) != _NOT_INITIALIZED and count.value)


def autograd_has_threads() -> bool:
    """Returns whether autograd has started its threads.

    The first backward pass starts a thread for each device, and autograd then refuses to run in a fork.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread has just ended.
            if name.read_text().startswith("pt_autograd"):
                return True
    return False


def autograd_has_run() -> bool:
    """Returns whether this process has run a backward pass.

    The first one fixes the list of devices, so one that appears later, as XLA's does, is left out.

    With no GPU that leaves no thread to see. Only a backward pass can tell, so if a graph has been built here, one is
    run in a throw-away fork.
    """

    def earlier_passes() -> int:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        numbers: list[int] = []
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device="cpu", requires_grad=True)
            leaf.register_hook(lambda _: numbers.append(torch_internals.number_of_running_backward()))
            (leaf * 2).backward()
        return numbers[0]

    if sandbox.can_fork() and torch_internals.has_built_a_graph():
        with suppress(sandbox.NoAnswer, OSError):
            return sandbox.run_in_sandbox(earlier_passes, seconds=10, memory=2**36) != 0
    return False


def fork_hazard(adds_a_device: bool = False) -> Finding | None:
    """Returns the reason why a forked worker would fail, if there is one.

    ``adds_a_device`` is for workers that will start a runtime which this process has not.
    """
    if torch.cuda.is_initialized() and initialisation.lines:
        reason, where = "this process has initialised CUDA", initialisation.lines[0]
        fix = "nothing is lost. To fork again, which starts faster, move that line after fit or restart the kernel."
    elif (driver := driver_is_initialised()) or autograd_has_threads() or (adds_a_device and autograd_has_run()):
        reason, where = f"this process has {'initialised CUDA' if driver else 'run a backward pass'}", ""
        fix = (
            "nothing is lost. The usual causes are backward() or an optimizer step (even on the CPU), an earlier fit, "
            "pin_memory, and torch.cuda queries such as is_available() before Lightning is imported."
        )
    else:
        return None
    message = f"{reason}, so forked workers would fail. They are started as fresh processes instead."
    return Finding("cuda-before-fork", message, where=where, fix=fix)
