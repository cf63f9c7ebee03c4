import torch
from torch import nn

from lightning_safe.core.builtin import BuiltinCheck, BuiltinRun
from lightning_safe.cuda import warmup

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Warmup(BuiltinCheck):
    """Tries cuBLAS and cuDNN on small inputs before the first step."""

    name = "warmup"

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.device.type == "cuda" and run.wants_warmup

    def on_device(self) -> None:
        """A GPU without kernels is named before the first one is launched, which NCCL does at once."""
        self.run.report.stop(*warmup.missing_kernels(self.run.device))

    def before_setup(self) -> None:
        run = self.run
        convolution = any(isinstance(layer, _CONVOLUTIONS) for layer in run.model.modules())
        if fault := warmup.first_fault(run.device, dict.fromkeys([torch.float32, run.compute_dtype]), convolution):
            findings = warmup.explain(fault, run.device)
            if fault.falls_back:
                run.report.warn(*findings)
            elif run.report.wants(findings[0].id):
                run.report.stop(*findings)
