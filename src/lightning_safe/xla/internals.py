"""Wraps every private name of torch-xla that we use. tests/xla/test_internals.py fails when one of them changes."""


def runtime_is_started() -> bool:
    import torch_xla

    return bool(torch_xla._XLAC._xla_runtime_is_initialized())


def tpu_chips() -> int:
    """Counts the chips on the PCI bus, with no request to the metadata service."""
    from torch_xla._internal import tpu

    return int(tpu.num_available_chips())


def tpu_processes() -> int:
    """Returns how many workers torch-xla starts for this host's chips."""
    from torch_xla._internal import tpu

    return int(tpu.num_local_processes())


def found_libtpu() -> bool:
    import torch_xla

    return bool(torch_xla._found_libtpu)
