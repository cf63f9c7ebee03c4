"""What differs between the versions of Lightning and torch that we support."""

import pytest
import torch
from lightning_utilities.core.imports import RequirementCache

BROADCASTS_EVERY_STEP = RequirementCache("pytorch-lightning>=2.5.2")
reads_saved_tensors = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"),
    reason="this torch cannot show a saved tensor without its hooks",
)
# torch 2.16 no longer exports the function, but still runs such modules.
scripted = torch.jit._script.script
