"""Tells a run that has chosen XLA's CPU runtime from one that was meant for a TPU and fell back to it."""

from typing import NamedTuple

from lightning_safe.findings import Finding
from lightning_safe.xla import internals, runtime


class Fallback(NamedTuple):
    finding: Finding
    stops: bool


def judge(asked: str, wants_tpu: bool, where: str) -> Fallback | None:
    """Returns the finding for a run that fell back to XLA's CPU runtime. Whoever asks only for XLA may mean the CPU.

    On a host with no chip there is no other runtime, and beside libtpu torch-xla takes the CPU only when told to.
    """
    if not runtime.on_cpu() or not ((chips := internals.tpu_chips()) or wants_tpu):
        return None
    use_the_chips = "start Python with PJRT_DEVICE=TPU. If you mean the CPU, set LIGHTNING_SAFE_IGNORE=xla-on-cpu."
    if not chips:
        stops, seen = False, "no TPU chip on its PCI bus"
        fix = 'move to a host or a notebook runtime with a TPU. If you mean the CPU, pass accelerator="safe_xla".'
    elif internals.found_libtpu():
        stops, seen, fix = wants_tpu, f"{chips} TPU chip(s), but PJRT_DEVICE is set to CPU", use_the_chips
    else:
        stops, seen = True, f"{chips} TPU chip(s), but torch-xla finds no libtpu"
        release = str(runtime.installation().xla_version).partition("+")[0]
        fix = f"run: pip install 'torch-xla[tpu]=={release}', and {use_the_chips}"
    message = f"{asked} gets torch-xla's CPU runtime, and not a TPU."
    return Fallback(Finding("xla-on-cpu", message, where, f"confirmed: this host has {seen}.", fix), stops)
