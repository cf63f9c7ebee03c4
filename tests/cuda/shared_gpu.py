"""Imported by a server on a machine with one GPU, to put every rank on that GPU.

NCCL refuses two ranks of one host on one GPU, so each process gets a host id of its own. They then talk over loopback.
"""

import os

from pytorch_lightning.accelerators import CUDAAccelerator

CUDAAccelerator.parse_devices = staticmethod(lambda devices: [0] * devices if isinstance(devices, int) else devices)
os.environ.update(NCCL_NET="Socket", NCCL_IB_DISABLE="1")
os.register_at_fork(after_in_child=lambda: os.environ.update(NCCL_HOSTID=str(os.getpid())))
