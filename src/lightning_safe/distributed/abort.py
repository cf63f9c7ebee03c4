"""Makes a blocked collective return. A rank that waits in one ignores signals and ``destroy_process_group``."""

from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_safe.core import torch_internals

# gloo has a set of connections for each network interface, and chooses one by the tag.
_UNUSED_TAGS = range(0x5AFE_0000, 0x5AFE_0004)


def abort_gloo() -> None:
    """When a receive times out, gloo closes its group's connections, and no others. Both ends then raise."""
    for group in torch_internals.process_groups():
        with suppress(RuntimeError, ValueError):
            if "cpu:gloo" in dist.get_backend_config(group):
                for tag in _UNUSED_TAGS:
                    _time_out(group, tag)


def _time_out(group: dist.ProcessGroup, tag: int) -> None:
    # A receive from a rank that has gone fails before it can time out, so the next rank is tried.
    for peer in range(group.size()):
        try:
            if peer != group.rank():
                group.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if "Timed out" in str(error):
                return


def abort_nccl() -> None:
    """Stops NCCL's kernels; the next collective then raises. The groups stay registered so that there is a next one."""
    for group in torch_internals.process_groups():
        with suppress(RuntimeError, ValueError):
            if backend := torch_internals.nccl_backend(group):
                backend.abort()
